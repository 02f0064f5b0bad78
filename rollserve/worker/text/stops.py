"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


def find_stop(text: str, stops: Sequence[str]) -> tuple[int, int] | None:
    """The start and end of the stop string that is complete first; of two that end together, the longer."""
    matches = [(start + len(stop), start) for stop in stops if (start := text.find(stop)) >= 0]
    if not matches:
        return None
    end, start = min(matches)
    return start, end


def safe_length(text: str, stops: Sequence[str]) -> int:
    """How much of `text` cannot be the start of a stop string, whatever follows.

    It looks no further than the first place that could, so a caller that drops the safe part pays for each place once.
    """
    for start in range(max(0, len(text) - max(map(len, stops), default=0) + 1), len(text)):
        tail = text[start:]
        for stop in stops:
            if stop.startswith(tail):
                return start
    return len(text)
