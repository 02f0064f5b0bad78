"""Serves a pipeline in DJL's dynamic-batch shapes: the reply is a list with one entry for each input."""

import logging
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import msgspec

from rollserve import limits
from rollserve.bodies import arrays, payloads
from rollserve.bodies.payloads import CSV, JSON, JSON_LINES, TEXT, Payload
from rollserve.config.model import ModelSettings
from rollserve.errors import InvalidRequestError
from rollserve.handlers.backend import PipelineBackend, Response
from rollserve.protocol import EMBED, Embeddings, Invocation

logger = logging.getLogger(__name__)

_BINARY = ("image/", "audio/", "application/octet-stream")
_TOP_LEVEL_PARAMETERS = ("normalize", "sigmoid")  # Clients also put these beside `inputs`.


@dataclass
class _Query:
    """One record of a request."""

    inputs: list[Any]
    parameters: dict[str, Any] = field(default_factory=dict)
    is_bare: bool = False  # The reply is the single result, not a list.
    line: int | None = None
    results: list[Any] | Exception = field(default_factory=list)


class Predictions:
    def __init__(self, backend: PipelineBackend, settings: ModelSettings) -> None:
        self._backend = backend
        self._streams = settings.enable_streaming != "false" and backend.task.endswith("generation")

    def handle(self, invocations: list[Invocation]) -> list[Response]:
        """Records with equal parameters share a call. If it fails, each runs alone, so only the bad one is refused."""
        requests = [self._parse(invocation) for invocation in invocations]
        groups: dict[bytes, list[_Query]] = defaultdict(list)
        for query in (query for request in requests if isinstance(request, list) for query in request):
            groups[payloads.to_json(query.parameters, sort_keys=True)].append(query)
        for group in groups.values():
            if not self._run(group) and len(group) > 1:
                for query in group:
                    self._run([query])
        return [
            self._respond(request, invocation) if isinstance(request, list) else request
            for request, invocation in zip(requests, invocations, strict=True)
        ]

    def _parse(self, invocation: Invocation) -> list[_Query] | Response:
        """Returns a Response for a request that is refused or streamed."""
        try:
            if invocation.function == EMBED:
                return [_Query(list(map(self._backend.pipeline.as_text, Payload(invocation.body).json())))]
            queries = _queries(Payload(invocation.body, invocation.header("Content-Type")))
            payloads.check_num_inputs(sum(len(query.inputs) for query in queries))
            return self._stream(queries) if self._streams else queries
        except Exception as error:
            return Response.for_exception(error)

    def _run(self, queries: list[_Query]) -> bool:
        try:
            results = iter(self._backend.predict([item for q in queries for item in q.inputs], queries[0].parameters))
        except Exception as error:
            for query in queries:
                query.results = error
            return False
        for query in queries:
            query.results = [next(results) for _ in query.inputs]
        return True

    def _respond(self, queries: list[_Query], invocation: Invocation) -> Response:
        if invocation.function == EMBED and isinstance(vectors := queries[0].results, list):
            num_tokens = self._backend.pipeline.count_tokens(queries[0].inputs)
            return Response(msgspec.msgpack.encode(Embeddings(vectors, num_tokens)))
        return _render(queries, invocation)

    def _stream(self, queries: list[_Query]) -> Response:
        from rollserve.handlers.huggingface.pipelines import generation_options
        from rollserve.worker.text.token_stream import stream_texts

        if len(queries) > 1:
            raise InvalidRequestError("With option.enable_streaming, send one JSON object in each request.")
        model, tokenizer = self._backend.pipeline.model, self._backend.pipeline.tokenizer
        steps = stream_texts(model, tokenizer, queries[0].inputs, generation_options(queries[0].parameters, tokenizer))
        lines = (payloads.to_json({"outputs": texts}) + b"\n" for texts in steps)
        return Response(lines, headers={"Content-Type": JSON_LINES})


def _queries(payload: Payload) -> list[_Query]:
    media_type = payload.media_type
    if media_type == JSON:
        return [_query(payload.json())]
    if media_type == JSON_LINES:
        return [_query(record, line) for line, record in payload.json_lines()]
    if media_type in (CSV, TEXT):
        return [_Query(payload.csv_inputs() if media_type == CSV else [payload.text()])]
    if media_type.startswith(_BINARY):
        return [_Query([payload.body])]
    if media_type == "application/x-npy":
        return [_query({"inputs": arrays.as_lists(arrays.first_array(payload.body))})]
    raise payload.unsupported("image/*", "audio/*", "application/x-npy")


def _query(record: Any, line: int | None = None) -> _Query:
    fields = dict(record) if isinstance(record, dict) else {"inputs": record}
    given = fields.pop("parameters", None) or {}
    where = f"Line {line}: " if line else ""
    if not isinstance(given, dict):
        raise InvalidRequestError(f"{where}parameters must be an object.")
    given = {name: fields.pop(name) for name in _TOP_LEVEL_PARAMETERS if name in fields} | given
    inputs = fields.get("inputs", fields)
    if isinstance(inputs, dict) and "query" in inputs and isinstance(inputs.get("texts"), list):
        inputs = _pairs(inputs["query"], inputs["texts"])
    elif "messages" in fields and "inputs" not in fields:
        raise InvalidRequestError(f"{where}Chat needs a model that generates text, in a rolling batch.")
    if inputs in (None, [], {}):
        raise InvalidRequestError(f'{where}inputs is missing or empty. Send, say, {{"inputs": "Hi"}}.')
    is_lone_pair = inputs is fields and bool(fields.keys() & {"text_pair", "value"})
    parameters = {name: value for name, value in given.items() if value is not None or name == "top_k"}
    return _Query(inputs if isinstance(inputs, list) else [inputs], parameters, is_lone_pair, line)


def _pairs(query: Any, texts: list[Any]) -> list[dict[str, Any]]:
    payloads.check_num_inputs(len(texts))
    if isinstance(query, str) and len(query) * len(texts) > limits.MAX_FAN_OUT_BYTES:
        raise InvalidRequestError(
            f"The query, repeated for each text, is more than the limit of {limits.MAX_FAN_OUT_BYTES} characters. "
            "Shorten it, or send fewer texts."
        )
    return [{"text": query, "text_pair": text} for text in texts]


def _render(queries: list[_Query], invocation: Invocation) -> Response:
    try:
        replies = list(map(_reply, queries))
        is_lines, accept = queries[0].line is not None, invocation.header("Accept")
        media_type = JSON_LINES if is_lines else payloads.preferred(accept, (JSON, JSON_LINES, CSV), JSON)
        rows = replies if is_lines or not isinstance(replies[0], list) else replies[0]
        if media_type == JSON_LINES:
            body = b"".join(payloads.to_json(row) + b"\n" for row in rows)
        else:
            body = payloads.to_csv(rows) if media_type == CSV else payloads.to_json(replies[0])
    except Exception as error:
        return Response.for_exception(error)
    return Response(body, headers={"Content-Type": media_type})


def _reply(query: _Query) -> Any:
    if not isinstance(query.results, Exception):
        return query.results[0] if query.is_bare and isinstance(query.results[0], list) else query.results
    if query.line and isinstance(query.results, InvalidRequestError | ValueError | TypeError):
        raise InvalidRequestError(f"Line {query.line}: {query.results}")
    raise query.results
