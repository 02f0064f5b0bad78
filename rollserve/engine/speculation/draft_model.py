"""Drafts with a smaller model that has the same vocabulary."""

from collections.abc import Mapping
from dataclasses import replace

from rollserve.engine.runners.base import Runner
from rollserve.engine.sequence import Chunk, Sequence

_CATCH_UP_TOKENS = 128  # in one step, so that a long prompt does not stall the streams


class ModelDrafter:
    """The draft model has a KV cache of its own, in which a sequence uses the same blocks as in the model's.

    It reads a sequence only when a draft is wanted, so it costs nothing while the batch is full.
    """

    def __init__(self, runner: Runner, *, cost: float, window: int, vocab_size: int) -> None:
        """`vocab_size` is the model's. The two may pad one vocabulary to different sizes."""
        self.cost = cost
        self.runner, self._window = runner, window
        self._vocab_size = min(vocab_size, runner.vocab_size)
        # Each sequence as the draft model last saw it, with its drafts and with how much of that it has computed.
        self._shadows: dict[Sequence, Sequence] = {}

    def draft(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        ends = {sequence: min(self._window, len(sequence.token_ids) + length) for sequence, length in lengths.items()}
        shadows = {sequence: self._shadow(sequence) for sequence in lengths}
        budget = _CATCH_UP_TOKENS
        while chunks := self._next_chunks([shadows[s] for s in ends if len(shadows[s].token_ids) < ends[s]], budget):
            budget -= sum(map(_tokens_caught_up, chunks))
            self._compute(chunks)
        return {sequence: shadow.token_ids[len(sequence.token_ids) :] for sequence, shadow in shadows.items()}

    def release(self, sequence: Sequence) -> None:
        self._shadows.pop(sequence, None)

    def _shadow(self, sequence: Sequence) -> Sequence:
        """Keeps what was computed of the last draft, as far as the sequence has followed it."""
        token_ids, num_valid = sequence.token_ids, 0
        if last := self._shadows.get(sequence):
            limit = min(last.num_computed, len(token_ids) - 1)
            drafted = range(last.num_prompt_tokens, limit)
            num_valid = next((index for index in drafted if last.token_ids[index] != token_ids[index]), limit)
        shadow = replace(sequence, token_ids=token_ids.copy(), num_prompt_tokens=len(token_ids), num_computed=num_valid)
        shadow.adapter = shadow.media = None
        self._shadows[sequence] = shadow
        return shadow

    def _next_chunks(self, shadows: list[Sequence], budget: int) -> list[Chunk]:
        """Leaves out a sequence with a token for which the draft model has no embedding."""
        chunks = []
        for shadow in shadows:
            start, end = shadow.num_computed, shadow.num_computed + min(shadow.num_pending, budget)
            chunk = Chunk(shadow, start, end, num_logits=int(end == len(shadow.token_ids)))
            if start < end and max(chunk.token_ids) < self._vocab_size:
                budget -= _tokens_caught_up(chunk)
                chunks.append(chunk)
        return chunks

    def _compute(self, chunks: list[Chunk]) -> None:
        tokens = iter(self.runner.forward(chunks)[:, : self._vocab_size].argmax(axis=1).tolist())
        for chunk in chunks:
            chunk.sequence.num_computed = chunk.end
            if chunk.num_logits:
                chunk.sequence.token_ids.append(next(tokens))


def _tokens_caught_up(chunk: Chunk) -> int:
    return chunk.end - chunk.start - chunk.num_logits
