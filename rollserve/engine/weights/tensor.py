"""The one description of a tensor that every format's reader yields, and that every runner takes."""

import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]  # An array of uint16 holds the bits of bfloat16 numbers.
Floats = NDArray[np.float32]

FLOAT_TYPES = ("F32", "F16", "BF16")


def to_float32(floats: Array) -> Floats:
    if floats.dtype == np.uint16:
        return (floats.astype(np.uint32) << np.uint32(16)).view(np.float32)
    return floats.astype(np.float32)


def width_of(dtype: str) -> int:
    """In bytes. The first number in a dtype's name is its bits."""
    bits = re.search(r"\d+", dtype)
    return max(1, int(bits[0]) // 8) if bits else 1


def _float8_table() -> Floats:
    exponent, mantissa = np.divmod(np.arange(128), 8)
    magnitudes = np.ldexp(mantissa + 8.0 * (exponent > 0), np.maximum(exponent, 1) - 10)
    magnitudes[-1] = np.nan
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)


FLOAT8 = _float8_table()  # the value of each byte, as float8_e4m3fn


@dataclass(frozen=True)
class Factor:
    """A number for each output and each span of inputs. It is a float, times an integer if there are multipliers."""

    values: Array  # [outputs, spans]
    span: int
    multipliers: NDArray[np.int8] | None = None  # [outputs, spans of their own]
    multiplier_span: int = 0

    def spread(self, num_inputs: int) -> Floats:
        values = to_float32(self.values).repeat(self.span, axis=1)[:, :num_inputs]
        if self.multipliers is not None:
            values *= self.multipliers.repeat(self.multiplier_span, axis=1)[:, :num_inputs]
        return values


@dataclass(frozen=True)
class Codes:
    """Some rows of a quantized matrix. A weight is level * scale - offset."""

    codes: NDArray[np.uint8]  # [outputs, inputs]
    bits: int
    scale: Factor
    offset: Factor | None = None
    zero: int = 0  # Without a table, a code's level is the code minus this.
    table: Floats | None = None  # the level of each code
    order: NDArray[np.int32] | None = None  # which of the model's inputs each column is

    def widen(self) -> Floats:
        num_inputs = self.codes.shape[1]
        weights = self.codes - np.float32(self.zero) if self.table is None else self.table[self.codes]
        weights *= self.scale.spread(num_inputs)
        if self.offset:
            weights -= self.offset.spread(num_inputs)
        return weights if self.order is None else weights[:, np.argsort(self.order)]


RowReader = Callable[[slice], Array | Codes]


@dataclass(frozen=True)
class Plain:
    """A tensor as it is stored. Each read maps the file anew, so its pages do not pile up beside a runner's copy."""

    name: str  # in the file
    dtype: str  # as the file's format names it
    shape: tuple[int, ...]
    read: Callable[[], Array]

    @property
    def item_bytes(self) -> int:
        return width_of(self.dtype)

    def open(self) -> RowReader:
        return self.read().__getitem__


@dataclass(frozen=True)
class Quantized:
    """A matrix of [outputs, inputs] that is read a few rows at a time."""

    name: str  # in the file
    dtype: str  # for people, such as "AWQ int4" or "Q4_K"
    shape: tuple[int, int]
    num_bytes: int
    group: int  # Scales change only at multiples of this many inputs. It is 1 if the reader yields floats.
    open: Callable[[], RowReader]
    check: Callable[[], None]  # reads the scales, and raises LayoutError if they are not sound

    def read(self) -> Floats:
        read, (num_outputs, num_inputs) = self.open(), self.shape
        weights, step = np.empty(self.shape, np.float32), math.ceil((1 << 18) / num_inputs)
        for first in range(0, num_outputs, step):
            rows = slice(first, min(first + step, num_outputs))
            weights[rows] = as_floats(read(rows))
        return weights


Tensor = Plain | Quantized


def as_floats(rows: Array | Codes) -> Array:
    return rows.widen() if isinstance(rows, Codes) else rows


def rows_of(tensor: Tensor, start: int, stop: int) -> Tensor:
    """One of the matrices that a checkpoint stores on top of each other."""
    if isinstance(tensor, Plain):
        return replace(tensor, shape=(stop - start, *tensor.shape[1:]), read=lambda: tensor.read()[start:stop])

    def shifted(read: RowReader, rows: slice) -> Array | Codes:
        return read(slice(start + rows.start, start + rows.stop))

    return replace(
        tensor, shape=(stop - start, tensor.shape[1]), open=lambda: functools.partial(shifted, tensor.open())
    )


class LayoutError(Exception):
    """A checkpoint's tensors are not what its format says. The message names the tensor."""


class UnknownLayoutError(LayoutError):
    """The checkpoint may be sound, but we have no reader for it."""


def require_finite(name: str, scales: Array) -> None:
    if not np.isfinite(to_float32(scales)).all():
        raise LayoutError(f"{name} has scales that are not finite")
