"""GPTQ: codes are packed along the inputs, and zero points along the outputs. Any input may belong to any group."""

import functools
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from rollserve.engine.weights.quantized.layer import (
    Layer,
    LayerReader,
    count,
    parse,
    require_bits,
    unless_middle,
    unpack,
    with_zero_points,
)
from rollserve.engine.weights.tensor import Codes, Factor, Quantized, RowReader, UnknownLayoutError


class _Override(msgspec.Struct):
    bits: int | None = None
    group_size: int | None = None


class _Config(msgspec.Struct):
    bits: int
    group_size: int = 128  # -1 for one group
    checkpoint_format: str = ""
    format: str = "gptq"
    pack_dtype: str = "int32"
    dynamic: dict[str, _Override | bool] = {}  # by a pattern of layers

    @property
    def layout(self) -> str:
        return (self.checkpoint_format or self.format).lower()

    @property
    def schemes(self) -> list[tuple[int, int]]:
        """The bits and the group size that a layer may have. Its tensors' shapes tell which it does have."""
        overrides = (each for each in self.dynamic.values() if isinstance(each, _Override))
        return [(each.bits or self.bits, each.group_size or self.group_size) for each in (_Override(), *overrides)]


def reader(given: Mapping[str, Any]) -> LayerReader:
    config = parse(given, _Config)
    if config.layout not in ("gptq", "gptq_v2") or config.pack_dtype != "int32":
        raise UnknownLayoutError(f"it is GPTQ in the format {config.layout}, packed in {config.pack_dtype}")
    require_bits(bits for bits, _ in config.schemes)
    return functools.partial(_read, config)


def _read(config: _Config, layer: Layer) -> Quantized | None:
    if "qweight" not in layer:
        return None
    num_words, num_outputs = layer.matrix_shape("qweight")

    def sizes(bits: int, group_size: int) -> tuple[int, int, int, tuple[int, int]]:
        num_inputs = num_words * 32 // bits
        group = min(group_size, num_inputs) if group_size > 0 else num_inputs
        return bits, num_inputs, group, (count(num_inputs, group), count(num_outputs * bits, 32))

    options = [sizes(*scheme) for scheme in config.schemes]
    bits, num_inputs, group, shape = next((each for each in options if each[-1] == layer["qzeros"].shape), options[0])
    weight, zero_points = layer.take("qweight", ["I32"]), layer.take("qzeros", ["I32"], shape)
    scales = layer.take_scales("scales", (shape[0], num_outputs))
    read_order = layer.take_order("g_idx", num_inputs, group)
    # The first format stores each zero point less one. As in GPTQModel, a borrow may have crossed into the next field.
    ones = np.uint32(0 if config.layout == "gptq_v2" else 0x11111111 if bits == 4 else 0x01010101)

    def open_rows() -> RowReader:
        words, values, order = weight.read().T, scales.read().T, read_order()
        zeros = unless_middle(unpack(zero_points.read().view(np.uint32) + ones, bits).T[:num_outputs], bits)

        def read(rows: slice) -> Codes:
            codes = unpack(words[rows], bits)
            codes = codes if order is None else codes.take(order, axis=1)
            scale = Factor(values[rows], group)
            return with_zero_points(codes, bits, scale, None if zeros is None else zeros[rows], order)

        return read

    return layer.quantized(f"GPTQ int{bits}", (num_outputs, num_inputs), group, open_rows)
