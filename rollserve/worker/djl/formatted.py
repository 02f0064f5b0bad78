"""A built-in back-end behind the user's formatters. Requests on DJL's routes are parsed and rendered in the worker."""

import itertools
import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

import msgspec

from rollserve.bodies.payloads import JSON, JSON_LINES, Payload, to_json
from rollserve.dialects import adapters, invocations, lmi
from rollserve.dialects.call import OPENAI_SSE, Call
from rollserve.dialects.fan_out import FanOut
from rollserve.dialects.transcript import ReplySize
from rollserve.engine.interface import Usage
from rollserve.errors import InvalidRequestError
from rollserve.handlers.backend import Backend, GenerationBackend, Handle, LoadContext, Response, as_bytes
from rollserve.logs import about
from rollserve.protocol import (
    EMBED,
    ChangeAdapter,
    Event,
    Failure,
    Generate,
    Generation,
    Invocation,
    Invoke,
    Reply,
    Token,
    Update,
)
from rollserve.worker.djl import calls
from rollserve.worker.djl.adapter_code import formatters_of
from rollserve.worker.djl.api.inputs import Input
from rollserve.worker.djl.api.request_io import RequestInput, TextGenerationOutput, TextInput
from rollserve.worker.djl.formatters import Formatters, InputFormatter, OutputFormatter
from rollserve.worker.djl.writers import DialectWriter, Record, RecordsWriter, TokenWriter, Writer
from rollserve.worker.loop import Commit, Loop, Service
from rollserve.worker.services.backends import handle_for
from rollserve.worker.services.batching import BatchService

logger = logging.getLogger("rollserve.djl")


def formatted_service(backend: Backend, formatters: Formatters, context: LoadContext) -> Service:
    if isinstance(backend, GenerationBackend):
        return FormattedGeneration(backend, formatters, context)
    handle = formatted_handle(backend, formatters, context)
    return BatchService(handle, context.model.settings, getattr(backend, "task", None))


def _keywords(context: LoadContext, tokenizer: Any, model_config: Any, *, is_rolling: bool) -> dict[str, Any]:
    """The keywords that DJL passes to an input formatter."""
    settings = context.model.settings
    typed = {"output_formatter": settings.output_formatter, "tgi_compat": settings.tgi_compat}
    return {
        "configs": SimpleNamespace(**calls.warm_up_properties(context) | typed),
        "tokenizer": tokenizer,
        "model_config": model_config,
        "rolling_batch": None,
        "is_rolling_batch": is_rolling,
        "adapter_registry": {},
        "peft_config": None,
    }


def _output_for(
    rid: int, request: Input, body: Any, given: RequestInput | None, keywords: dict[str, Any]
) -> TextGenerationOutput:
    if given is None:
        fields = body if isinstance(body, dict) else {"inputs": body}
        parameters = dict(fields.get("parameters") or {}) | {"stream": fields.get("stream", False)}
        prompt = fields.get("inputs", fields.get("prompt", fields.get("messages")))
        given = TextInput(input_text=prompt, parameters=parameters)
    given.request_id, given.client_request_id = rid, request.get_property("requestId")
    given.tgi_compat, given.parameters = keywords["configs"].tgi_compat, given.parameters or {}
    if isinstance(given, TextInput):
        given.tokenizer = given.tokenizer or keywords["tokenizer"]
    return TextGenerationOutput(rid, given)


def _records(request: Input, reader: InputFormatter | None) -> list[tuple[int, Input]]:
    """Each line of a body of several records, as a request of its own. A formatter that takes the Input reads the body
    itself, so it gets the whole of it."""
    payload = calls.payload_of(request)
    if (reader and not reader.takes_dict) or payload.media_type not in (JSON, JSON_LINES) or not payload.body:
        return []
    return [(line, calls.with_json(request, record)) for line, record in payload.records() if line]


def _with_logprobs(generation: Generation) -> Generation:
    return msgspec.structs.replace(generation, sampling=msgspec.structs.replace(generation.sampling, logprobs=True))


