"""The threads that do a request's slow work, such as compiling its grammar, while the engine goes on."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

_NUM_THREADS = 8


class Preparer:
    """A request uses one thread at a time, however many sequences it has, so it cannot keep the others waiting."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_NUM_THREADS, "prepare")
        self._lock = threading.Lock()
        self._backlogs: dict[int, deque[tuple[Future[Any], Callable[[], Any]]]] = {}  # by request

    def submit(self, request: int, function: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if request not in self._backlogs:
                self._backlogs[request] = deque()
                self._threads.submit(self._run_next, request)
            self._backlogs[request].append((future, function))
        return future

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _run_next(self, request: int) -> None:
        """Runs one function, and then lets other requests go first."""
        with self._lock:
            future, function = self._backlogs[request].popleft()
        run_into(future, function)
        with self._lock:
            if self._backlogs[request]:
                self._threads.submit(self._run_next, request)
            else:
                del self._backlogs[request]


def run_into(future: Future[T], function: Callable[[], T]) -> None:
    """Gives the future the function's outcome, unless the future has been cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)
