"""Serves a pipeline in DJL's dynamic-batch shapes: the reply is a list with one entry for each input."""

import struct
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from rollserve import limits
from rollserve.bodies import arrays, payloads
from rollserve.bodies.payloads import CSV, JSON, JSON_LINES, TEXT, Payload
from rollserve.config.model import ModelSettings
from rollserve.errors import InvalidRequestError, UnavailableError, panics_as_errors
from rollserve.handlers.backend import PipelineBackend, Response
from rollserve.protocol import EMBED, Embeddings, Invocation

_BINARY = ("image/", "audio/", "application/octet-stream")
_TOP_LEVEL_PARAMETERS = ("normalize", "sigmoid")  # Clients also put these beside `inputs`.


@dataclass
class _Query:
    """One record of a request."""

    inputs: list[Any]
    parameters: dict[str, Any] = field(default_factory=dict)
    is_bare: bool = False  # The reply is the single result, not a list.
    line: int | None = None
    results: list[Any] | Exception | None = None  # None until it has succeeded, or has failed alone


class Predictions:
    def __init__(self, backend: PipelineBackend, settings: ModelSettings) -> None:
        self._backend = backend
        self._streams = settings.enable_streaming != "false" and backend.task.endswith("generation")

    def handle(self, invocations: list[Invocation]) -> list[Response]:
        requests = [self._parse(invocation) for invocation in invocations]
        self._predict([request for request in requests if isinstance(request, list)])
        return [
            self._respond(request, invocation) if isinstance(request, list) else request
            for request, invocation in zip(requests, invocations, strict=True)
        ]

    def _parse(self, invocation: Invocation) -> list[_Query] | Response:
        """Returns a Response for a request that is refused or streamed."""
        try:
            with panics_as_errors():
                if invocation.function == EMBED:
                    return [_Query(list(map(self._backend.pipeline.as_text, Payload(invocation.body).json())))]
                queries = _queries(Payload(invocation.body, invocation.header("Content-Type")))
                payloads.check_num_inputs(sum(len(query.inputs) for query in queries))
                if not self._streams:
                    return queries
                if len(queries) > 1:
                    raise InvalidRequestError("With option.enable_streaming, send one JSON object in each request.")
                return Response(self._stream(queries[0]), headers={"Content-Type": JSON_LINES})
        except Exception as error:
            return _refusal(error, invocation)

    def _predict(self, requests: list[list[_Query]]) -> None:
        """Records with equal parameters share a call. If it fails, each runs alone, so only the bad one is refused."""
        groups: dict[bytes, list[_Query]] = defaultdict(list)
        for query in (query for request in requests for query in request):
            groups[msgspec.json.encode(query.parameters, order="sorted")].append(query)
        with self._backend.time_limit():
            for group in groups.values():
                error = self._run(group)
                is_late = isinstance(error, UnavailableError)
                if error and (len(requests) == 1 if is_late else len(group) == 1):
                    group[0].results = error
                if is_late:
                    break
        for request in requests:
            with self._backend.time_limit():
                self._run_until_failure(request)

    def _run_until_failure(self, request: list[_Query]) -> None:
        if any(isinstance(query.results, UnavailableError) for query in request):
            return
        for query in request:
            if query.results is None and (error := self._run([query])):
                query.results = error
            if isinstance(query.results, Exception):
                return

    def _run(self, queries: list[_Query]) -> Exception | None:
        try:
            with panics_as_errors():
                inputs = [item for query in queries for item in query.inputs]
                results = iter(self._backend.predict(inputs, queries[0].parameters))
        except Exception as error:
            return error
        for query in queries:
            query.results = [next(results) for _ in query.inputs]
        return None

    def _respond(self, queries: list[_Query], invocation: Invocation) -> Response:
        try:
            with panics_as_errors():
                _raise_first_error(queries)
                return self._embeddings(queries[0]) if invocation.function == EMBED else _render(queries, invocation)
        except Exception as error:
            return _refusal(error, invocation)

    def _embeddings(self, query: _Query) -> Response:
        vectors = [struct.pack(f"<{len(vector)}f", *vector) for vector in _reply(query)]
        return Response(msgspec.msgpack.encode(Embeddings(vectors, self._backend.pipeline.count_tokens(query.inputs))))

    def _stream(self, query: _Query) -> Iterator[bytes]:
        from rollserve.handlers.huggingface import costs
        from rollserve.handlers.huggingface.parameters import check_generate_arguments
        from rollserve.handlers.huggingface.pipelines import generation_options
        from rollserve.worker.text.token_stream import stream_texts

        model, tokenizer = self._backend.pipeline.model, self._backend.pipeline.tokenizer
        options = check_generate_arguments(query.parameters, from_handler=False)
        costs.check_costs(query.inputs, options, model, tokenizer)
        costs.check_one_batch(query.inputs)
        with costs.token_limits(model, tokenizer, options):
            for texts in stream_texts(model, tokenizer, query.inputs, generation_options(options, tokenizer)):
                yield payloads.to_json({"outputs": texts}) + b"\n"


def _refusal(error: Exception, invocation: Invocation) -> Response:
    statuses = {"invalid": 400, "failed": 500} if invocation.function == EMBED else {}
    return Response.for_exception(error, **statuses)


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


def _raise_first_error(queries: list[_Query]) -> None:
    for query in queries:
        if query.line and isinstance(query.results, InvalidRequestError | ValueError | TypeError):
            raise InvalidRequestError(f"Line {query.line}: {query.results}")
        if isinstance(query.results, Exception):
            raise query.results


def _render(queries: list[_Query], invocation: Invocation) -> Response:
    replies = list(map(_reply, queries))
    is_lines, accept = queries[0].line is not None, invocation.header("Accept")
    media_type = JSON_LINES if is_lines else payloads.preferred(accept, (JSON, JSON_LINES, CSV), JSON)
    rows = replies if is_lines or not isinstance(replies[0], list) else replies[0]
    if media_type == JSON_LINES:
        body = b"".join(payloads.to_json(row) + b"\n" for row in rows)
    else:
        body = payloads.to_csv(rows) if media_type == CSV else payloads.to_json(replies[0])
    return Response(body, headers={"Content-Type": media_type})


def _reply(query: _Query) -> Any:
    assert isinstance(query.results, list)
    return query.results[0] if query.is_bare and isinstance(query.results[0], list) else query.results
