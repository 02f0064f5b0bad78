"""GGUF's quantized types. Each row of a matrix is a run of blocks, and a block holds its own scales."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollserve.engine.weights.tensor import Array, Codes, Factor


class BlockType(NamedTuple):
    fields: np.dtype[Any]  # of one block
    read: Callable[[Array], Codes]  # from [outputs, blocks]


def _fields(data: Array, bits: int, run: int) -> NDArray[np.uint8]:
    """Splits bytes into fields. Each run of bytes gives all its lowest fields, then all its next ones, and so on."""
    runs = np.ascontiguousarray(data).reshape(-1, run)
    fields = np.empty((len(runs), 8 // bits), f"V{run}")
    for index in range(8 // bits):
        fields[:, index] = (runs >> index * bits & (1 << bits) - 1).view(fields.dtype)[:, 0]
    return fields.view(np.uint8).reshape(len(data), -1)


def _names(blocks: Array) -> tuple[str, ...]:
    return blocks.dtype.names or ()


def _q8_0(blocks: Array) -> Codes:
    return Codes(blocks["qs"].reshape(len(blocks), -1) ^ 128, 8, Factor(blocks["d"], 32), zero=128)


def _small_block(blocks: Array) -> Codes:
    """Q4_0, Q4_1, Q5_0 and Q5_1. `qh` has a fifth bit for each weight, and `m` a minimum for each block."""
    codes, bits = _fields(blocks["qs"], 4, 16), 4
    if "qh" in _names(blocks):
        codes, bits = codes | np.unpackbits(blocks["qh"], axis=-1, bitorder="little").reshape(codes.shape) * 16, 5
    if "m" in _names(blocks):
        return Codes(codes, bits, Factor(blocks["d"], 32), Factor(-blocks["m"], 32))
    return Codes(codes, bits, Factor(blocks["d"], 32), zero=1 << bits - 1)


def _q4_or_q5_k(blocks: Array) -> Codes:
    """Each 32 weights have a 6-bit multiplier of `d`, and one of `dmin`."""
    codes, bits = _fields(blocks["qs"], 4, 32), 4
    if "qh" in _names(blocks):
        codes, bits = codes | _fields(blocks["qh"], 1, 32) * 16, 5
    scales, minima, rest = (np.ascontiguousarray(blocks[name]) for name in ("scales", "minima", "rest"))

    def factor(name: str, first: Array, low_bits: Array) -> Factor:
        """The first four multipliers are whole. The others' two high bits lie above them."""
        multipliers = np.stack([first & 0x3F3F3F3F, low_bits & 0x0F0F0F0F | first >> 2 & 0x30303030], axis=-1)
        return Factor(blocks[name], 256, multipliers.view(np.int8).reshape(len(blocks), -1), 32)

    return Codes(codes, bits, factor("d", scales, rest), factor("dmin", minima, rest >> 4))


def _q6_k(blocks: Array) -> Codes:
    codes = _fields(blocks["ql"], 4, 64) | _fields(blocks["qh"], 2, 32) * 16
    return Codes(codes, 6, Factor(blocks["d"], 256, blocks["scales"].reshape(len(blocks), -1), 16), zero=32)


def _block(read: Callable[[Array], Codes], **fields: str) -> BlockType:
    return BlockType(np.dtype(list(fields.items())), read)


_K_FACTORS = {"d": "f2", "dmin": "f2", "scales": "u4", "minima": "u4", "rest": "u4"}
BLOCK_TYPES = {
    "Q8_0": _block(_q8_0, d="f2", qs="32u1"),
    "Q4_0": _block(_small_block, d="f2", qs="16u1"),
    "Q4_1": _block(_small_block, d="f2", m="f2", qs="16u1"),
    "Q5_0": _block(_small_block, d="f2", qh="4u1", qs="16u1"),
    "Q5_1": _block(_small_block, d="f2", m="f2", qh="4u1", qs="16u1"),
    "Q4_K": _block(_q4_or_q5_k, **_K_FACTORS, qs="128u1"),
    "Q5_K": _block(_q4_or_q5_k, **_K_FACTORS, qh="32u1", qs="128u1"),
    "Q6_K": _block(_q6_k, ql="128u1", qh="64u1", scales="16i1", d="f2"),
}
