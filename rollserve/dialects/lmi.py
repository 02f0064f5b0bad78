"""DJL's LMI schema, in the shapes of version 0.29, and JumpStart's dialogs."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

import msgspec

from rollserve.config.model import ModelConfig, ModelSettings
from rollserve.dialects.call import JSON_LINES, SSE, Call, Framing, json_array
from rollserve.dialects.fan_out import check_num_sequences
from rollserve.dialects.messages import Dialog, to_chat
from rollserve.dialects.parameters import (
    AdapterNames,
    Count,
    NonNegative,
    NumCandidates,
    TextParameters,
    TokenIds,
    read,
    with_choices,
)
from rollserve.dialects.tgi import Text, tgi_token
from rollserve.dialects.transcript import Transcript
from rollserve.errors import InvalidRequestError
from rollserve.protocol import Chat, Token, Update
from rollserve.unsupported import UNSUPPORTED

_FRAMINGS = {"json": None, "jsonlines": JSON_LINES, "sse": SSE}
_ALIASES = {
    "max_tokens": "max_new_tokens",
    "min_new_tokens": "min_tokens",
    "min_length": "min_tokens",
    "stop_sequences": "stop",
    "stop_strings": "stop",
    "random_seed": "seed",
    "ignore_eos_token": "ignore_eos",
    "num_return_sequences": "n",
}
_UNSUPPORTED = {**UNSUPPORTED, "max_length": (), "logprobs": (0,), "prompt_logprobs": (0,)}
_HARMLESS = ("use_cache", "pad_token_id", "early_stopping", "remove_invalid_values", "renormalize_logits")


class _Body(msgspec.Struct):
    inputs: str | list[Any] = ""
    parameters: dict[str, Any] = {}
    stream: bool | None = None
    adapters: AdapterNames | None = None
    cache_salt: Any = None


class LmiParameters(TextParameters):
    max_new_tokens: Count = 30
    eos_token_id: NonNegative | TokenIds = []
    decoding_strategy: Literal["greedy", "sample"] | None = None
    details: bool | None = None
    n: NumCandidates = 1
    stream: bool = False
    output_formatter: Literal["json", "jsonlines", "sse"] | None = None


_MISPLACED = {*LmiParameters.__struct_fields__, *_ALIASES} - {*_Body.__struct_fields__}


class LmiRequest(msgspec.Struct):
    """A generative model's request. Other tasks and custom handlers take what they like."""

    inputs: Text | list[Dialog]
    parameters: LmiParameters | None = None
    stream: bool = False
    adapters: AdapterNames | None = None


def parse(body: dict[str, Any], model: ModelConfig) -> Call:
    inputs, parameters = read_request(body)
    if isinstance(inputs, str):
        return LmiCall([inputs], parameters, model.settings)
    return ListCall(inputs, parameters, model.settings)


def read_request(
    body: dict[str, Any], defaults: Mapping[str, Any] = {}
) -> tuple[str | list[str] | list[Chat], LmiParameters]:
    request = read(body, _Body, harmless=("model", *_MISPLACED))
    for name in _MISPLACED & body.keys():
        if body[name] is not None:
            raise InvalidRequestError(f"{name} belongs inside `parameters`, and would have no effect where it is.")
    parameters = read(
        with_choices(request.parameters, body),
        LmiParameters,
        path="parameters.",
        aliases=_ALIASES,
        unsupported=_UNSUPPORTED,
        harmless=_HARMLESS,
        defaults=defaults,
    )
    if request.stream is not None:
        parameters.stream = request.stream
    eos = parameters.eos_token_id
    parameters.stop_token_ids += eos if isinstance(eos, list) else [eos]
    if isinstance(request.inputs, str) and request.inputs:
        return request.inputs, parameters
    if (
        isinstance(request.adapters, list)
        and request.inputs
        and all(isinstance(item, str) and item for item in request.inputs)
    ):
        return request.inputs, parameters
    if request.inputs and all(isinstance(item, list) for item in request.inputs):
        check_num_sequences(len(request.inputs))
        return [to_chat(dialog, f"inputs[{index}]") for index, dialog in enumerate(request.inputs)], parameters
    raise InvalidRequestError(
        'inputs must be a non-empty string, as in {"inputs": "Hi"}, or a list of dialogs, as in '
        '{"inputs": [[{"role": "user", "content": "Hi"}]]}. For several prompts, send several requests.'
    )


def with_parameters_inside(body: dict[str, Any]) -> dict[str, Any]:
    """Moves the parameters that stand beside `inputs` to where they belong, unless they are there too."""
    misplaced = {name: body[name] for name in _MISPLACED & body.keys()}
    given = body.get("parameters") or {}
    if not misplaced or not isinstance(given, dict):
        return body
    return body | dict.fromkeys(misplaced) | {"parameters": misplaced | given}


def framing(settings: ModelSettings, *, stream: bool, formatter: str | None = None) -> Framing | None:
    """The request's formatter overrides the model's, and either overrides `stream`."""
    streamed = "sse" if settings.tgi_compat else "jsonlines"
    return _FRAMINGS[formatter or settings.output_formatter or (streamed if stream else "json")]


