"""Launches the attention kernels for a step."""

import torch
from torch import Tensor

from rollserve.engine.runners.cuda.step import Step
from rollserve.engine.runners.paged_attention import Batch, PagedCache, Variant
from rollserve.engine.sequence import BLOCK_SIZE

_NO_WINDOW = 1 << 30
_MIN_TILE = 16  # a tensor core's smallest operand
_MAX_TILE = 64
_TILE_BYTES = 16 << 10  # At this size, the query, key and value tiles in flight fit an A10's 99 KB of shared memory.
_MAX_SPLITS = 32
_PROGRAMS_PER_PROCESSOR = 4  # One program computes while the others wait for memory.


class KernelBatch(Batch):
    """Launches at most three kernels per layer. Nothing here reads the device, so a CUDA graph can record it."""

    def __init__(self, cache: PagedCache, step: Step, num_processors: int) -> None:
        super().__init__()
        self._cache = cache
        self._step = step
        self._num_programs = num_processors * _PROGRAMS_PER_PROCESSOR

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, variant: Variant) -> Tensor:
        # Imported late: torch's attention serves where Triton is not installed.
        from rollserve.engine.runners.cuda import kernels

        step = self._step = self._step.on(queries.device)  # Layers may be on different devices.
        self._cache.write(layer, step.slots, keys, values)
        num_tokens, num_heads, key_size = queries.shape
        _, num_kv_heads, value_size = values.shape
        group = num_heads // num_kv_heads
        tile_keys = min(max(_TILE_BYTES // (_lanes(max(key_size, value_size)) * keys.itemsize), _MIN_TILE), _MAX_TILE)
        output = queries.new_empty(num_tokens, num_heads, value_size)
        specialization = {"VALUE_SIZE": value_size, "VALUE_LANES": _lanes(value_size), "enable_fp_fusion": True}
        common = {
            "queries": queries.contiguous(),
            "keys": self._cache.layers[layer][0],
            "values": self._cache.layers[layer][1],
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
            **specialization,
        }
        with torch.cuda.device_of(queries):
            if num_spans := len(step.prefill_spans):
                tile_rows = max(tile_keys, _lanes(group))
                grid = (-(-step.longest_chunk // (tile_rows // group)), num_kv_heads, num_spans)
                kernels.attend[grid](output, None, spans=step.prefill_spans, TILE_ROWS=tile_rows, **common)
            if num_spans := len(step.decode_spans):
                num_splits = min(-(-self._num_programs // (num_spans * num_kv_heads)), _MAX_SPLITS)
                partials = output.new_empty(num_spans, num_splits, num_heads, value_size, dtype=torch.float32)
                log_sums = partials.new_empty(num_spans, num_splits, num_heads)
                grid = (num_splits, num_kv_heads, num_spans)
                kernels.attend[grid](partials, log_sums, spans=step.decode_spans, TILE_ROWS=_lanes(group), **common)
                kernels.merge[num_spans, num_heads](
                    output, partials, log_sums, step.decode_spans, num_splits, MAX_SPLITS=_MAX_SPLITS, **specialization
                )
        return output


def _lanes(size: int) -> int:
    """The side of the smallest tile that holds `size`."""
    return max(1 << (size - 1).bit_length(), _MIN_TILE)
