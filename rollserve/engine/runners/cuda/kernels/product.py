"""A linear layer for a few tokens, whose time is that of reading its weights.

cuBLAS reads weights about as fast, but memory is idle between its kernels. This kernel starts early, and fetches its
first weights into the L2 cache while the small kernels before it run.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from rollserve.engine.runners.cuda.device import Chip
from rollserve.engine.runners.cuda.kernels.overlap import await_inputs, launch_options, start_next

_MAX_TOKENS = 16
_PREFETCH_BYTES = 8 << 20
_LINE = tl.constexpr(64)  # the weights in a cache line


class _Tiles(NamedTuple):
    TILE_TOKENS: int
    TILE_OUTPUTS: int
    TILE_INPUTS: int
    num_warps: int
    num_stages: int


def multiply(inputs: Tensor, weight: Tensor, bias: Tensor | None, chip: Chip) -> Tensor:
    if chip.is_hopper and len(inputs) <= _MAX_TOKENS and weight.itemsize == 2:
        return multiply_few(inputs, weight, bias, chip)
    return functional.linear(inputs, weight, bias)


def multiply_few(inputs: Tensor, weight: Tensor, bias: Tensor | None, chip: Chip) -> Tensor:
    num_outputs, num_inputs = weight.shape
    output, tiles = inputs.new_empty(len(inputs), num_outputs), _tiles(len(inputs), num_outputs, num_inputs, chip)
    num_prefetched = min(num_inputs, _PREFETCH_BYTES // (num_outputs * weight.itemsize))
    _multiply[(triton.cdiv(num_outputs, tiles.TILE_OUTPUTS),)](
        output,
        inputs,
        weight,
        bias,
        len(inputs),
        num_prefetched,
        *weight.shape,
        **tiles._asdict(),
        **launch_options(chip),
    )
    return output


def _tiles(num_tokens: int, num_outputs: int, num_inputs: int, chip: Chip) -> _Tiles:
    return _Tiles(16, 32, 256, 4, 4)


@triton.jit(do_not_specialize=["num_tokens", "num_prefetched"])
def _multiply(
    output: tl.tensor,  # [token, NUM_OUTPUTS]
    inputs: tl.tensor,  # [token, NUM_INPUTS]
    weight: tl.tensor,  # [NUM_OUTPUTS, NUM_INPUTS]
    bias: tl.tensor | None,
    num_tokens: int,
    num_prefetched: int,  # of each row of weights
    NUM_OUTPUTS: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    tokens, columns = tl.arange(0, TILE_TOKENS)[:, None], tl.program_id(0) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    rows = weight + tl.minimum(columns, NUM_OUTPUTS - 1).to(tl.int64)[:, None] * NUM_INPUTS
    if OVERLAP:
        for first in range(0, num_prefetched, 4 * _LINE):
            lines = rows + tl.minimum(first + tl.arange(0, 4) * _LINE, NUM_INPUTS - 1)[None, :]
            tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [lines], tl.int32, False, 1)
    await_inputs(OVERLAP)
    sums = tl.zeros([TILE_TOKENS, TILE_OUTPUTS], tl.float32)
    for first in range(0, NUM_INPUTS, TILE_INPUTS):
        lanes = first + tl.arange(0, TILE_INPUTS)[None, :]
        tile = tl.load(inputs + tokens * NUM_INPUTS + lanes, (tokens < num_tokens) & (lanes < NUM_INPUTS), 0.0)
        weights = tl.load(rows + lanes, lanes < NUM_INPUTS, 0.0, eviction_policy="evict_first")
        sums = tl.dot(tile, tl.trans(weights), sums)
    start_next(OVERLAP)
    if bias is not None:
        sums += tl.load(bias + columns, columns < NUM_OUTPUTS, 0.0).to(tl.float32)[None, :]
    is_output = (tokens < num_tokens) & (columns < NUM_OUTPUTS)[None, :]
    tl.store(output + tokens * NUM_OUTPUTS + columns[None, :], sums, is_output)
