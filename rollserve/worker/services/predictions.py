"""Serves a pipeline in DJL's dynamic-batch shapes: the reply is a list with one entry for each input."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import msgspec

from rollserve import limits
from rollserve.bodies import arrays, forms, payloads
from rollserve.bodies.payloads import CSV, JSON, JSON_LINES, TEXT, Payload
from rollserve.config.model import ModelSettings
from rollserve.errors import InvalidRequestError, UnavailableError, panics_as_errors
from rollserve.handlers.backend import PipelineBackend, Response
from rollserve.handlers.huggingface.translators import JvmBackend, jvm_refusal
from rollserve.handlers.steps import Steps, run
from rollserve.protocol import EMBED, RANK, TRANSCRIBE, Invocation
from rollserve.worker.services import builtin_calls

_BINARY = ("image/", "audio/", "application/octet-stream")
# Clients also put these beside `inputs`. The second kind are TEI's, and only for embedding and ranking.
_TOP_LEVEL = ("normalize", "sigmoid")
_TEIS_TOP_LEVEL = ("truncate", "truncation_direction", "prompt_name", "dimensions", "raw_scores", "return_text")
_TASKS_WITH_FIELDS = ("text-ranking", "question-answering")  # A JVM engine takes their input as a form too.


@dataclass
class _Query:
    """One record of a request."""

    inputs: list[Any]
    parameters: dict[str, Any] = field(default_factory=dict)
    is_bare: bool = False  # The reply is the single result, not a list.
    line: int | None = None
    is_lone: bool = False  # The input was not in a list, and a JVM engine does not put its result in one.
    is_built_in: bool = False  # Its results are an encoder's own, and not JSON's.
    results: list[Any] | Exception | None = None  # None until it has succeeded, or has failed alone


TimeLimit = Callable[[], AbstractContextManager[None]]


class Predictions:
    def __init__(self, backend: PipelineBackend, settings: ModelSettings) -> None:
        self._backend = backend
        self._streams = settings.enable_streaming != "false" and not settings.is_async
        self._streams &= backend.task.endswith("generation")
        self._is_jvm = isinstance(backend, JvmBackend)
        self._top_level = _TOP_LEVEL + _TEIS_TOP_LEVEL * (backend.task in ("text-embedding", "text-ranking"))

    def handle(self, invocations: list[Invocation]) -> list[Response]:
        return run(self._answer(invocations, self._backend.time_limit))

    def steps(self, invocation: Invocation) -> Steps[Response]:
        """Whoever does the work must limit its time."""
        return (yield from self._answer([invocation], nullcontext))[0]

    def _answer(self, invocations: list[Invocation], time_limit: TimeLimit) -> Steps[list[Response]]:
        requests = [self._parse(invocation) for invocation in invocations]
        yield from self._predict([request for request in requests if isinstance(request, list)], time_limit)
        return [
            self._respond(request, invocation) if isinstance(request, list) else request
            for request, invocation in zip(requests, invocations, strict=True)
        ]

    def _parse(self, invocation: Invocation) -> list[_Query] | Response:
        """Returns a Response for a request that is refused or streamed."""
        try:
            with panics_as_errors():
                if invocation.function == TRANSCRIBE:
                    return Response(builtin_calls.transcription(self._backend.pipeline, invocation))
                if invocation.function in (EMBED, RANK):
                    read = self._embedding_query if invocation.function == EMBED else self._ranking_query
                    return [read(**msgspec.json.decode(invocation.body))]
                payload = Payload(invocation.body, invocation.header("Content-Type"))
                records = _jvm_records(payload, self._backend.task) if self._is_jvm else _records(payload)
                queries = [_query(record, line, self._top_level) for line, record in records]
                payloads.check_num_inputs(sum(len(query.inputs) for query in queries))
                if not self._streams:
                    return queries
                if len(queries) > 1:
                    raise InvalidRequestError("With option.enable_streaming, send one JSON object in each request.")
                return Response(self._stream(queries[0]), headers={"Content-Type": JSON_LINES})
        except Exception as error:
            return self._refusal(error, invocation)

    def _predict(self, requests: list[list[_Query]], time_limit: TimeLimit) -> Steps[None]:
        """Records with equal parameters share a call. If it fails, each runs alone, so only the bad one is refused."""
        groups: dict[tuple[bytes, bool], list[_Query]] = defaultdict(list)
        for query in (query for request in requests for query in request):
            groups[msgspec.json.encode(query.parameters, order="sorted"), query.is_built_in].append(query)
        with time_limit():
            for group in groups.values():
                error = yield from self._run(group)
                is_late = isinstance(error, UnavailableError)
                if error and (len(requests) == 1 if is_late else len(group) == 1):
                    group[0].results = error
                if is_late:
                    break
        for request in requests:
            with time_limit():
                yield from self._run_until_failure(request)

    def _run_until_failure(self, request: list[_Query]) -> Steps[None]:
        if any(isinstance(query.results, UnavailableError) for query in request):
            return
        for query in request:
            if query.results is None and (error := (yield from self._run([query]))):
                query.results = error
            if isinstance(query.results, Exception):
                return

    def _run(self, queries: list[_Query]) -> Steps[Exception | None]:
        try:
            with panics_as_errors():
                inputs = [item for query in queries for item in query.inputs]
                predict = self._backend.pipeline.results if queries[0].is_built_in else self._backend.steps
                results = iter((yield from predict(inputs, queries[0].parameters)))
        except Exception as error:
            return error
        for query in queries:
            query.results = [next(results) for _ in query.inputs]
        return None

    def _respond(self, queries: list[_Query], invocation: Invocation) -> Response:
        try:
            with panics_as_errors():
                _raise_first_error(queries)
                if invocation.function in (EMBED, RANK):
                    write = builtin_calls.embeddings if invocation.function == EMBED else builtin_calls.scores
                    return Response(write(_reply(queries[0])))
                if self._is_jvm:
                    return _render(list(map(_jvm_reply, queries)), queries, JSON)
                return _render(list(map(_reply, queries)), queries, invocation.header("Accept"))
        except Exception as error:
            return self._refusal(error, invocation)

    def _refusal(self, error: Exception, invocation: Invocation) -> Response:
        if invocation.is_built_in:
            return Response.for_exception(error, invalid=400, failed=500)
        return jvm_refusal(error) if self._is_jvm else Response.for_exception(error)

    def _embedding_query(self, inputs: list[Any], parameters: dict[str, Any]) -> _Query:
        return _Query(
            builtin_calls.texts_to_embed(self._backend.pipeline, inputs, parameters), parameters, is_built_in=True
        )

    def _ranking_query(self, queries: list[str], texts: list[str], parameters: dict[str, Any]) -> _Query:
        texts = builtin_calls.shortened(self._backend.pipeline, texts, parameters.pop("max_tokens_per_doc", None))
        pairs = _pairs(queries[0], texts) if len(queries) == 1 else list(zip(queries, texts, strict=True))
        return _Query(list(pairs), parameters, is_built_in=True)

    def _stream(self, query: _Query) -> Iterator[bytes]:
        from rollserve.handlers.huggingface import costs
        from rollserve.handlers.huggingface.parameters import check_generate_arguments
        from rollserve.worker.text.token_stream import stream_texts

        model, tokenizer = self._backend.pipeline.model, self._backend.pipeline.tokenizer
        options = check_generate_arguments(query.parameters, from_handler=False)
        costs.check_costs(query.inputs, options, model, tokenizer)
        costs.check_one_batch(query.inputs)
        with costs.token_limits(model, tokenizer, options):
            for texts in stream_texts(model, tokenizer, query.inputs, options):
                yield payloads.to_json({"outputs": texts}) + b"\n"


def _records(payload: Payload) -> Sequence[tuple[int | None, Any]]:
    """Each with its line number, if the body has one to a line."""
    media_type = payload.media_type
    if media_type in (JSON, JSON_LINES):
        return payload.records()
    if media_type in (CSV, TEXT):
        return [(None, payload.csv_inputs() if media_type == CSV else [payload.text()])]
    if media_type.startswith(_BINARY):
        return [(None, [payload.body])]
    if media_type == "application/x-npy":
        return [(None, {"inputs": arrays.as_lists(arrays.first_array(payload.body))})]
    raise payload.unsupported("image/*", "audio/*", "application/x-npy")


def _jvm_records(payload: Payload, task: str) -> Sequence[tuple[int | None, Any]]:
    """A JVM engine reads any body but JSON as a form or as one text."""
    is_labelled = payload.content_type or payload.body.lstrip().startswith((b"{", b"["))
    if is_labelled and payload.media_type in (JSON, JSON_LINES):
        return payload.records()
    if not payload.body:
        raise InvalidRequestError('The body is empty. Send, say, {"inputs": "Hi"}.')
    fields = {name: Payload(value).text() for name, value in forms.read_fields(payload)}
    if fields and task in _TASKS_WITH_FIELDS:
        return [(None, fields)]
    return [(None, fields.get("data", next(iter(fields.values()))) if fields else payload.text())]


def _query(record: Any, line: int | None, top_level: tuple[str, ...]) -> _Query:
    fields = dict(record) if isinstance(record, dict) else {"inputs": record}
    given = fields.pop("parameters", None) or {}
    where = f"Line {line}: " if line else ""
    if not isinstance(given, dict):
        raise InvalidRequestError(f"{where}parameters must be an object.")
    if "inputs" in fields and fields.get("adapters"):
        raise InvalidRequestError(f"{where}adapters needs text generation in a rolling batch, and option.enable_lora.")
    given = {name: fields.pop(name) for name in top_level if name in fields} | given
    inputs = fields.get("inputs", fields)
    if isinstance(inputs, dict) and "query" in inputs and isinstance(inputs.get("texts"), list):
        inputs = _pairs(inputs["query"], inputs["texts"])
    elif "messages" in fields and "inputs" not in fields:
        raise InvalidRequestError(f"{where}Chat needs a model that generates text, in a rolling batch.")
    if inputs in (None, [], {}):
        raise InvalidRequestError(f'{where}inputs is missing or empty. Send, say, {{"inputs": "Hi"}}.')
    is_lone_pair = inputs is fields and bool(fields.keys() & {"text_pair", "value"})
    parameters = {name: value for name, value in given.items() if value is not None or name == "top_k"}
    if parameters.get("return_text") is False and "return_text" in top_level:  # TEI's default asks for nothing.
        del parameters["return_text"]
    is_lone = not isinstance(inputs, list)
    return _Query([inputs] if is_lone else inputs, parameters, is_lone_pair, line, is_lone)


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


def _render(replies: list[Any], queries: list[_Query], accept: str | None) -> Response:
    is_lines = queries[0].line is not None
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


def _jvm_reply(query: _Query) -> Any:
    assert isinstance(query.results, list)
    return query.results[0] if query.is_lone else query.results