@dataclass
class _Request:
    rid: int
    writer: Writer
    size: ReplySize
    generation_ids: list[int] = field(default_factory=list)


class FormattedGeneration(Service):
    """An Invoke becomes generations with negative ids. A Generate, from an OpenAI route, passes through."""

    def __init__(self, backend: GenerationBackend, formatters: Formatters, context: LoadContext) -> None:
        from rollserve.worker.services.generation import GenerationService  # Plain handlers skip this import.

        self._inner = GenerationService(backend, context.model.settings)
        self.ready = msgspec.structs.replace(self._inner.ready, invokes=bool(formatters))
        self._formatters = formatters
        self._model = replace(context.model, generation_defaults=self.ready.generation_defaults)
        self._for_user_code = backend.for_user_code
        tokenizer, config = backend.for_user_code() if formatters else (backend.tokenizer, None)
        self._keywords = _keywords(context, tokenizer, config, is_rolling=True)
        self._keywords["adapter_registry"] = self.adapters = self._inner.adapters
        self._adapters_formatters: dict[str, Formatters] = {}
        self._lowest_id = 0
        self._requests: dict[int, _Request] = {}
        self._owners: dict[int, tuple[_Request, int]] = {}  # generation id -> (request, index in the call)

    def start(self, loop: Loop | None = None) -> None:
        self._inner.start(loop)

    def prepare(self, request: Generate | Invoke) -> Any:
        return request if isinstance(request, Invoke) else self._inner.prepare(request)

    def prepare_change(self, change: ChangeAdapter) -> Commit:
        adapter, is_new = change.adapter, change.action in ("register", "restore")
        commit_weights = self._inner.prepare_change(change)
        own = formatters_of(adapter, self._model.settings) if is_new and adapter.has_code else None
        if own:
            self._keywords["tokenizer"], self._keywords["model_config"] = self._for_user_code()

        def commit() -> None:
            commit_weights()
            if own:
                base = self._formatters
                self._adapters_formatters[adapter.name] = Formatters(own.input or base.input, own.output or base.output)
            elif change.action != "update":
                self._adapters_formatters.pop(adapter.name, None)

        return commit

    def add(self, prepared: Any) -> list[Event]:
        if isinstance(prepared, Invoke):
            with about(prepared.invocation.request_id):
                request = calls.to_input_or_refusal(prepared.invocation, {})
                if isinstance(request, Response):
                    return [request.reply(prepared.id)]
                return self.add_input(prepared.id, request)
        return self._inner.add(prepared)

    def add_input(self, rid: int, request: Input) -> list[Event]:
        try:
            named = self._named_adapter(request)
            generations, writer = self._parse(
                rid, request, self._adapters_formatters.get(named or "", self._formatters)
            )
            chosen = adapters.choose(generations, named, self.adapters, self._model)
            size = ReplySize(generations, self.ready.max_total_tokens)
        except InvalidRequestError as error:
            return [Failure(rid, str(error), is_invalid=True)]
        except Exception as error:
            return [Response.for_exception(error).reply(rid)]
        owner = self._requests[rid] = _Request(rid, writer, size)
        self._lowest_id -= len(generations)
        request_id = request.get_property("requestId") or ""
        events: list[Event] = []
        for index, (generation, adapter) in enumerate(zip(generations, chosen, strict=True)):
            owner.generation_ids.append(generation_id := self._lowest_id + index)
            self._owners[generation_id] = owner, index
            generate = Generate(generation_id, generation, request_id, index, adapter)
            events += self._inner.add(self._inner.prepare(generate))
        return self._translate(events)

    def cancel(self, rid: int) -> list[Event]:
        if (owner := self._requests.pop(rid, None)) is None:
            return self._inner.cancel(rid)
        for generation_id in owner.generation_ids:
            del self._owners[generation_id]
            self._inner.cancel(generation_id)
        return [Reply(rid)]

    def poll_timeout_s(self) -> float | None:
        return self._inner.poll_timeout_s()

    def step(self) -> list[Event]:
        return self._translate(self._inner.step())

    def usage(self) -> Usage | None:
        return self._inner.usage()

    def close(self) -> None:
        self._inner.close()

    def _named_adapter(self, request: Input) -> str | None:
        """The adapter of the whole request. An input formatter need not pass the body's `adapters` on."""
        if not self._model.settings.has_adapters:
            return None
        field = request.get_as_string(adapters.FIELD) if request.contains_key(adapters.FIELD) else None
        return request.get_property(adapters.HEADER) or field or adapters.named_in_body(calls.payload_of(request))

    def _parse(self, rid: int, request: Input, formatters: Formatters) -> tuple[list[Generation], Writer]:
        if not formatters:
            call = invocations.parse(calls.payload_of(request), request.get_property("Accept"), self._model)
            return call.generations, DialectWriter(call)
        if not (records := _records(request, formatters.input)):
            return self._parse_record(rid, request, formatters)
        generations, writers, fan_out = [], [], FanOut()
        for line, record in records:
            try:
                own, writer = self._parse_record(rid, record, formatters)
            except InvalidRequestError as error:
                raise InvalidRequestError(f"Line {line}: {error}") from error
            fan_out.add(own)
            generations += own
            writers.append(writer)
        return generations, RecordsWriter(writers)

    def _parse_record(self, rid: int, request: Input, formatters: Formatters) -> tuple[list[Generation], Writer]:
        reader, formatter = formatters.input, formatters.output
        if reader:
            body, given = reader.read(request, **self._keywords)
        else:
            body, given = invocations.read_object(calls.payload_of(request)), None
        if given and callable(given.output_formatter):
            formatter = OutputFormatter.of(given.output_formatter)
        call = invocations.for_body(body, self._model)
        if not formatter:
            return call.generations, DialectWriter(call)
        if formatter.style == "response":
            return call.generations, self._response_writer(call, body, formatter)
        output = _output_for(rid, request, body, given, self._keywords)
        return list(map(_with_logprobs, call.generations)), TokenWriter(formatter, output, len(call.generations))

    def _response_writer(self, call: Call, body: dict[str, Any], formatter: OutputFormatter) -> Writer:
        """Such a formatter expects what vLLM's server answers: OpenAI's shapes, and streams of server-sent events."""
        if isinstance(call, lmi.LmiCall) and isinstance(body.get("inputs"), str):
            generations, wants_details = call.generations, (body.get("parameters") or {}).get("details")
            options = {"n": len(generations), "stream": bool(call.framing)} | ({"logprobs": 0} if wants_details else {})
            call = invocations.for_body({"prompt": "", **options}, self._model)
            call.generations = generations
        writer = DialectWriter(call, formatter)
        if call.framing and self._model.settings.answers_as_vllm:  # The reply keeps the label of JSON Lines.
            call.framing = OPENAI_SSE
        return writer

    def _translate(self, events: list[Event]) -> list[Event]:
        translated = (event if event.id >= 0 else self._reply(event) for event in events)
        return [event for event in translated if event]

    def _reply(self, event: Event) -> Event | None:
        if event.id not in self._owners:  # Another generation of the request has failed.
            return None
        owner, index = self._owners[event.id]
        writer, result = owner.writer, None
        if isinstance(event, Update):
            try:
                owner.size.add(event)
                body = writer.write(index, event)
            except InvalidRequestError as error:
                event = Failure(event.id, str(error), is_invalid=True)
            except Exception as error:
                logger.error("the output formatter failed", exc_info=error)
                event = Failure(event.id, f"The output formatter failed: {type(error).__name__}: {error}")
            else:
                if body or writer.is_finished:
                    result = Reply(owner.rid, body, writer.is_finished, headers=writer.headers)
        if isinstance(event, Failure) or writer.is_finished:
            self.cancel(owner.rid)
        return msgspec.structs.replace(event, id=owner.rid) if isinstance(event, Failure) else result


