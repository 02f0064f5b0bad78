"""The interface of a source of draft tokens."""

from collections.abc import Mapping
from typing import Protocol

from rollserve.engine.sequence import Sequence


class Drafter(Protocol):
    @property
    def cost(self) -> float:
        """The time that drafting one token takes, as a share of one step of the model."""

    def draft(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        """Guesses up to so many next tokens of each sequence. The sequence's blocks have room for them."""

    def release(self, sequence: Sequence) -> None:
        """Forgets a sequence, which has ended or has given up its blocks."""
