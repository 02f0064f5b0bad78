"""Builders of the Outputs that an async handler returns."""

import logging
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

from rollserve.bodies.payloads import JSON, JSON_LINES, to_json
from rollserve.worker.djl.api.outputs import Output

logger = logging.getLogger("rollserve.djl")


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


async def handle_streaming_response(
    response: AsyncIterator[Any],
    stream_output_formatter: Callable[..., tuple[Any, ...]],
    accumulate_chunks: bool = False,
    **kwargs: Any,
) -> AsyncIterator[Output]:
    """The formatter turns a chunk into (data, is_last). If chunks accumulate, it also takes and returns `history`."""
    state: dict[str, Any] = {"history": []} if accumulate_chunks else {}
    async for chunk in response:
        try:
            data, is_last, *returned = stream_output_formatter(chunk, **state, **kwargs)
            state = dict(zip(state, returned, strict=True))
        except Exception as error:
            logger.exception("the stream's formatter failed")
            yield create_stream_chunk_output("", True, str(error), 424)
            return
        yield create_stream_chunk_output(data, is_last)
        if is_last:
            return


def _output(data: str | dict[str, Any], last: bool, error: str | None, code: int | None, content_type: str) -> Output:
    text = data if isinstance(data, str) else to_json(data, separators=(", ", ": ")).decode()
    failure = {name: value for name, value in (("error", error), ("code", code)) if value}
    item = Output.binary_encode({"data": f"{text}\n", "last": last, **failure})
    return Output().add(item).add_property("Content-Type", content_type)
