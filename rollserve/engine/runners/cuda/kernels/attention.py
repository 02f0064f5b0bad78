"""Paged attention: an online softmax over keys that are read in place, through block tables."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollserve.engine.runners.cuda.step import MAX_SPLITS, SPAN_TOKENS, Step
from rollserve.engine.runners.paged_attention import Variant
from rollserve.engine.sequence import BLOCK_SIZE

_NO_WINDOW = 1 << 30
_MIN_TILE = 16  # a tensor core's smallest operand
_MAX_TILE = 64
_TILE_BYTES = 16 << 10  # At this size, the query, key and value tiles in flight fit an A10's 99 KB of shared memory.
_LOG2_E = tl.constexpr(1.4426950408889634)  # Scores are kept in base 2, in which the hardware exponentiates.


def attend(output: Tensor, queries: Tensor, keys: Tensor, values: Tensor, step: Step, variant: Variant) -> None:
    """`keys` and `values` are the cache, which has the step's tokens already. Rows of padding are not written."""
    _, num_heads, key_size = queries.shape
    _, num_kv_heads, value_size = values.shape
    group = num_heads // num_kv_heads
    tile_keys = min(max(_TILE_BYTES // (_lanes(max(key_size, value_size)) * keys.itemsize), _MIN_TILE), _MAX_TILE)
    shared = {"VALUE_SIZE": value_size, "VALUE_LANES": _lanes(value_size)}
    common = {
        "queries": queries,
        "keys": keys,
        "values": values,
        "tables": step.tables,
        "sinks": variant.sinks,
        "scale": float(variant.scale),
        "softcap": None if variant.softcap is None else float(variant.softcap),
        "window": variant.window or _NO_WINDOW,
        "NUM_KV_HEADS": num_kv_heads,
        "GROUP": group,
        "KEY_SIZE": key_size,
        "KEY_LANES": _lanes(key_size),
        "BLOCK_SIZE": BLOCK_SIZE,
        "TILE_KEYS": tile_keys,
        "num_stages": 2,
        **shared,
    }
    if num_spans := step.shape.num_prefills:
        tile_rows = max(tile_keys, _lanes(group))
        num_tiles = triton.cdiv(min(SPAN_TOKENS, len(queries)), tile_rows // group)
        _attend[num_tiles, num_kv_heads, num_spans](output, None, None, step.prefills, TILE_ROWS=tile_rows, **common)
    if num_spans := step.shape.num_splits:
        partials = output.new_empty(num_spans, num_heads, value_size, dtype=torch.float32)
        log_sums = partials.new_empty(num_spans, num_heads)
        _attend[1, num_kv_heads, num_spans](output, partials, log_sums, step.splits, TILE_ROWS=_lanes(group), **common)
        if num_merges := step.shape.num_merges:
            _merge[num_heads, num_merges](output, partials, log_sums, step.merges, MAX_SPLITS, **shared)


def _lanes(size: int) -> int:
    """The side of the smallest tile that holds `size`."""
    return max(1 << (size - 1).bit_length(), _MIN_TILE)


@triton.jit(do_not_specialize=["spans", "tables", "window"])
def _attend(
    output: tl.tensor,  # [token, head, VALUE_SIZE]
    partials: tl.tensor | None,  # [span, head, VALUE_SIZE]; only in decode
    log_sums: tl.tensor | None,  # [span, head]: the log of each split's softmax denominator
    spans: tl.tensor,  # [span, field of Span]
    queries: tl.tensor,  # [token, head, KEY_SIZE]
    keys: tl.tensor,  # [slot, KV head, KEY_SIZE]
    values: tl.tensor,  # [slot, KV head, VALUE_SIZE]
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
    """The grid is (tile, KV head, span). A tile's rows are (token, head of the group), so a group reads keys once."""
    tile, kv_head, span = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1), tl.program_id(2)
    fields = spans + 6 * span
    first_row, start, length = tl.load(fields), tl.load(fields + 1).to(tl.int32), tl.load(fields + 2).to(tl.int32)
    table = tables + tl.load(fields + 3)
    split, num_splits = tl.load(fields + 4).to(tl.int32), tl.load(fields + 5).to(tl.int32)

    first_token = tile * (TILE_ROWS // GROUP)
    if first_token >= length:  # The grid is as wide as the longest span can be.
        return
    end_token = tl.minimum(first_token + TILE_ROWS // GROUP, length)
    tokens = first_token + tl.arange(0, TILE_ROWS) // GROUP
    heads = kv_head * GROUP + tl.arange(0, TILE_ROWS) % GROUP
    is_row = tokens < end_token
    rows = (first_row + tokens) * (NUM_KV_HEADS * GROUP) + heads
    key_lanes, value_lanes = tl.arange(0, KEY_LANES)[None, :], tl.arange(0, VALUE_LANES)[None, :]
    query = tl.load(queries + rows[:, None] * KEY_SIZE + key_lanes, is_row[:, None] & (key_lanes < KEY_SIZE), 0.0)

    first_key, end_key = tl.maximum(start + first_token + 1 - window, 0), start + end_token
    if partials is not None:
        keys_per_split = tl.cdiv(end_key - first_key, num_splits * TILE_KEYS) * TILE_KEYS
        first_key += split * keys_per_split
        end_key = tl.minimum(first_key + keys_per_split, end_key)
        first_plain, num_plain = first_key, 0
    else:  # The tiles of keys that every row sees in full need no mask.
        first_plain = first_key + tl.cdiv(tl.maximum(end_key - window - first_key, 0), TILE_KEYS) * TILE_KEYS
        num_plain = tl.maximum(start + first_token + 1 - first_plain, 0) // TILE_KEYS * TILE_KEYS

    # For each row: the best score so far, and the weights and weighted values, both relative to that score.
    best = tl.full([TILE_ROWS], float("-inf"), tl.float32)
    total = tl.zeros([TILE_ROWS], tl.float32)
    weighted = tl.zeros([TILE_ROWS, VALUE_LANES], tl.float32)
    if sinks is not None:
        best = tl.where(split == 0, tl.load(sinks + heads).to(tl.float32) * _LOG2_E, best)
        total = tl.where(split == 0, 1.0, total)

    for is_masked in tl.static_range(0 if partials is None else 1, 2):
        for offset in range(0, end_key - first_key - num_plain if is_masked else num_plain, TILE_KEYS):
            if is_masked:
                positions = first_key + offset + tl.arange(0, TILE_KEYS)
                positions += tl.where(first_key + offset < first_plain, 0, num_plain)
                is_key = positions < end_key  # Other slots may hold NaN, which no weight cancels.
            else:
                positions = first_plain + offset + tl.arange(0, TILE_KEYS)
                is_key = tl.full([TILE_KEYS], True, tl.int1)
            slots = tl.load(table + positions // BLOCK_SIZE, is_key, 0) * BLOCK_SIZE + positions % BLOCK_SIZE
            entries, is_entry = (slots * NUM_KV_HEADS + kv_head)[:, None], is_key[:, None]
            key = tl.load(keys + entries * KEY_SIZE + key_lanes, is_entry & (key_lanes < KEY_SIZE), 0.0)
            value = tl.load(values + entries * VALUE_SIZE + value_lanes, is_entry & (value_lanes < VALUE_SIZE), 0.0)

            scores = tl.dot(query, tl.trans(key), input_precision="ieee")
            if softcap is None:
                scores *= scale * _LOG2_E
            else:
                scores = softcap * _LOG2_E * (2 * tl.sigmoid(scores * (2 * scale / softcap)) - 1)  # tanh
            if is_masked:
                distances = (start + tokens)[:, None] - positions[None, :]
                scores = tl.where(is_key[None, :] & (distances >= 0) & (distances < window), scores, float("-inf"))

            new_best = tl.maximum(best, tl.max(scores, 1))
            shift = tl.where(new_best == float("-inf"), 0.0, new_best)  # A row's window may not have begun yet.
            weights, decay = tl.exp2(scores - shift[:, None]), tl.exp2(best - shift)
            total = total * decay + tl.sum(weights, 1)
            weighted = tl.dot(weights.to(value.dtype), value, weighted * decay[:, None], input_precision="ieee")
            best = new_best

    total = tl.where(total == 0, 1.0, total)  # A split with no keys gives zeros, and a log-sum of -inf.
    result, is_value = weighted / total[:, None], is_row[:, None] & (value_lanes < VALUE_SIZE)
    if partials is not None:
        parts = span * (NUM_KV_HEADS * GROUP) + heads
        tl.store(log_sums + parts, best + tl.log2(total), is_row & (num_splits > 1))
        tl.store(partials + parts[:, None] * VALUE_SIZE + value_lanes, result, is_value & (num_splits > 1))
    tl.store(output + rows[:, None] * VALUE_SIZE + value_lanes, result, is_value & (num_splits == 1))


@triton.jit(do_not_specialize=["merges"])
def _merge(
    output: tl.tensor,
    partials: tl.tensor,
    log_sums: tl.tensor,
    merges: tl.tensor,  # [merge, field of Merge]
    MAX_SPLITS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_LANES: tl.constexpr,
) -> None:
    """Averages the splits of a decoded token, each by its share of the softmax. The grid is (head, merge)."""
    head, num_heads, fields = tl.program_id(0), tl.num_programs(0), merges + 3 * tl.program_id(1)
    row, first_split, num_splits = tl.load(fields), tl.load(fields + 1), tl.load(fields + 2)
    if num_splits == 0:
        return
    splits, lanes = tl.arange(0, MAX_SPLITS), tl.arange(0, VALUE_LANES)
    is_split, is_lane = splits < num_splits, lanes < VALUE_SIZE
    rows = (first_split + splits) * num_heads + head
    logs = tl.load(log_sums + rows, is_split, float("-inf"))
    parts = tl.load(partials + rows[:, None] * VALUE_SIZE + lanes[None, :], is_split[:, None] & is_lane[None, :], 0.0)
    shares = tl.exp2(logs - tl.max(logs, 0))
    result = tl.sum(parts * shares[:, None], 0) / tl.sum(shares, 0)
    tl.store(output + (row * num_heads + head) * VALUE_SIZE + lanes, result, is_lane)
