"""The service for handlers that answer a request, or a dynamic batch of them, in one call."""

import logging
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator

from rollserve.config.model import ModelSettings
from rollserve.config.secrets import hide_secrets_in
from rollserve.errors import panics_as_errors
from rollserve.handlers.backend import Handle, Response
from rollserve.logs import about
from rollserve.protocol import Event, Invoke, Ready, Reply
from rollserve.worker.loop import Service

logger = logging.getLogger(__name__)


class BatchService(Service):
    """Makes one call at a time. A streamed response is read to its end, one chunk per step, before the next call."""

    def __init__(self, handle: Handle, settings: ModelSettings, task: str | None = None) -> None:
        self.ready = Ready(settings.batch_size, invokes=True, is_sequential=True, task=task)
        self._handle = handle
        self._batch_size = settings.batch_size
        self._delay_s = settings.max_batch_delay_ms / 1000
        self._waiting: OrderedDict[int, tuple[Invoke, float]] = OrderedDict()  # each with its deadline
        self._streams: dict[int, Response] = {}
        self._finalizers: deque[Callable[[], object]] = deque()

    def add(self, prepared: Invoke) -> list[Event]:
        self._waiting[prepared.id] = prepared, time.monotonic() + self._delay_s
        return []

    def cancel(self, rid: int) -> list[Event]:
        if response := self._streams.pop(rid, None):
            self._finalizers.extend(filter(None, [getattr(response.body, "close", None), response.finalize]))
        return [Reply(rid)] if response or self._waiting.pop(rid, None) else []

    def poll_timeout_s(self) -> float | None:
        if self._streams or self._finalizers or len(self._waiting) >= self._batch_size:
            return 0
        return max(0, next(iter(self._waiting.values()))[1] - time.monotonic()) if self._waiting else None

    def step(self) -> list[Event]:
        if self._finalizers:  # A finalizer gets its own step, so that the reply is sent first.
            try:
                with panics_as_errors():
                    self._finalizers.popleft()()
            except Exception:
                logger.exception("cleaning up after a request failed")
            return []
        if self._streams:
            return [self._reply(rid, response) for rid, response in list(self._streams.items())]
        batch = [self._waiting.popitem(last=False)[1][0] for _ in range(min(self._batch_size, len(self._waiting)))]
        with about(",".join(request.invocation.request_id for request in batch)):
            responses = self._handle([request.invocation for request in batch])
            return [self._reply(request.id, response) for request, response in zip(batch, responses, strict=True)]

    def _reply(self, rid: int, response: Response) -> Reply:
        is_first = self._streams.pop(rid, None) is None
        reply = response.reply(rid) if is_first else Reply(rid)
        if isinstance(response.body, Iterator):
            try:
                with panics_as_errors():
                    chunk = next(response.body, None)
                if chunk is not None:
                    reply.body, reply.is_terminal = chunk, False
                    self._streams[rid] = response
            except Exception as error:
                failure = Response.for_exception(error)
                line = f"{hide_secrets_in(str(error))}\n".encode(errors="replace")
                reply = failure.reply(rid) if is_first else Reply(rid, line, status=failure.status)
        if reply.is_terminal and response.finalize:
            self._finalizers.append(response.finalize)
        return reply
