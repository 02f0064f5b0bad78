"""Attention over paged keys and values, in torch, for transformers' attention hook.

A hook with no mask function of its own is given no mask, so causality, the boundaries between sequences and sliding
windows are all enforced here.
"""

from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from rollserve.engine.runners.memory import reserve
from rollserve.engine.sequence import BLOCK_SIZE, Chunk, blocks_for


class PagedCache:
    """Keys and values as [slot, KV head, size], for each attention call of a forward pass.

    A layer's tensors are made at its first write, which shows their shape, type and device.
    """

    def __init__(self, num_blocks: int) -> None:
        self._num_slots = num_blocks * BLOCK_SIZE
        self.layers: list[tuple[Tensor, Tensor]] = []

    @property
    def bytes_per_token(self) -> Counter[torch.device]:
        sizes: Counter[torch.device] = Counter()
        for keys, values in self.layers:
            sizes[keys.device] += keys[0].nbytes + values[0].nbytes
        return sizes

    def layer(self, index: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Returns a layer's tensors, whose rows are like those of `keys` and `values`."""
        if index == len(self.layers):
            self.layers.append((self._reserve_like(keys), self._reserve_like(values)))
        return self.layers[index]

    def write(self, layer: int, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        for stored, new in zip(self.layer(layer, keys, values), (keys, values), strict=True):
            stored.index_copy_(0, slots.to(new.device), new)

    def read(self, layer: int, slots: Tensor) -> list[Tensor]:
        """Keys and values as [KV head, token, size]."""
        return [stored.index_select(0, slots.to(stored.device)).transpose(0, 1) for stored in self.layers[layer]]

    def _reserve_like(self, rows: Tensor) -> Tensor:
        shape = (self._num_slots, *rows.shape[1:])
        if rows.device.type != "cpu":
            return rows.new_empty(shape)
        memory = reserve(self._num_slots * rows[0].nbytes, huge_pages=False)
        return torch.from_numpy(memory).view(rows.dtype).view(shape)


@dataclass(frozen=True)
class Variant:
    """One layer's attention settings."""

    scale: float
    window: int | None = None  # the number of keys that a query sees, its own included
    softcap: float | None = None
    sinks: Tensor | None = None  # for each head, a learned score that joins the softmax and has no value


class Batch(ABC):
    """One forward pass, with all its chunks packed into a single row. Every layer's attention is sent here."""

    def __init__(self) -> None:
        self.num_layers_done = 0
        self.has_seen_window = False

    @abstractmethod
    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, variant: Variant) -> Tensor:
        """Stores the new keys and values, then attends. All four tensors are [token, head, size]."""


@dataclass
class _Span:
    rows: slice  # of the packed batch
    start: int
    slots: Tensor  # of every token up to the chunk's end
    ends: Tensor  # of the positions that each token sees


class PagedBatch(Batch):
    """Runs torch's attention, a chunk at a time."""

    def __init__(self, cache: PagedCache, chunks: list[Chunk], device: torch.device, ends: Any = None) -> None:
        """`ends` is an array with those of all the tokens, if any of them sees beyond itself."""
        super().__init__()
        self._cache = cache
        self._spans: list[_Span] = []
        row = 0
        for chunk in chunks:
            blocks = torch.tensor(chunk.sequence.block_table[: blocks_for(chunk.end)])
            slots = (blocks[:, None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE)).flatten()[: chunk.end]
            rows = slice(row, row := row + chunk.end - chunk.start)
            own = torch.arange(chunk.start, chunk.end) + 1 if ends is None else torch.from_numpy(ends[rows])
            self._spans.append(_Span(rows, chunk.start, slots.to(device), own))
        self._new_slots = torch.cat([span.slots[span.start :] for span in self._spans])

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, variant: Variant) -> Tensor:
        self._cache.write(layer, self._new_slots, keys, values)
        outputs = []
        for span in self._spans:
            first = max(0, span.start + 1 - variant.window) if variant.window else 0
            keys, values = self._cache.read(layer, span.slots[first:])
            visible = _visibility(span.start - first, span.ends - first, variant.window, queries.device)
            outputs.append(_attend(queries[span.rows].transpose(0, 1), keys, values, visible, variant))
        return torch.cat(outputs, dim=1).transpose(0, 1).contiguous()


def paged_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    paged_batch: Batch,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes [1, head, token, size] and returns [1, token, head, size]."""
    layer = paged_batch.num_layers_done
    paged_batch.num_layers_done += 1
    paged_batch.has_seen_window |= "sliding_window" in options
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    variant = Variant(scale, options.get("sliding_window"), softcap, s_aux)
    queries, keys, values = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return paged_batch.attend(layer, queries, keys, values, variant).unsqueeze(0), None


def _visibility(start: int, ends: Tensor, window: int | None, device: torch.device) -> Tensor | None:
    """The [query, key] mask for the queries from `start` on. A lone query sees every key, and gets None."""
    if len(ends) == 1:
        return None
    keys = torch.arange(start + len(ends), device=device)
    return (keys < ends.to(device)[:, None]) & (keys[start:, None] - keys < (window or len(keys)))


def _attend(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor | None, variant: Variant) -> Tensor:
    """The heads that share a KV head become extra query rows, so keys and values are never repeated."""
    scale, softcap, sinks = variant.scale, variant.softcap, variant.sinks
    num_heads, num_tokens, _ = queries.shape
    rows = queries.reshape(len(keys), -1, queries.shape[-1])
    mask = None if visible is None else visible.repeat(num_heads // len(keys), 1)
    if softcap is None and sinks is None:
        output = scaled_dot_product_attention(rows[None], keys[None], values[None], attn_mask=mask, scale=scale)
        return output.reshape(num_heads, num_tokens, -1)
    scores = (rows @ keys.transpose(1, 2)).float() * scale
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    if mask is not None:
        scores.masked_fill_(~mask, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().repeat_interleave(num_tokens).view(len(keys), -1, 1)], dim=-1)
    weights = scores.softmax(dim=-1)[..., : keys.shape[1]]
    return (weights.to(values.dtype) @ values).reshape(num_heads, num_tokens, -1)
