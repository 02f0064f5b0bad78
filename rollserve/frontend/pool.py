"""One model's workers and its queue."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from rollserve.config.model import ModelConfig
from rollserve.errors import InvalidRequestError, OverloadedError, StartupError, UnavailableError
from rollserve.frontend.worker import Events, Job, Worker
from rollserve.protocol import Generation, Placement

logger = logging.getLogger(__name__)

_FIRST_BACKOFF_S = 0.1
_MAX_BACKOFF_S = 30.0
_STABLE_S = 300.0  # a worker that served this long was not in a crash loop


@dataclass(frozen=True)
class Health:
    status: Literal["Healthy", "PENDING", "Unhealthy", "FAILED"]  # DJL's words
    reason: str = ""


class Pool:
    def __init__(self, model: ModelConfig, placements: Sequence[Placement]) -> None:
        self.model = model
        self.has_served = asyncio.Event()
        self._placements = placements
        self._workers: dict[int, Worker] = {}  # by their place in `placements`
        self._queue: OrderedDict[int, Job] = OrderedDict()
        self._job_ids = itertools.count(1)
        self._last_crash = ""
        self._failure: str | None = None

    @property
    def health(self) -> Health:
        if self._failure:
            return Health("FAILED", self._failure)
        if any(worker.is_ready for worker in self._workers.values()):
            return Health("Healthy")
        if self.has_served.is_set():
            return Health("Unhealthy", f"restarting: {self._last_crash}")
        return Health("PENDING", self._workers[0].progress if self._workers else "starting")

    async def run(self) -> None:
        """Keeps the workers going until cancelled, or until none can restart. Raises StartupError if loading fails."""
        try:
            async with asyncio.TaskGroup() as supervisors:
                supervisors.create_task(self._supervise(0))
                await self.has_served.wait()  # one download, and one message if the model is broken
                for index in range(1, len(self._placements)):
                    supervisors.create_task(self._supervise(index))
        except* StartupError as errors:
            self._fail(f"failed to load: {errors.exceptions[0]}")
            raise StartupError(f"{self.model.label} {self._failure}") from None
        self._fail(f"no worker can restart (retry_threshold={self.model.settings.retry_threshold}): {self._last_crash}")

    @contextlib.contextmanager
    def generate(self, generations: Sequence[Generation]) -> Iterator[Events]:
        """Takes all of a request's sequences or none, and on leaving cancels those that have not finished."""
        self._check_room(len(generations))
        events: Events = asyncio.Queue()
        jobs = [Job(next(self._job_ids), generation, events, index) for index, generation in enumerate(generations)]
        try:
            self._queue.update((job.id, job) for job in jobs)
            self._dispatch()
            yield events
        finally:
            for job in jobs:
                self._queue.pop(job.id, None)
                if job.worker:
                    job.worker.cancel_job(job)
            self._dispatch()

    def _check_room(self, num_jobs: int) -> None:
        label, settings = self.model.label, self.model.settings
        if self._failure or not self.has_served.is_set():  # during a restart, requests wait in the queue
            raise self._unavailable()
        if num_jobs > (most := len(self._placements) * settings.max_sequences + settings.job_queue_size):
            raise InvalidRequestError(f"This request makes {num_jobs} sequences, and {label} holds {most}. Split it.")
        free_slots = sum(settings.max_sequences - len(w.jobs) for w in self._workers.values() if w.is_ready)
        if len(self._queue) + num_jobs > free_slots + settings.job_queue_size:
            raise OverloadedError(
                f"The queue of {label} is full (job_queue_size={settings.job_queue_size}). Try again shortly."
            )

    def _dispatch(self) -> None:
        """Jobs wait here and not in a worker, so that the first worker with room gets the oldest."""
        ready = [worker for worker in self._workers.values() if worker.is_ready]
        if ready:
            self.has_served.set()
        while ready and self._queue:
            worker = min(ready, key=lambda worker: len(worker.jobs))
            if len(worker.jobs) >= self.model.settings.max_sequences:
                return
            worker.start_job(self._queue.popitem(last=False)[1])

    async def _supervise(self, index: int) -> None:
        name, failures = f"{self.model.label}[{index}]", 0
        while True:
            worker = self._workers[index] = Worker(name, self.model, self._placements[index], self._dispatch)
            try:
                self._last_crash = f"worker {name} {await worker.run()}"
            except StartupError as error:
                if failures == 0:  # its first start
                    raise
                self._last_crash = f"worker {name} failed to load: {error}"
            was_stable = worker.ready_since is not None and time.monotonic() - worker.ready_since > _STABLE_S
            failures = 1 if was_stable else failures + 1
            if failures > self.model.settings.retry_threshold:
                logger.error("%s; not restarting it again", self._last_crash)
                return
            logger.error("%s; restarting it", self._last_crash)
            await asyncio.sleep(min(_MAX_BACKOFF_S, _FIRST_BACKOFF_S * 2 ** min(failures - 1, 16)))

    def _fail(self, reason: str) -> None:
        self._failure = reason
        while self._queue:
            self._queue.popitem()[1].deliver(self._unavailable())

    def _unavailable(self) -> UnavailableError:
        if self._failure:
            return UnavailableError(f"{self.model.label} cannot serve: {self._failure}")
        return UnavailableError(
            f"{self.model.label} is not ready yet ({self.health.reason}). Wait for /ping to say 200."
        )
