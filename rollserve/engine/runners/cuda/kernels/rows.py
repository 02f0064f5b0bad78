"""What a layer does to each token between its matrix products. The arithmetic is in float32."""

import triton
import triton.language as tl
from torch import Tensor

from rollserve.engine.runners.architecture import Activation, Architecture

_VALUES_PER_WARP = 512
_ACTIVATION_TILE = 1024


def normalize(
    residual: Tensor,
    branch: Tensor,
    scale: float,
    norms: tuple[Tensor | None, Tensor | None],
    a: Architecture,
) -> Tensor:
    """Adds a branch's output to `residual` in place, and returns the next branch's input. Each may have a norm."""
    output, lanes = residual.new_empty(residual.shape), triton.next_power_of_2(a.hidden_size)
    _normalize[(len(residual),)](
        output, residual, branch, *norms, float(scale), a.epsilon, a.hidden_size, lanes, num_warps=_num_warps(lanes)
    )
    return output


def rotate(
    projected: Tensor,
    cache: tuple[Tensor, Tensor],
    slots: Tensor,
    rotary: Tensor | None,
    norms: tuple[Tensor | None, Tensor | None],
    a: Architecture,
) -> Tensor:
    """Gives queries and keys their norms and RoPE, stores keys and values in the cache, and returns the queries."""
    queries = projected.new_empty(len(projected), a.num_heads, a.head_dim)
    sizes = a.num_heads, a.num_kv_heads, a.head_dim
    lanes = [triton.next_power_of_2(size) for size in sizes]
    constants = *sizes, *lanes, a.num_frequencies, a.norms_across_heads
    _rotate[len(projected), 2](
        queries,
        *cache,
        projected,
        slots,
        rotary,
        *norms,
        a.epsilon,
        *constants,
        num_warps=_num_warps(lanes[0] * lanes[2]),
    )
    return queries


def activate(projected: Tensor, a: Architecture) -> Tensor:
    """A row of `projected` has the gates, and then the values that they multiply."""
    num_tokens, size = len(projected), projected.shape[1] // 2
    output, grid = projected.new_empty(num_tokens, size), (num_tokens, triton.cdiv(size, _ACTIVATION_TILE))
    _activate[grid](output, projected, size, _ACTIVATION_TILE, a.activation == Activation.GELU_TANH)
    return output


