"""The one serving loop: take in what has arrived, let the service do a step, send one frame."""

import contextlib
import ctypes
import gc
import queue
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from rollserve.engine.interface import Usage
from rollserve.protocol import Cancel, Event, Generate, Invoke, Ready, Request, Step


class Service(ABC):
    """A way of doing a worker's requests. Only prepare() is called from another thread than the loop's."""

    ready: Ready

    def start(self, loop: "Loop") -> None:  # noqa: B027
        """Warms up, before any request. Raises StartupError if the model does not work."""

    def prepare(self, request: Generate | Invoke) -> Any:
        """Work that need not hold up the loop. Its result is given to add()."""
        return request

    @abstractmethod
    def add(self, prepared: Any) -> list[Event]: ...

    @abstractmethod
    def cancel(self, rid: int) -> list[Event]:
        """The request still gets its terminal event, now or later. Unknown ids are fine."""

    @abstractmethod
    def poll_timeout_s(self) -> float | None:
        """How long to wait for more requests before the next step; None if there is nothing to step."""

    @abstractmethod
    def step(self) -> list[Event]: ...

    def usage(self) -> Usage | None:
        return None

    def close(self) -> None:  # noqa: B027
        """After the last step."""


class Loop:
    def __init__(self, service: Service, send: Callable[[Step], None]) -> None:
        self.send = send  # from any thread
        self._service = service
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        service.start(self)
        gc.collect()
        gc.freeze()  # or each full collection would walk all of torch and transformers in mid-stream
        with contextlib.suppress(AttributeError):  # only glibc has it
            ctypes.CDLL(None).malloc_trim(0)  # gives back what loading used for working copies

    def receive(self, request: Request | None) -> None:
        """From any thread. None ends the loop."""
        self._inbox.put(self._service.prepare(request) if isinstance(request, Generate | Invoke) else request)

    def run(self) -> None:
        service = self._service
        while True:
            try:
                item = self._inbox.get(timeout=service.poll_timeout_s())
            except queue.Empty:
                self.send(Step(service.step(), service.usage()))  # even if empty, since it shows progress
                continue
            if item is None:
                return
            if events := service.cancel(item.id) if isinstance(item, Cancel) else service.add(item):
                self.send(Step(events, service.usage()))
