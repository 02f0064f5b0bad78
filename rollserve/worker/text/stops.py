"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


def find_stop(text: str, stops: Sequence[str]) -> tuple[int, int] | None:
    """Returns the start and end of the stop string that ends first. The longer one wins a tie."""
    matches = [(start + len(stop), start) for stop in stops if (start := text.find(stop)) >= 0]
    if not matches:
        return None
    end, start = min(matches)
    return start, end


def safe_length(text: str, stops: Sequence[str]) -> int:
    """Returns how much of `text` cannot be the start of a stop string, whatever follows.

    The search ends at the first possible start, so a caller that drops the safe part scans each position once.
    """
    for start in range(max(0, len(text) - max(map(len, stops), default=0) + 1), len(text)):
        tail = text[start:]
        for stop in stops:
            if stop.startswith(tail):
                return start
    return len(text)
