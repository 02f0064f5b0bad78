"""Admits requests: counts those that a shutdown must wait for, and reads their bodies within the limits."""

import asyncio
import logging
import time
from typing import Self

from aiohttp import StreamReader, web

from rollserve.bodies.compression import Decompressor
from rollserve.bodies.payloads import Payload
from rollserve.config.server import ServerSettings
from rollserve.errors import BodyTimeoutError, BodyTooLargeError, InvalidRequestError, OverloadedError, UnavailableError

logger = logging.getLogger(__name__)

_MIN_BYTES_PER_S = 8192  # Without a minimum, a trickling body would never time out.
_QUICK_BYTES = 1 << 22


class AdmissionControl:
    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self.is_closed = False
        self.num_in_flight = 0
        self.num_bytes = 0  # of the bodies of the requests in flight

    def admit(self, request: web.Request) -> "AdmittedRequest":
        if self.is_closed:
            raise UnavailableError("The server is shutting down. Send the request to another instance.")
        return AdmittedRequest(self, request)

    async def drain(self, stop: asyncio.Event, timeout_s: float) -> None:
        """Admits no more requests, and waits for those in flight unless `stop` is set."""
        self.is_closed = True
        if self.num_in_flight:
            logger.info("finishing %d requests; signal again to stop at once", self.num_in_flight)
        deadline = time.monotonic() + timeout_s
        while self.num_in_flight and not stop.is_set() and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.05)


class AdmittedRequest:
    """A request is in flight during its `with` block. Its body counts as it arrives, not by Content-Length."""

    __slots__ = ("_admission", "_num_bytes", "_request")

    def __init__(self, admission: AdmissionControl, request: web.Request) -> None:
        self._admission = admission
        self._request = request
        self._num_bytes = 0

    def __enter__(self) -> Self:
        self._admission.num_in_flight += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._admission.num_in_flight -= 1
        self._admission.num_bytes -= self._num_bytes

    async def read(self) -> Payload:
        """The body, decompressed."""
        request, stream, parts = self._request, self._request.content, []
        decompressor = Decompressor.for_header(request.headers.get("Content-Encoding"))
        self._check_room(request.content_length or 0)
        loop = asyncio.get_running_loop()
        began, num_received = loop.time(), 0
        try:
            while not stream.at_eof():
                data = stream.read_nowait() or await self._wait_for_part(stream, loop.time() - began)
                self._check_size(num_received := num_received + len(data))
                for part in decompressor.feed(data) if decompressor else [data]:
                    self._check_room(len(part))
                    self._num_bytes += len(part)
                    self._admission.num_bytes += len(part)
                    parts.append(part)
                    if decompressor:  # A few bytes can take long to expand, so other requests get a turn.
                        await asyncio.sleep(0)
        except web.RequestPayloadError as error:
            raise InvalidRequestError("The body does not match its Content-Length or Transfer-Encoding.") from error
        if decompressor:
            decompressor.finish()
        body = b"".join(parts) if self._num_bytes <= _QUICK_BYTES else await asyncio.to_thread(b"".join, parts)
        return Payload(body, request.headers.get("Content-Type"))

    async def _wait_for_part(self, stream: StreamReader, elapsed_s: float) -> bytes:
        limit_s = self._admission.settings.connection_timeout_s
        behind_s = max(0.0, elapsed_s - self._num_bytes / _MIN_BYTES_PER_S)
        try:
            async with asyncio.timeout(limit_s - behind_s):
                return await stream.readany()
        except TimeoutError:
            raise BodyTimeoutError(
                f"The body stalled, or came too slowly, after {self._num_bytes} bytes "
                f"(connection_timeout={limit_s:g}). Check its Content-Length, and send it again."
            ) from None

    def _check_size(self, num_bytes: int) -> None:
        if num_bytes > (limit := self._admission.settings.max_request_size):
            raise BodyTooLargeError(f"The body is larger than max_request_size, which is {limit} bytes.")

    def _check_room(self, num_bytes: int) -> None:
        admission, settings = self._admission, self._admission.settings
        self._check_size(self._num_bytes + num_bytes)
        is_alone = admission.num_bytes == self._num_bytes
        if admission.num_bytes + num_bytes > settings.max_queued_bytes and not is_alone:
            raise OverloadedError(
                f"The queue is full (max_queued_bytes={settings.max_queued_bytes}). Try again shortly."
            )
