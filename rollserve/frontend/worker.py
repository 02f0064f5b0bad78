"""The front-end's view of one worker, from its start to its end, and of the jobs that it holds."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from rollserve.config.entries import printable
from rollserve.config.model import ModelConfig
from rollserve.errors import GenerationError, InvalidRequestError, RequestError, StartupError, UnavailableError
from rollserve.frontend.process import WorkerProcess
from rollserve.protocol import (
    Cancel,
    Failure,
    Generate,
    Generation,
    Load,
    LoadFailed,
    Placement,
    Progress,
    ProtocolError,
    Ready,
    Step,
    Update,
)

logger = logging.getLogger(__name__)

Events = asyncio.Queue[tuple[int, Update | RequestError]]

_PROGRESS_LOG_INTERVAL_S = 2.0
_WATCH_INTERVAL_S = 0.25


@dataclass(slots=True, eq=False)
class Job:
    """One sequence of one HTTP request. It is delivered updates until one finishes it, or an error does."""

    id: int
    generation: Generation
    events: Events  # shared by the request's jobs
    index: int
    worker: "Worker | None" = None

    def deliver(self, event: Update | RequestError) -> None:
        self.events.put_nowait((self.index, event))


class Worker:
    def __init__(self, name: str, model: ModelConfig, placement: Placement, on_free: Callable[[], None]) -> None:
        """`on_free` is called whenever the worker may have room for more jobs than before."""
        self.name = name
        self.progress = "starting"
        self.ready_since: float | None = None
        self.is_ready = False
        self.jobs: dict[int, Job] = {}
        self._model = model
        self._placement = placement
        self._on_free = on_free
        self._cancelled: set[int] = set()  # until the worker confirms, which a hung one never does
        self._last_heard = self._last_logged = time.monotonic()

    async def run(self) -> str:
        """Loads and serves until the process ends, and says how it did. Raises StartupError if it never got ready."""
        self._process = await WorkerProcess.start(self.name, self._model.settings, self._placement)
        watchdog = asyncio.create_task(self._watch())
        try:
            self._process.send(Load(self._model, self._placement))
            await self._listen()
        except ProtocolError as error:
            self._process.kill(f"broke the protocol ({error})")
        finally:
            self.is_ready = False
            watchdog.cancel()
            ending = await self._process.close()
            for job in self.jobs.values():
                job.deliver(UnavailableError(f"The worker that had this request {ending}. Send the request again."))
            self.jobs.clear()
        if self.ready_since is None:
            last_words = f" Its last output: {self._process.last_line}" if self._process.last_line else ""
            raise StartupError(f"Its worker {ending} while {self.progress}.{last_words}")
        return ending

    def start_job(self, job: Job) -> None:
        if not self._owes_events:
            self._last_heard = time.monotonic()
        self._process.send(Generate(job.id, job.generation))
        self.jobs[job.id] = job
        job.worker = self

    def cancel_job(self, job: Job) -> None:
        """Its slot is free at once, since the worker reads the cancellation before any later job."""
        if self.jobs.pop(job.id, None):
            self._cancelled.add(job.id)
            self._process.send(Cancel(job.id))

    @property
    def _owes_events(self) -> bool:
        return bool(self.jobs or self._cancelled)

    async def _listen(self) -> None:
        started = time.monotonic()
        async for message in self._process.messages():
            self._last_heard = time.monotonic()
            match message:
                case Step(events):
                    self._dispatch(events)
                case Progress(text):
                    self._note_progress(printable(text))
                case LoadFailed(reason):
                    raise StartupError(reason)
                case Ready():
                    self.is_ready, self.ready_since = True, time.monotonic()
                    logger.info(
                        "%s: loaded in %.1f s (pid %d)", self.name, self.ready_since - started, self._process.pid
                    )
                    self._on_free()

    def _dispatch(self, events: list[Update | Failure]) -> None:
        num_jobs = len(self.jobs)
        for event in events:
            job = self.jobs.get(event.id)
            if isinstance(event, Failure) or event.finish:
                self.jobs.pop(event.id, None)
                self._cancelled.discard(event.id)
            if job and isinstance(event, Failure):
                job.deliver((InvalidRequestError if event.is_invalid else GenerationError)(event.message))
            elif job and isinstance(event, Update):
                job.deliver(event)
        if len(self.jobs) < num_jobs:
            self._on_free()

    def _note_progress(self, text: str) -> None:
        is_new_stage = text.split(" ", 1)[0] != self.progress.split(" ", 1)[0]
        self.progress = text
        if is_new_stage or self._last_heard - self._last_logged >= _PROGRESS_LOG_INTERVAL_S:
            self._last_logged = self._last_heard
            logger.info("%s: %s", self.name, text)

    async def _watch(self) -> None:
        """Health is progress: a worker that owes us something and stays silent is hung, however alive it looks."""
        settings = self._model.settings
        while True:
            await asyncio.sleep(_WATCH_INTERVAL_S)
            silence = time.monotonic() - self._last_heard
            if not self.is_ready and silence > settings.loading_timeout_s:
                self._process.kill(f"was stuck for {settings.loading_timeout_s:g} s (option.model_loading_timeout)")
            elif self._owes_events and silence > settings.predict_timeout_s:
                self._process.kill(f"was stuck for {settings.predict_timeout_s:g} s (option.predict_timeout)")
