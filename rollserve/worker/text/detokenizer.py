"""Incremental decoding whose pieces, joined, are exactly the decode of all the tokens."""

from collections.abc import Sequence
from os.path import commonprefix

from rollserve.worker.text.vocabulary import Vocabulary

_CONTEXT_TOKENS = 4  # Four byte tokens hold the longest UTF-8 character.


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
        self._set_context(list(filter(self._has_text, prompt_ids)))

    @property
    def is_holding(self) -> bool:
        return bool(self._pending)

    def push(self, token: int) -> str:
        """Returns the text, if any, that this token makes final."""
        if not self._has_text(token):
            return ""
        self._pending.append(token)
        if token in self._vocabulary.byte_ids:
            return ""
        text = self.peek()
        return "" if text.endswith("\ufffd") else self._release(text)

    def peek(self) -> str:
        """Returns the held text, as it would be if nothing followed."""
        text = self._vocabulary.decode(self._context + self._pending)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        # The prompt ended in mid-character.
        return text[len(commonprefix([text, self._context_text])) :]  # noqa: RUF071

    def flush(self) -> str:
        return self._release(self.peek()) if self._pending else ""

    def _has_text(self, token: int) -> bool:
        return self._vocabulary.has_text(token) and token not in self._skipped

    def _release(self, text: str) -> str:
        self._set_context(self._context + self._pending)
        self._pending = []
        return text

    def _set_context(self, tokens: list[int]) -> None:
        start = max(0, len(tokens) - _CONTEXT_TOKENS)
        while start > 0 and tokens[start] in self._vocabulary.byte_ids:  # Half a byte run would decode as U+FFFD.
            start -= 1
        self._context = tokens[start:]
        self._context_text = self._vocabulary.decode(self._context)
