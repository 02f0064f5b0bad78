"""A request's jobs, and the handle that delivers their events."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import msgspec

from rollserve.errors import DeadlineError, RequestError, SlowClientError
from rollserve.protocol import Generate, Generation, Invocation, Invoke, Ready, Reply, Update

Work = Generation | Invocation

_REPLY_OVERHEAD_BYTES = 256  # Tiny chunks take far more memory than their bytes, so each is charged this too.


@dataclass(slots=True)
class RequestContext:
    request_id: str
    arrived_at: float  # by time.monotonic()
    timeout_s: float | None
    max_unread_bytes: int
    late_status: int | None = None  # of a failure after the stream's status was sent


@dataclass(slots=True, eq=False)
class Job:
    """A whole request, or one of its sequences. It receives events until a terminal one or an error."""

    id: int
    work: Work
    handle: "RequestHandle"
    index: int  # among its handle's jobs
    queued_at: float = field(default_factory=time.monotonic)
    cancel: Callable[["Job"], None] | None = None  # set while a worker has the job
    num_crashes: int = 0  # worker crashes while this job ran
    token_ids: list[int] | None = None  # received so far; None before the first update
    updated_at: float = 0.0

    def message(self) -> Generate | Invoke:
        if isinstance(self.work, Invocation):
            return Invoke(self.id, self.work)
        work = self.work if self.token_ids is None else msgspec.structs.replace(self.work, resumed=self.token_ids)
        return Generate(self.id, work, self.handle.context.request_id)

    def can_resume_on(self, abilities: Ready) -> bool:
        """A handler's call may have had side effects, so it is never run again."""
        if isinstance(self.work, Invocation):
            return False
        if abilities.resumes or not self.token_ids:
            return True
        return abilities.task == "text-generation" and self.work.depends_on_text_alone

    def deliver(self, event: Update | Reply | RequestError) -> None:
        if isinstance(event, Update):
            self.token_ids = self.token_ids or []
            self.token_ids += [token.id for token in event.tokens]
        self.handle.put(self.index, event)


class RequestHandle:
    """Gives the events of a request's jobs as they come. Leaving its `with` block cancels whatever is unfinished."""

    __slots__ = ("_events", "_timer", "_unread_bytes", "_waiter", "_withdraw", "context", "jobs")

    def __init__(self, context: RequestContext, withdraw: Callable[[list[Job]], None]) -> None:
        self.context = context
        self.jobs: list[Job] = []
        self._withdraw = withdraw
        self._events: deque[tuple[int, Update | Reply | RequestError]] = deque()
        self._unread_bytes = 0
        self._waiter: asyncio.Future[None] | None = None
        self._timer: asyncio.TimerHandle | None = None

    def __enter__(self) -> Self:
        if self.context.timeout_s:
            left_s = self.context.arrived_at + self.context.timeout_s - time.monotonic()
            self._timer = asyncio.get_running_loop().call_later(left_s, self._expire)
        return self

    def __exit__(self, *_: object) -> None:
        if self._timer:
            self._timer.cancel()
        self._give_up()

    def put(self, index: int, event: Update | Reply | RequestError) -> None:
        """Workers never wait for clients, so unread Replies are limited here. The context window limits tokens."""
        if isinstance(event, Reply):
            if self._unread_bytes > self.context.max_unread_bytes:
                self._events.clear()
                self._give_up()
                event = SlowClientError(self.context.max_unread_bytes)
            else:
                self._unread_bytes += len(event.body) + _REPLY_OVERHEAD_BYTES
        self._events.append((index, event))
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def next(self) -> tuple[int, Update | Reply]:
        """Returns a job's index and its event, or raises a job's error."""
        if not self._events:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        index, event = self._events.popleft()
        if isinstance(event, RequestError):
            raise event
        if isinstance(event, Reply):
            self._unread_bytes -= len(event.body) + _REPLY_OVERHEAD_BYTES
        return index, event

    def _expire(self) -> None:
        where = "in the queue" if all(job.cancel is None for job in self.jobs) else "being served"
        self._give_up()
        problem = f"The request was still {where} at its deadline of {self.context.timeout_s:g} s"
        self.put(0, DeadlineError(f"{problem} (request_timeout, or X-Request-Timeout). Ask for less, or allow more."))

    def _give_up(self) -> None:
        jobs, self.jobs = self.jobs, []  # The reference cycle would keep a large body alive until a collection.
        self._withdraw(jobs)
