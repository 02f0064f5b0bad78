"""Drafts by copying what followed the last time that a sequence's final tokens occurred."""

import itertools
from collections.abc import Mapping

from rollserve.engine.sequence import Sequence


class NgramDrafter:
    cost = 0.0

    def __init__(self, sizes: range) -> None:
        self._sizes = sizes
        self._texts: dict[Sequence, str] = {}  # A token is one character, so that str.rfind() can do the search.

    def draft(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        return {sequence: self._continuation(sequence, length) for sequence, length in lengths.items()}

    def release(self, sequence: Sequence) -> None:
        self._texts.pop(sequence, None)

    def _continuation(self, sequence: Sequence, length: int) -> list[int]:
        """The longest match wins. A continuation that reaches the end of the text is a loop, and so goes round."""
        text = self._texts.get(sequence, "")
        text = self._texts[sequence] = text + "".join(map(chr, sequence.token_ids[len(text) :]))
        start = len(text)
        for size in self._sizes:
            if (found := text.rfind(text[-size:], 0, -1)) < 0:
                break
            start = found + size
        return list(itertools.islice(itertools.cycle(sequence.token_ids[start : start + length]), length))
