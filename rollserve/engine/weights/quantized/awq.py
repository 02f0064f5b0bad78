"""AWQ: codes and zero points are packed along the outputs, eight to a word and interleaved."""

import functools
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from rollserve.engine.weights.quantized.layer import (
    Layer,
    LayerReader,
    count,
    parse,
    unless_middle,
    unpack,
    with_zero_points,
)
from rollserve.engine.weights.tensor import Array, Codes, Factor, Quantized, RowReader, UnknownLayoutError

_NIBBLES = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # that hold a word's eight outputs
_AUTOAWQ_NAMES = {"w_bit": "bits", "q_group_size": "group_size"}


class _Config(msgspec.Struct):
    bits: int = 4
    group_size: int = 128  # -1 for one group
    version: str = "gemm"
    format: str = "gemm"  # transformers 5's name for the version


def reader(given: Mapping[str, Any]) -> LayerReader:
    config = parse({_AUTOAWQ_NAMES.get(key, key): value for key, value in given.items()}, _Config)
    if others := {config.version.lower(), config.format.lower()} - {"gemm"}:
        raise UnknownLayoutError(f"it is AWQ of version {min(others)}, and only gemm is read")
    if config.bits != 4:
        raise UnknownLayoutError(f"it is AWQ with {config.bits} bits, and only 4 are read")
    return functools.partial(_read, config)


def _read(config: _Config, layer: Layer) -> Quantized | None:
    if "qweight" not in layer:
        return None
    num_inputs, num_words = layer.matrix_shape("qweight")
    num_outputs, group = 8 * num_words, min(config.group_size, num_inputs) if config.group_size > 0 else num_inputs
    weight = layer.take("qweight", ["I32"])
    zero_points = layer.take("qzeros", ["I32"], (count(num_inputs, group), num_words))
    scales = layer.take_scales("scales", (count(num_inputs, group), num_outputs))

    def open_rows() -> RowReader:
        words, values = weight.read(), scales.read().T
        zeros = unless_middle(_outputs(zero_points.read(), slice(0, num_outputs)), 4)

        def read(rows: slice) -> Codes:
            scale = Factor(values[rows], group)
            return with_zero_points(_outputs(words, rows), 4, scale, None if zeros is None else zeros[rows])

        return read

    return layer.quantized("AWQ int4", (num_outputs, num_inputs), group, open_rows)


def _outputs(words: Array, rows: slice) -> NDArray[np.uint8]:
    """Turns [n, outputs / 8] into [these outputs, n]."""
    first = rows.start // 8
    word, place = np.divmod(np.arange(rows.start, rows.stop), 8)
    nibbles = unpack(words[:, first : count(rows.stop, 8)], 4)
    columns: NDArray[np.intp] = 8 * (word - first) + _NIBBLES[place]
    return np.ascontiguousarray(nibbles.T)[columns]
