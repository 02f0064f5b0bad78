"""Reads text that arrives in pieces as if it were all there.

The methods are generators, which yield when they need more text. A format that is written with `yield from` on them
therefore gives the same result wherever the pieces are cut. Each character is scanned about once.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from rollserve import limits
from rollserve.worker.text.stops import safe_length

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

_BLANKS = re.compile(r"\s*")
_STRUCTURE = re.compile(r'[][{}"\\]')


class Reader:
    def __init__(self) -> None:
        self.is_complete = False  # No more text will come.
        self.is_cut_short = False  # The model had not ended it.
        self._text, self._at = "", 0
        self._taken: list[str] = []  # since the mark

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def mark(self) -> str:
        """Returns what has been read since the last mark."""
        taken, self._taken = self._taken, []
        return "".join(taken)

    @property
    def place(self) -> int:
        """For rewind(). It is valid until the next mark."""
        return len(self._taken)

    def rewind(self, place: int = 0) -> None:
        self.unread("".join(self._taken[place:]))
        del self._taken[place:]

    def unread(self, text: str) -> None:
        self._text, self._at = text + self._text[self._at :], 0

    def is_at(self, *literals: str) -> Reading[str]:
        """Returns the first of these that comes next, or an empty string. It is not consumed."""
        for literal in literals:
            while (head := self._text[self._at : self._at + len(literal)]) != literal and literal.startswith(head):
                if self.is_complete:
                    break
                yield
            if head == literal:
                return literal
        return ""

    def skip(self, *literals: str) -> Reading[str]:
        """Consumes any blanks, and then the first of these that comes next. Returns it, or an empty string."""
        yield from self.blanks()
        literal = yield from self.is_at(*literals)
        return self._take(self._at + len(literal))

    def blanks(self) -> Reading[str]:
        return (yield from self.run_of(_BLANKS))

    def run_of(self, characters: re.Pattern[str]) -> Reading[str]:
        """`characters` is a class of characters, followed by `*`."""
        pieces = []
        while True:
            match = characters.match(self._text, self._at)
            pieces.append(self._take(match.end() if match else self._at))
            if self._at < len(self._text) or self.is_complete:
                return "".join(pieces)
            yield

    def until(self, markers: Sequence[str], sink: Sink) -> Reading[str]:
        """Gives `sink` the text before the first marker. Returns that marker, unconsumed, or "" at the end."""
        pattern = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        while not (match := pattern.search(self._text, self._at)):
            safe = len(self._text) if self.is_complete else self._at + safe_length(self._text[self._at :], markers)
            sink(self._take(safe))
            if self.is_complete:
                return ""
            yield
        sink(self._take(match.start()))
        return match[0]

    def text_until(self, *markers: str) -> Reading[str | None]:
        """Returns the text before the first marker and consumes both, or returns None if there is no marker."""
        pieces: list[str] = []
        if not (marker := (yield from self.until(markers, pieces.append))):
            return None
        self._take(self._at + len(marker))
        return "".join(pieces)

    def bracketed(self, sink: Sink, depth: int = 0) -> Reading[bool]:
        """Gives `sink` the text up to the end of a JSON array or object. Returns whether it ended and can be parsed."""
        is_in_string, is_shallow, escaped = False, True, -1  # `escaped` is the index of a character after a backslash.
        while True:
            escaped = self._at if escaped == 0 else -1
            for match in _STRUCTURE.finditer(self._text, self._at):
                if is_in_string:
                    if match.start() != escaped:
                        escaped = match.end() if match[0] == "\\" else -1
                        is_in_string = match[0] != '"'
                elif match[0] in "[{":
                    depth += 1
                    is_shallow &= depth <= limits.MAX_JSON_DEPTH
                elif depth and match[0] in "]}":
                    if not (depth := depth - 1):
                        sink(self._take(match.end()))
                        return is_shallow
                else:
                    is_in_string = depth > 0 and match[0] == '"'
            escaped -= len(self._text)
            sink(self._take(len(self._text)))
            if self.is_complete:
                return False
            yield

    def _take(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        self._taken.append(text)
        return text
