"""Keeps one worker going: replaces it when it dies, with backoff and up to a limit."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Literal

from rollserve.errors import StartupError
from rollserve.frontend.fleet.stats import ModelStats
from rollserve.frontend.fleet.worker import Worker

logger = logging.getLogger(__name__)

_FIRST_BACKOFF_S = 0.1
_MAX_BACKOFF_S = 30.0
_STABLE_S = 300.0  # a worker that lasted this long, or finished a request, was not in a crash loop


class Supervisor:
    task: asyncio.Task[None]  # of run()

    def __init__(self, make_worker: Callable[[], Worker], stats: ModelStats) -> None:
        self.worker = make_worker()
        self.last_crash = ""
        self.crashed_at: float | None = None  # by time.time()
        self.has_given_up = False
        self._make_worker = make_worker
        self._stats = stats
        self._is_retiring = False

    @property
    def state(self) -> Literal["READY", "FAILED", "LOADING"]:
        return "READY" if self.worker.is_ready else "FAILED" if self.has_given_up else "LOADING"

    async def run(self, max_restarts: int, *, is_first: bool) -> None:
        """If a model's first worker fails its first load, that StartupError is raised and nothing is retried.

        A crash that a request may have caused does not count towards `max_restarts`, so no client can end a model.
        """
        failures = 0
        while True:
            worker = self.worker
            try:
                self.last_crash = f"worker {worker.name} {await worker.run()}"
            except StartupError as error:
                if is_first:
                    raise
                self.last_crash = f"worker {worker.name} failed to load: {error}"
            is_first, self.crashed_at = False, time.time()
            if self._is_retiring:
                return
            was_stable = worker.ready_since is not None and time.monotonic() - worker.ready_since > _STABLE_S
            failures = 0 if worker.died_at_work else 1 if was_stable or worker.has_finished_work else failures + 1
            if failures > max_restarts:
                logger.error("%s; not restarting it again", self.last_crash)
                self.has_given_up = True
                return
            logger.error("%s; restarting it", self.last_crash)
            self._stats.restarts += 1
            await asyncio.sleep(min(_MAX_BACKOFF_S, _FIRST_BACKOFF_S * 2 ** min(max(0, failures - 1), 16)))
            self.worker = self._make_worker()

    def retire(self) -> None:
        """The worker finishes its jobs and exits. The caller must send it no more."""
        logger.info("%s: retiring", self.worker.name)
        self._is_retiring = True
        if self.worker.is_ready:
            self.worker.end_when_idle()
        else:
            self.task.cancel()
