"""Tokenizes a prompt, and checks it against the engine's limits."""

from collections.abc import Iterable
from typing import Any

import msgspec

from rollserve.errors import GenerationError, InvalidRequestError
from rollserve.handlers.backend import GenerationBackend
from rollserve.protocol import Generation
from rollserve.sampling import Sampling


class Prompts:
    def __init__(self, backend: GenerationBackend, longest_token: int) -> None:
        self._tokenizer = backend.tokenizer
        self._limits = backend.engine.limits
        self.eos_token_ids = frozenset(i for i in backend.eos_token_ids if 0 <= i < self._limits.vocab_size)
        self._longest_token = longest_token

    def token_ids(self, prompt: str | list[int], truncate: int | None, *, is_chat: bool) -> list[int]:
        """A chat gets no special tokens: its template wrote them."""
        ids = list(self._encode(prompt, truncate, not is_chat)["input_ids"]) if isinstance(prompt, str) else prompt
        ids = ids[-truncate:] if truncate else ids
        if not ids:
            raise InvalidRequestError("The prompt has no tokens. Send some text.")
        if len(ids) > self._limits.max_prompt_tokens:
            raise self._too_long(str(len(ids)))
        self._check_ids("The prompt", ids)
        return ids

    def sampling(self, generation: Generation, num_prompt_tokens: int) -> Sampling:
        """Fits max_new_tokens to the window, and adds the end-of-text ids."""
        sampling, limits = generation.sampling, self._limits
        self._check_ids("logit_bias", sampling.logit_bias)
        self._check_ids("stop_token_ids", sampling.stop_token_ids)
        room = min(limits.max_new_tokens, limits.max_total_tokens - num_prompt_tokens)
        return msgspec.structs.replace(
            sampling,
            max_new_tokens=max(1, min(sampling.max_new_tokens, room)),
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

    def spans(self, text: str, truncate: int | None) -> list[tuple[int, int, int]]:
        if not self._tokenizer.is_fast:
            raise InvalidRequestError("This model's tokenizer cannot say where in a text its tokens are.")
        encoded = self._encode(text, None, True, return_offsets_mapping=True)
        spans = [(token, *span) for token, span in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)]
        return spans[-truncate:] if truncate else spans

    def _encode(self, text: str, truncate: int | None, add_special_tokens: bool, **options: bool) -> Any:
        # Tokenizing takes far more memory than the text does, so text that cannot possibly fit is never tokenized.
        max_characters = (self._limits.max_prompt_tokens + 1) * self._longest_token
        if len(text) > max_characters:
            if not truncate:
                raise self._too_long(f"at least {len(text) // self._longest_token}")
            text = text[-max_characters:]
        return self._tokenizer(text, add_special_tokens=add_special_tokens, verbose=False, **options)

    def _too_long(self, count: str) -> InvalidRequestError:
        limits = self._limits
        window = f" (its context window is {limits.max_total_tokens} tokens)" if limits.continues_prompt else ""
        return InvalidRequestError(
            f"The prompt has {count} tokens, and this model takes at most {limits.max_prompt_tokens}{window}. "
            "Shorten the prompt."
        )

    def _check_ids(self, what: str, ids: Iterable[int]) -> None:
        size = self._limits.vocab_size
        if (bad := next((i for i in ids if not 0 <= i < size), None)) is not None:
            raise InvalidRequestError(f"{what} has token id {bad}, but this model's ids run from 0 to {size - 1}.")
