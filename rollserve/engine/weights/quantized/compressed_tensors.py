"""compressed-tensors: integers packed along the inputs, whole int8, or FP8."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from rollserve.engine.weights.quantized.fp8 import read_float8
from rollserve.engine.weights.quantized.layer import (
    Layer,
    LayerReader,
    count,
    from_signed,
    parse,
    require_bits,
    unless_middle,
    unpack,
    with_zero_points,
)
from rollserve.engine.weights.quantized.scales import Block, BlockScales, Size, spellings
from rollserve.engine.weights.tensor import Codes, LayoutError, Quantized, RowReader, UnknownLayoutError

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


class _Scheme(msgspec.Struct):
    num_bits: int = 8
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[Size, Size] | None = None

    def block(self, shape: tuple[int, int]) -> Block:
        if self.block_structure:
            return self.block_structure
        if self.group_size and self.group_size > 0:
            return 1, self.group_size
        return (1, shape[1]) if self.strategy == "channel" or self.group_size else shape


class _Group(msgspec.Struct):
    weights: _Scheme | None = None
    format: str | None = None


class _Sparsity(msgspec.Struct):
    format: str = "dense"


class _Config(msgspec.Struct):
    format: str = "dense"
    config_groups: dict[str, _Group] = {}
    sparsity_config: _Sparsity = msgspec.field(default_factory=_Sparsity)
    transform_config: dict[str, Any] = {}


def reader(given: Mapping[str, Any]) -> LayerReader:
    config = parse(given, _Config)
    groups = config.config_groups.values()
    names = {each.format or config.format for each in groups if each.weights} - {*_FORMATS}
    if unknown := names | {config.sparsity_config.format} - {"dense"}:
        raise UnknownLayoutError(f"it is compressed-tensors in the format {min(unknown)}")
    if config.transform_config.get("config_groups"):
        raise UnknownLayoutError("it is compressed-tensors with a transform_config")
    schemes = [group.weights for group in groups if group.weights]
    require_bits(scheme.num_bits for scheme in schemes)
    return functools.partial(_read, schemes) if schemes else lambda _: None


def _read(schemes: list[_Scheme], layer: Layer) -> Quantized | None:
    """The tensors' shapes tell which of the schemes a layer has."""
    if "weight_scale" not in layer:
        return None
    is_packed = "weight_packed" in layer
    shape = _packed_shape(layer) if is_packed else layer.matrix_shape("weight")
    scales = BlockScales(layer, "weight_scale", shape, [scheme.block(shape) for scheme in schemes])
    if is_packed:
        shapes = {(shape[0], count(shape[1] * scheme.num_bits, 32)): scheme.num_bits for scheme in schemes}
        weight = layer.take("weight_packed", ["I32"], *shapes)
        bits = shapes[weight.shape[0], weight.shape[1]]
    elif layer["weight"].dtype.startswith("F8"):
        layer.drop("weight_zero_point")  # Floats are always symmetric.
        return read_float8(layer, scales)
    else:
        weight, bits = layer.take("weight", ["I8"]), 8
    read_zeros = _zero_points(layer, scales.grid, bits)
    read_order = layer.take_order("weight_g_idx", shape[1], scales.span)

    def open_rows() -> RowReader:
        stored, scale_of, zeros, order = weight.read(), scales.open(), read_zeros(), read_order()

        def read(rows: slice) -> Codes:
            codes = unpack(stored[rows], bits)[:, : shape[1]] if is_packed else from_signed(stored[rows])
            codes = codes if order is None else codes.take(order, axis=1)
            own_zeros = None if zeros is None else zeros[scales.indices(rows)]
            return with_zero_points(codes, bits, scale_of(rows), own_zeros, order)

        return read

    return layer.quantized(f"int{bits}", shape, scales.span, open_rows)


def _packed_shape(layer: Layer) -> tuple[int, int]:
    layer.matrix_shape("weight_packed")
    num_outputs, num_inputs = layer.read_now(layer.take("weight_shape", ["I64", "I32"], (2,))).tolist()
    if min(num_outputs, num_inputs) < 1:
        raise LayoutError(f"{layer.prefix}.weight_shape is [{num_outputs}, {num_inputs}]")
    return num_outputs, num_inputs


def _zero_points(layer: Layer, grid: tuple[int, int], bits: int) -> Callable[[], NDArray[np.uint8] | None]:
    """Like the weights, they are either packed as codes or stored as signed bytes."""
    if "weight_zero_point" not in layer:
        return lambda: None
    if layer["weight_zero_point"].dtype == "I32":
        words = layer.take("weight_zero_point", ["I32"], (count(grid[0] * bits, 32), grid[1]))
        return lambda: unless_middle(unpack(words.read().T, bits).T[: grid[0]], bits)
    signed = layer.take("weight_zero_point", ["I8"], *spellings(grid))
    return lambda: unless_middle(signed.read().reshape(grid).view(np.uint8) + (1 << bits - 1), bits)
