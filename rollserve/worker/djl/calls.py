"""Converts Invocations and Responses to and from DJL's Inputs and Outputs."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from rollserve.bodies.forms import read_fields
from rollserve.bodies.payloads import JSON, Payload, to_json
from rollserve.errors import InvalidRequestError, StartupError
from rollserve.handlers.backend import LoadContext, Response, as_bytes
from rollserve.protocol import Event, Failure, Invocation, Reply, custom_attributes
from rollserve.worker.djl.api.inputs import Input, batch_prefix
from rollserve.worker.djl.api.outputs import Output, binary_decode

# A client must not be able to pass these off as the server's.
_RESERVED = {"batch_size", "model_dir", "device_id", "handler", "reset_rollingbatch", "requestid", "cancelled"}
_BATCH_KEY = re.compile(r"batch_(\d+)[._](.*)")


class BatchOutput(Output):
    """A built-in service's answer to a batch. Each request keeps its own status, so a failure is no 200."""

    def __init__(self, statuses: list[int]) -> None:
        super().__init__(min(statuses))
        self.statuses = statuses


def base_properties(context: LoadContext) -> dict[str, Any]:
    """Returns the properties that every call to a handler has."""
    model = context.model
    device_id = "0" if context.placement.gpus else "-1"  # A worker sees only its own GPUs.
    return {"model_dir": model.folder or ".", "handler": model.settings.handler, "device_id": device_id}


def warm_up_properties(context: LoadContext) -> dict[str, Any]:
    """Returns every model key as the user wrote it, without `option.`."""
    settings = context.model.settings
    names = {field: key.name for field, key in settings.keys().items()}
    pairs = [(entry.key, entry.value) for entry in (*settings.extra, *settings.given.values())]
    pairs += [(names[field], entry.value) for field, entry in settings.given.items()]  # DJL's spellings are added.
    properties = {re.sub("(?i)^option\\.", "", key): value for key, value in pairs}
    if settings.model_id:
        properties["model_id"] = settings.model_id  # An S3 URL is a local folder by now.
    if "tensor_parallel_degree" in settings.given and settings.tensor_parallel_degree == 0:
        properties["tensor_parallel_degree"] = str(max(1, len(context.placement.gpus)))
    return properties | base_properties(context)


def input_with(properties: Mapping[str, Any]) -> Input:
    request = Input()
    request.properties = dict(properties)
    request.function_name = properties.get("handler")
    return request


def check_warm_up(result: Any) -> None:
    if isinstance(result, Output) and int(result.code) >= 300:
        said = " ".join(_body(result).decode(errors="replace").split())
        raise StartupError(f"The handler answered its warm-up call with {result.code}: {said or result.message}")
    if result is not None and not isinstance(result, Output):
        raise StartupError(
            f"The handler answered its warm-up call with a {type(result).__name__}. Return None if inputs.is_empty()."
        )


def to_input(invocation: Invocation, base: Mapping[str, Any]) -> Input:
    attributes = custom_attributes(invocation.header("X-Amzn-SageMaker-Custom-Attributes"))
    given = {name: value for name, value in (invocation.headers | attributes).items() if name.lower() not in _RESERVED}
    request = input_with({**given, "requestId": invocation.request_id, **base})
    if invocation.function:
        request.function_name = request.properties["handler"] = invocation.function
    for key, value in (*_items(invocation), *((key, text.encode()) for key, text in invocation.query)):
        request.content.add(key, bytearray(value))
    return request


def to_input_or_refusal(invocation: Invocation, base: Mapping[str, Any]) -> Input | Response:
    """For a request in a batch, whose unreadable form must not fail the others."""
    try:
        return to_input(invocation, base)
    except InvalidRequestError as error:
        return Response.for_exception(error)


def payload_of(request: Input) -> Payload:
    return Payload(bytes(request.get_as_bytes() or b""), request.get_property("Content-Type"))


def with_json(request: Input, value: Any) -> Input:
    """The same request with another body."""
    others = {name: text for name, text in request.properties.items() if name.lower() != "content-type"}
    changed = input_with(others | {"Content-Type": JSON})
    changed.content.add("data", bytearray(to_json(value)))
    return changed