def _num_warps(num_values: int) -> int:
    return min(max(num_values // _VALUES_PER_WARP, 1), 16)


@triton.jit
def _normalize(
    output: tl.tensor,  # [token, SIZE], as are the next two
    residual: tl.tensor,
    branch: tl.tensor,
    branch_norm: tl.tensor | None,
    output_norm: tl.tensor | None,
    scale: float,
    epsilon: float,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    lanes = tl.arange(0, LANES)
    places, is_lane = tl.program_id(0).to(tl.int64) * SIZE + lanes, lanes < SIZE
    row = tl.load(branch + places, is_lane, 0.0).to(tl.float32)
    if branch_norm is not None:
        row *= tl.rsqrt(tl.sum(row * row) / SIZE + epsilon) * tl.load(branch_norm + lanes, is_lane, 0.0)
    row = row * scale + tl.load(residual + places, is_lane, 0.0).to(tl.float32)
    tl.store(residual + places, row, is_lane)
    if output_norm is not None:
        row *= tl.rsqrt(tl.sum(row * row) / SIZE + epsilon) * tl.load(output_norm + lanes, is_lane, 0.0)
    tl.store(output + places, row, is_lane)


@triton.jit(do_not_specialize=["slots"])
def _rotate(
    queries: tl.tensor,  # [token, head, SIZE]
    keys: tl.tensor,  # [slot, KV head, SIZE], as are the values
    values: tl.tensor,
    projected: tl.tensor,  # [token, the heads of queries and then keys and then values, SIZE]
    slots: tl.tensor,
    rotary: tl.tensor | None,  # [token, cosine or sine, NUM_PAIRS]
    query_norm: tl.tensor | None,
    key_norm: tl.tensor | None,
    epsilon: float,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HEAD_LANES: tl.constexpr,  # those three, rounded up to powers of two
    KV_HEAD_LANES: tl.constexpr,
    LANES: tl.constexpr,
    NUM_PAIRS: tl.constexpr,
    NORMS_ACROSS_HEADS: tl.constexpr,
) -> None:
    """The grid is (token, 2). One program takes a token's queries, and the other its keys and values."""
    token = tl.program_id(0).to(tl.int64)
    slot, source = tl.load(slots + token), projected + token * (NUM_HEADS + 2 * NUM_KV_HEADS) * SIZE
    if tl.program_id(1) == 0:
        _rotate_heads(
            queries + token * NUM_HEADS * SIZE, source, rotary, token, query_norm, epsilon,
            NUM_HEADS, SIZE, HEAD_LANES, LANES, NUM_PAIRS, NORMS_ACROSS_HEADS,
        )  # fmt: skip
    else:
        places = tl.arange(0, KV_HEAD_LANES * LANES)
        is_value = places < NUM_KV_HEADS * SIZE
        row = tl.load(source + (NUM_HEADS + NUM_KV_HEADS) * SIZE + places, is_value)
        _rotate_heads(
            keys + slot * NUM_KV_HEADS * SIZE, source + NUM_HEADS * SIZE, rotary, token, key_norm, epsilon,
            NUM_KV_HEADS, SIZE, KV_HEAD_LANES, LANES, NUM_PAIRS, NORMS_ACROSS_HEADS,
        )  # fmt: skip
        tl.store(values + slot * NUM_KV_HEADS * SIZE + places, row, is_value)


@triton.jit
def _rotate_heads(
    target: tl.tensor,
    source: tl.tensor,
    rotary: tl.tensor | None,
    token: tl.tensor,
    norm: tl.tensor | None,
    epsilon: float,
    NUM_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HEAD_LANES: tl.constexpr,
    LANES: tl.constexpr,
    NUM_PAIRS: tl.constexpr,
    NORMS_ACROSS_HEADS: tl.constexpr,
) -> None:
    """A value and its partner are NUM_PAIRS apart. Values beyond the pairs are not rotated."""
    heads, lanes = tl.arange(0, HEAD_LANES)[:, None], tl.arange(0, LANES)[None, :]
    is_first, is_paired = lanes < NUM_PAIRS, lanes < 2 * NUM_PAIRS
    partner_lanes = lanes + tl.where(is_first, NUM_PAIRS, -NUM_PAIRS)
    is_value = (heads < NUM_HEADS) & (lanes < SIZE)
    own = tl.load(source + heads * SIZE + lanes, is_value, 0.0).to(tl.float32)
    partner = tl.load(source + heads * SIZE + partner_lanes, is_value & is_paired, 0.0).to(tl.float32)
    if norm is not None:
        if NORMS_ACROSS_HEADS:
            factor, gains = tl.rsqrt(tl.sum(own * own) / (NUM_HEADS * SIZE) + epsilon), norm + heads * SIZE
        else:
            factor, gains = tl.rsqrt(tl.sum(own * own, 1) / SIZE + epsilon)[:, None], norm + heads * 0
        own *= factor * tl.load(gains + lanes, is_value, 0.0)
        partner *= factor * tl.load(gains + partner_lanes, is_value & is_paired, 0.0)
    if rotary is not None:
        cosines = rotary + token * 2 * NUM_PAIRS + lanes - tl.where(is_first, 0, NUM_PAIRS)
        cosine, sine = tl.load(cosines, is_paired, 1.0), tl.load(cosines + NUM_PAIRS, is_paired, 0.0)
        own = own * cosine + tl.where(is_first, -partner, partner) * sine
    tl.store(target + heads * SIZE + lanes, own, is_value)


@triton.jit
def _activate(
    output: tl.tensor,  # [token, SIZE]
    projected: tl.tensor,  # [token, 2, SIZE]
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    GELU: tl.constexpr,  # with the tanh approximation; otherwise SiLU
) -> None:
    token, lanes = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    gate = tl.load(projected + 2 * token * SIZE + lanes, lanes < SIZE, 0.0).to(tl.float32)
    up = tl.load(projected + (2 * token + 1) * SIZE + lanes, lanes < SIZE, 0.0).to(tl.float32)
    slope = 1.5957691216057308 * (1 + 0.044715 * gate * gate) if GELU else 1.0  # The factor is 2 * sqrt(2 / pi).
    tl.store(output + token * SIZE + lanes, gate * tl.sigmoid(gate * slope) * up, lanes < SIZE)
