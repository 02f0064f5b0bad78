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
    """How much of `text` cannot be the start of a stop string, whatever follows."""
    length = len(text)
    for stop in stops:
        start = text.find(stop[0], max(0, len(text) - len(stop) + 1), length)
        while start >= 0 and not stop.startswith(text[start:]):
            start = text.find(stop[0], start + 1, length)
        if start >= 0:
            length = start
    return length
