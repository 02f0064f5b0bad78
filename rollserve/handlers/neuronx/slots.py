"""Our rolling batch on a device that keeps one whole KV slot for each sequence."""

import torch

from rollserve.engine.blocks import BlockPool
from rollserve.engine.interface import Limits, Request
from rollserve.engine.rolling import RollingBatchEngine
from rollserve.engine.runners.base import Runner
from rollserve.engine.sampler import Floats
from rollserve.engine.scheduler import Scheduler
from rollserve.engine.sequence import Chunk, Sequence, blocks_for
from rollserve.errors import InvalidRequestError
from rollserve.handlers.neuronx.compiled import CompiledModel, Row, Shape
from rollserve.handlers.vendor.requests import refuse_unsupported


class SlotRunner(Runner):
    name = "neuron"
    paged = False

    def __init__(self, model: CompiledModel, num_slots: int, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self._model = model
        self._free = list(reversed(range(num_slots)))
        self._slots: dict[Sequence, int] = {}

    def allocate(self, num_blocks: int) -> None:
        """The slots were allocated with the model."""

    @torch.inference_mode()
    def forward(self, chunks: list[Chunk]) -> Floats:
        """A decode corrupts the slots that it leaves out. So one decode covers every running sequence (the
        scheduler advances them all at each step), and runs before the prefills of new slots."""
        for chunk in chunks:
            if chunk.start == 0:
                self._slots[chunk.sequence] = self._free.pop()
        by_slot = {self._slots[chunk.sequence]: chunk for chunk in chunks}
        decoding = [(slot, chunk) for slot, chunk in sorted(by_slot.items()) if chunk.start > 0 or chunk.end == 1]
        rows = [Row(slot, chunk.token_ids[0], chunk.start) for slot, chunk in decoding]
        logits = dict(zip((row.slot for row in rows), self._model.decode(rows), strict=True)) if rows else {}
        for slot, chunk in by_slot.items():
            if slot not in logits:
                logits[slot] = self._model.prefill(slot, chunk.token_ids)
        # The vocabulary may have been padded, to divide among the cores.
        return torch.stack([logits[slot][: self.vocab_size] for slot in by_slot]).float().numpy()

    def release(self, sequence: Sequence) -> None:
        if sequence in self._slots:
            self._free.append(self._slots.pop(sequence))


class SlotEngine(RollingBatchEngine):
    def __init__(self, model: CompiledModel, shape: Shape, limits: Limits, max_prefill_tokens: int | None) -> None:
        runner = SlotRunner(model, shape.num_slots, limits.vocab_size)
        # Every slot can be full and still have the scheduler's spare block, so nothing is preempted.
        num_blocks = shape.num_slots * (blocks_for(limits.max_total_tokens) + 1)
        scheduler = Scheduler(
            BlockPool(num_blocks, 0, share_prefixes=False),
            max_sequences=shape.num_slots,
            max_prefill_tokens=max_prefill_tokens or limits.max_total_tokens,
            split_prompts=False,
            on_release=[runner.release],
        )
        super().__init__(runner, scheduler, limits)
        self._model = model

    def add(self, request: Request) -> None:
        # A prefill gives only its last logits.
        refuse_unsupported("neuronx", request.sampling, None, "prompt_logprobs")
        if len(request.prompt_ids) == 1 and not self._model.takes_lone_token:
            raise InvalidRequestError(
                f"{self._model.library.distribution} gives wrong text for a prompt of one token. Send a longer prompt."
            )
        super().add(request)
