"""One HTTP request's work, on its way through a pool."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from rollserve.errors import RequestError
from rollserve.protocol import Generation, Invocation, Reply, Update

if TYPE_CHECKING:
    from rollserve.frontend.worker import Worker

Work = Generation | Invocation


@dataclass(slots=True, eq=False)
class Job:
    """A whole request, or one sequence of one. It is delivered events until a terminal one, or an error."""

    id: int
    work: Work
    ticket: "Ticket"
    index: int  # among its ticket's jobs
    holder: "Worker | None" = None

    def deliver(self, event: Update | Reply | RequestError) -> None:
        self.ticket.put(self.index, event)


class Ticket:
    """Gives the events of a request's jobs as they come. Leaving its `with` block cancels whatever is unfinished."""

    __slots__ = ("_events", "_waiter", "_withdraw", "jobs")

    def __init__(self, withdraw: Callable[[list[Job]], None]) -> None:
        self.jobs: list[Job] = []
        self._withdraw = withdraw
        self._events: deque[tuple[int, Update | Reply | RequestError]] = deque()
        self._waiter: asyncio.Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._withdraw(self.jobs)
        self.jobs = []  # or the cycle would keep a large body alive until the next collection

    def put(self, index: int, event: Update | Reply | RequestError) -> None:
        self._events.append((index, event))
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def next(self) -> tuple[int, Update | Reply]:
        """An event and the index of its job; or raises a job's error."""
        if not self._events:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        index, event = self._events.popleft()
        if isinstance(event, RequestError):
            raise event
        return index, event
