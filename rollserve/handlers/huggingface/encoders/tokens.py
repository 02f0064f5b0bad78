"""Turns texts into an encoder's token ids, and a client's token ids back into text."""

import re
from dataclasses import dataclass
from typing import Any

from rollserve import limits
from rollserve.engine.runners.native.encoder import Tokens
from rollserve.errors import InvalidRequestError

Row = tuple[str, ...]  # a text, or a pair of texts

_UNUSED = re.compile(r"\[unused\d+\]")  # BERT's placeholders, at the ids where other vocabularies have common words
_FOREIGN_IDS = (
    "The ids seem to come from another tokenizer. Send text; with LangChain's OpenAIEmbeddings, set "
    "check_embedding_ctx_length=False."
)


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How a request's texts are read."""

    prompt: str = ""
    task: str | None = None  # chooses a Router's route
    max_length: int | None = None
    truncation: str = "longest_first"  # a strategy of transformers' tokenizers
    truncation_side: str | None = None
    special_tokens: bool = True


@dataclass(frozen=True)
class Tokenizer:
    library: Any  # a PlainTokenizer, or transformers' own
    max_length: int
    truncation_side: str
    special_tokens: bool = True
    can_truncate: bool = True  # False if `max_length` is only our own limit on memory

    def encode(self, rows: list[Row], reading: Reading) -> list[Tokens]:
        most, special_tokens = self._limit(reading), self.special_tokens and reading.special_tokens
        if special_tokens and most <= self.library.num_special_tokens_to_add(pair=len(rows[0]) > 1):
            raise InvalidRequestError(f"A length of {most} tokens leaves no room beside the special tokens. Raise it.")
        truncation = reading.truncation if self.can_truncate or reading.max_length else "do_not_truncate"
        first, *second = map(list, zip(*rows, strict=True))
        self.library.truncation_side = reading.truncation_side or self.truncation_side
        try:
            encoded = self.library(
                [reading.prompt + text for text in first],
                *second,
                add_special_tokens=special_tokens,
                truncation=truncation,
                max_length=None if truncation == "do_not_truncate" else most,
                return_token_type_ids=True,
                verbose=False,
            )
        except Exception as error:  # tokenizers has no narrower class.
            if not truncation.startswith("only_"):
                raise
            raise InvalidRequestError(
                f"An input cannot be cut to {most} tokens with truncation={truncation}. Shorten it."
            ) from error
        if (longest := max(map(len, encoded["input_ids"]))) > most:
            remedy = 'Shorten it, or send "truncate": true.' if self.can_truncate else "Shorten it, or set maxLength."
            raise InvalidRequestError(f"An input has {longest} tokens, and this model takes at most {most}. {remedy}")
        return list(map(Tokens, encoded["input_ids"], encoded["token_type_ids"]))

    def prompt_length(self, reading: Reading) -> int:
        """The tokens up to the end of the prompt, as sentence-transformers counts them."""
        if not reading.prompt:
            return 0
        ids = self.encode([("",)], reading)[0].ids
        return len(ids) - (ids[-1] in self.library.all_special_ids) if ids else 0

    def decode(self, ids: list[int]) -> str:
        """Refuses ids that can be told to come from another tokenizer, since their vector would mean nothing."""
        if len(ids) > limits.MAX_INPUT_LENGTH:
            raise InvalidRequestError(
                f"An input has more tokens than the limit of {limits.MAX_INPUT_LENGTH}. Split it."
            )
        if max(ids) >= len(self.library):
            raise InvalidRequestError(f"input has token id {max(ids)}, which this model lacks. {_FOREIGN_IDS}")
        added, names = self.library.get_added_vocab(), self.library.convert_ids_to_tokens(sorted(set(ids)))
        if unused := next((name for name in names if _UNUSED.fullmatch(name or "") and name not in added), None):
            raise InvalidRequestError(f"input has the id of {unused}, which this model never reads. {_FOREIGN_IDS}")
        # The unknown token stands for text, unless it doubles as the end token.
        skipped = set(self.library.all_special_ids) - {self.library.unk_token_id} | {self.library.eos_token_id}
        kept = [token for token in ids if token not in skipped]
        return str(self.library.decode(kept, clean_up_tokenization_spaces=False))

    def _limit(self, reading: Reading) -> int:
        if (reading.max_length or 0) > self.max_length:
            raise InvalidRequestError(
                f"The request asks for {reading.max_length} tokens, and this model takes {self.max_length}. Lower it."
            )
        return reading.max_length or self.max_length
