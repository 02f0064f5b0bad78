"""Adapters, of which every token of a step may have another.

A step lists groups of neighbouring tokens, each with the address of its adapter's directory. The kernels find the
matrices through that, so one CUDA graph serves any adapters, of any ranks.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollserve.engine.runners.cuda.adapters import GROUP_TOKENS, MAX_RANK, Targets
from rollserve.engine.runners.cuda.step import Step

_SPLITS = tl.constexpr(8)  # of the inputs, since a few groups would leave most of the device idle
_TOKENS = tl.constexpr(GROUP_TOKENS)
_MAX_RANK = tl.constexpr(MAX_RANK)
_TILE_RANKS = tl.constexpr(16)
_TILE = tl.constexpr(256)


def shrink(inputs: Tensor, targets: Targets, step: Step) -> Tensor:
    """Multiplies by each target's A. The result is [token, target, split of the inputs, rank]."""
    num_targets = len(targets.sizes)
    shrunk = inputs.new_empty(len(inputs), num_targets, _SPLITS.value, MAX_RANK, dtype=torch.float32)
    grid = _SPLITS.value, num_targets, step.shape.num_groups
    _shrink[grid](shrunk, inputs, step.groups, targets.first, inputs.shape[1])
    return shrunk


def expand(output: Tensor, shrunk: Tensor, targets: Targets, step: Step) -> None:
    """Adds the products with each target's B to the base's output, and applies DoRA's gains and new biases."""
    sizes = (*targets.sizes, 0, 0)[:3]
    grid = triton.cdiv(max(sizes), _TILE.value), len(targets.sizes), step.shape.num_groups
    _expand[grid](output, shrunk, step.groups, targets.first, *sizes)


@triton.jit
def _find(groups: tl.tensor, first_target: int) -> tuple[tl.tensor, ...]:
    """Returns this program's tokens, which of them are real, whether any is, and its target's Entry."""
    group = groups + 3 * tl.program_id(2)
    lanes, length = tl.arange(0, _TOKENS)[:, None], tl.load(group + 1)
    entry = tl.load(group + 2).to(tl.pointer_type(tl.int64)) + 5 * (first_target + tl.program_id(1))
    return tl.load(group) + lanes, lanes < length, length > 0, entry


@triton.jit
def _address(field: tl.tensor, is_used: tl.tensor, like: tl.tensor) -> tl.tensor:
    return tl.multiple_of(tl.load(field, is_used, 0).to(tl.pointer_type(like.dtype.element_ty)), 16)


@triton.jit(do_not_specialize=["groups", "first_target"])
def _shrink(
    shrunk: tl.tensor,
    inputs: tl.tensor,  # [token, SIZE]
    groups: tl.tensor,  # [group, field of Group]
    first_target: int,
    SIZE: tl.constexpr,
) -> None:
    """The grid is (split, target, group)."""
    tokens, is_token, is_used, entry = _find(groups, first_target)
    rank, a = tl.load(entry, is_used, 0).to(tl.int32), _address(entry + 1, is_used, inputs)
    shrunk += ((tokens * tl.num_programs(1) + tl.program_id(1)) * _SPLITS + tl.program_id(0)) * _MAX_RANK
    for first_rank in range(0, rank, _TILE_RANKS):
        ranks, sums = first_rank + tl.arange(0, _TILE_RANKS), tl.zeros([_TOKENS, _TILE_RANKS], tl.float32)
        for first in range(tl.program_id(0) * _TILE, SIZE, _SPLITS * _TILE):
            lanes = first + tl.arange(0, _TILE)[None, :]
            tile = tl.load(inputs + tokens * SIZE + lanes, is_token & (lanes < SIZE), 0.0)
            weights = tl.load(a + ranks[:, None] * SIZE + lanes, (ranks[:, None] < rank) & (lanes < SIZE), 0.0)
            sums = tl.dot(tile, tl.trans(weights), sums, input_precision="ieee")
        tl.store(shrunk + ranks[None, :], sums, is_token)


@triton.jit(do_not_specialize=["groups", "first_target"])
def _expand(
    output: tl.tensor,  # [token, the outputs of up to three targets]
    shrunk: tl.tensor,
    groups: tl.tensor,
    first_target: int,
    FIRST_SIZE: tl.constexpr,
    SECOND_SIZE: tl.constexpr,
    THIRD_SIZE: tl.constexpr,
) -> None:
    """The grid is (tile of outputs, target, group)."""
    target, lanes = tl.program_id(1), tl.program_id(0) * _TILE + tl.arange(0, _TILE)[None, :]
    size = FIRST_SIZE + (target > 0) * (SECOND_SIZE - FIRST_SIZE) + (target > 1) * (THIRD_SIZE - SECOND_SIZE)
    tokens, is_token, is_used, entry = _find(groups, first_target)
    rank, b = tl.load(entry, is_used, 0).to(tl.int32), _address(entry + 2, is_used, output)
    has_gain, has_shift = tl.load(entry + 3, is_used, 0) != 0, tl.load(entry + 4, is_used, 0) != 0
    if (tl.program_id(0) * _TILE >= size) | ((rank == 0) & ~has_shift):
        return
    output += tokens * (FIRST_SIZE + SECOND_SIZE + THIRD_SIZE) + (target > 0) * FIRST_SIZE + (target > 1) * SECOND_SIZE
    shrunk += (tokens * tl.num_programs(1) + target) * _SPLITS * _MAX_RANK
    sums = tl.load(output + lanes, is_token & (lanes < size), 0.0).to(tl.float32)
    for first_rank in range(0, rank, _TILE_RANKS):
        ranks, tile = first_rank + tl.arange(0, _TILE_RANKS), tl.zeros([_TOKENS, _TILE_RANKS], tl.float32)
        weights = tl.load(b + ranks[:, None] * size + lanes, (ranks[:, None] < rank) & (lanes < size), 0.0)
        for split in tl.static_range(_SPLITS):
            tile += tl.load(shrunk + split * _MAX_RANK + ranks[None, :], is_token, 0.0)
        sums = tl.dot(tile.to(weights.dtype), weights, sums, input_precision="ieee")
    if has_gain:
        sums *= tl.load(_address(entry + 3, is_used, output) + lanes, lanes < size, 0.0).to(tl.float32)
    if has_shift:
        sums += tl.load(_address(entry + 4, is_used, output) + lanes, lanes < size, 0.0).to(tl.float32)
    tl.store(output + lanes, sums, is_token & (lanes < size))
