"""A prompt's images and sounds, as the decoder gets them: vectors in place of tokens, and perhaps other positions."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollserve.engine.sequence import Chunk

Floats = NDArray[np.float32]
Integers = NDArray[np.int32]


@dataclass(frozen=True)
class Encoded:
    """One image or sound, as its encoder gives it."""

    digest: bytes
    vectors: Floats  # [token, layer, hidden]: the first replaces the embedding, and others add to their layer's input
    offsets: Integers | None = None  # [token, rotary pair]: each position, counted from the item's first


class PromptMedia:
    def __init__(self, places: Integers, items: list[Encoded], *, is_bidirectional: bool) -> None:
        """`places` are the positions of all the items' tokens. If bidirectional, an item's tokens see each other."""
        self._places, self._items = places, items
        self._is_bidirectional = is_bidirectional
        self._own = [places[a:b] for a, b in pairwise(accumulate((len(item.vectors) for item in items), initial=0))]

    def salt(self, start: int, end: int) -> bytes:
        return b"".join(item.digest for item, own in self._within(start, end))

    def chunk_end(self, end: int) -> int:
        if not self._is_bidirectional:
            return end
        return next((int(own[-1]) + 1 for own in self._own if own[0] < end <= own[-1]), end)

    def shift(self, position: int) -> int:
        """An item whose tokens lie on a grid takes fewer rotary positions than it has tokens."""
        before = (item for item, own in zip(self._items, self._own, strict=True) if own[-1] < position)
        return sum(int(item.offsets.max()) + 1 - len(item.vectors) for item in before if item.offsets is not None)

    def _within(self, start: int, end: int) -> list[tuple[Encoded, Integers]]:
        pairs = zip(self._items, self._own, strict=True)
        return [(item, own) for item, own in pairs if own[0] < end and own[-1] >= start]


class StepMedia(NamedTuple):
    """The media of a step's packed tokens."""

    rows: Integers  # of the tokens that have vectors
    vectors: Floats
    rotary_positions: Integers | None  # [token, rotary pair]
    visible_ends: Integers | None  # [token]: the end of the positions that each sees


def has_vectors(chunk: Chunk) -> bool:
    return bool(chunk.sequence.media and chunk.sequence.media.salt(chunk.start, chunk.end))


def step_media(chunks: list[Chunk]) -> StepMedia | None:
    """Returns None if the step is like one of text alone."""
    if not any(has_vectors(chunk) or chunk.rotary_shift for chunk in chunks):
        return None
    positions = np.concatenate([np.arange(chunk.start, chunk.end, dtype=np.int32) for chunk in chunks])
    all_media = [chunk.sequence.media for chunk in chunks if isinstance(chunk.sequence.media, PromptMedia)]
    grid = next((media._items[0].offsets for media in all_media), None)
    rotary = None if grid is None else np.repeat(positions[:, None], grid.shape[1], axis=1)
    ends = positions + 1 if all_media[0]._is_bidirectional else None
    rows, vectors, first_row = [np.empty(0, np.int32)], [all_media[0]._items[0].vectors[:0]], 0
    for chunk in chunks:
        media, to_row = chunk.sequence.media, first_row - chunk.start
        first_row += chunk.end - chunk.start
        if not isinstance(media, PromptMedia):
            continue
        if rotary is not None:
            rotary[chunk.start + to_row : first_row] += chunk.rotary_shift
        for item, own in media._within(chunk.start, chunk.end):
            inside = (own >= chunk.start) & (own < chunk.end)
            rows.append(own[inside] + to_row)
            vectors.append(item.vectors[inside])
            if ends is not None:
                ends[rows[-1]] = own[-1] + 1
            if rotary is not None and item.offsets is not None:
                rotary[rows[-1]] = own[0] + media.shift(own[0]) + item.offsets[inside]
                rotary[own[-1] + 1 + to_row : first_row] += media.shift(own[-1] + 1) - media.shift(own[0])
    return StepMedia(np.concatenate(rows), np.concatenate(vectors), rotary, ends)