def to_invocation(request: Input) -> Invocation:
    headers = {name: value for name, value in request.properties.items() if isinstance(value, str)}
    return Invocation(bytes(request.get_as_bytes() or b""), headers, request_id=headers.get("requestId", ""))


def batch_of(parts: list[Input], base: Mapping[str, Any]) -> Input:
    batch = input_with({**base, "batch_size": str(len(parts))})
    for index, part in enumerate(parts):
        prefix = batch_prefix(index)
        batch.properties.update((prefix + name, value) for name, value in part.properties.items())
        for key, value in zip(part.content.keys, part.content.values, strict=True):
            batch.content.add(f"{prefix}{key}", value)
    return batch


def to_response(result: Any) -> Response:
    if result is None:
        return Response(status=204)
    if not isinstance(result, Output):
        return Response.error(f"The handler returned a {type(result).__name__}. It must return an Output or None.")
    body = _body(result) if result.stream_content is None else _chunks(result)
    status = int(result.code)
    reason = "" if result.message == "OK" else str(result.message)
    return Response(body, status, reason, _headers(result, 0), result.finalizer)


def split_batch(result: Any, count: int) -> list[Response]:
    """Items are matched to requests by key, or by position if a key has no index. A handler gives all one status."""
    shared = to_response(result)
    has_own_statuses = isinstance(result, BatchOutput) and shared.status == min(result.statuses)
    if (shared.status >= 300 and not has_own_statuses) or result is None:
        return [replace(shared, finalize=None) for _ in range(count - 1)] + [shared]
    named = [_BATCH_KEY.fullmatch(str(key)) for key in result.content.keys]
    owners = [int(match[1]) for match in named if match] if all(named) else list(range(len(named)))
    if sorted(owners) != list(range(count)):
        problem = (
            f"The handler was given a batch of {count} requests and answered {len(owners)}. It must add one item for "
            "each, with batch_index from 0."
        )
        return [Response.error(problem, 500) for _ in range(count)]
    bodies = dict(zip(owners, result.content.values, strict=True))
    statuses = result.statuses if has_own_statuses else [shared.status] * count
    responses = [Response(bytes(bodies[i]), statuses[i], shared.reason, _headers(result, i)) for i in range(count)]
    responses[-1].finalize = shared.finalize
    return responses


def step_event(rid: int, response: Response, has_started: bool) -> Event | None:
    """Decodes a rolling or async handler's step. Raises ValueError unless binary_encode() made the body."""
    if response.status >= 300:
        assert isinstance(response.body, bytes)
        return Failure(rid, response.body.decode(errors="replace")) if has_started else response.reply(rid)
    step = binary_decode(response.body if isinstance(response.body, bytes) else b"")
    code = int(step["code"]) if step.get("code", "").isdigit() else 424 if step.get("error") else 200
    if code >= 300:
        body = to_json({"code": code, "error": step.get("error") or step.get("data", "")})
        return Reply(rid, body + b"\n", status=code, headers={"Content-Type": JSON})
    data, is_last = step.get("data", "").encode(), step.get("last", "").lower() == "true"
    return Reply(rid, data, is_last, headers={} if has_started else response.headers) if data or is_last else None


def _items(invocation: Invocation) -> Iterable[tuple[str, bytes]]:
    """Returns a form's fields, or any other body as `data`."""
    fields = read_fields(Payload(invocation.body, invocation.header("Content-Type")))
    return fields or [("data", invocation.body)]


def _body(output: Output) -> bytes:
    keys, values = output.content.keys, output.content.values
    return as_bytes(values[keys.index("data") if "data" in keys else 0]) if values else b""


def _headers(output: Output, index: int) -> dict[str, str]:
    """Merges the shared properties with those named batch_<index>_Name, and replaces invalid Unicode."""
    shared, own = {}, {}
    for key, value in output.properties.items():
        name, text = (str(part).encode(errors="replace").decode() for part in (key, value))
        if not (match := _BATCH_KEY.fullmatch(name)):
            shared[name] = text
        elif int(match[1]) == index:
            own[match[2]] = text
    return shared | own


def _chunks(output: Output) -> Iterator[bytes]:
    formatter = output.stream_output_formatter or (lambda item: item)
    items = iter(output.stream_content or ())
    try:
        for item in items:
            yield as_bytes(formatter(item))
    finally:
        if close := getattr(items, "close", None):
            close()