class LmiCall(Call):
    def __init__(self, prompts: list[str] | list[Chat], parameters: LmiParameters, settings: ModelSettings) -> None:
        p = self._parameters = parameters
        self._prompts = prompts
        self._first_text = prompts[0] if isinstance(prompts[0], str) else None
        self._tgi = settings.tgi_compat
        self._num_candidates = max(p.best_of, p.n)
        self._has_details = bool(
            (self._tgi if p.details is None else p.details)
            or p.decoder_input_details
            or p.top_n_tokens
            or self._num_candidates > 1
        )
        self.framing = framing(settings, stream=p.stream, formatter=p.output_formatter)
        # Unless do_sample is given, a sampling parameter turns sampling on, so that it is not ignored.
        is_implied = p.implies_sampling or (p.decoding_strategy or settings.decoding_strategy) == "sample"
        do_sample = is_implied if p.do_sample is None else p.do_sample
        if self._num_candidates > 1 and (not do_sample or p.temperature == 0):
            raise InvalidRequestError("parameters.best_of and n above 1 need sampling. Set do_sample to true.")
        if self.framing and self._num_candidates * len(prompts) > 1:
            raise InvalidRequestError(
                "Only one sequence can be streamed. Leave out stream, or best_of, n and other dialogs."
            )
        self.generations = p.generations(
            prompts,
            self._num_candidates,
            max_new_tokens=p.max_new_tokens,
            do_sample=do_sample,
            logprobs=self._has_details or self.framing is not None,
            prompt_logprobs=p.decoder_input_details,
            num_top_logprobs=p.top_n_tokens,
        )

    def whole(self, transcripts: list[Transcript]) -> object:
        best, extras = self._choose(transcripts, self._first_text)
        reply = {"generated_text": self._text(best, self._first_text), **extras}
        return [reply] if self._tgi else reply

    def chunks(self, index: int, update: Update, transcript: Transcript) -> Iterable[object]:
        return self._lines(update, transcript)

    def _lines(self, update: Update, transcript: Transcript) -> list[dict[str, object]]:
        lines: list[dict[str, object]] = [{"token": self._token(token)} for token in update.tokens]
        if self._parameters.top_n_tokens:
            for line, token in zip(lines, update.tokens, strict=True):
                line["top_tokens"] = self._tokens(token.top)
        if update.finish:
            lines = lines or [{"token": self._token(Token(-1, "", 0.0, special=True))}]  # Clients expect a token.
            lines[-1]["generated_text"] = self._text(transcript, self._first_text)
            if self._has_details:
                lines[-1]["details"] = self._summary(transcript) | self._input_details(transcript, self._first_text)
        return lines

    def _choose(self, candidates: list[Transcript], prompt: str | None) -> tuple[Transcript, dict[str, object]]:
        """The likeliest candidate, and the `details` that go beside it."""
        best, *others = sorted(candidates, key=lambda candidate: -candidate.logprob)
        if not self._has_details:
            return best, {}
        details = self._summary(best) | self._input_details(best, prompt) | self._token_details(best)
        if others:
            details["best_of_sequences"] = [
                self._summary(other) | self._token_details(other) | {"generated_text": self._text(other, prompt)}
                for other in others
            ]
        return best, {"details": details}

    def _text(self, transcript: Transcript, prompt: str | None) -> str:
        return f"{prompt}{transcript.text}" if self._parameters.return_full_text else transcript.text

    def _summary(self, transcript: Transcript) -> dict[str, object]:
        return {"finish_reason": transcript.finish, "generated_tokens": len(transcript.tokens)}

    def _input_details(self, transcript: Transcript, prompt: str | None) -> dict[str, object]:
        details: dict[str, object] = {} if prompt is None else {"inputs": prompt}
        if self._parameters.decoder_input_details:
            details["prefill"] = self._tokens(transcript.prompt_tokens)
        return details

    def _token_details(self, transcript: Transcript) -> dict[str, object]:
        details: dict[str, object] = {"tokens": self._tokens(transcript.tokens)}
        if self._parameters.top_n_tokens:
            details["top_tokens"] = json_array(self._tokens(token.top) for token in transcript.tokens)
        return details

    def _tokens(self, tokens: Iterable[Token]) -> object:
        return json_array(map(self._token, tokens))

    def _token(self, token: Token) -> object:
        if self._tgi:
            return tgi_token(token)
        special = {"special_token": True} if token.special else {}
        return {"id": token.id, "text": token.text, "log_prob": token.logprob, **special}


class ListCall(LmiCall):
    """`inputs` is a list of JumpStart's dialogs, or of texts with an adapter each. The reply has an entry for each."""

    def __init__(self, inputs: list[str] | list[Chat], parameters: LmiParameters, settings: ModelSettings) -> None:
        if parameters.return_full_text and isinstance(inputs[0], Chat):
            raise InvalidRequestError("parameters.return_full_text has no meaning for dialogs. Leave it out.")
        super().__init__(inputs, parameters, settings)

    def whole(self, transcripts: list[Transcript]) -> object:
        size, entries = self._num_candidates, []
        for index, prompt in enumerate(self._prompts):
            candidates = transcripts[index * size : (index + 1) * size]
            if isinstance(prompt, str):
                best, extras = self._choose(candidates, prompt)
                entries.append({"generated_text": self._text(best, prompt), **extras})
            else:
                best, extras = self._choose(candidates, None)
                entries.append({"generation": {"role": "assistant", "content": best.text}, **extras})
        return entries
