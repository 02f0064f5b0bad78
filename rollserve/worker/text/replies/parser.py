"""Splits one sequence's text into parts. Where its pieces are cut makes no difference."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rollserve.protocol import ReplyPart
from rollserve.worker.text.replies import harmony, json_calls
from rollserve.worker.text.replies.formats import HARMONY, PLAIN, CallFormat, ReasoningFormat
from rollserve.worker.text.replies.parts import Parts
from rollserve.worker.text.replies.reader import Reader, Reading


@dataclass(frozen=True, kw_only=True)
class Expectation:
    """What a reply to one prompt may have."""

    reasoning: ReasoningFormat | None = None
    is_reasoning_open: bool = False  # The prompt has begun it.
    calls: CallFormat = PLAIN
    schemas: Mapping[str, Any] = field(default_factory=dict)  # of each function's parameters
    is_call_forced: bool = False
    answer_prefix: str = ""  # which a grammar puts before a forced call
    max_calls: int | None = None
    streams_arguments: bool = False

    @property
    def tokens(self) -> tuple[str, ...]:
        """What the parser must see, even if it is a special token."""
        if self.reasoning is HARMONY:
            return harmony.MARKERS
        return *self.calls.tokens, *((self.reasoning.start, self.reasoning.end) if self.reasoning else ())


class ReplyParser:
    def __init__(self, expected: Expectation) -> None:
        self.tokens = expected.tokens
        self.num_reasoning_tokens = 0  # with the markers around it
        self._num_undecided = 0  # tokens that have made no part yet, and may be the beginning of a marker
        self._expected = expected
        self._reader = Reader()
        self._parts = Parts(
            self._reader, expected.schemas, streams_arguments=expected.streams_arguments, max_calls=expected.max_calls
        )
        self._reading = self._read()
        next(self._reading, None)

    @property
    def is_done(self) -> bool:
        """Whether the reply should end here, although the model has not ended it."""
        return self._parts.is_done

    def feed(self, text: str) -> list[ReplyPart]:
        """Takes one token's text."""
        was_reasoning = self._parts.is_reasoning
        self._reader.feed(text)
        parts = self._advance()
        self._num_undecided += 1
        if is_reasoning := was_reasoning or self._parts.is_reasoning:
            self.num_reasoning_tokens += self._num_undecided
        if is_reasoning or parts:
            self._num_undecided = 0
        return parts

    def finish(self, *, is_cut_short: bool = False) -> list[ReplyPart]:
        self._reader.is_complete, self._reader.is_cut_short = True, is_cut_short
        return self._advance()

    def _advance(self) -> list[ReplyPart]:
        next(self._reading, None)
        return self._parts.take()

    def _read(self) -> Reading[None]:
        expected, reader, parts = self._expected, self._reader, self._parts
        if expected.reasoning is HARMONY and not expected.is_call_forced:
            yield from harmony.read_messages(reader, parts)
        else:
            if expected.reasoning:
                yield from self._read_reasoning(expected.reasoning)
            if expected.is_call_forced:
                yield from self._read_forced_call()
            yield from self._read_answer()
        parts.finish()

    def _read_reasoning(self, form: ReasoningFormat) -> Reading[None]:
        reader, parts = self._reader, self._parts
        if not (self._expected.is_reasoning_open or (yield from reader.skip(form.start))):
            reader.rewind()
            return
        parts.switch(is_reasoning=True)
        markers = (form.end, *(self._expected.calls.markers if form.ends_at_call else ()))
        if (yield from reader.until(markers, parts.say)) not in (form.end, ""):
            # It is a call only if the model ends its reply without ending its reasoning. Otherwise it was a mention.
            held: list[str] = []
            if not (yield from reader.until([form.end], held.append)) and not reader.is_cut_short:
                parts.switch(is_reasoning=False)
                reader.unread("".join(held))
                return
            parts.say("".join(held))
        if (yield from reader.skip(form.end)):
            parts.switch(is_reasoning=False)

    def _read_forced_call(self) -> Reading[None]:
        reader, parts = self._reader, self._parts
        if prefix := self._expected.answer_prefix.strip():
            yield from reader.text_until(prefix)
        reader.mark()
        if not (yield from json_calls.read_objects(reader, parts, "")):
            parts.say(reader.mark())

    def _read_answer(self) -> Reading[None]:
        reader, parts, form = self._reader, self._parts, self._expected.calls
        may_be_unmarked = bool(form.unmarked)
        while True:
            marker = ""
            if may_be_unmarked:
                parts.say((yield from reader.blanks()))
            is_unmarked = may_be_unmarked and (yield from reader.is_at(form.unmarked))
            if not (is_unmarked or (marker := (yield from reader.until(form.markers, parts.say)))):
                return
            reader.mark()
            yield from reader.skip(marker)
            if is_call := (yield from form.read(reader, parts, marker)):
                yield from reader.skip(form.closer)
            else:
                parts.say(reader.mark())
            may_be_unmarked = is_call and bool(form.unmarked)
