"""Tokenizes a prompt, and checks it against the engine's limits."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar

import msgspec

from rollserve import limits
from rollserve.config.model import ModelSettings
from rollserve.engine.interface import Limits
from rollserve.errors import GenerationError, InvalidRequestError
from rollserve.handlers.backend import GenerationBackend
from rollserve.protocol import AS_MANY_AS_FIT, Chat, Generation
from rollserve.sampling import UNTIL_THE_WINDOW_IS_FULL, Sampling

T = TypeVar("T")
Span = tuple[int, int, int]  # a token's id, and its start and end in the text

_CHEAP_LENGTH = 1 << 17
_PIECE_LENGTH = 1 << 15


def within_settings(engine: Limits, settings: ModelSettings) -> Limits:
    """Lowers an engine's limits to those that the settings give. option.max_model_len overrules max_total_tokens."""
    total = None if settings.max_model_len else settings.max_total_tokens
    most_new = (settings.override_generation_config or {}).get("max_new_tokens")
    return replace(
        engine,
        max_prompt_tokens=min(filter(None, [engine.max_prompt_tokens, settings.max_input_len, total and total - 1])),
        max_new_tokens=min(filter(None, [engine.max_new_tokens, settings.max_output_len, most_new and int(most_new)])),
        max_total_tokens=min(filter(None, [engine.max_total_tokens, total])),
    )


