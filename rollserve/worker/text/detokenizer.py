"""Incremental decoding whose pieces, joined, are exactly the decode of all the tokens."""

import itertools
from collections.abc import Iterable, Sequence
from os.path import commonprefix

from rollserve.worker.text.vocabulary import Vocabulary

_CONTEXT_TOKENS = 4  # Four byte tokens hold the longest UTF-8 character.
_SHORT_HOLD_TOKENS = 16  # Up to this many held tokens are decoded again for each new one.


class Detokenizer:
    """A token's text depends on those before it, so new tokens are decoded after a few old ones, whose text is then
    removed.

    Text is released only once no later token can change it. Two things can: more bytes may complete a character that
    now decodes as U+FFFD, and one bad byte turns a whole run of SentencePiece byte tokens into U+FFFD.
    """

    def __init__(
        self, vocabulary: Vocabulary, prompt_ids: Sequence[int] = (), *, skipped: frozenset[int] | None = None
    ) -> None:
        """`skipped` tokens have no text; by default, those are the special ones."""
        self._vocabulary = vocabulary
        self._skipped = vocabulary.special_ids if skipped is None else skipped
        self._pending: list[int] = []
        self._context: list[int] = []
        self._context_text = ""
        self._is_character_held = False  # The context ends in a U+FFFD that has not been released.
        self._byte_run = bytearray()  # what the byte tokens at the end stand for
        self._set_context(filter(self._has_text, reversed(prompt_ids)))

    @property
    def is_holding(self) -> bool:
        return bool(self._pending) or self._is_character_held

    def push(self, token: int) -> str:
        """Returns the text, if any, that this token makes final."""
        if not self._has_text(token):
            return ""
        self._pending.append(token)
        if (byte := self._vocabulary.byte_values.get(token)) is not None:
            self._byte_run.append(byte)
            return ""
        self._byte_run.clear()
        text = self.peek()
        if not text.endswith("\ufffd"):
            return self._release(text)
        # Only the last character can still change, so a long series of invalid bytes need not be held.
        return self._release(text, hold_last=True) if len(self._pending) > _SHORT_HOLD_TOKENS else ""

    def may_complete(self, stops: Sequence[str]) -> bool:
        """Returns False if the last token cannot have completed a stop string, without decoding a long run of bytes."""
        if len(self._byte_run) <= _SHORT_HOLD_TOKENS:
            return True
        run, encoded = self._byte_run, tuple(stop.encode() for stop in stops)
        return any(stop.endswith(run) for stop in encoded) or (run.endswith(encoded) and _is_utf8(run))

    def peek(self) -> str:
        """Returns the held text, as it would be if nothing followed."""
        text = self._vocabulary.decode(self._context + self._pending)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        # The prompt ended in mid-character.
        return text[len(commonprefix([text, self._context_text])) :]  # noqa: RUF071

    def flush(self) -> str:
        return self._release(self.peek()) if self.is_holding else ""

    def _has_text(self, token: int) -> bool:
        return self._vocabulary.has_text(token) and token not in self._skipped

    def _release(self, text: str, *, hold_last: bool = False) -> str:
        self._set_context(itertools.chain(reversed(self._pending), reversed(self._context)))
        self._pending, self._is_character_held = [], hold_last
        if not hold_last:
            return text
        self._context_text = self._context_text[:-1]
        return text[:-1]

    def _set_context(self, last_first: Iterable[int]) -> None:
        """The context holds all of a run of byte tokens, since half of one would decode as U+FFFD."""
        byte_values, context = self._vocabulary.byte_values, []
        for token in last_first:
            context.append(token)
            if len(context) >= _CONTEXT_TOKENS and token not in byte_values:
                break
        self._context = context[::-1]
        self._context_text = self._vocabulary.decode(self._context)
        self._byte_run = bytearray(map(byte_values.__getitem__, itertools.takewhile(byte_values.__contains__, context)))
        self._byte_run.reverse()


def _is_utf8(data: bytearray) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True
