"""The service for encoders on the native runner, where the texts of all requests share each step."""

import itertools
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rollserve.config.model import ModelSettings
from rollserve.errors import UnavailableError, panics_as_errors
from rollserve.handlers.backend import Response
from rollserve.handlers.steps import Steps, Work
from rollserve.logs import about
from rollserve.protocol import Event, Invocation, Invoke, Ready
from rollserve.worker.loop import Service

Respond = Callable[[Invocation], Steps[Response]]

_CAPACITY = 64


@dataclass(eq=False)
class _Request:
    invoke: Invoke
    steps: Steps[Response]
    deadline: float
    work: Work | None = None
    results: list[Any] = field(default_factory=list)  # of the work's first texts
    num_taken: int = 0  # of the work's texts
    error: Exception | None = None  # ends the work, and any that follows


class EncodingService(Service):
    """A step starts as soon as there is any text, and takes texts until it has about `step_tokens` tokens.

    Requests take turns, one text at a time. Those that have had no turn alternate with the others, so a query does not
    wait behind lists, and no number of queries stops a list.
    """

    def __init__(self, respond: Respond, step_tokens: int, settings: ModelSettings, task: str | None) -> None:
        self.ready = Ready(max(_CAPACITY, settings.batch_size), invokes=True, is_pure=True, task=task)
        self._respond, self._step_tokens, self._timeout_s = respond, step_tokens, settings.predict_timeout_s
        self._requests: dict[int, _Request] = {}
        self._new: deque[_Request] = deque()
        self._begun: deque[_Request] = deque()
        self._turns = itertools.cycle([(self._new, self._begun), (self._begun, self._new)])

    def add(self, prepared: Invoke) -> list[Event]:
        request = _Request(prepared, self._respond(prepared.invocation), time.monotonic() + self._timeout_s)
        self._requests[prepared.id] = request
        return self._resume(request, self._new)

    def cancel(self, rid: int) -> list[Event]:
        request = self._requests.get(rid)
        return self._fail(request, UnavailableError("The client has gone.")) if request else []

    def poll_timeout_s(self) -> float | None:
        return 0 if self._requests else None

    def step(self) -> list[Event]:
        events, now = list[Event](), time.monotonic()
        for request in list(itertools.takewhile(lambda each: each.deadline < now, self._requests.values())):
            problem = f"The request takes longer than {self._timeout_s:g} s (option.predict_timeout). Split it."
            events += self._fail(request, UnavailableError(problem))
        for network, taken in self._take().items():
            events += self._compute(network, taken)
        return events

    def _take(self) -> dict[Any, list[tuple[_Request, Any]]]:
        taken, room = defaultdict(list), self._step_tokens
        while room > 0 and (self._new or self._begun):
            preferred, other = next(self._turns)
            request = (preferred or other).popleft()
            assert request.work
            text = request.work.texts[request.num_taken]
            taken[request.work.network].append((request, text))
            room -= len(text.ids)
            request.num_taken += 1
            if request.num_taken < len(request.work.texts):
                self._begun.append(request)
        return taken

    def _compute(self, network: Any, taken: list[tuple[_Request, Any]]) -> list[Event]:
        requests = dict.fromkeys(request for request, _ in taken)
        try:
            with panics_as_errors():
                results = network([text for _, text in taken])
        except Exception as error:  # Each text has been checked, so this is no one's fault: memory has run out.
            return [event for request in requests for event in self._fail(request, error)]
        for (request, _), result in zip(taken, results, strict=True):
            request.results.append(result)
        done = (each for each in requests if each.work and len(each.results) == len(each.work.texts))
        return [event for request in done for event in self._resume(request, self._begun)]

    def _fail(self, request: _Request, error: Exception) -> list[Event]:
        for queue in (self._new, self._begun):
            if request in queue:
                queue.remove(request)
        request.error = error
        return self._resume(request, self._begun)

    def _resume(self, request: _Request, queue: deque[_Request]) -> list[Event]:
        """Runs the request up to its next work, with which it joins `queue`, or to its reply."""
        try:
            with about(request.invoke.invocation.request_id):
                while request.error:
                    request.steps.throw(request.error)
                work = request.steps.send(request.results) if request.work else next(request.steps)
        except StopIteration as stop:
            del self._requests[request.invoke.id]
            return [stop.value.reply(request.invoke.id)]
        request.work, request.results, request.num_taken = work, [], 0
        queue.append(request)
        return []
