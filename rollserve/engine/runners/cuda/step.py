"""A step's inputs as one array of integers, which reaches the device in one copy."""

from array import array
from itertools import accumulate
from typing import Self

import torch

from rollserve.engine.runners.hooked import logit_rows
from rollserve.engine.sequence import BLOCK_SIZE, Chunk, blocks_for

SPAN_FIELDS = 4  # a span describes a chunk: its first row, first position, length, and where its block table begins


class Step:
    """Views of the array's sections.

    Block tables come last, end to end. So steps that decode equally many sequences have the same `offsets` whatever
    their lengths, and a single CUDA graph serves them all.
    """

    def __init__(self, numbers: torch.Tensor, offsets: list[int], longest_chunk: int) -> None:
        self.numbers = numbers
        self.offsets = offsets
        self.longest_chunk = longest_chunk
        sections = numbers.tensor_split(offsets)
        self.token_ids, self.positions, self.slots, self.logit_rows, decodes, prefills, self.tables = sections
        self.decode_spans = decodes.view(-1, SPAN_FIELDS)  # the chunks of one token
        self.prefill_spans = prefills.view(-1, SPAN_FIELDS)

    @classmethod
    def pack(cls, chunks: list[Chunk]) -> Self:
        token_ids, positions, slots, decodes, prefills, tables = (array("q") for _ in range(6))
        for chunk in chunks:
            table, span = chunk.sequence.block_table, range(chunk.start, chunk.end)
            (decodes if len(span) == 1 else prefills).fromlist([len(token_ids), chunk.start, len(span), len(tables)])
            token_ids.fromlist(chunk.token_ids)
            positions.extend(span)
            slots.fromlist([table[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE for position in span])
            tables.fromlist(table[: blocks_for(chunk.end)])
        heads = [token_ids, positions, slots, array("q", logit_rows(chunks) or [0]), decodes, prefills]
        numbers = torch.frombuffer(bytearray().join([*heads, tables]), dtype=torch.int64)
        return cls(numbers, list(accumulate(map(len, heads))), max(chunk.end - chunk.start for chunk in chunks))

    def over(self, numbers: torch.Tensor) -> "Step":
        """Returns a step with the same layout over another array."""
        return Step(numbers, self.offsets, self.longest_chunk)

    def on(self, device: torch.device) -> "Step":
        return self if self.numbers.device == device else self.over(self.numbers.to(device))
