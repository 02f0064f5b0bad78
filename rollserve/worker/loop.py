"""The serving loop: it takes in new requests, steps the service, and sends one frame."""

import contextlib
import ctypes
import gc
import logging
import queue
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from rollserve.config.secrets import hide_secrets_in
from rollserve.engine.interface import Usage
from rollserve.errors import AdapterError, RequestError, panics_as_errors
from rollserve.handlers.backend import is_out_of_memory
from rollserve.protocol import (
    AdapterChanged,
    Cancel,
    ChangeAdapter,
    Event,
    Generate,
    Invoke,
    Ping,
    Pong,
    Ready,
    Request,
    Step,
)

logger = logging.getLogger(__name__)

_HEALTH_INTERVAL_S = 1.0

Commit = Callable[[], str | None]  # makes a prepared change to the adapters, and may return a message for the client
PrepareChange = Callable[[ChangeAdapter], Commit]


class Service(ABC):
    """Serves a worker's requests. Only prepare() and prepare_change() are called outside the loop's thread."""

    ready: Ready

    def start(self, loop: "Loop") -> None:  # noqa: B027
        """Warms up, before any request. Raises StartupError if the model does not work."""

    def prepare(self, request: Generate | Invoke) -> Any:
        """Does the work that need not block the loop. add() gets the result."""
        return request

    def prepare_change(self, change: ChangeAdapter) -> Commit:
        """Does the slow part, such as reading weights. The result is called between two steps."""
        raise AdapterError("This model's handler takes no adapters.")

    @abstractmethod
    def add(self, prepared: Any) -> list[Event]: ...

    @abstractmethod
    def cancel(self, rid: int) -> list[Event]:
        """The request still gets its terminal event, now or later. An unknown id is ignored."""

    @abstractmethod
    def poll_timeout_s(self) -> float | None:
        """Returns how long to wait for more requests before the next step, or None if there is nothing to step."""

    @abstractmethod
    def step(self) -> list[Event]: ...

    def when_free(self, callback: Callable[[], None]) -> None:
        """Calls back once the thread that would run a new request is free."""
        callback()

    def usage(self) -> Usage | None:
        return None

    def close(self) -> None:  # noqa: B027
        """Runs after the last step."""


class Loop:
    def __init__(
        self,
        service: Service,
        send: Callable[[Step | Pong | AdapterChanged], None],
        health_checks: Sequence[Callable[[], None]] = (),
        prepare_change: PrepareChange | None = None,
    ) -> None:
        """The `health_checks` run every second, even while the worker is idle. One that raises ends the loop."""
        self.send = send  # thread-safe
        self._service = service
        self._prepare_change = prepare_change or service.prepare_change
        self._health_checks, self._checked_at = health_checks, time.monotonic()
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        service.start(self)
        gc.unfreeze()
        gc.collect()
        gc.freeze()  # A full collection would otherwise walk all of torch and transformers in mid-stream.
        with contextlib.suppress(AttributeError):  # Only glibc has malloc_trim.
            ctypes.CDLL(None).malloc_trim(0)  # This returns the memory of loading's temporary copies.

    def receive(self, request: Request | None) -> None:
        """Any thread may call this. None ends the loop."""
        if isinstance(request, ChangeAdapter):
            threading.Thread(target=self._prepare, args=[request], name="adapter", daemon=True).start()
        else:
            self._inbox.put(self._service.prepare(request) if isinstance(request, Generate | Invoke) else request)

    def run(self) -> None:
        service = self._service
        while True:
            self._check_health()
            timeout_s = service.poll_timeout_s()
            try:
                item = self._inbox.get(timeout=_HEALTH_INTERVAL_S if timeout_s is None else timeout_s)
            except queue.Empty:
                if timeout_s is not None:
                    self.send(Step(service.step(), service.usage()))  # Even an empty step shows progress.
                continue
            if item is None:
                return
            if isinstance(item, Ping):
                service.when_free(lambda: self.send(Pong()))
            elif isinstance(item, partial):
                item()
            elif events := service.cancel(item.id) if isinstance(item, Cancel) else service.add(item):
                self.send(Step(events, service.usage()))

    def _prepare(self, change: ChangeAdapter) -> None:
        with self._reporting_failure():
            self._inbox.put(partial(self._commit, self._prepare_change(change)))

    def _commit(self, commit: Commit) -> None:
        with self._reporting_failure():
            self.send(AdapterChanged(message=_sendable(commit() or "")))

    @contextlib.contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            with panics_as_errors():
                yield
        except RequestError as error:
            self.send(AdapterChanged(error.status, _sendable(str(error))))
        except (Exception, SystemExit) as error:
            logger.error("changing an adapter failed", exc_info=error)
            text = f"{type(error).__name__}: {error} (the log has the traceback)"
            self.send(AdapterChanged(507 if is_out_of_memory(error) else 424, _sendable(text)))

    def _check_health(self) -> None:
        if time.monotonic() - self._checked_at >= _HEALTH_INTERVAL_S:
            self._checked_at = time.monotonic()
            for check in self._health_checks:
                check()


def _sendable(text: str) -> str:
    return hide_secrets_in(text).encode(errors="replace").decode()
