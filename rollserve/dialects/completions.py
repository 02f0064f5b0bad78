"""OpenAI's /v1/completions."""

import itertools
from typing import Annotated, Any

import msgspec

from rollserve import limits
from rollserve.bodies.fields import convert
from rollserve.config.model import ModelConfig
from rollserve.dialects.call import json_array
from rollserve.dialects.openai import HARMLESS, OpenAICall, OpenAIParameters, sampling_defaults
from rollserve.dialects.parameters import NonNegative, NumCandidates, NumTop, read
from rollserve.dialects.transcript import Tokens, Transcript, joined
from rollserve.errors import InvalidRequestError
from rollserve.protocol import Token, Update
from rollserve.unsupported import UNSUPPORTED, names

_UNSUPPORTED = {**UNSUPPORTED, **names("suffix")}


class CompletionRequest(OpenAIParameters, kw_only=True):
    prompt: str | Annotated[list[Any], msgspec.Meta(min_length=1)]
    max_tokens: NonNegative = 16
    best_of: NumCandidates | None = None
    echo: bool = False
    logprobs: NumTop | None = None


class CompletionCall(OpenAICall):
    id_prefix = "cmpl"
    whole_kind = chunk_kind = "text_completion"

    def __init__(self, body: dict[str, Any], model: ModelConfig) -> None:
        request = self._request = read(
            body, CompletionRequest, unsupported=_UNSUPPORTED, harmless=HARMLESS, defaults=sampling_defaults(model)
        )
        prompts, count = read_prompts(request.prompt, "prompt", limits.MAX_SEQUENCES), request.best_of or request.n
        if count < request.n or (count > request.n and request.stream):
            raise InvalidRequestError("best_of must be at least n, and equal to n when streaming.")
        super().__init__(request, model, candidates_per_prompt=count)
        request.prompt = ""  # The generations have it, and a list of token ids is costly to keep twice.
        generations = request.generations(
            prompts,
            count,
            max_new_tokens=request.max_tokens,
            logprobs=request.logprobs is not None or count > request.n,
            prompt_logprobs=request.logprobs is not None and request.echo,
            num_top_logprobs=request.logprobs or 0,
        )
        self.generations = [msgspec.structs.replace(generation, echo=request.echo) for generation in generations]
        self._offsets = [0] * len(self.generations)  # of each choice's next token, in its text

    def choices(self, transcripts: list[Transcript]) -> list[object]:
        count, chosen = self._candidates_per_prompt, []
        for first in range(0, len(transcripts), count):
            candidates = transcripts[first : first + count]
            if count > self._request.n:
                candidates.sort(key=lambda candidate: -candidate.mean_logprob)
            chosen += candidates[: self._request.n]
        return [self._choice(index, Tokens(t.prompt_tokens, t.tokens), t) for index, t in enumerate(chosen)]

    def streamed_choice(self, index: int, update: Update, transcript: Transcript) -> object:
        tokens = [*update.prompt.tokens, *update.tokens] if update.prompt else update.tokens
        return self._choice(index, tokens, transcript)

    def _choice(self, index: int, tokens: Tokens | list[Token], transcript: Transcript) -> object:
        return {
            "index": index,
            "text": joined(tokens),
            "logprobs": None if self._request.logprobs is None else self._logprobs(index, tokens),
            "finish_reason": self.finish_reason(transcript),
        }

    def _logprobs(self, index: int, tokens: Tokens | list[Token]) -> object:
        lengths = (len(token.text) for token in tokens)
        *offsets, self._offsets[index] = itertools.accumulate(lengths, initial=self._offsets[index])
        return {
            "tokens": json_array(map(self.spelling, tokens)),
            "token_logprobs": json_array(token.logprob for token in tokens),
            "top_logprobs": json_array(
                None if token.logprob is None else self._top_logprobs(token) for token in tokens
            ),
            "text_offset": json_array(offsets),
        }

    def _top_logprobs(self, token: Token) -> dict[str, float | None]:
        """The likeliest tokens, and the chosen one even if it is not among them."""
        top: dict[str, float | None] = {}
        for other in token.top if any(other.id == token.id for other in token.top) else (*token.top, token):
            top.setdefault(self.spelling(other), other.logprob)
        return top


def read_prompts(prompt: str | list[Any], path: str, most: int) -> list[str] | list[list[int]]:
    if isinstance(prompt, str):
        return [prompt]
    if isinstance(prompt[0], int):
        return [convert(prompt, list[NonNegative], path=path)]
    if len(prompt) > most:
        raise InvalidRequestError(f"{path} has {len(prompt)} items, and the limit is {most}. Split the request.")
    if isinstance(prompt[0], str):
        return convert(prompt, list[str], path=path)
    return convert(prompt, list[list[NonNegative]], path=path)
