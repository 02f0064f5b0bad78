"""Parses large bodies in helper processes, so that the event loop goes on.

A thread would not do, because a JSON decoder holds the GIL for as long as it runs. A helper is this module, run with
`python -m`. It reads pickled calls from its standard input and answers on its standard output. Both ends make their
own pickles, and a request's body is only bytes inside one.
"""

import asyncio
import contextlib
import logging
import logging.handlers
import pickle
import queue
import subprocess
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from rollserve.bodies.payloads import JSON, TEXT, Payload
from rollserve.errors import RequestError

T = TypeVar("T")

_NUM_HELPERS = 2
_QUICK_BYTES = 1 << 16
_QUICK_BATCH_BYTES = 1 << 10  # Each line of a batch is parsed as a request of its own.
_RETIRE_AFTER_BYTES = 1 << 22  # Python would keep much of the memory that such a body took.


class Parsers:
    """Helpers start when they are first needed, and end with the front-end."""

    def __init__(self) -> None:
        self._idle: list[_Helper] = []
        self._turns = asyncio.Semaphore(_NUM_HELPERS)

    async def run(self, parse: Callable[..., T], payload: Payload, *arguments: object) -> T:
        """Returns `parse(payload, *arguments)`. The function, its arguments and its result must be picklable."""
        size = len(payload.body)
        if size <= _QUICK_BATCH_BYTES or (size <= _QUICK_BYTES and payload.media_type in (JSON, TEXT)):
            return parse(payload, *arguments)
        async with self._turns:
            helper, is_reusable = self._take_helper(), False
            try:
                outcome: T | RequestError = await asyncio.to_thread(helper.call, parse, (payload, *arguments))
                is_reusable = size < _RETIRE_AFTER_BYTES
            finally:
                if is_reusable:
                    self._idle.append(helper)
                else:
                    helper.end()
        if isinstance(outcome, RequestError):
            raise outcome
        return outcome

    def _take_helper(self) -> "_Helper":
        self._idle = [helper for helper in self._idle if helper.is_running]
        return self._idle.pop() if self._idle else _Helper()


class _Helper:
    def __init__(self) -> None:
        command = [sys.executable, "-P", "-m", __name__]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def call(self, function: Callable[..., Any], arguments: tuple[object, ...]) -> Any:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests
        assert replies
        try:
            pickle.dump((function, arguments), requests, pickle.HIGHEST_PROTOCOL)
            requests.flush()
            outcome, records = pickle.load(replies)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise RequestError(
                "The process that parsed the body ended, which often means that memory ran out. Split the request."
            ) from error
        for record in records:
            logging.getLogger(record.name).handle(record)
        return outcome

    def end(self) -> None:
        self._process.kill()
        asyncio.get_running_loop().run_in_executor(None, self._process.wait)


def _serve() -> None:
    records: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
    logging.getLogger().addHandler(logging.handlers.QueueHandler(records))
    with contextlib.suppress(EOFError, pickle.UnpicklingError, BrokenPipeError):  # The front-end has ended.
        while True:
            function, arguments = pickle.load(sys.stdin.buffer)
            try:
                outcome = function(*arguments)
            except RequestError as error:
                outcome = error
            except Exception:
                logging.getLogger("rollserve").exception("parsing a request failed")
                outcome = RequestError("The server failed on this request; its log has the details.")
            logged = [records.get() for _ in range(records.qsize())]
            pickle.dump((outcome, logged), sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
