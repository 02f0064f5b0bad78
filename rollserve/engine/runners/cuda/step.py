"""A step's inputs as one array of integers, which reaches the device in one copy."""

from array import array
from collections.abc import Iterable
from itertools import accumulate, chain, groupby
from operator import le
from typing import NamedTuple

import torch

from rollserve.engine.runners.cuda.adapters import GROUP_TOKENS, FusedAdapter
from rollserve.engine.runners.hooked import logit_rows
from rollserve.engine.sequence import BLOCK_SIZE, Chunk, blocks_for

SPAN_TOKENS = 256  # A longer chunk becomes several spans.
MAX_SPLITS = 64  # of one decoded token's keys
_MIN_SPLIT_KEYS = 64


class Span(NamedTuple):
    """A piece of attention's work. The kernels read these fields by position, as they do those of Merge and Group."""

    first_row: int
    start: int  # the first token's position
    length: int
    table: int  # where the sequence's block table begins
    split: int = 0
    num_splits: int = 1


class Merge(NamedTuple):
    """A decoded token would leave most of the device idle, so several spans may each take a split of its keys."""

    row: int
    first_split: int
    num_splits: int


class Group(NamedTuple):
    """Neighbouring tokens that have the same adapter."""

    first_row: int
    length: int
    directory: int  # its address


class Shape(NamedTuple):
    """All that the kernels' launches depend on. One CUDA graph serves every step that is padded to the same shape."""

    num_tokens: int
    num_logits: int
    num_prefills: int  # spans
    num_splits: int
    num_merges: int
    num_groups: int = 0

    def holds(self, other: "Shape") -> bool:
        return all(map(le, other, self))

    @property
    def section_sizes(self) -> list[int]:
        span, merge, group = len(Span._fields), len(Merge._fields), len(Group._fields)
        records = self.num_prefills * span, self.num_splits * span, self.num_merges * merge, self.num_groups * group
        return [*[self.num_tokens] * 3, self.num_logits, *records]


class Step:
    """Views of the array's sections. Block tables come last, so that their lengths move no other section."""

    def __init__(self, numbers: torch.Tensor, shape: Shape) -> None:
        self.numbers = numbers
        self.shape = shape
        sections = numbers.tensor_split(list(accumulate(shape.section_sizes)))
        self.token_ids, self.positions, self.slots, self.logit_rows = sections[:4]
        self.prefills, self.splits, self.merges, self.groups, self.tables = sections[4:]

    def on(self, device: torch.device) -> "Step":
        return self if self.numbers.device == device else Step(self.numbers.to(device), self.shape)


class Layout:
    """Where the tokens of some chunks go, and how their attention is divided."""

    def __init__(self, chunks: list[Chunk], split_budget: int) -> None:
        """The decoded tokens share `split_budget` splits by the lengths of their sequences, and get at least one."""
        self._token_ids, self._positions, self._slots, self._tables = (array("q") for _ in range(4))
        self._logit_rows = logit_rows(chunks) or [0]
        self._prefills: list[Span] = []
        self._splits: list[Span] = []
        self._merges: list[Merge] = []
        self._groups = _groups(chunks)
        num_keys = sum(chunk.end for chunk in chunks if chunk.end - chunk.start == 1)
        keys_per_split = max(-(-num_keys // split_budget), _MIN_SPLIT_KEYS)
        for chunk in chunks:
            self._add_spans(chunk, keys_per_split)
            self._add_tokens(chunk)
        self._prefills.sort(key=lambda span: -span.start)  # The longest work starts first.
        num_spans = len(self._prefills), len(self._splits), len(self._merges), len(self._groups)
        self.shape = Shape(len(self._token_ids), len(self._logit_rows), *num_spans)

    def pack(self, shape: Shape | None = None, spare_block: int = 0) -> torch.Tensor:
        """Pads the step to a larger `shape` with empty spans, and with tokens that are stored in `spare_block`."""
        records = chain(*self._prefills), chain(*self._splits), chain(*self._merges), chain(*self._groups)
        sections: list[Iterable[int]] = [self._token_ids, self._positions, self._slots, self._logit_rows, *records]
        numbers, sizes = array("q"), (shape or self.shape).section_sizes
        for section, end in zip(sections, accumulate(sizes), strict=True):
            numbers.extend(section)
            numbers += array("q", [spare_block * BLOCK_SIZE if section is self._slots else 0]) * (end - len(numbers))
        return torch.frombuffer(numbers + self._tables, dtype=torch.int64)

    def _add_spans(self, chunk: Chunk, keys_per_split: int) -> None:
        row, length, table = len(self._token_ids), chunk.end - chunk.start, len(self._tables)
        if length == 1:
            count = min(max(chunk.end // keys_per_split, 1), MAX_SPLITS)
            if count > 1:
                self._merges.append(Merge(row, len(self._splits), count))
            self._splits += (Span(row, chunk.start, 1, table, split, count) for split in range(count))
            return
        for done in range(0, length, SPAN_TOKENS):
            self._prefills.append(Span(row + done, chunk.start + done, min(SPAN_TOKENS, length - done), table))

    def _add_tokens(self, chunk: Chunk) -> None:
        table, positions = chunk.sequence.block_table, range(chunk.start, chunk.end)
        self._token_ids.fromlist(chunk.token_ids)
        shift = chunk.rotary_shift
        self._positions.extend(range(chunk.start + shift, chunk.end + shift))
        self._slots.fromlist([table[each // BLOCK_SIZE] * BLOCK_SIZE + each % BLOCK_SIZE for each in positions])
        self._tables.fromlist(table[: blocks_for(chunk.end)])


def _groups(chunks: list[Chunk]) -> list[Group]:
    groups: list[Group] = []
    end = 0
    for adapter, run in groupby(chunks, lambda chunk: chunk.sequence.adapter):
        start, end = end, end + sum(chunk.end - chunk.start for chunk in run)
        if adapter and isinstance(adapter.weights, FusedAdapter):
            address = adapter.weights.directory.data_ptr()
            groups += (Group(row, min(GROUP_TOKENS, end - row), address) for row in range(start, end, GROUP_TOKENS))
    return groups
