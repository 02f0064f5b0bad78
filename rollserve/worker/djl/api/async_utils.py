"""Builders of the Outputs that an async handler returns."""

from collections.abc import Mapping
from typing import Any

from rollserve.bodies.payloads import JSON, JSON_LINES, to_json
from rollserve.worker.djl.api.outputs import Output


def create_non_stream_output(
    data: str | dict[str, Any],
    properties: Mapping[str, Any] | None = None,
    error: str | None = None,
    code: int | None = None,
) -> Output:
    output = _output(data, True, error, code, JSON)
    output.properties.update(properties or {})
    return output


def create_stream_chunk_output(
    data: str | dict[str, Any], last_chunk: bool, error: str | None = None, code: int | None = None
) -> Output:
    return _output(data, last_chunk, error, code, JSON_LINES)


def _output(data: str | dict[str, Any], last: bool, error: str | None, code: int | None, content_type: str) -> Output:
    text = data if isinstance(data, str) else to_json(data, separators=(", ", ": ")).decode()
    failure = {name: value for name, value in (("error", error), ("code", code)) if value}
    item = Output.binary_encode({"data": f"{text}\n", "last": last, **failure})
    return Output().add(item).add_property("Content-Type", content_type)
