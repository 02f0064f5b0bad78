"""FP8: one float8_e4m3fn for each weight, with a scale for the tensor, for each output, or for each block."""

import functools
from collections.abc import Mapping
from typing import Any

import msgspec

from rollserve.engine.weights.quantized.layer import Layer, LayerReader, parse
from rollserve.engine.weights.quantized.scales import BlockScales, Size
from rollserve.engine.weights.tensor import (
    FLOAT8,
    Codes,
    LayoutError,
    Quantized,
    RowReader,
    UnknownLayoutError,
)


class _Config(msgspec.Struct):
    weight_block_size: tuple[Size, Size] | None = None


def reader(given: Mapping[str, Any]) -> LayerReader:
    return functools.partial(_read, parse(given, _Config))


def _read(config: _Config, layer: Layer) -> Quantized | None:
    if "weight" not in layer or not layer["weight"].dtype.startswith("F8"):
        return None
    shape = layer.matrix_shape("weight")
    blocks = [config.weight_block_size] if config.weight_block_size else [shape, (1, shape[1])]
    # Despite its name, weight_scale_inv multiplies too.
    suffix = "weight_scale_inv" if "weight_scale_inv" in layer else "weight_scale"
    return read_float8(layer, BlockScales(layer, suffix, shape, blocks))


def read_float8(layer: Layer, scales: BlockScales) -> Quantized:
    shape = layer.matrix_shape("weight")
    if (dtype := layer["weight"].dtype) != "F8_E4M3":
        raise UnknownLayoutError(f"{layer.prefix}.weight is {dtype}, and only F8_E4M3 is read")
    weight = layer.take("weight", [dtype])

    def open_rows() -> RowReader:
        codes, scale_of = weight.read(), scales.open()

        def read(rows: slice) -> Codes:
            if (codes[rows] | 0x80).max() == 0xFF:
                raise LayoutError(f"{weight.name} has weights that are not numbers")
            return Codes(codes[rows], 8, scale_of(rows), table=FLOAT8)

        return read

    return layer.quantized("FP8", shape, scales.span, open_rows)
