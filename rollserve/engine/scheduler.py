"""Decides what each step computes, without tensors."""

import bisect
import itertools
import operator
from collections.abc import Callable, Collection

from rollserve.engine.blocks import BlockPool
from rollserve.engine.sequence import Chunk, Sequence

_ARRIVAL = operator.attrgetter("arrival")


class Scheduler:
    """Each step decodes one token of every running sequence, and spends a budget of tokens on prompts.

    Prompts are served in order of arrival, except that up to half of the budget goes to those that are much shorter
    than one ahead of them. So a short request does not wait for long ones, and the oldest prompt always advances. When
    blocks run out the newest sequence frees its blocks and waits to be recomputed, so the oldest always finishes.

    A block is published as soon as it is scheduled, and a prompt is not admitted while another is about to compute its
    next block. So requests that arrive together compute a common prefix once: the later ones attend to it in the very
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
        on_release: Collection[Callable[[Sequence], None]] = (),
    ) -> None:
        self.blocks = blocks
        self.waiting: dict[int, Sequence] = {}
        self.running: list[Sequence] = []  # in order of arrival
        self.num_preemptions = 0
        self._max_sequences = max_sequences
        self._max_prefill_tokens = max_prefill_tokens
        self._busy_prefill_tokens = busy_prefill_tokens or max_prefill_tokens
        self._split_prompts = split_prompts
        self._on_release = on_release
        self._arrivals = itertools.count()

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals)
        self.waiting[sequence.rid] = sequence

    def remove(self, sequence: Sequence) -> None:
        if self.waiting.pop(sequence.rid, None) is None:
            self.running.remove(sequence)
            self._release(sequence)

    def schedule(self) -> list[Chunk]:
        """Returns the next step's chunks. The caller must compute them all before it uses the scheduler again."""
        budget = self._prefill_budget()
        chunks = self._decode()
        prompts = [*(sequence for sequence in self.running if sequence.num_pending > 1), *self.waiting.values()]
        if prompts:
            least_budget = budget if chunks else budget // 4  # A step that decodes has a small budget already.
            chunks += self._prefill(sorted(prompts, key=_ARRIVAL), budget, least_budget)
        return chunks

    def accept_draft_token(self, sequence: Sequence) -> None:
        """Says that the step computed the sequence's next token too. Only now may its block be published."""
        self._advance(sequence, 1)

    def take_back_last_token(self, sequence: Sequence) -> None:
        """Says that the logits of the sequence's last token were not used, so a later step must compute them again."""
        sequence.num_computed -= 1
        sequence.next_logits_position -= 1

    def _decode(self) -> list[Chunk]:
        chunks, index = [], 0
        while index < len(self.running):
            sequence = self.running[index]
            if not self.blocks.grow(sequence):
                self._preempt_newest()
                continue
            # A runner that cannot split prompts must also advance every sequence at each step.
            if sequence.num_pending == 1 and not (sequence.is_paused and self._split_prompts):
                chunks.append(self._advance(sequence, 1))
            index += 1
        return chunks

    def _prefill(self, prompts: list[Sequence], budget: int, least_budget: int) -> list[Chunk]:
        chunks = self._overtake(prompts, budget) if self._admit(prompts[0]) else []
        spent = sum(chunk.end - chunk.start for chunk in chunks)
        if any(not chunk.sequence.num_pending for chunk in chunks):  # A first token waits for this step to end.
            budget = min(budget, max(2 * spent, least_budget))
        left, served, may_admit = max(1, budget - spent), {chunk.sequence for chunk in chunks}, True
        for sequence in (sequence for sequence in prompts if sequence not in served):
            if left <= 0:
                break
            if sequence.rid in self.waiting and not (may_admit := may_admit and self._admit(sequence)):
                continue
            chunks.append(chunk := self._advance(sequence, left))
            left -= chunk.end - chunk.start
        return chunks

    def _overtake(self, prompts: list[Sequence], budget: int) -> list[Chunk]:
        """Serves, shortest first, the prompts that have at most half as much left as one that is ahead of them."""
        lengths = [self.blocks.num_uncomputed(sequence) for sequence in prompts]
        longest_ahead = itertools.accumulate(lengths, max, initial=0)
        short = [
            (length, sequence)
            for length, sequence, longest in zip(lengths, prompts, longest_ahead, strict=False)
            if longest > budget and 2 * length <= longest
        ]
        chunks, left = [], budget // 2
        for _, sequence in sorted(short, key=operator.itemgetter(0)):
            if left > 0 and self._admit(sequence):
                chunks.append(chunk := self._advance(sequence, left))
                left -= chunk.end - chunk.start
        return chunks

    def _prefill_budget(self) -> int:
        """Prefill delays the sequences that are decoding, so its budget is smaller while there are any. The budget
        grows with their number, since a larger batch's step takes longer anyway."""
        num_decoding = sum(sequence.num_pending == 1 for sequence in self.running)
        if not num_decoding:
            return self._max_prefill_tokens
        return min(self._max_prefill_tokens, max(self._busy_prefill_tokens, 2 * num_decoding))

    def _admit(self, sequence: Sequence) -> bool:
        """Starts the sequence if it is waiting and can start. Returns whether it is running."""
        if sequence.rid not in self.waiting:
            return True
        if len(self.running) >= self._max_sequences or self.blocks.is_next_block_due(sequence, self.running):
            return False
        # Keep a block for each running sequence to grow into, or the newcomer would be preempted at once.
        if not self.blocks.admit(sequence, num_spare=len(self.running)):
            return False
        if sequence.num_generated == 0:
            sequence.num_cached_tokens = sequence.num_computed
        bisect.insort(self.running, self.waiting.pop(sequence.rid), key=_ARRIVAL)
        return True

    def _advance(self, sequence: Sequence, most_tokens: int) -> Chunk:
        num_tokens = min(sequence.num_pending, most_tokens) if self._split_prompts else sequence.num_pending
        start, end = sequence.num_computed, sequence.num_computed + num_tokens
        end = sequence.media.chunk_end(end) if sequence.media else end
        num_logits = max(0, end - sequence.next_logits_position)
        sequence.num_computed = end
        sequence.next_logits_position += num_logits
        self.blocks.publish(sequence, start, end)
        return Chunk(sequence, start, end, num_logits)

    def _preempt_newest(self) -> None:
        sequence = self.running.pop()
        self._release(sequence)
        self.waiting[sequence.rid] = sequence
        self.num_preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        self.blocks.release(sequence)
        for release in self._on_release:
            release(sequence)
