"""What loading an adapter has in common on every engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollserve.config.adapters import Adapter, stamp_of
from rollserve.engine.adapters.layers import BaseLayers
from rollserve.engine.adapters.lora import Lora, read_lora
from rollserve.engine.adapters.update import check_values
from rollserve.engine.interface import AdapterLimits, LoadedAdapter
from rollserve.errors import AdapterError


@dataclass(frozen=True)
class AdapterRules:
    """Which adapters a model takes. This is known before its weights are loaded."""

    base: BaseLayers
    max_rank: int | None = None
    check_more: Callable[[Lora], None] = lambda _: None

    def open(self, folder: Path) -> Lora:
        """Raises AdapterError for everything that is wrong, apart from the values of the weights."""
        lora = self.base.fit(read_lora(folder))
        if self.max_rank and lora.rank > self.max_rank:
            raise AdapterError(f"It has the rank {lora.rank}, and option.max_lora_rank is {self.max_rank}. Raise that.")
        self.check_more(lora)
        return lora


class LoraLoader(ABC):
    """An AdapterLoader for PEFT's files."""

    def __init__(self, rules: AdapterRules, limits: AdapterLimits) -> None:
        self.rules, self.limits = rules, limits

    def check(self, adapter: Adapter) -> None:
        check_values(self.rules.open(Path(adapter.folder)))

    def load(self, adapter: Adapter) -> LoadedAdapter:
        """An id stands for one set of weights, so files that have changed since registration are refused."""
        _require_unchanged(adapter)
        lora = self.rules.open(Path(adapter.folder))
        weights, num_bytes = self._pack(adapter, lora)
        _require_unchanged(adapter)
        return LoadedAdapter(adapter.id, weights, num_bytes, lora.is_for_text_only)

    def install(self, loaded: LoadedAdapter) -> None:  # noqa: B027
        """Most engines need nothing beyond the request's own reference."""

    def remove(self, loaded: LoadedAdapter) -> None:  # noqa: B027
        """Its memory is freed with the last reference."""

    @abstractmethod
    def _pack(self, adapter: Adapter, lora: Lora) -> tuple[Any, int]:
        """Returns the adapter in the engine's own form, and its size in bytes."""


def _require_unchanged(adapter: Adapter) -> None:
    if stamp_of(Path(adapter.folder)) != adapter.stamp:
        raise AdapterError("Its files have changed or gone since it was registered. Register it again.")
