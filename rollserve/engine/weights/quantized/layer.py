"""What the readers share: a layer's stored tensors, and the unpacking of integers."""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from rollserve.engine.weights.tensor import (
    FLOAT_TYPES,
    Array,
    Codes,
    Factor,
    LayoutError,
    Plain,
    Quantized,
    RowReader,
    UnknownLayoutError,
    require_finite,
)

T = TypeVar("T")


class NotFetchedError(Exception):
    """A layer's shape is among the file's numbers, and only its header is known so far."""


class Layer:
    """Takes the tensors of one linear layer out of `stored`, and checks their types and shapes."""

    def __init__(self, prefix: str, stored: dict[str, Plain], *, has_values: bool) -> None:
        self.prefix, self._stored, self._has_values = prefix, stored, has_values
        self._taken: list[Plain] = []
        self._checks: list[Callable[[], object]] = []

    def __contains__(self, suffix: str) -> bool:
        return f"{self.prefix}.{suffix}" in self._stored

    def __getitem__(self, suffix: str) -> Plain:
        if suffix not in self:
            raise LayoutError(f"there is no {self.prefix}.{suffix}")
        return self._stored[f"{self.prefix}.{suffix}"]

    def matrix_shape(self, suffix: str) -> tuple[int, int]:
        tensor = self[suffix]
        if len(tensor.shape) != 2 or 0 in tensor.shape:
            raise misfit(tensor, f"has the shape {list(tensor.shape)}, and is not a matrix")
        return tensor.shape[0], tensor.shape[1]

    def take(self, suffix: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> Plain:
        """The tensor must have one of `shapes`, if any are given."""
        tensor = self[suffix]
        if tensor.dtype not in dtypes or (shapes and tensor.shape not in shapes):
            expected = " or ".join(dtypes) + (f" of shape {list(shapes[0])}" if shapes else "")
            raise LayoutError(
                f"{tensor.name} is {tensor.dtype} of shape {list(tensor.shape)}, and quantization_config implies "
                f"{expected}"
            )
        self._taken.append(self._stored.pop(tensor.name))
        return tensor

    def take_scales(self, suffix: str, *shapes: tuple[int, ...]) -> Plain:
        scales = self.take(suffix, FLOAT_TYPES, *shapes)
        self.add_check(lambda: require_finite(scales.name, scales.read()))
        return scales

    def take_order(self, suffix: str, num_inputs: int, group: int) -> Callable[[], NDArray[np.int32] | None]:
        """The tensor, if there is one, has each input's group. The function gives the order that sorts them."""
        if suffix not in self:
            return lambda: None
        read = functools.partial(_group_order, self.take(suffix, ["I32", "I64"], (num_inputs,)), group)
        self.add_check(read)
        return read

    def add_check(self, check: Callable[[], object]) -> None:
        """For values, which are read only once the files are there."""
        self._checks.append(check)

    def read_now(self, tensor: Plain) -> Array:
        if not self._has_values:
            raise NotFetchedError
        return tensor.read()

    def drop(self, suffix: str) -> None:
        self._stored.pop(f"{self.prefix}.{suffix}", None)

    def quantized(self, dtype: str, shape: tuple[int, int], group: int, opener: Callable[[], RowReader]) -> Quantized:
        """The matrix that the tensors taken so far stand for."""

        def check() -> None:
            for each in self._checks:
                each()

        num_bytes = sum(math.prod(tensor.shape) * tensor.item_bytes for tensor in self._taken)
        return Quantized(self.prefix, dtype, shape, num_bytes, group, opener, check)


LayerReader = Callable[[Layer], Quantized | None]  # It gives None for a layer that is not quantized.


def misfit(tensor: Plain, problem: str) -> LayoutError:
    """Some models stack their experts' matrices in one tensor, which transformers may know how to read."""
    is_stacked = len(tensor.shape) == 3 and ".experts." in tensor.name
    return (UnknownLayoutError if is_stacked else LayoutError)(f"{tensor.name} {problem}")


def parse(config: Mapping[str, Any], shape: type[T]) -> T:
    try:
        return msgspec.convert({key: value for key, value in config.items() if value is not None}, shape, strict=False)
    except msgspec.ValidationError as error:
        raise UnknownLayoutError(f"its quantization_config has a value that we do not know ({error})") from error


def require_bits(bits: Iterable[int]) -> None:
    if others := set(bits) - {4, 8}:
        kind = UnknownLayoutError if others <= set(range(1, 17)) else LayoutError
        raise kind(f"its quantization_config says {min(others)} bits, and only 4 and 8 are read")


def count(size: int, part: int) -> int:
    """How many parts cover this size."""
    return -(-size // part)


def unpack(words: Array, bits: int) -> NDArray[np.uint8]:
    """The fields of 4 or 8 bits in each word along the last axis, from its lowest bits."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return data
    wide = data.astype(np.uint16)
    return ((wide | wide << 4) & 0x0F0F).view(np.uint8)


def from_signed(levels: Array) -> NDArray[np.uint8]:
    """The codes of int8 levels."""
    return np.bitwise_xor(levels.view(np.uint8), np.uint8(128))


def with_zero_points(
    codes: NDArray[np.uint8], bits: int, scale: Factor, zeros: NDArray[np.uint8] | None, order: Array | None = None
) -> Codes:
    """Each weight is (code - zero point) * scale. Without `zeros`, every zero point is the middle code."""
    middle = 1 << bits - 1
    offset = None if zeros is None else Factor(scale.values, scale.span, (zeros - middle).view(np.int8), scale.span)
    return Codes(codes, bits, scale, offset, zero=middle, order=order)


def unless_middle(zeros: NDArray[np.uint8], bits: int) -> NDArray[np.uint8] | None:
    """A symmetric layer needs no offsets, and is faster without them."""
    return None if (zeros == 1 << bits - 1).all() else zeros


def _group_order(groups: Plain, size: int) -> NDArray[np.int32] | None:
    indices, regular = groups.read(), np.arange(groups.shape[0]) // size
    if np.array_equal(indices, regular) or (indices == -1).all():  # compressed-tensors leaves an unused one at -1.
        return None
    order = np.argsort(indices, kind="stable").astype(np.int32)
    if not np.array_equal(indices[order], regular):
        raise LayoutError(f"{groups.name} does not put {size} inputs in each group")
    return order
