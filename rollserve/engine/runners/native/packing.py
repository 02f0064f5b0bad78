"""Lays weight matrices out as the kernels read them; csrc/matrix.h describes the layouts."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from rollserve.engine.runners.memory import Arena
from rollserve.engine.runners.native import formats
from rollserve.engine.runners.native.arithmetic import Arithmetic
from rollserve.engine.runners.native.formats import Array, Type, WeightFormat

STRIP = 64
GROUP = 32

_SLAB_WEIGHTS = 1 << 18  # Packing a slab at a time keeps the working copies in the processor's cache.


class Linear(NamedTuple):
    """A layer as the checkpoint has it."""

    weight: Array  # [outputs, inputs]
    bias: NDArray[np.float32] | None = None


@dataclass(frozen=True)
class Factor:
    values: Array
    shift: int
    multipliers: NDArray[np.int8] | None = None
    multiplier_shift: int = 30

    @property
    def type(self) -> Type:
        return Type.of(self.values)


@dataclass(frozen=True)
class Matrix:
    """csrc/binding.c reads these fields by name."""

    format: WeightFormat
    num_outputs: int
    num_inputs: int
    strips: NDArray[np.uint8]
    activations: Type = Type.FLOAT32
    bias: NDArray[np.float32] | None = None
    scale: Factor | None = None
    offset: Factor | None = None


class Packer:
    def __init__(self, arithmetic: Arithmetic, num_threads: int) -> None:
        self._arithmetic = arithmetic
        self._threads = ThreadPoolExecutor(num_threads)
        # The kernels fetch past a matrix's end, so the next matrix's weights and scales should follow its own.
        self._strips, self._factors = Arena(), Arena()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown()

    def pack(self, *parts: Linear, is_vocabulary: bool = False) -> Matrix:
        """Two parts are a gate and what it multiplies. Each strip then holds half a strip of either."""
        (part_rows, num_inputs), run = parts[0].weight.shape, STRIP // len(parts)
        num_strips, width = -(-part_rows // run), _round_up(num_inputs, 2 * GROUP)
        stored = {Type.of(part.weight) for part in parts}
        source = stored.pop() if len(stored) == 1 else Type.FLOAT32
        weight_format = self._arithmetic.format_for(source, is_vocabulary=is_vocabulary)
        is_coded = weight_format.type == Type.INTEGER
        biases = [part.bias[:, None] for part in parts if part.bias is not None]
        matrix = Matrix(
            weight_format,
            part_rows if len(parts) == 1 else num_strips * STRIP,
            num_inputs,
            self._strips.take(num_strips * STRIP * width * weight_format.bits // 8).reshape(num_strips, -1),
            self._arithmetic.activations,
            _interleave(biases, 1) if biases else None,
            self._group_scales(num_strips * STRIP * width) if is_coded else None,
        )
        slab_strips = max(1, _SLAB_WEIGHTS // (STRIP * width))

        def pack_slab(first: int) -> None:
            rows = (part.weight[first * run : (first + slab_strips) * run] for part in parts)
            slab = _interleave(
                [formats.convert(each, source if is_coded else weight_format.type) for each in rows], width
            )
            if is_coded:
                self._quantize(slab, matrix, first)
            else:
                _write_strips(slab, matrix.strips[first : first + slab_strips])

        list(self._threads.map(pack_slab, range(0, num_strips, slab_strips)))
        return matrix

    def _group_scales(self, num_weights: int) -> Factor:
        return Factor(self._factors.take(2 * num_weights // GROUP).view(np.uint16), GROUP.bit_length() - 1)

    def _quantize(self, slab: Array, target: Matrix, first_strip: int) -> None:
        from rollserve.engine.runners.native import _kernels  # It may not have been built.

        floats = Matrix(formats.BY_TYPE[Type.of(slab)], len(slab), slab.shape[1], np.empty(slab.nbytes, np.uint8))
        _write_strips(slab, floats.strips)
        _kernels.quantize(floats, target, first_strip, self._arithmetic.instruction_set)


def _interleave(parts: list[Array], width: int) -> Array:
    """Interleaves the parts' rows, and pads them with zeros to whole strips of this width."""
    run = STRIP // len(parts)
    padded = [_pad(part, _round_up(len(part), run), width).reshape(-1, run, width) for part in parts]
    return (np.concatenate(padded, axis=1) if len(parts) > 1 else padded[0]).reshape(-1, width)


def _write_strips(rows: Array, target: NDArray[np.uint8]) -> None:
    """[outputs, n] becomes [strip][n][output], where a pair of bfloat16 counts as one element."""
    lanes = rows.view(np.uint32) if rows.dtype == np.uint16 else rows
    transposed = lanes.reshape(-1, STRIP, lanes.shape[1]).transpose(0, 2, 1)
    target.view(lanes.dtype).reshape(transposed.shape)[:] = transposed


def _pad(rows: Array, length: int, width: int) -> Array:
    if rows.shape == (length, width):
        return rows
    return np.pad(rows, ((0, length - len(rows)), (0, width - rows.shape[1])))


def _round_up(number: int, multiple: int) -> int:
    return number + -number % multiple
