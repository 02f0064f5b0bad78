"""Paged attention in Triton: an online softmax over keys that are read in place, through block tables."""

# Triton wants compile-time arguments annotated as tl.constexpr, and names them in capitals.
# ruff: noqa: N803
# mypy: allow-untyped-decorators

import triton
import triton.language as tl


# Triton recompiles for an integer that is 1 or a multiple of 16, and for a pointer with a new alignment. Arguments
# that vary between steps opt out, so that no step stalls for the compiler.
@triton.jit(do_not_specialize=["spans", "tables", "window"])
def attend(
    output: tl.tensor,  # [token, head, VALUE_SIZE]; with `log_sums`, [span, split, head, VALUE_SIZE]
    log_sums: tl.tensor | None,  # [span, split, head]: the log of each split's softmax denominator
    queries: tl.tensor,  # [token, head, KEY_SIZE]
    keys: tl.tensor,  # [slot, KV head, KEY_SIZE]
    values: tl.tensor,  # [slot, KV head, VALUE_SIZE]
    spans: tl.tensor,  # [span, 4]: first row, first position, length, offset into `tables`
    tables: tl.tensor,
    sinks: tl.tensor | None,  # [head]
    scale: float,
    softcap: float | None,
    window: int,
    NUM_KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # query heads for each KV head
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_LANES: tl.constexpr,  # the sizes, rounded up to powers of two
    VALUE_LANES: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
) -> None:
    """The grid is (part, KV head, span). A tile's rows are (token, head of the group), so a group reads its keys once.

    In prefill a part is a run of the span's tokens. In decode, which `log_sums` selects, a span is a single token and
    would leave most of the device idle; so a part is a split of its keys, and `merge` joins the results.
    """
    part, kv_head, span = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first_row = tl.load(spans + 4 * span)
    start = tl.load(spans + 4 * span + 1).to(tl.int32)
    length = tl.load(spans + 4 * span + 2).to(tl.int32)
    table = tables + tl.load(spans + 4 * span + 3)

    first_token = part * (TILE_ROWS // GROUP) if log_sums is None else part * 0
    if first_token >= length:  # The grid is as wide as the longest span.
        return
    end_token = tl.minimum(first_token + TILE_ROWS // GROUP, length)
    tokens = first_token + tl.arange(0, TILE_ROWS) // GROUP
    heads = kv_head * GROUP + tl.arange(0, TILE_ROWS) % GROUP
    is_row = tokens < end_token
    rows = (first_row + tokens) * (NUM_KV_HEADS * GROUP) + heads
    key_lanes, value_lanes = tl.arange(0, KEY_LANES)[None, :], tl.arange(0, VALUE_LANES)[None, :]
    query = tl.load(queries + rows[:, None] * KEY_SIZE + key_lanes, is_row[:, None] & (key_lanes < KEY_SIZE), 0.0)

    first_key = tl.maximum(start + first_token + 1 - window, 0)
    end_key = start + end_token
    if log_sums is not None:
        keys_per_split = tl.cdiv(end_key - first_key, tl.num_programs(0) * TILE_KEYS) * TILE_KEYS
        first_key += part * keys_per_split
        end_key = tl.minimum(first_key + keys_per_split, end_key)

    # For each row: the best score so far, and the weights and weighted values, both relative to that score.
    best = tl.full([TILE_ROWS], float("-inf"), tl.float32)
    total = tl.zeros([TILE_ROWS], tl.float32)
    weighted = tl.zeros([TILE_ROWS, VALUE_LANES], tl.float32)
    if sinks is not None:
        counts_sink = (part == 0) | (log_sums is None)
        best = tl.where(counts_sink, tl.load(sinks + heads).to(tl.float32), best)
        total = tl.where(counts_sink, 1.0, total)

    for tile_start in range(first_key, end_key, TILE_KEYS):
        positions = tile_start + tl.arange(0, TILE_KEYS)
        is_key = positions < end_key  # Other slots may hold NaN, which no weight cancels, so they are never loaded.
        slots = tl.load(table + positions // BLOCK_SIZE, is_key, 0) * BLOCK_SIZE + positions % BLOCK_SIZE
        entries = (slots * NUM_KV_HEADS + kv_head)[:, None]
        key = tl.load(keys + entries * KEY_SIZE + key_lanes, is_key[:, None] & (key_lanes < KEY_SIZE), 0.0)
        value = tl.load(values + entries * VALUE_SIZE + value_lanes, is_key[:, None] & (value_lanes < VALUE_SIZE), 0.0)

        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if softcap is not None:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)  # tanh
        distances = (start + tokens)[:, None] - positions[None, :]
        scores = tl.where(is_key[None, :] & (distances >= 0) & (distances < window), scores, float("-inf"))

        new_best = tl.maximum(best, tl.max(scores, 1))
        shift = tl.where(new_best == float("-inf"), 0.0, new_best)  # A row's window may not have begun yet.
        weights, decay = tl.exp(scores - shift[:, None]), tl.exp(best - shift)
        total = total * decay + tl.sum(weights, 1)
        weighted = tl.dot(weights.to(value.dtype), value, weighted * decay[:, None], input_precision="ieee")
        best = new_best

    total = tl.where(total == 0, 1.0, total)  # A split with no keys gives zeros, and a log-sum of -inf.
    if log_sums is not None:
        rows = (span.to(tl.int64) * tl.num_programs(0) + part) * (NUM_KV_HEADS * GROUP) + heads
        tl.store(log_sums + rows, best + tl.log(total), is_row)
    result = (weighted / total[:, None]).to(output.dtype.element_ty)
    tl.store(output + rows[:, None] * VALUE_SIZE + value_lanes, result, is_row[:, None] & (value_lanes < VALUE_SIZE))


@triton.jit(do_not_specialize=["spans", "num_splits"])
def merge(
    output: tl.tensor,  # [token, head, VALUE_SIZE]
    partials: tl.tensor,  # [span, split, head, VALUE_SIZE]
    log_sums: tl.tensor,  # [span, split, head]
    spans: tl.tensor,
    num_splits: int,
    VALUE_SIZE: tl.constexpr,
    VALUE_LANES: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """Averages the splits of a decoded token, each by its share of the softmax. The grid is (span, head)."""
    span, head, num_heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    splits, lanes = tl.arange(0, MAX_SPLITS), tl.arange(0, VALUE_LANES)
    is_split, is_lane = splits < num_splits, lanes < VALUE_SIZE
    rows = (span * num_splits + splits) * num_heads + head
    logs = tl.load(log_sums + rows, is_split, float("-inf"))
    shares = tl.exp(logs - tl.max(logs, 0))
    parts = tl.load(partials + rows[:, None] * VALUE_SIZE + lanes[None, :], is_split[:, None] & is_lane[None, :], 0.0)
    result = tl.sum(parts * shares[:, None], 0) / tl.sum(shares, 0)
    row = tl.load(spans + 4 * span) * num_heads + head
    tl.store(output + row * VALUE_SIZE + lanes, result.to(output.dtype.element_ty), is_lane)
