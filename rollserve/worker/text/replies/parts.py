"""Collects the parts that a format finds."""

import json
from collections.abc import Mapping
from typing import Any, Literal

from rollserve.protocol import ReplyPart
from rollserve.worker.text.replies.reader import Reader


class Parts:
    """Blanks around calls and around reasoning are dropped. Text that only looked like a call stays text."""

    def __init__(
        self, reader: Reader, schemas: Mapping[str, Any], *, streams_arguments: bool, max_calls: int | None
    ) -> None:
        """With `streams_arguments` a call is given out once its name is known, and otherwise once it is valid."""
        self.schemas = schemas  # of each declared function's parameters
        self.streams_arguments = streams_arguments
        self.is_reasoning = False
        self.is_done = False
        self._reader, self._calls_left = reader, max_calls
        self._found: list[ReplyPart] = []
        self._blanks: list[str] = []  # that are dropped if this kind of text ends here
        self._drops_blanks = False
        self._name, self._arguments = "", list[str]()

    def take(self) -> list[ReplyPart]:
        found, self._found = self._found, []
        return found

    def say(self, text: str) -> None:
        """Adds to the reasoning while that lasts, and otherwise to the text."""
        text = text.lstrip() if self._drops_blanks else text
        if body := text.rstrip():
            self._add("reasoning" if self.is_reasoning else "text", "".join(self._blanks) + body)
            self._blanks, self._drops_blanks = [], False
        self._blanks.append(text[len(body) :])

    def switch(self, *, is_reasoning: bool) -> None:
        self.is_reasoning, self._blanks, self._drops_blanks = is_reasoning, [], True

    def finish(self) -> None:
        if not self.is_reasoning:
            self._add("text", "".join(self._blanks))

    def begin_call(self, name: str) -> None:
        self._name, self._arguments = name, []
        if self.streams_arguments:
            self._announce()

    def add_arguments(self, text: str) -> None:
        if self.streams_arguments:
            self._add("call", text)
            self._reader.mark()
        else:
            self._arguments.append(text)

    def end_call(self) -> bool:
        """Returns False if it was no call after all."""
        if self.streams_arguments:
            self._count_call()
            return True
        try:
            self.add_call(self._name, to_json(json.loads("".join(self._arguments), strict=False)))
        except (ValueError, RecursionError):
            return False
        return True

    def add_call(self, name: str, arguments: str) -> None:
        self._name = name
        self._announce()
        self._add("call", arguments)
        self._count_call()

    def _announce(self) -> None:
        if not self.is_done:
            self._found.append(ReplyPart("call", "", self._name))
        self.switch(is_reasoning=False)
        self._reader.mark()

    def _count_call(self) -> None:
        self._reader.mark()
        if self._calls_left is not None:
            self._calls_left -= 1
            self.is_done |= not self._calls_left

    def _add(self, kind: Literal["text", "reasoning", "call"], text: str) -> None:
        if self.is_done or not text:
            return
        if self._found and self._found[-1].kind == kind:
            self._found[-1].text += text
        else:
            self._found.append(ReplyPart(kind, text))


def to_json(value: Any) -> str:
    """Raises ValueError for a number that JSON lacks. Half of a surrogate pair stays escaped."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace").decode()


def is_name(text: object) -> bool:
    return isinstance(text, str) and text.isprintable() and text != ""
