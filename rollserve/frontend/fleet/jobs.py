"""A request's jobs, and the handle that delivers their events."""

import asyncio
import time
from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import msgspec

from rollserve.config.adapters import Adapter
from rollserve.errors import DeadlineError, RequestError, SlowClientError
from rollserve.frontend.fleet.timeline import Timeline
from rollserve.protocol import Generate, Generation, Invocation, Invoke, Ready, Reply, Update

Work = Generation | Invocation

_OBJECT_BYTES = 256  # A token or a tiny chunk takes far more memory than its bytes, so each is charged this.
_PROOF_TOKENS = 2  # The first comes from a prefill, and the second from a decoding step.


@dataclass(slots=True)
class RequestContext:
    request_id: str
    arrived_at: float  # by time.monotonic()
    timeout_s: float | None
    max_unread_bytes: int
    late_status: int | None = None  # of a failure after the stream's status was sent
    late_error: bytes = b""  # as the stream gave it
    adapter_table: object = None  # keeps the files of the adapters that the request may use
    timeline: Timeline | None = None  # if the request is traced


@dataclass(slots=True, eq=False)
class Job:
    """A whole request, or one of its sequences. It receives events until a terminal one or an error."""

    id: int
    work: Work
    handle: "RequestHandle"
    index: int  # among its handle's jobs
    adapter: Adapter | None = None
    queued_at: float = field(default_factory=time.monotonic)
    cancel: Callable[["Job"], None] | None = None  # set while a worker has the job
    num_crashes: int = 0  # worker crashes since this job last made progress
    token_ids: "array[int] | None" = None  # received so far; None before the first update
    last_piece: bytes = b""  # of a built-in call's reply
    updated_at: float = 0.0
    _cleared_at: int = 0  # the number of tokens at which its crashes are forgotten

    @property
    def must_run_alone(self) -> bool:
        """After two crashes without progress, only a worker that has no other job can show whether it is the cause."""
        return self.num_crashes > 1

    def note_start(self, worker: str) -> None:
        if timeline := self.handle.context.timeline:
            timeline.enter(self.index, "predict" if isinstance(self.work, Invocation) else "prefill", worker)

    def note_crash(self) -> None:
        if timeline := self.handle.context.timeline:
            timeline.leave(self.index, "WorkerCrash")
            timeline.enter(self.index, "queue")
        self.num_crashes += 1
        self._cleared_at = len(self.token_ids or ()) + _PROOF_TOKENS

    def message(self) -> Generate | Invoke:
        if isinstance(self.work, Invocation):
            return Invoke(
                self.id, msgspec.structs.replace(self.work, resumed=self.last_piece) if self.last_piece else self.work
            )
        work = self.work
        if self.token_ids is not None:
            work = msgspec.structs.replace(work, resumed=self.token_ids.tolist())
        return Generate(self.id, work, self.handle.context.request_id, self.index, self.adapter)

    def can_resume_on(self, abilities: Ready) -> bool:
        """A handler's call may have had side effects, so it is never run again."""
        if isinstance(self.work, Invocation):
            return self.work.is_built_in or abilities.is_pure
        if abilities.resumes or not self.token_ids:
            return True
        return abilities.task == "text-generation" and self.work.depends_on_text_alone

    def deliver(self, event: Update | Reply | RequestError) -> None:
        if isinstance(event, Update):
            self.token_ids = self.token_ids or array("i")
            self.token_ids.extend([token.id for token in event.tokens])
            if len(self.token_ids) >= self._cleared_at:
                self.num_crashes = 0
        elif isinstance(event, Reply) and event.body and isinstance(self.work, Invocation) and self.work.is_built_in:
            self.last_piece, self.num_crashes = event.body, 0
        if timeline := self.handle.context.timeline:
            timeline.record(self.index, event)
        self.handle.put(self.index, event)


class RequestHandle:
    """Gives the events of a request's jobs as they come. Leaving its `with` block cancels whatever is unfinished."""

    __slots__ = ("_events", "_timer", "_unread_bytes", "_waiter", "_withdraw", "context", "jobs", "max_places")

    def __init__(self, context: RequestContext, withdraw: Callable[["RequestHandle"], None], max_places: int) -> None:
        self.context = context
        self.max_places = max_places  # in the queue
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
        """Workers never wait for clients, so what a client has not read is limited here."""
        if not isinstance(event, RequestError):
            if self._unread_bytes > self.context.max_unread_bytes:
                self._events.clear()
                self._give_up()
                event = SlowClientError(self.context.max_unread_bytes)
            else:
                self._unread_bytes += _size_of(event)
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
        self._unread_bytes -= _size_of(event)
        return index, event

    def _expire(self) -> None:
        where = "in the queue" if all(job.cancel is None for job in self.jobs) else "being served"
        self._give_up()
        problem = f"The request was still {where} at its deadline of {self.context.timeout_s:g} s"
        self.put(0, DeadlineError(f"{problem} (request_timeout, or X-Request-Timeout). Ask for less, or allow more."))

    def _give_up(self) -> None:
        self._withdraw(self)
        self.context.adapter_table = None
        self.jobs = []  # The reference cycle would keep a large body alive until a collection.


def _size_of(event: Update | Reply) -> int:
    if isinstance(event, Reply):
        return len(event.body) + _OBJECT_BYTES
    return len(event.tokens) * (1 + len(event.tokens[0].top)) * _OBJECT_BYTES if event.tokens else 0