def formatted_handle(backend: Backend, formatters: Formatters, context: LoadContext) -> Handle:
    """Applies the formatters to a back-end that answers in one call."""
    handle = handle_for(backend, context.model)
    if not formatters:
        return handle
    pipeline = getattr(backend, "pipeline", None)
    model_config = getattr(getattr(pipeline, "model", None), "config", None)
    keywords = _keywords(context, getattr(pipeline, "tokenizer", None), model_config, is_rolling=False)
    ids = itertools.count(1)

    def read_body(reader: InputFormatter, request: Input) -> tuple[dict[str, Any], RequestInput | None]:
        body, given = reader.read(request, **keywords)
        return {name: value for name, value in body.items() if value is not None}, given

    def read(invocation: Invocation) -> tuple[Invocation, TextGenerationOutput] | Response:
        try:
            request, body, given = calls.to_input(invocation, {}), None, None
            if formatters.input and (records := _records(request, formatters.input)):
                lines = (to_json(read_body(formatters.input, record)[0]) for _, record in records)
                invocation = _with_body(invocation, b"\n".join(lines), JSON_LINES)
            elif formatters.input:
                body, given = read_body(formatters.input, request)
                invocation = _with_body(invocation, to_json(body), JSON)
            elif (payload := Payload(invocation.body, invocation.header("Content-Type"))).media_type == JSON:
                line, record = payload.records()[0]
                body = None if line else record
            return invocation, _output_for(next(ids), request, body, given, keywords)
        except Exception as error:
            return Response.for_exception(error)

    def write(response: Response, output: TextGenerationOutput) -> Response:
        if not formatters.output or response.status >= 300:
            return response
        try:
            if isinstance(response.body, bytes):
                is_json = response.headers.get("Content-Type") == JSON
                response.body = _format_whole(response.body, is_json, formatters.output, output)
            else:
                response.body = _format_stream(response.body, formatters.output, output)
        except Exception as error:
            return Response.for_exception(error)
        if formatters.output.style != "response":
            response.headers.pop("Content-Type", None)
        return response

    def formatted(invocations: list[Invocation]) -> list[Response]:
        requests = [handle([item])[0] if item.function == EMBED else read(item) for item in invocations]
        responses = iter(handle([request[0] for request in requests if isinstance(request, tuple)]))
        return [write(next(responses), request[1]) if isinstance(request, tuple) else request for request in requests]

    return formatted


