"""The table of weight formats. csrc/matrix.h describes their layouts, and every instruction set computes them all."""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]  # An array of uint16 holds the bits of bfloat16 numbers.

_LEVEL_BIAS = 128


class Type(IntEnum):
    """csrc/numbers.h has the same list."""

    FLOAT32 = 0
    FLOAT16 = 1
    BFLOAT16 = 2
    INTEGER = 3

    @staticmethod
    def of(floats: Array) -> "Type":
        return {"float32": Type.FLOAT32, "float16": Type.FLOAT16, "uint16": Type.BFLOAT16}[floats.dtype.name]


@dataclass(frozen=True)
class WeightFormat:
    """Floats, or codes that stand for integer levels. A matrix of codes also has scales, and may have offsets."""

    name: str
    type: Type
    bits: int
    levels: tuple[int, ...] = ()  # for 4 bits, the level of each code; a wider code is its level plus 2^(bits - 1)
    octet_limit: float = math.inf  # Quantizing keeps any octet of levels this short; see QuantizedGroup in kernels.h.

    @property
    def biased_levels(self) -> bytes:
        return bytes(level + _LEVEL_BIAS for level in self.levels)

    @property
    def longest_octet(self) -> float:
        largest = max(map(abs, self.levels), default=1 << self.bits - 1)
        return min(self.octet_limit, largest * math.sqrt(8))


# A group's weight of the largest magnitude gets the first level. The others are the best for normally distributed
# weights, as Lloyd's algorithm finds them, and so lie closer together near zero.
_NORMAL_LEVELS = (-72, -59, -46, -36, -28, -20, -13, -6, 0, 7, 13, 20, 28, 37, 47, 60)

FLOAT32 = WeightFormat("float32", Type.FLOAT32, 32)
FLOAT16 = WeightFormat("float16", Type.FLOAT16, 16)
BFLOAT16 = WeightFormat("bfloat16", Type.BFLOAT16, 16)
INT8 = WeightFormat("int8", Type.INTEGER, 8, octet_limit=205.5)
INT6 = WeightFormat("int6", Type.INTEGER, 6)
INT4 = WeightFormat("int4", Type.INTEGER, 4, _NORMAL_LEVELS)

BY_SETTING = {"fp32": FLOAT32, "fp16": FLOAT16, "bf16": BFLOAT16, "int8": INT8, "int4": INT4}
BY_TYPE = {each.type: each for each in (FLOAT32, FLOAT16, BFLOAT16, INT8)}


def to_float32(floats: Array) -> NDArray[np.float32]:
    if Type.of(floats) == Type.BFLOAT16:
        return (floats.astype(np.uint32) << np.uint32(16)).view(np.float32)
    return floats.astype(np.float32)


def convert(floats: Array, to: Type) -> Array:
    """Rounds to the nearest, with ties to even."""
    if Type.of(floats) == to:
        return floats
    wide = to_float32(floats)
    if to == Type.BFLOAT16:
        bits = np.where(np.isnan(wide), np.float32(np.nan), wide).view(np.uint32)
        return ((bits + np.uint32(0x7FFF) + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    with np.errstate(over="ignore"):
        return wide.astype(np.float16) if to == Type.FLOAT16 else wide
