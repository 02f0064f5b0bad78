"""Lays weight matrices out as the kernels read them; csrc/matrix.h describes the layouts."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rollserve.engine.runners.memory import Arena
from rollserve.engine.runners.native import formats
from rollserve.engine.runners.native.arithmetic import Arithmetic, Role
from rollserve.engine.runners.native.formats import GROUP, STRIP, Type, WeightFormat
from rollserve.engine.runners.native.linear import Linear, Source
from rollserve.engine.runners.native.shared_weights import Region
from rollserve.engine.weights import tensor
from rollserve.engine.weights.tensor import Array, Codes, Floats

_SLAB_WEIGHTS = 1 << 18  # Packing a slab at a time keeps the working copies in the processor's cache.
_WHOLE_ROW = 30  # as a shift


@dataclass(frozen=True)
class Factor:
    values: Array  # [strip, span, output]
    shift: int
    multipliers: NDArray[np.int8] | None = None
    multiplier_shift: int = _WHOLE_ROW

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
    bias: Floats | None = None
    scale: Factor | None = None
    offset: Factor | None = None
    order: NDArray[np.int32] | None = None
    sources: tuple[Source, ...] = ()
    is_gate: bool = False

    @property
    def width(self) -> int:
        return round_up(self.num_inputs, 2 * GROUP)


class Packer:
    def __init__(
        self, arithmetic: Arithmetic, num_threads: int, region: Region | None = None, reservation: int = 256 << 20
    ) -> None:
        self._arithmetic, self._region = arithmetic, region or Region()
        self._threads = ThreadPoolExecutor(num_threads)
        # The kernels fetch past a matrix's end, so the next matrix's weights and scales should follow its own.
        self._strips, self._factors = (Arena(reservation, self._region.reserve) for _ in range(2))
        self._order = np.empty(0, np.int32)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown()

    def pack(self, *parts: Linear, role: Role = Role.LAYER) -> Matrix:
        """Two parts, of one layout, are a gate and what it multiplies. Each strip then holds half a strip of either."""
        (part_rows, num_inputs), run, sample = parts[0].shape, STRIP // len(parts), parts[0].sample
        num_strips, width = -(-part_rows // run), round_up(num_inputs, 2 * GROUP)
        weight_format, activations = self._arithmetic.format_for(parts[0], role)
        biases = [part.bias[:, None] for part in parts if part.bias is not None]
        matrix = Matrix(
            weight_format,
            len(parts) * round_up(part_rows, STRIP // 2) if role == Role.GATE else part_rows,
            num_inputs,
            self._strips.take(num_strips * STRIP * width * weight_format.bits // 8).reshape(num_strips, -1),
            activations,
            interleave(biases, 1) if biases else None,
            sources=tuple(part.source for part in parts),
            is_gate=role == Role.GATE,
        )
        write: Callable[..., None] = _write_floats
        if isinstance(sample, Codes):
            matrix, write = self._with_factors(matrix, sample), _write_codes
        elif weight_format.type == Type.INTEGER:
            scale = Factor(self._take(matrix, 5, np.uint16), 5)
            matrix, write = replace(matrix, scale=scale), self._quantize
        slab_strips = max(1, _SLAB_WEIGHTS // (STRIP * width))

        def pack_slab(first: int) -> None:
            rows = slice(first * run, min((first + slab_strips) * run, part_rows))
            write([part.read(rows) for part in parts], matrix, slice(first, first + slab_strips))

        self._fill(pack_slab, range(0, num_strips, slab_strips))
        return matrix

    def table(self, source: tensor.Tensor) -> Array:
        """Keeps a table of embeddings row by row. It is never narrowed, since a step reads little of it."""
        read, (num_rows, size) = source.open(), source.shape
        dtype = tensor.as_floats(read(slice(0, 1))).dtype
        table = self._strips.take(num_rows * size * dtype.itemsize).view(dtype).reshape(num_rows, size)
        slab_rows = max(1, _SLAB_WEIGHTS // size)

        def copy_slab(first: int) -> None:
            rows = slice(first, min(first + slab_rows, num_rows))
            table[rows] = tensor.as_floats(read(rows))

        self._fill(copy_slab, range(0, num_rows, slab_rows))
        return table

    def _fill(self, write_slab: Callable[[int], None], starts: range) -> None:
        if not self._region.is_full:
            list(self._threads.map(write_slab, starts))

    def _with_factors(self, matrix: Matrix, sample: Codes) -> Matrix:
        def allocate(source: tensor.Factor, values: Array | None = None) -> Factor:
            shift = _shift_for(source.span, matrix)
            values = self._take(matrix, shift, source.values.dtype) if values is None else values
            if source.multipliers is None:
                return Factor(values, shift)
            multiplier_shift = _shift_for(source.multiplier_span, matrix)
            return Factor(values, shift, self._take(matrix, multiplier_shift, np.int8), multiplier_shift)

        scale, offset = allocate(_scale_of(sample, matrix)), None
        if sample.offset:  # Zero points multiply the scales themselves.
            offset = allocate(sample.offset, scale.values if sample.offset.values is sample.scale.values else None)
        order = None if sample.order is None else self._shared_order(sample.order, matrix.width)
        return replace(matrix, scale=scale, offset=offset, order=order)

    def _take(self, matrix: Matrix, shift: int, dtype: DTypeLike) -> Array:
        shape = len(matrix.strips), (matrix.width - 1 >> shift) + 1, STRIP
        return self._factors.take(math.prod(shape) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)

    def _shared_order(self, order: NDArray[np.int32], width: int) -> NDArray[np.int32]:
        """Neighbours with the very same array share the work of reordering their input."""
        padded = np.concatenate([order, np.arange(len(order), width, dtype=np.int32)])
        if not np.array_equal(padded, self._order):
            self._order = padded
        return self._order

    def _quantize(self, parts: list[Array], target: Matrix, strips: slice) -> None:
        from rollserve.engine.runners.native import _kernels  # It may not have been built.

        slab = interleave(parts, target.width)
        floats = Matrix(formats.BY_TYPE[Type.of(slab)], len(slab), slab.shape[1], np.empty(slab.nbytes, np.uint8))
        _transpose(_as_lanes(slab), floats.strips)
        _kernels.quantize(floats, target, strips.start, self._arithmetic.instruction_set)


def _write_floats(parts: list[Array], matrix: Matrix, strips: slice) -> None:
    slab = interleave([formats.convert(part, matrix.format.type) for part in parts], matrix.width)
    _transpose(_as_lanes(slab), matrix.strips[strips])


def _write_codes(parts: list[Codes], matrix: Matrix, strips: slice) -> None:
    codes = np.ascontiguousarray(interleave([part.codes for part in parts], matrix.width))
    _transpose(codes if matrix.format.type == Type.FLOAT8 else _as_slices(codes, parts[0].bits), matrix.strips[strips])

    def write(rows: list[Array], span: int, target: Array, shift: int) -> None:
        repeats = max(1, span >> shift)
        spread = [each.repeat(repeats, axis=1)[:, : target.shape[1]] if repeats > 1 else each for each in rows]
        _transpose(interleave(spread, target.shape[1]), target[strips])

    scales, offsets = [_scale_of(part, matrix) for part in parts], [part.offset for part in parts if part.offset]
    for sources, factor in ((scales, matrix.scale), (offsets, matrix.offset)):
        if factor:
            write([each.values for each in sources], sources[0].span, factor.values, factor.shift)
        if factor and factor.multipliers is not None:
            rows = [each.multipliers for each in sources if each.multipliers is not None]
            write(rows, sources[0].multiplier_span, factor.multipliers, factor.multiplier_shift)


def _scale_of(codes: Codes, matrix: Matrix) -> tensor.Factor:
    if matrix.format.level_unit == 1:
        return codes.scale
    return replace(codes.scale, values=tensor.to_float32(codes.scale.values) * np.float32(matrix.format.level_unit))


def _shift_for(span: int, matrix: Matrix) -> int:
    """The kernels' spans are powers of two, so the factors of another span are stored several times."""
    return _WHOLE_ROW if span >= matrix.num_inputs else (span & -span).bit_length() - 1


