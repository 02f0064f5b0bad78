"""Decodes with CUDA graphs: one launch replaces a thousand, and the model's Python is skipped."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch

from rollserve.engine.runners.cuda.device import Work
from rollserve.engine.runners.cuda.step import Step
from rollserve.engine.sequence import Chunk, Sequence, blocks_for

_MAX_SIZE = 512  # In a larger batch, the arithmetic hides the launches.


def batch_sizes(max_sequences: int) -> list[int]:
    """Lists the sizes that get a graph. Decoding is bound by reading the weights, so a little padding is cheap."""
    largest = min(max_sequences, _MAX_SIZE)
    sizes = (1, 2, 4, 8, *range(16, 128, 16), *range(128, _MAX_SIZE, 32))
    return [size for size in sizes if size < largest] + [largest]


class DecodeGraphs:
    """A graph reads and writes fixed addresses, so all graphs share one array of inputs and one of logits.

    A batch is padded to the next size with copies of a one-token sequence that lives in `spare_block`.
    """

    def __init__(
        self,
        forward: Callable[[Step], torch.Tensor],
        record: Callable[[Work], Work],
        *,
        device: torch.device,
        max_sequences: int,
        max_length: int,
        spare_block: int,
    ) -> None:
        self._padding = Chunk(Sequence(-1, [0], 1, 0, block_table=[spare_block]), 0, 1, 1)
        self._sizes = batch_sizes(max_sequences)
        largest = Step.pack([self._padding] * self._sizes[-1])
        capacity = largest.offsets[-1] + self._sizes[-1] * blocks_for(max_length)
        self._inputs = torch.zeros(capacity, dtype=torch.int64, device=device)
        self._logits = torch.empty_like(forward(largest.on(device)))
        self._replays: dict[int, Work] = {}
        for size in reversed(self._sizes):  # Smaller graphs then reuse the largest one's scratch memory.
            step = self._load([], size).over(self._inputs)
            self._replays[size] = record(partial(_compute, forward, step, self._logits[:size]))

    def can_run(self, chunks: list[Chunk]) -> bool:
        return len(chunks) <= self._sizes[-1] and all(c.end - c.start == c.num_logits == 1 for c in chunks)

    def run(self, chunks: list[Chunk]) -> torch.Tensor:
        """Returns the chunks' logits, which are valid until the next call."""
        size = self._sizes[bisect_left(self._sizes, len(chunks))]
        self._load(chunks, size)
        self._replays[size]()
        return self._logits[: len(chunks)]

    def _load(self, chunks: list[Chunk], size: int) -> Step:
        step = Step.pack(chunks + [self._padding] * (size - len(chunks)))
        self._inputs[: len(step.numbers)].copy_(step.numbers)
        return step


def _compute(forward: Callable[[Step], torch.Tensor], step: Step, logits: torch.Tensor) -> None:
    logits.copy_(forward(step))
