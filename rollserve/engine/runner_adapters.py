"""Loads adapters for our own engine's runners."""

import math
from functools import partial
from typing import Any

from rollserve.config.adapters import Adapter
from rollserve.engine.adapters.loader import AdapterRules, LoraLoader
from rollserve.engine.adapters.lora import Lora
from rollserve.engine.interface import AdapterLimits, LoadedAdapter
from rollserve.engine.plan import EngineOptions
from rollserve.engine.precision import Precision
from rollserve.engine.runners.base import AdapterPacking
from rollserve.engine.runners.native import formats
from rollserve.engine.weights.tensor import Array


class RunnerAdapters(LoraLoader):
    def __init__(self, packing: AdapterPacking, options: EngineOptions, max_bytes: int) -> None:
        given = options.adapters
        assert given
        limits = AdapterLimits(given.max_in_batch or math.inf, given.max_resident or math.inf, max_bytes)
        super().__init__(AdapterRules(packing.layers, given.max_rank), limits)
        self._packing, self._precision = packing, options.precision

    def _pack(self, adapter: Adapter, lora: Lora) -> tuple[Any, int]:
        return self._packing.pack(lora, partial(_narrow, self._precision))


def load_own_adapter(packing: AdapterPacking, lora: Lora, options: EngineOptions) -> LoadedAdapter:
    return LoadedAdapter(0, *packing.pack(packing.layers.fit(lora), partial(_narrow, options.precision)))


def _narrow(precision: Precision, floats: Array) -> Array:
    """A step waits for an adapter's bytes, so a mode that is not exact halves them."""
    if precision.adapters != "auto":
        return formats.convert(floats, formats.BY_SETTING[precision.adapters].type)
    return formats.convert(floats, formats.Type.BFLOAT16) if precision.is_narrow and floats.itemsize > 2 else floats
