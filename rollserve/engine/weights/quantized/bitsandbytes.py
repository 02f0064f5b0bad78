"""bitsandbytes: 4-bit codes into a table of floats, in blocks of the flattened matrix; or int8 with a scale a row."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np

from rollserve.engine.weights.quantized.layer import Layer, LayerReader, count, from_signed
from rollserve.engine.weights.quantized.scales import Size
from rollserve.engine.weights.tensor import (
    FLOAT_TYPES,
    Codes,
    Factor,
    Floats,
    LayoutError,
    Quantized,
    RowReader,
    UnknownLayoutError,
    to_float32,
)


class _State(msgspec.Struct):
    blocksize: Size
    shape: tuple[Size, ...]
    nested_blocksize: Size | None = None
    nested_offset: float = 0


def reader(_: Mapping[str, Any]) -> LayerReader:
    """Each layer describes itself."""
    return lambda layer: (
        _read_int8(layer) if "SCB" in layer else _read_4bit(layer) if "weight.absmax" in layer else None
    )


def _read_int8(layer: Layer) -> Quantized:
    shape = layer.matrix_shape("weight")
    weight, maxima = layer.take("weight", ["I8"]), layer.take_scales("SCB", shape[:1])
    if "weight_format" in layer and layer.read_now(layer.take("weight_format", ["U8"])).any():
        raise UnknownLayoutError(f"{layer.prefix}.weight_format says that its weights are in a GPU's own tiles")

    def open_rows() -> RowReader:
        codes, scales = weight.read(), to_float32(maxima.read())[:, None] / 127
        return lambda rows: Codes(from_signed(codes[rows]), 8, Factor(scales[rows], shape[1]), zero=128)

    return layer.quantized("bitsandbytes int8", shape, shape[1], open_rows)


def _read_4bit(layer: Layer) -> Quantized:
    kind = "fp4" if "weight.quant_state.bitsandbytes__fp4" in layer else "nf4"
    stated = layer.take(f"weight.quant_state.bitsandbytes__{kind}", ["U8"])
    try:
        state = msgspec.json.decode(layer.read_now(stated).tobytes(), type=_State)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise LayoutError(f"{stated.name} cannot be read ({error})") from error
    if len(state.shape) != 2:
        raise UnknownLayoutError(f"{layer.prefix}.weight has the shape {list(state.shape)}, and is not a matrix")
    num_outputs, num_inputs = state.shape
    size, group = num_outputs * num_inputs, math.gcd(num_inputs, state.blocksize)
    # The bytes may be stored as floats, for the sake of sharded training.
    weight = layer.take("weight", ["U8", *FLOAT_TYPES], (count(size, 2) // layer["weight"].item_bytes, 1))
    levels = layer.take_scales("weight.quant_map", (16,))
    read_maxima = _block_maxima(layer, state, count(size, state.blocksize))

    def open_rows() -> RowReader:
        data, table, maxima = weight.read().reshape(-1).view(np.uint8), to_float32(levels.read()), read_maxima()

        def read(rows: slice) -> Codes:
            start, stop = rows.start * num_inputs, rows.stop * num_inputs
            wide = data[start // 2 : count(stop, 2)].astype(np.uint16)
            codes = ((wide >> 4 | wide << 8) & 0x0F0F).view(np.uint8)[start % 2 :][: stop - start]  # high nibble first
            scales = maxima[np.arange(start, stop, group) // state.blocksize].reshape(-1, num_inputs // group)
            return Codes(codes.reshape(-1, num_inputs), 4, Factor(scales, group), table=table)

        return read

    return layer.quantized(f"bitsandbytes {kind}", (num_outputs, num_inputs), group, open_rows)


def _block_maxima(layer: Layer, state: _State, num_blocks: int) -> Callable[[], Floats]:
    """With double quantization they are codes into a table themselves."""
    if (span := state.nested_blocksize) is None:
        maxima = layer.take_scales("weight.absmax", (num_blocks,))
        return lambda: to_float32(maxima.read())
    codes = layer.take("weight.absmax", ["U8"], (num_blocks,))
    table = layer.take_scales("weight.nested_quant_map", (256,))
    scales = layer.take_scales("weight.nested_absmax", (count(num_blocks, span),))
    return lambda: (
        to_float32(table.read())[codes.read()] * to_float32(scales.read())[np.arange(num_blocks) // span]
        + np.float32(state.nested_offset)
    )