def _as_slices(codes: NDArray[np.uint8], bits: int) -> NDArray[np.uint32]:
    """Each output's lane of each slice: [outputs, groups * bits]."""
    if bits == 8:
        return codes.view(np.uint32)
    pairs = codes.view(np.uint64)  # of quads
    low = pairs & 0x0F0F0F0F0F0F0F0F if bits > 4 else pairs
    slices = (low | low >> 28).astype(np.uint32)
    if bits == 4:
        return slices
    step, high = bits - 4, pairs >> 4 & 0x0F0F0F0F0F0F0F0F
    while 2 * step < 8:  # Each round joins neighbours, until a byte is full.
        high, step = (high | high >> 32 - step).astype(np.uint32).view(np.uint64), 2 * step
    rest = (high | high >> 32 - step).astype(np.uint32)
    by_group = [each.reshape(len(codes), codes.shape[1] // GROUP, -1) for each in (slices, rest)]
    return np.concatenate(by_group, axis=2).reshape(len(codes), -1)


def _as_lanes(floats: Array) -> Array:
    """A pair of bfloat16 counts as one element."""
    return np.ascontiguousarray(floats).view(np.uint32) if floats.dtype == np.uint16 else floats


def _transpose(rows: Array, target: Array) -> None:
    """[outputs, n] becomes [strip][n][output]."""
    transposed = rows.reshape(-1, STRIP, rows.shape[1]).transpose(0, 2, 1)
    target.view(rows.dtype).reshape(transposed.shape)[:] = transposed


def interleave(parts: list[Array], width: int) -> Array:
    """Interleaves the parts' rows, and pads them with zeros to whole strips of this width."""
    run = STRIP // len(parts)
    padded = [_pad(part, round_up(len(part), run), width).reshape(-1, run, width) for part in parts]
    return (np.concatenate(padded, axis=1) if len(parts) > 1 else padded[0]).reshape(-1, width)


def _pad(rows: Array, length: int, width: int) -> Array:
    if rows.shape == (length, width):
        return rows
    return np.pad(rows, ((0, length - len(rows)), (0, width - rows.shape[1])))


def round_up(number: int, multiple: int) -> int:
    return number + -number % multiple
