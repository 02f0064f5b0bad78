"""The host sampler's temperature, top-k, top-p and min-p, without sorting.

No random number is made here: a draw brings its own, which depends only on the seed and the position. One program
takes a whole row and adds in a fixed order, so the rest of the batch cannot change a token.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_MAX_TILE = 16_384
_VALUES_PER_WARP = 1024
_INFINITY = tl.constexpr(float("inf"))


def draw(tokens: Tensor, logits: Tensor, settings: Tensor) -> Tensor:
    """Writes a token for each row of logits, and returns the rows' best logits.

    A row of `settings` has a draw's temperature, top-k, top-p, min-p and fraction. A top-k of 0 keeps every token.
    """
    num_rows, size = logits.shape
    best_logits, tile = logits.new_empty(num_rows, dtype=torch.float32), min(triton.next_power_of_2(size), _MAX_TILE)
    tile_lanes, num_warps = triton.next_power_of_2(size // tile + 1), max(tile // _VALUES_PER_WARP, 1)
    _draw[(num_rows,)](tokens, best_logits, logits, settings, size, tile, tile_lanes, num_warps=num_warps)
    return best_logits


@triton.jit(do_not_specialize=["tokens"])
def _draw(
    tokens: tl.tensor,
    best_logits: tl.tensor,
    logits: tl.tensor,  # [row, SIZE]
    settings: tl.tensor,  # [row, 5]
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    TILE_LANES: tl.constexpr,  # a power of two, and at least the number of tiles
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * SIZE
    settings += row * 5
    temperature, top_k = tl.load(settings).to(tl.float32), tl.load(settings + 1)
    top_p, min_p, fraction = tl.load(settings + 2), tl.load(settings + 3).to(tl.float32), tl.load(settings + 4)
    token = _argmax(logits, SIZE, TILE)
    best = tl.load(logits + token)
    if (temperature > 0) & (tl.abs(best) < _INFINITY):
        floor = best * 0 - _INFINITY  # Tokens with lower logits are left out.
        if top_k > 0:
            floor = _threshold(logits, floor, best, None, top_k, SIZE, TILE)
        if top_p < 1:
            total = tl.sum(_tile_weights(logits, floor, best, temperature, 0.0, SIZE, TILE, TILE_LANES))
            floor = _threshold(logits, floor, best, temperature, top_p * total, SIZE, TILE)
        totals = _tile_weights(logits, floor, best, temperature, min_p, SIZE, TILE, TILE_LANES)
        tile, rest = _locate(totals, fraction * tl.sum(totals))
        weights = _weigh(_load(logits, tile * TILE, SIZE, TILE), floor, best, temperature, min_p)
        lane, _ = _locate(weights, rest.to(tl.float32))
        token = tile * TILE + lane
    tl.store(tokens + row, token)
    tl.store(best_logits + row, best)


@triton.jit
def _load(logits: tl.tensor, first: int, SIZE: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    lanes = first + tl.arange(0, TILE)
    return tl.load(logits + lanes, lanes < SIZE, -_INFINITY)


@triton.jit
def _weigh(tile: tl.tensor, floor: float, best: float, temperature: float, min_p: float) -> tl.tensor:
    """Probabilities up to a factor: the best token weighs 1."""
    weights = tl.exp((tile - best) / temperature)
    return tl.where((tile >= floor) & (weights >= min_p), weights, 0.0)


@triton.jit
def _argmax(logits: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """The first of the best tokens. NaN counts as best, so that the host notices it."""
    best, token = tl.full([], -_INFINITY, tl.float32), tl.zeros([], tl.int32)
    for first in range(0, SIZE, TILE):
        tile = _load(logits, first, SIZE, TILE)
        value, lane = tl.max(tl.where(tile == tile, tile, _INFINITY), 0, return_indices=True)
        token = tl.where(value > best, first + lane, token)
        best = tl.maximum(best, value)
    return token


@triton.jit
def _threshold(
    logits: tl.tensor,
    floor: float,
    best: float,
    temperature: float | None,
    target: float,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Finds the highest logit from which up the tokens weigh `target`. Without a temperature, each weighs 1.

    Each pass halves the range, and moves its new end to the nearest logit. So a row takes about ten passes.
    """
    low, high = floor, best
    while low < high:
        middle = low / 2 + high / 2
        middle = tl.where((low < middle) & (middle < high), middle, low)
        mass, above, below = tl.zeros([], tl.float64), best, low
        for first in range(0, SIZE, TILE):
            tile = _load(logits, first, SIZE, TILE)
            weights = 1.0 if temperature is None else tl.exp((tile - best) / temperature)
            mass += tl.sum(tl.where(tile > middle, weights, 0.0))
            above = tl.minimum(above, tl.min(tl.where(tile > middle, tile, _INFINITY)))
            below = tl.maximum(below, tl.max(tl.where(tile > middle, -_INFINITY, tile)))
        low = tl.where(mass >= target, above, low)
        high = tl.where(mass >= target, high, below)
    return low


@triton.jit
def _tile_weights(
    logits: tl.tensor,
    floor: float,
    best: float,
    temperature: float,
    min_p: float,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    TILE_LANES: tl.constexpr,
) -> tl.tensor:
    totals = tl.zeros([TILE_LANES], tl.float64)
    for first in range(0, SIZE, TILE):
        total = tl.sum(_weigh(_load(logits, first, SIZE, TILE), floor, best, temperature, min_p))
        totals = tl.where(tl.arange(0, TILE_LANES) == first // TILE, total.to(tl.float64), totals)
    return totals


@triton.jit
def _locate(weights: tl.tensor, target: float) -> tuple[tl.tensor, tl.tensor]:
    """Returns the index at which the running sum passes `target`, and what is left of that. Its weight is not 0."""
    lanes, starts = tl.arange(0, weights.shape[0]), tl.cumsum(weights, 0) - weights
    index = tl.max(tl.where((weights > 0) & (starts <= target), lanes, 0))
    return index, target - tl.sum(tl.where(lanes == index, starts, 0.0))
