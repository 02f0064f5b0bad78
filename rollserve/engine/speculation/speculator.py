"""Decides how many tokens to draft for each sequence of a step."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from rollserve.engine.blocks import BlockPool
from rollserve.engine.sequence import Chunk, Sequence
from rollserve.engine.speculation.drafter import Drafter

# A step of few rows mostly waits for the weights to be read. About this many rows take as long again to compute.
_ROWS_PER_READ = 16
_MEMORY = 0.9  # the weight that a sequence's record keeps at each step
_PRIOR_HITS, _PRIOR_TRIES = 0.7, 1.0
MAX_COST = 0.6  # A dearer drafter is never worth asking, given that prior.


@dataclass(slots=True)
class _Record:
    """A sequence's recent drafts. The record fades, so a sequence whose drafts once missed gets to try again."""

    hits: float = 0
    tries: float = 0

    @property
    def hit_rate(self) -> float:
        return (self.hits + _PRIOR_HITS) / (self.tries + _PRIOR_TRIES)


class Speculator:
    """A draft token is worth its row if the chance that it is accepted exceeds its share of the step's time. That
    chance falls along a draft, and the share grows with the batch. So drafts shrink by themselves when they miss or
    when the batch fills."""

    def __init__(self, drafter: Drafter, blocks: BlockPool, max_length: int) -> None:
        self.num_drafted = self.num_accepted = 0
        self._drafter, self._blocks, self._max_length = drafter, blocks, max_length
        self._records: dict[Sequence, _Record] = {}

    def extend(self, chunks: list[Chunk], num_left: Callable[[Sequence], int]) -> None:
        """Adds drafts to the chunks that decode. `num_left` says how many tokens a sequence may still generate."""
        least_chance = sum(chunk.end - chunk.start for chunk in chunks) / _ROWS_PER_READ + self._drafter.cost
        if least_chance >= 1:
            return
        lengths = {}
        for sequence in (chunk.sequence for chunk in chunks if chunk.decodes):
            length = min(self._worthwhile_length(sequence, least_chance), num_left(sequence) - 1)
            if length > 0 and self._blocks.grow(sequence, num_draft_tokens=length, num_spare=len(chunks)):
                lengths[sequence] = length
        drafts = self._drafter.draft(lengths)
        for chunk in chunks:
            if draft_ids := drafts.get(chunk.sequence):
                chunk.add_draft(draft_ids)

    def record(self, chunk: Chunk, num_accepted: int) -> None:
        """Tokens after the first miss were never tried."""
        record = self._records[chunk.sequence]
        record.hits += num_accepted
        record.tries += min(num_accepted + 1, len(chunk.draft_ids))
        self.num_drafted += len(chunk.draft_ids)
        self.num_accepted += num_accepted

    def release(self, sequence: Sequence) -> None:
        self._records.pop(sequence, None)
        self._drafter.release(sequence)

    def _worthwhile_length(self, sequence: Sequence, least_chance: float) -> int:
        record = self._records.setdefault(sequence, _Record())
        record.hits *= _MEMORY
        record.tries *= _MEMORY
        return min(self._max_length, int(math.log(least_chance, record.hit_rate)))
