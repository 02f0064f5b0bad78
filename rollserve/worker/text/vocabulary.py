"""The decoding side of a tokenizer."""

import functools
import re
from collections.abc import Callable
from typing import Any

_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")


def added_ids_of(tokenizer: Any) -> dict[str, int]:
    return {token.content: i for i, token in tokenizer.added_tokens_decoder.items()}


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        pieces: dict[str, int] = tokenizer.get_vocab()
        added = [i for i, token in tokenizer.added_tokens_decoder.items() if token.special]
        self.special_ids = frozenset([*tokenizer.all_special_ids, *added])
        self.added_ids = added_ids_of(tokenizer)
        self.byte_values = {i: int(piece[3:5], 16) for piece, i in pieces.items() if _BYTE_TOKEN.fullmatch(piece)}
        self.longest_token = max(map(len, pieces))
        self._exists = bytearray(max(pieces.values()) + 1)
        for token in pieces.values():
            self._exists[token] = True
        # transformers' clean-up of spaces is left out: it rewrites text that a stream has already sent.
        self.decode: Callable[[list[int]], str] = (
            functools.partial(tokenizer.backend_tokenizer.decode, skip_special_tokens=False)
            if hasattr(tokenizer, "backend_tokenizer")
            else functools.partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        )
        self._anchor: list[int] = tokenizer.encode("a", add_special_tokens=False)
        self._spellings: dict[int, str] = {}

    def has_text(self, token: int) -> bool:
        """Models often have more outputs than their tokenizer has tokens."""
        if token < 0:
            raise ValueError(f"{token} is not a token id")
        return token < len(self._exists) and bool(self._exists[token])

    def spell(self, token: int) -> str:
        """Decodes one token as in mid-sentence, with its leading space."""
        if not self.has_text(token):
            return ""
        if token not in self._spellings:
            self._spellings[token] = self.decode([*self._anchor, token]).removeprefix(self.decode(self._anchor))
        return self._spellings[token]
