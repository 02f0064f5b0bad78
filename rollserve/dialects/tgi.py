"""Text Generation Inference's own routes."""

from collections.abc import Iterable
from typing import Annotated, Any

import msgspec

from rollserve import __version__
from rollserve.bodies.fields import convert
from rollserve.config.model import ModelConfig
from rollserve.config.secrets import shown_location
from rollserve.dialects.call import SSE, Call, json_array
from rollserve.dialects.errors import tgi_error
from rollserve.dialects.parameters import Count, TextParameters, read, with_choices
from rollserve.dialects.transcript import Transcript
from rollserve.errors import InvalidRequestError, RequestError
from rollserve.limits import MAX_CANDIDATES, MAX_STOPS
from rollserve.protocol import Generation, Ready, Token, Update
from rollserve.sampling import Sampling

Text = Annotated[str, msgspec.Meta(min_length=1)]


class TgiParameters(TextParameters):
    max_new_tokens: Count = 100
    details: bool = False
    include_stop_str_in_output: bool = True


class TgiRequest(msgspec.Struct):
    inputs: Text
    parameters: TgiParameters | None = None
    stream: bool = False


def _read_request(body: dict[str, Any]) -> tuple[TgiRequest, TgiParameters]:
    """The parameters are read separately, since they have their own aliases and refusals."""
    request = read(body, TgiRequest, harmless=("model", "parameters", "adapters", "cache_salt"))
    given = {} if body.get("parameters") is None else convert(body["parameters"], dict[str, Any], path="parameters")
    return request, read(
        with_choices(given, body), TgiParameters, path="parameters.", aliases={"stop_sequences": "stop"}
    )


class TgiCall(Call):
    def __init__(self, body: dict[str, Any], model: ModelConfig, *, stream: bool | None) -> None:
        """With `stream` None, as on the root route, the body decides, and a whole reply is a list of one."""
        request, p = _read_request(body)
        self._parameters = p
        self._prefix = request.inputs if p.return_full_text else ""
        self._is_listed = stream is None
        self._has_details = p.details or p.decoder_input_details
        self.framing = SSE if (request.stream if stream is None else stream) else None
        # TGI's clients send do_sample=false beside a temperature, and TGI samples.
        do_sample = bool(p.do_sample) or p.implies_sampling
        if p.best_of > 1 and (self.framing or not do_sample or p.temperature == 0):
            raise InvalidRequestError("parameters.best_of above 1 needs sampling, and cannot be streamed.")
        if p.decoder_input_details and self.framing:
            raise InvalidRequestError("parameters.decoder_input_details cannot be streamed.")
        self.generations = p.generations(
            [request.inputs],
            p.best_of,
            max_new_tokens=p.max_new_tokens,
            do_sample=do_sample,
            logprobs=self._has_details or self.framing is not None or p.best_of > 1,
            prompt_logprobs=p.decoder_input_details,
            num_top_logprobs=p.top_n_tokens,
        )

    def whole(self, transcripts: list[Transcript]) -> object:
        best, *others = sorted(range(len(transcripts)), key=lambda index: -transcripts[index].mean_logprob)
        reply: dict[str, object] = {"generated_text": self._prefix + transcripts[best].text}
        if self._has_details:
            details = reply["details"] = self._details(best, transcripts[best])
            if others:
                details["best_of_sequences"] = [
                    {"generated_text": self._prefix + transcripts[i].text, **self._details(i, transcripts[i])}
                    for i in others
                ]
        return [reply] if self._is_listed else reply

    def chunks(self, index: int, update: Update, transcript: Transcript) -> Iterable[object]:
        tokens = update.tokens or ([Token(0, "", 0.0, special=True)] if update.finish else [])
        events: list[dict[str, object]] = [
            {"index": number, "token": tgi_token(token), "generated_text": None, "details": None}
            | ({"top_tokens": list(map(tgi_token, token.top))} if token.top else {})
            for number, token in enumerate(tokens, len(transcript.tokens) - len(update.tokens) + 1)
        ]
        if update.finish:
            events[-1]["generated_text"] = self._prefix + transcript.text
            if self._has_details:
                input_length = transcript.prompt.num_tokens
                events[-1]["details"] = self._summary(index, transcript) | {"input_length": input_length}
        return events

    def error_chunk(self, error: RequestError) -> object:
        return tgi_error(error)[1]

    def _summary(self, index: int, transcript: Transcript) -> dict[str, object]:
        sampling = self.generations[index].sampling
        seed = sampling.seed if sampling.temperature else None
        return {"finish_reason": transcript.finish, "generated_tokens": len(transcript.tokens), "seed": seed}

    def _details(self, index: int, transcript: Transcript) -> dict[str, object]:
        details = self._summary(index, transcript) | {
            "prefill": json_array({"id": t.id, "text": t.text, "logprob": t.logprob} for t in transcript.prompt_tokens),
            "tokens": json_array(map(tgi_token, transcript.tokens)),
        }
        if self._parameters.top_n_tokens:
            details["top_tokens"] = json_array(list(map(tgi_token, token.top)) for token in transcript.tokens)
        return details


class TokenizeCall(Call):
    framing = None

    def __init__(self, body: dict[str, Any], model: ModelConfig) -> None:
        request, parameters = _read_request(body)
        self._text, truncate = request.inputs, parameters.truncate
        self.generations = [
            Generation(prompt=self._text, sampling=Sampling(max_new_tokens=0), truncate=truncate, only_tokenize=True)
        ]

    def whole(self, transcripts: list[Transcript]) -> object:
        text, spans = self._text, transcripts[0].prompt.spans
        return json_array({"id": i, "text": text[start:stop], "start": start, "stop": stop} for i, start, stop in spans)


def tgi_token(token: Token) -> object:
    return {"id": token.id, "text": token.text, "logprob": token.logprob, "special": token.special}


def info(model: ModelConfig, abilities: Ready, num_workers: int) -> dict[str, object]:
    return {
        "model_id": shown_location(model.settings.model_id or model.label),
        "model_sha": abilities.revision,
        "model_pipeline_tag": abilities.task,
        "max_concurrent_requests": num_workers * abilities.capacity + model.settings.job_queue_size,
        "max_best_of": MAX_CANDIDATES,
        "max_stop_sequences": MAX_STOPS,
        "max_input_tokens": abilities.max_prompt_tokens,
        "max_total_tokens": abilities.max_total_tokens,
        "max_client_batch_size": abilities.capacity,
        "validation_workers": num_workers,
        "router": "rollserve",
        "version": __version__,
        "sha": None,
        "docker_label": None,
    }
