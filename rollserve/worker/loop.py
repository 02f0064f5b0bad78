"""The serving loop: it takes in new requests, steps the service, and sends one frame."""

import contextlib
import ctypes
import gc
import queue
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from rollserve.engine.interface import Usage
from rollserve.protocol import Cancel, Event, Generate, Invoke, Ping, Pong, Ready, Request, Step

_HEALTH_INTERVAL_S = 1.0


class Service(ABC):
    """Serves a worker's requests. Only prepare() is called outside the loop's thread."""

    ready: Ready

    def start(self, loop: "Loop") -> None:  # noqa: B027
        """Warms up, before any request. Raises StartupError if the model does not work."""

    def prepare(self, request: Generate | Invoke) -> Any:
        """Does the work that need not block the loop. add() gets the result."""
        return request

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
        self, service: Service, send: Callable[[Step | Pong], None], health_checks: Sequence[Callable[[], None]] = ()
    ) -> None:
        """The `health_checks` run every second, even while the worker is idle. One that raises ends the loop."""
        self.send = send  # thread-safe
        self._service = service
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
            elif events := service.cancel(item.id) if isinstance(item, Cancel) else service.add(item):
                self.send(Step(events, service.usage()))

    def _check_health(self) -> None:
        if time.monotonic() - self._checked_at >= _HEALTH_INTERVAL_S:
            self._checked_at = time.monotonic()
            for check in self._health_checks:
                check()