class Prompts:
    def __init__(self, backend: GenerationBackend, longest_token: int, bounds: Limits | None = None) -> None:
        self._tokenizer = backend.tokenizer
        self._limits = bounds or backend.engine.limits
        self.eos_token_ids = frozenset(i for i in backend.eos_token_ids if 0 <= i < self._limits.vocab_size)
        self._longest_token = longest_token
        marked, plain = (list(self._encode("a", is_marked)["input_ids"]) for is_marked in (True, False))
        first = marked.index(plain[0]) if plain and plain[0] in marked else None
        self._start_ids = marked[: first or 0]  # usually BOS
        self._end_ids = [] if first is None else marked[first + len(plain) :]  # an encoder's EOS
        self._start_text = self._tokenizer.decode(self._start_ids) if self._start_ids else ""

    def truncation(self, generation: Generation) -> int | None:
        """The number of prompt tokens to keep."""
        if generation.truncate != AS_MANY_AS_FIT:
            return generation.truncate
        wanted = generation.sampling.max_new_tokens
        room = self._limits.max_total_tokens - (1 if wanted == UNTIL_THE_WINDOW_IS_FULL else wanted)
        return min(room, self._limits.max_prompt_tokens) if room > 0 else self._limits.max_prompt_tokens

    def token_ids(self, prompt: str | list[int], generation: Generation) -> list[int]:
        """`prompt` is the generation's own, or the text of its chat. Truncation spares the tokens that start a text."""
        truncate, keeps_start = self.truncation(generation), generation.truncation_side == "right"
        is_marked = generation.add_special_tokens
        if is_marked is None:
            is_marked = not isinstance(generation.prompt, Chat)  # A chat's template writes the special tokens.
        if isinstance(prompt, str):
            text = self._part_to_tokenize(prompt, truncate, self._limits.max_prompt_tokens, keeps_start=keeps_start)
            ids = list(self._encode(text, is_marked)["input_ids"])
            start = self._start_ids if is_marked or prompt.startswith(self._start_text) else []
            end = self._end_ids if is_marked else []
        else:
            ids, start, end = prompt, [], []
        ids = _truncated(ids[::-1], truncate, end[::-1])[::-1] if keeps_start else _truncated(ids, truncate, start)
        if not ids:
            raise InvalidRequestError("The prompt has no tokens. Send some text.")
        if len(ids) > self._limits.max_prompt_tokens:
            raise self._too_long(str(len(ids)), self._limits.max_prompt_tokens)
        self._check_ids("The prompt", ids)
        return ids

    def check_at_least(self, num_tokens: int) -> None:
        """Refuses a prompt before all of it has been read."""
        if num_tokens > self._limits.max_prompt_tokens:
            raise self._too_long(f"at least {num_tokens}", self._limits.max_prompt_tokens)

    def sampling(self, generation: Generation, num_prompt_tokens: int) -> Sampling:
        """Fits max_new_tokens to the window, and adds the end-of-text ids."""
        sampling = generation.sampling
        if sampling.prompt_logprobs and num_prompt_tokens * (1 + sampling.num_top_logprobs) > limits.MAX_REPLY_LOGPROBS:
            raise InvalidRequestError(
                f"The prompt's tokens and their alternatives are more than the limit of {limits.MAX_REPLY_LOGPROBS} "
                "log-probabilities. Ask for fewer alternatives."
            )
        self._check_ids("logit_bias", sampling.logit_bias)
        self._check_ids("stop_token_ids", sampling.stop_token_ids)
        room = min(self._limits.max_new_tokens, self._limits.max_total_tokens - num_prompt_tokens)
        if generation.max_length:
            if generation.max_length <= num_prompt_tokens:
                raise InvalidRequestError(
                    f"The prompt has {num_prompt_tokens} tokens, and max_length, which counts them, is "
                    f"{generation.max_length}. Raise it, or use max_new_tokens."
                )
            room = min(room, generation.max_length - num_prompt_tokens)
        return msgspec.structs.replace(
            sampling,
            max_new_tokens=max(1, min(sampling.max_new_tokens, room)),
            min_new_tokens=max(sampling.min_new_tokens, generation.min_length - num_prompt_tokens),
            stop_token_ids=sampling.stop_token_ids | (frozenset() if generation.ignore_eos else self.eos_token_ids),
        )

    def resumed(self, prompt_ids: list[int], sampling: Sampling, sent: list[int] | None) -> tuple[list[int], Sampling]:
        """Returns the prompt and sampling that continue after the `sent` tokens."""
        if not sent:
            return prompt_ids, sampling
        if self._limits.can_resume:
            return prompt_ids + sent, msgspec.structs.replace(sampling, num_resumed=len(sent), prompt_logprobs=False)
        if len(prompt_ids) + len(sent) > self._limits.max_prompt_tokens or len(sent) >= sampling.max_new_tokens:
            raise GenerationError("Its worker died, and the text is too long to resume. Send the request again.")
        return prompt_ids + sent, msgspec.structs.replace(
            sampling,
            max_new_tokens=sampling.max_new_tokens - len(sent),
            min_new_tokens=max(0, sampling.min_new_tokens - len(sent)),
            prompt_logprobs=False,
        )

    def count(self, chat_text: str) -> int:
        """The text may be longer than the window, as it may for spans()."""
        most = max(self._limits.max_prompt_tokens, limits.MAX_LISTED_TOKENS)
        return len(self._encode(self._part_to_tokenize(chat_text, None, most), False)["input_ids"])

    def spans(self, text: str, truncate: int | None) -> list[Span]:
        """The text may be longer than the window, since clients ask in order to find that out."""
        if not self._tokenizer.is_fast:
            raise InvalidRequestError("This model's tokenizer cannot say where in a text its tokens are.")
        most = max(self._limits.max_prompt_tokens, limits.MAX_LISTED_TOKENS)
        encoded = self._encode(self._part_to_tokenize(text, None, most), True, return_offsets_mapping=True)
        spans = [(token, *span) for token, span in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)]
        return _truncated(spans, truncate, spans[: len(self._start_ids)])

    def _part_to_tokenize(self, text: str, truncate: int | None, most_tokens: int, *, keeps_start: bool = False) -> str:
        """Tokenizing takes 300 times the text's size in memory, so a long text is first counted in pieces.

        The count runs from the side that is kept, and stops once it has all that `truncate` keeps, or too many tokens.
        """
        if len(text) <= _CHEAP_LENGTH:
            return text
        window = self._limits.max_prompt_tokens
        most_characters = max(limits.SHORT_TEXT_LENGTH, limits.MAX_CHARACTERS_PER_TOKEN * window)
        length, count = 0, 0
        while length < len(text):
            done, length = length, min(len(text), length + _PIECE_LENGTH)
            piece = text[done:length] if keeps_start else text[len(text) - length : len(text) - done]
            # A cut can split a token, so the count is kept below the true one.
            count += max(0, len(self._encode(piece, False)["input_ids"]) - self._longest_token)
            if truncate and truncate <= min(count, most_tokens):
                break
            if count > most_tokens:
                raise self._too_long(f"at least {count}", most_tokens)
            if length > most_characters:
                raise InvalidRequestError(
                    f"The prompt has {len(text)} characters, and the limit is {most_characters}. Shorten the prompt."
                )
        return text[:length] if keeps_start else text[-length:]

    def _encode(self, text: str, add_special_tokens: bool, **options: bool) -> Any:
        return self._tokenizer(text, add_special_tokens=add_special_tokens, verbose=False, **options)

    def _too_long(self, count: str, most: int) -> InvalidRequestError:
        shares_window = self._limits.continues_prompt and most == self._limits.max_prompt_tokens
        window = f" (its context window is {self._limits.max_total_tokens} tokens)" if shares_window else ""
        return InvalidRequestError(
            f"The prompt has {count} tokens, and this model takes at most {most}{window}. Shorten the prompt."
        )

    def _check_ids(self, what: str, ids: Iterable[int]) -> None:
        size = self._limits.vocab_size
        if (bad := next((i for i in ids if not 0 <= i < size), None)) is not None:
            raise InvalidRequestError(f"{what} has token id {bad}, but this model's ids run from 0 to {size - 1}.")


def _truncated(tokens: list[T], length: int | None, start: list[T]) -> list[T]:
    """Keeps the last tokens, behind `start` if there is room for both."""
    if not length or len(tokens) <= length:
        return tokens
    return start + tokens[len(start) - length :] if len(start) < length else tokens[-length:]
