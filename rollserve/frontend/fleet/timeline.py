"""Where a traced request has spent its time."""

import time
from dataclasses import dataclass, field
from typing import Literal

from rollserve.errors import RequestError
from rollserve.protocol import Reply, Update

MAX_TRACED_JOBS = 16  # A batch transform may have a hundred thousand records in one request.

PhaseName = Literal["queue", "prefill", "decode", "predict"]


@dataclass(slots=True)
class Phase:
    name: PhaseName
    index: int  # of the job, among its request's
    worker: str
    began_at: float  # by time.monotonic()
    ended_at: float | None = None
    error: str = ""  # its kind, and never a message, which might quote the request


@dataclass(slots=True)
class Timeline:
    """Each job is in one phase at a time. The token counts are those of all jobs, and not only of the traced ones."""

    headers: dict[str, str]  # with which a handler continues the trace
    model: str = ""
    adapters: set[str] = field(default_factory=set)
    phases: list[Phase] = field(default_factory=list)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    _current: dict[int, Phase] = field(default_factory=dict)

    def enter(self, index: int, name: PhaseName, worker: str = "") -> None:
        if index < MAX_TRACED_JOBS:
            self.leave(index)
            self._current[index] = Phase(name, index, worker, time.monotonic())
            self.phases.append(self._current[index])

    def leave(self, index: int, error: str = "") -> None:
        if phase := self._current.pop(index, None):
            phase.ended_at, phase.error = time.monotonic(), error

    def record(self, index: int, event: Update | Reply | RequestError) -> None:
        if isinstance(event, RequestError):
            self.leave(index, type(event).__name__)
            return
        if isinstance(event, Update):
            self.generated_tokens += len(event.tokens)
            if event.prompt:
                self.prompt_tokens += event.prompt.num_tokens
                self.cached_tokens += event.prompt.num_cached_tokens
        if event.is_terminal:
            self.leave(index)
        elif (phase := self._current.get(index)) and phase.name == "prefill":
            self.enter(index, "decode", phase.worker)
