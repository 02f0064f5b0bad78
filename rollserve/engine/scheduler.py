"""Decides what each step computes, without tensors."""

from collections import OrderedDict
from collections.abc import Callable

from rollserve.engine.blocks import BlockPool
from rollserve.engine.sequence import Chunk, Sequence


class Scheduler:
    """First come, first served.

    Every running sequence advances at every step: by one token if it is decoding, or by what is left of the step's
    prefill budget. When blocks run out the newest sequence frees its blocks and waits to be recomputed, so the
    oldest always finishes.

    A block is published as soon as it is scheduled, and nothing is admitted while an earlier prompt is still using up
    the budget. So requests that arrive together compute a common prefix once: the later ones attend to it in the very
    step that completes it.
    """

    def __init__(
        self,
        blocks: BlockPool,
        *,
        max_sequences: int,
        max_prefill_tokens: int,
        busy_prefill_tokens: int | None = None,
        split_prompts: bool = True,
        on_release: Callable[[Sequence], None] = lambda _: None,
    ) -> None:
        self.blocks = blocks
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self.running: list[Sequence] = []  # oldest first; only the last can be in mid-prompt
        self.num_preemptions = 0
        self._max_sequences = max_sequences
        self._max_prefill_tokens = max_prefill_tokens
        self._busy_prefill_tokens = busy_prefill_tokens or max_prefill_tokens
        self._split_prompts = split_prompts
        self._on_release = on_release

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence.rid] = sequence

    def remove(self, sequence: Sequence) -> None:
        if self.waiting.pop(sequence.rid, None) is None:
            self.running.remove(sequence)
            self._release(sequence)

    def schedule(self) -> list[Chunk]:
        """Returns the next step's chunks. The caller must compute them all before it uses the scheduler again."""
        chunks: list[Chunk] = []
        budget = self._prefill_budget()
        while len(chunks) < len(self.running) or (budget > 0 and self._admit()):
            sequence = self.running[len(chunks)]
            if not self.blocks.grow(sequence):
                self._preempt_newest()
                continue
            num_tokens = min(sequence.num_pending, budget) if self._split_prompts else sequence.num_pending
            if sequence.num_pending > 1:
                budget -= num_tokens
            chunks.append(self._advance(sequence, num_tokens))
        return chunks

    def _prefill_budget(self) -> int:
        """Prefill delays the sequences that are decoding, so its budget is smaller while there are any. The budget
        grows with their number, since a larger batch's step takes longer anyway."""
        num_decoding = sum(sequence.num_pending == 1 for sequence in self.running)
        if not num_decoding:
            return self._max_prefill_tokens
        return min(self._max_prefill_tokens, max(self._busy_prefill_tokens, 2 * num_decoding))

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self._max_sequences:
            return False
        sequence = next(iter(self.waiting.values()))
        # Keep a block for each running sequence to grow into, or the newcomer would be preempted at once.
        if not self.blocks.admit(sequence, num_spare=len(self.running)):
            return False
        if sequence.num_generated == 0:
            sequence.num_cached_tokens = sequence.num_computed
        self.running.append(self.waiting.pop(sequence.rid))
        return True

    def _advance(self, sequence: Sequence, num_tokens: int) -> Chunk:
        start, end = sequence.num_computed, sequence.num_computed + num_tokens
        num_logits = max(0, end - sequence.next_logits_position)
        sequence.num_computed = end
        sequence.next_logits_position += num_logits
        self.blocks.publish(sequence, start, end)
        return Chunk(sequence, start, end, num_logits)

    def _preempt_newest(self) -> None:
        sequence = self.running.pop()
        self._release(sequence)
        self.waiting[sequence.rid] = sequence
        self.waiting.move_to_end(sequence.rid, last=False)
        self.num_preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        self.blocks.release(sequence)
        self._on_release(sequence)