def _with_body(invocation: Invocation, body: bytes, content_type: str) -> Invocation:
    headers = {name: value for name, value in invocation.headers.items() if name.lower() != "content-type"}
    return msgspec.structs.replace(invocation, body=body, headers=headers | {"Content-Type": content_type})


def _format_whole(body: bytes, is_json: bool, formatter: OutputFormatter, output: TextGenerationOutput) -> bytes:
    """A token formatter gets one token: the generated text, or the whole body if there is no such text."""
    result = json.loads(body, object_hook=Record) if is_json else body.decode(errors="replace")
    if formatter.style == "response":
        return as_bytes(formatter(result))
    lone = result[0] if isinstance(result, list) and len(result) == 1 else None
    text = lone.get("generated_text") if isinstance(lone, dict) else None
    token = Token(-1, text if isinstance(text, str) else body.decode(errors="replace"))
    return TokenWriter(formatter, output).write(0, Update(0, [token], finish="eos_token"))


def _format_stream(body: Iterator[bytes], formatter: OutputFormatter, output: TextGenerationOutput) -> Iterator[bytes]:
    """A token formatter gets each chunk of the stream as one token."""
    if formatter.style == "response":
        yield from (as_bytes(formatter(chunk.decode()) or "") for chunk in body)
        return
    writer = TokenWriter(formatter, output)
    for chunk in body:
        yield writer.write(0, Update(0, [Token(-1, json.loads(chunk)["outputs"][0])]))
    yield writer.write(0, Update(0, finish="eos_token"))
