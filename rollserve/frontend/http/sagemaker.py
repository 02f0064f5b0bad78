"""Answers as the SageMaker runtime does, so that boto3 can be pointed at this server with `endpoint_url`."""

import struct
import zlib

import msgspec
from aiohttp import web
from multidict import CIMultiDict

from rollserve.errors import SlowClientError
from rollserve.frontend.http.writer import ResponseWriter
from rollserve.sessions import CLOSED_SESSION_HEADER, NEW_SESSION_HEADER, SESSION_HEADER

_ATTRIBUTES = "X-Amzn-SageMaker-Custom-Attributes"
_PASSED_ON = {
    **{name: name for name in (_ATTRIBUTES, NEW_SESSION_HEADER, CLOSED_SESSION_HEADER)},
    SESSION_HEADER: NEW_SESSION_HEADER,
}
_VARIANT = {"x-Amzn-Invoked-Production-Variant": "AllTraffic"}
_STRING_HEADER = 7
_PART = {":message-type": "event", ":event-type": "PayloadPart", ":content-type": "application/octet-stream"}
_ERROR = {":message-type": "exception", ":exception-type": "ModelStreamError", ":content-type": "application/json"}


def aws_error(kind: str, status: int, message: str, **fields: object) -> web.Response:
    body = msgspec.json.encode({"Message": message, **fields})
    return web.Response(body=body, status=status, content_type="application/json", headers={"x-amzn-ErrorType": kind})


def model_error(status: int, body: bytes) -> web.Response:
    text, side = body.decode(errors="replace"), "server" if status >= 500 else "client"
    message = f'Received {side} error ({status}) from primary with message "{text}".'
    return aws_error("ModelError", 424, message, OriginalStatusCode=status, OriginalMessage=text)


def event_frame(headers: dict[str, str], payload: bytes) -> bytes:
    """One message of AWS's event-stream encoding."""
    block = b"".join(
        struct.pack(f">B{len(name)}sBH", len(name), name.encode(), _STRING_HEADER, len(value)) + value.encode()
        for name, value in headers.items()
    )
    prelude = struct.pack(">II", len(block) + len(payload) + 16, len(block))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + block + payload
    return message + struct.pack(">I", zlib.crc32(message))


class InvokeWriter(ResponseWriter):
    """InvokeEndpoint, which collects a model's stream and returns it whole."""

    _content_type_header = "Content-Type"

    def whole(self, body: bytes, headers: dict[str, str], status: int = 200, reason: str | None = None) -> web.Response:
        return model_error(status, body) if status >= 300 else super().whole(body, self._passed_on(headers))

    async def open(self, headers: dict[str, str], status: int = 200, reason: str | None = None) -> None:
        self.stream = web.StreamResponse(status=status, headers=headers)  # stores these; it is never sent
        self._body = bytearray()

    async def write(self, data: bytes) -> None:
        if len(self._body) > self.context.max_unread_bytes:
            raise SlowClientError(self.context.max_unread_bytes)
        self._body += data

    async def close(self, data: bytes, *, failure: int | None = None) -> web.StreamResponse:
        assert self.stream is not None
        if failure:
            return model_error(424, data)
        return self.whole(bytes(self._body + data), dict(self.stream.headers), self.stream.status)

    def _passed_on(self, headers: dict[str, str]) -> dict[str, str]:
        """Returns the headers that SageMaker passes to its client; it drops all others."""
        given, names = CIMultiDict(headers), {"Content-Type": self._content_type_header, **_PASSED_ON}
        return _VARIANT | {ours: given[theirs] for theirs, ours in names.items() if theirs in given}


class EventStreamWriter(InvokeWriter):
    """InvokeEndpointWithResponseStream."""

    _content_type_header = "X-Amzn-SageMaker-Content-Type"

    def whole(self, body: bytes, headers: dict[str, str], status: int = 200, reason: str | None = None) -> web.Response:
        return super().whole(body if status >= 300 else _part(body), headers, status)

    async def open(self, headers: dict[str, str], status: int = 200, reason: str | None = None) -> None:
        await ResponseWriter.open(self, self._passed_on(headers))

    async def write(self, data: bytes) -> None:
        await ResponseWriter.write(self, _part(data))

    async def close(self, data: bytes, *, failure: int | None = None) -> web.StreamResponse:
        if not failure:
            return await ResponseWriter.close(self, _part(data))
        error = {"Message": data.decode(errors="replace").strip(), "ErrorCode": "StreamBroken"}
        return await ResponseWriter.close(self, event_frame(_ERROR, msgspec.json.encode(error)), failure=failure)

    def _passed_on(self, headers: dict[str, str]) -> dict[str, str]:
        return super()._passed_on(headers) | {"Content-Type": "application/vnd.amazon.eventstream"}


def _part(data: bytes) -> bytes:
    return event_frame(_PART, data) if data else b""
