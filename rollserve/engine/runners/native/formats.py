"""The table of weight formats. csrc/matrix.h describes their layouts, and every instruction set computes them all."""

import math
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from rollserve.engine.weights.tensor import FLOAT8 as FLOAT8_LEVELS, Array, Codes, to_float32

STRIP = 64
GROUP = 32

_LEVEL_BIAS = 128


class Type(IntEnum):
    """csrc/numbers.h has the same list."""

    FLOAT32 = 0
    FLOAT16 = 1
    BFLOAT16 = 2
    INTEGER = 3
    FLOAT8 = 4

    @staticmethod
    def of(floats: Array) -> "Type":
        return {"float32": Type.FLOAT32, "float16": Type.FLOAT16, "uint16": Type.BFLOAT16}[floats.dtype.name]


@dataclass(frozen=True)
class WeightFormat:
    """Floats, or codes that stand for levels. A matrix of codes or of FLOAT8 also has scales, and may have offsets."""

    name: str
    type: Type
    bits: int
    levels: tuple[int, ...] = ()  # for 4 bits, the level of each code
    octet_limit: float = math.inf  # Quantizing keeps any octet of levels this short; see QuantizedGroup in kernels.h.
    zero_code: int = 0  # A wider code is its level plus this.
    packed_float_levels: bytes | None = None  # in place of `levels`
    level_unit: float = 1  # what the checkpoint's own table has for a level of 1

    @property
    def biased_levels(self) -> bytes:
        return bytes(level + _LEVEL_BIAS for level in self.levels)

    @property
    def longest_octet(self) -> float:
        largest = max(map(abs, self.levels), default=max(self.zero_code, (1 << self.bits) - 1 - self.zero_code))
        return min(self.octet_limit, largest * math.sqrt(8))


# A group's weight of the largest magnitude gets the first level. The others are the best for normally distributed
# weights, as Lloyd's algorithm finds them, and so lie closer together near zero.
_NORMAL_LEVELS = (-72, -59, -46, -36, -28, -20, -13, -6, 0, 7, 13, 20, 28, 37, 47, 60)

FLOAT32 = WeightFormat("float32", Type.FLOAT32, 32)
FLOAT16 = WeightFormat("float16", Type.FLOAT16, 16)
BFLOAT16 = WeightFormat("bfloat16", Type.BFLOAT16, 16)
INT8 = WeightFormat("int8", Type.INTEGER, 8, octet_limit=205.5, zero_code=128)
INT6 = WeightFormat("int6", Type.INTEGER, 6, zero_code=32)
INT4 = WeightFormat("int4", Type.INTEGER, 4, _NORMAL_LEVELS)

BY_SETTING = {"fp32": FLOAT32, "fp16": FLOAT16, "bf16": BFLOAT16, "int8": INT8, "int4": INT4}
BY_TYPE = {each.type: each for each in (FLOAT32, FLOAT16, BFLOAT16, INT8)}


def of_codes(codes: Codes, name: str, *, in_integers: bool) -> WeightFormat:
    """A product in integers needs whole levels, so for that a table of 16 floats is rounded to 8 bits."""
    if codes.table is None:
        levels = tuple(range(-codes.zero, 16 - codes.zero)) if codes.bits == 4 else ()
        return WeightFormat(name, Type.INTEGER, codes.bits, levels, zero_code=codes.zero)
    if codes.table is FLOAT8_LEVELS:
        return WeightFormat(name, Type.FLOAT8, 8)
    if not in_integers:
        return WeightFormat(name, Type.INTEGER, 4, packed_float_levels=codes.table.tobytes())
    unit = float(np.abs(codes.table).max()) / 127
    levels = tuple(round(level / unit) for level in codes.table.tolist()) if unit else (1,) * 16
    return WeightFormat(name, Type.INTEGER, 4, levels, level_unit=unit)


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
