"""Runs steps as CUDA graphs: one launch replaces hundreds, and the model's Python is skipped."""

from collections.abc import Callable
from functools import partial

import torch

from rollserve.engine.runners.cuda.adapters import GROUP_TOKENS
from rollserve.engine.runners.cuda.device import Work, staged
from rollserve.engine.runners.cuda.step import SPAN_TOKENS, Layout, Shape, Step
from rollserve.engine.sequence import Chunk, Sequence, blocks_for

_MAX_DECODES = 512
_MAX_TOKENS = 1024  # In a larger step, the arithmetic hides the launches.
_MAX_PROMPTS = 8  # Each span of padding takes a little time in every layer.
_MAX_ADAPTERS = 64  # So does each group.


def batch_sizes(max_sequences: int) -> list[int]:
    """Lists the sizes that get a graph. Decoding is bound by reading the weights, so a little padding is cheap."""
    largest = min(max_sequences, _MAX_DECODES)
    sizes = (1, 2, 4, 8, *range(16, 128, 16), *range(128, _MAX_DECODES, 32))
    return [size for size in sizes if size < largest] + [largest]


def graph_shapes(max_sequences: int, max_prefill_tokens: int, split_budget: int) -> list[Shape]:
    """Lists the shapes of steps that only decode, and then of those with prompts. The first that fits is best."""

    def shape(num_tokens: int, num_prefills: int) -> Shape:
        count = min(num_tokens, max_sequences)
        return Shape(num_tokens, count, num_prefills, count + split_budget, min(count, split_budget // 2))

    shapes = [shape(size, 0) for size in batch_sizes(max_sequences)]
    for num_tokens in (16, 32, *range(64, _MAX_TOKENS + 1, 64)):
        shapes.append(shape(num_tokens, min(max_sequences, _MAX_PROMPTS) + num_tokens // SPAN_TOKENS))
        if num_tokens >= max_prefill_tokens + max_sequences:
            break
    return shapes


def with_adapters(shapes: list[Shape]) -> list[Shape]:
    """Follows each shape with one that also has the adapters' kernels, which other steps are spared."""

    def adapted(shape: Shape) -> Shape:
        num_groups = min(shape.num_logits, _MAX_ADAPTERS) + shape.num_tokens // GROUP_TOKENS
        return shape._replace(num_groups=min(num_groups, shape.num_tokens))

    return [each for shape in shapes for each in (shape, adapted(shape))]


class Graphs:
    """A graph reads and writes fixed addresses, so all graphs share one array of inputs and one of logits."""

    def __init__(
        self,
        forward: Callable[[Step], torch.Tensor],
        record: Callable[[Work], Work],
        shapes: list[Shape],
        *,
        device: torch.device,
        max_length: int,
        spare_block: int,
    ) -> None:
        self._shapes, self._spare_block = shapes, spare_block
        table = blocks_for(max_length)
        capacity = max(sum(each.section_sizes) + (each.num_splits + each.num_prefills) * table for each in shapes)
        self._inputs = torch.zeros(capacity, dtype=torch.int64, device=device)
        idle = Layout([Chunk(Sequence(-1, [0], 1, 0, block_table=[spare_block]), 0, 1, 1)], split_budget=1)
        row = forward(self._load(idle, idle.shape))[0]
        self._logits = row.new_empty(max(shape.num_logits for shape in shapes), len(row))
        self._replays: dict[Shape, Work] = {}
        for shape in sorted(shapes, reverse=True):  # Smaller graphs then reuse the largest one's scratch memory.
            logits = self._logits[: shape.num_logits]
            self._replays[shape] = record(partial(_compute, forward, self._load(idle, shape), logits))

    def run(self, layout: Layout) -> torch.Tensor | None:
        """Returns logits that begin with the layout's and are valid until the next call, or None if no graph fits."""
        shape = next((shape for shape in self._shapes if shape.holds(layout.shape)), None)
        if shape is None:
            return None
        self._load(layout, shape)
        self._replays[shape]()
        return self._logits

    def _load(self, layout: Layout, shape: Shape) -> Step:
        numbers = staged(layout.pack(shape, self._spare_block), self._inputs.device)
        self._inputs[: len(numbers)].copy_(numbers, non_blocking=True)
        return Step(self._inputs, shape)


def _compute(forward: Callable[[Step], torch.Tensor], step: Step, logits: torch.Tensor) -> None:
    logits.copy_(forward(step))
