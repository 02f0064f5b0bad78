"""Generation on DJL's routes. The body picks the schema, and in batch transform it holds many requests."""

import itertools
from typing import Any

import msgspec

from rollserve import limits
from rollserve.bodies import payloads
from rollserve.bodies.payloads import CSV, JSON, JSON_LINES, TEXT, Payload
from rollserve.config.model import ModelConfig
from rollserve.dialects import async_mode, chat, completions, lmi, toolkit
from rollserve.dialects.call import Call
from rollserve.dialects.fan_out import FanOut
from rollserve.dialects.transcript import Transcript
from rollserve.errors import InvalidRequestError


def parse(payload: Payload, accept: str | None, model: ModelConfig) -> Call:
    if payload.media_type in (JSON, JSON_LINES):
        lines = payload.records()
        if lines[0][0] is None:
            return for_body(_as_object(lines[0][1]), model)
        return _Batch([(f"Line {number}", record) for number, record in lines], JSON_LINES, model)
    if payload.media_type == CSV:
        records = [(f"Row {number}", {"inputs": text}) for number, text in enumerate(payload.csv_inputs(), 1)]
        return _Batch(records, payloads.preferred(accept, (JSON, JSON_LINES, CSV), JSON), model)
    return for_body(read_object(payload), model)


def read_object(payload: Payload) -> dict[str, Any]:
    if payload.media_type not in (JSON, TEXT):
        raise payload.unsupported()
    return _as_object(payload.json()) if payload.media_type == JSON else {"inputs": payload.text()}


def for_body(body: dict[str, Any], model: ModelConfig) -> Call:
    if model.settings.answers_as_vllm:
        return async_mode.parse(body, model)
    if "prompt" in body:
        return completions.CompletionCall(body, model)
    if "inputs" not in body and "messages" in body:
        return chat.LmiChatCall(body, model)
    return toolkit.ToolkitCall(body, model) if model.settings.container.answers_as_pipelines else lmi.parse(body, model)


def _as_object(body: Any) -> dict[str, Any]:
    if not isinstance(body, dict):
        raise InvalidRequestError('The body must be a JSON object, such as {"inputs": "Hi"}.')
    return body


class _Batch(Call):
    """The records run concurrently, and their replies are returned whole and in order."""

    framing = None
    is_batch = True

    def __init__(self, records: list[tuple[str, Any]], content_type: str, model: ModelConfig) -> None:
        self.content_type = content_type
        self._calls = []
        if len(records) > limits.MAX_SEQUENCES:
            raise InvalidRequestError(
                f"The body has {len(records)} records, and the limit is {limits.MAX_SEQUENCES} sequences. Split it; in "
                "batch transform, lower MaxPayloadInMB or set BatchStrategy to SingleRecord."
            )
        fan_out = FanOut()
        for place, record in records:
            try:
                self._calls.append(for_body(_as_object(record), model))
            except InvalidRequestError as error:
                raise InvalidRequestError(f"{place}: {error}") from error
            fan_out.add(self._calls[-1].generations)
        self.generations = [generation for call in self._calls for generation in call.generations]

    def whole(self, transcripts: list[Transcript]) -> list[object]:
        remaining = iter(transcripts)
        return [call.whole(list(itertools.islice(remaining, len(call.generations)))) for call in self._calls]

    def body(self, transcripts: list[Transcript]) -> bytes:
        if self.content_type == JSON_LINES:
            return msgspec.json.Encoder().encode_lines(self.whole(transcripts))
        return payloads.to_csv(self.whole(transcripts)) if self.content_type == CSV else super().body(transcripts)
