"""The front-end's view of one worker and its jobs."""

import asyncio
import logging
import time
from collections.abc import Callable

from rollserve import protocol
from rollserve.config.entries import printable
from rollserve.config.model import ModelConfig
from rollserve.errors import GenerationError, InvalidRequestError, OutOfMemoryError, StartupError, UnavailableError
from rollserve.frontend.fleet.jobs import Job
from rollserve.frontend.fleet.process import MEMORY_ENDING, WorkerProcess
from rollserve.frontend.fleet.stats import ModelStats

logger = logging.getLogger(__name__)

_PROGRESS_LOG_INTERVAL_S = 2.0
_WATCH_INTERVAL_S = 0.25

OnFree = Callable[["Worker", list[Job]], None]


class ProgressLog:
    """Keeps the latest report of a download or load, and logs each new stage but only some of its steps."""

    def __init__(self, name: str) -> None:
        self.text = "starting"
        self._name = name
        self._last_logged = 0.0

    def note(self, text: str) -> None:
        is_new_stage = text.split(" ", 1)[0] != self.text.split(" ", 1)[0]
        self.text = printable(text)
        if is_new_stage or time.monotonic() - self._last_logged >= _PROGRESS_LOG_INTERVAL_S:
            self._last_logged = time.monotonic()
            logger.info("%s: %s", self._name, self.text)


class Worker:
    def __init__(
        self, name: str, model: ModelConfig, placement: protocol.Placement, stats: ModelStats, on_free: OnFree
    ) -> None:
        """`on_free` is called, with any jobs to requeue, whenever the worker may have gained room."""
        self.name = name
        self.progress = ProgressLog(name)
        self.ready_since: float | None = None
        self.is_ready = False
        self.abilities = protocol.Ready(capacity=0)
        self.started_at = time.time()
        self.jobs: dict[int, Job] = {}
        self.pid: int | None = None
        self.suspect: Job | None = None  # a job from a crash, until its next event
        self.has_finished_work = False
        self.kv_fraction = 0.0
        self._num_in_batch: int | None = None
        self._num_preemptions = 0
        self._stats = stats
        self._model = model
        self._placement = placement
        self._on_free = on_free
        self._is_ending = False
        self._cancelled: set[int] = set()  # ids that the worker has yet to confirm; a hung one never does
        self._last_heard = time.monotonic()

    async def run(self) -> str:
        """Serves until the process ends, and returns how it ended. Raises StartupError if it never got ready."""
        self._process = await WorkerProcess.start(self.name, self._model.settings, self._placement)
        self.pid = self._process.pid
        watchdog = asyncio.create_task(self._watch())
        try:
            self._process.send(protocol.Load(self._model, self._placement))
            await self._listen()
        except protocol.ProtocolError as error:
            self._process.kill(f"broke the protocol ({error})")
        finally:
            self.is_ready, self.kv_fraction = False, 0.0
            watchdog.cancel()
            ending = await self._process.close()
            self._give_up_jobs(ending)
        if self.ready_since is None:
            output = f" Its last output: {self._process.last_line}" if self._process.last_line else ""
            kind = OutOfMemoryError if ending == MEMORY_ENDING else StartupError
            raise kind(f"Its worker {ending} while {self.progress.text}.{output}")
        return ending

    def start_job(self, job: Job) -> None:
        if not self._owes_events:
            self._last_heard = time.monotonic()
        self._process.send(job.message())
        self.jobs[job.id] = job
        job.cancel = self._cancel_job
        if job.num_crashes:
            self.suspect = job
        else:
            self._stats.queue_wait.add(time.monotonic() - job.queued_at)

    def _cancel_job(self, job: Job) -> None:
        """A sequence's slot is free at once, since the worker reads the cancellation before any later job. A handler
        may be in mid-call, so its slot stays taken until the worker says otherwise."""
        if job.id not in self.jobs:
            return
        self._process.send(protocol.Cancel(job.id))
        self._cancelled.add(job.id)
        if isinstance(job.work, protocol.Generation):
            del self.jobs[job.id]
        if job is self.suspect:
            self.suspect = None

    def end_when_idle(self) -> None:
        self._is_ending = True

    @property
    def room(self) -> int:
        return self.abilities.capacity - len(self.jobs) if self.is_ready else 0

    @property
    def num_running(self) -> int:
        most = self.abilities.capacity if self._num_in_batch is None else self._num_in_batch
        return min(len(self.jobs), most)

    @property
    def idle_s(self) -> float:
        return time.monotonic() - self._last_heard if self.is_ready and not self._owes_events else 0

    @property
    def _owes_events(self) -> bool:
        return bool(self.jobs or self._cancelled)

    def _give_up_jobs(self, ending: str) -> None:
        """Requeues the jobs that can resume, and fails the rest.

        If there is a suspect, the crash does not count against other jobs from an earlier crash.
        """
        jobs, capacity = list(self.jobs.values()), self.abilities.capacity
        self.jobs.clear()
        resumed = []
        for job in (job for job in jobs[:capacity] if job.id not in self._cancelled):
            if self.suspect in (None, job) or not job.num_crashes:
                job.num_crashes += 1
            if job.num_crashes > 1:
                self._lose(job, f"This request was in two crashes, and may be their cause. The second worker {ending}.")
            elif job.can_resume_on(self.abilities):
                resumed.append(job)
            else:
                self._lose(job, f"The worker that had this request {ending}. Send the request again.")
        if resumed:
            logger.warning("%s: %d sequences will resume on another worker", self.name, len(resumed))
            self._stats.resumed += len(resumed)
        self._on_free(self, resumed + [job for job in jobs[capacity:] if job.id not in self._cancelled])

    def _lose(self, job: Job, message: str) -> None:
        logger.warning("%s", message, extra={"worker": self.name, "request_id": job.handle.context.request_id})
        self._stats.lost += 1
        job.deliver(UnavailableError(message))

    async def _listen(self) -> None:
        started = time.monotonic()
        async for message in self._process.messages():
            self._last_heard = time.monotonic()
            match message:
                case protocol.Step(events, usage):
                    if usage:
                        self._note_usage(*usage)
                    self._dispatch(events)
                case protocol.Progress(text):
                    self.progress.note(text)
                case protocol.LoadFailed(reason, is_out_of_memory):
                    raise (OutOfMemoryError if is_out_of_memory else StartupError)(reason)
                case protocol.Ready():
                    self.abilities = message
                    self.is_ready, self.ready_since = True, time.monotonic()
                    logger.info("%s: loaded in %.1f s (pid %d)", self.name, self.ready_since - started, self.pid)
                    self._on_free(self, [])

    def _note_usage(self, num_running: int, kv_fraction: float, num_preemptions: int) -> None:
        self._stats.preemptions += num_preemptions - self._num_preemptions
        self._num_in_batch, self.kv_fraction, self._num_preemptions = num_running, kv_fraction, num_preemptions

    def _dispatch(self, events: list[protocol.Event]) -> None:
        may_take_more = False
        for event in events:
            job = None if event.id in self._cancelled else self.jobs.get(event.id)
            if event.is_terminal:
                self.jobs.pop(event.id, None)
                self._cancelled.discard(event.id)
                self.has_finished_work |= job is not None
                may_take_more = True
            if job is None:
                continue
            if job is self.suspect:
                self.suspect, may_take_more = None, True
            if isinstance(event, protocol.Update):
                self._stats.record(job, event, self._last_heard)
            if isinstance(event, protocol.Failure):
                job.deliver((InvalidRequestError if event.is_invalid else GenerationError)(event.message))
            else:
                job.deliver(event)
        if may_take_more:
            self._on_free(self, [])

    async def _watch(self) -> None:
        """Kills a worker that owes events and stays silent, however alive its process looks."""
        settings = self._model.settings
        while True:
            await asyncio.sleep(_WATCH_INTERVAL_S)
            silence = time.monotonic() - self._last_heard
            if self._is_ending and not self._owes_events:
                self._process.hang_up()
            elif not self.is_ready and silence > settings.loading_timeout_s:
                self._process.kill(f"was stuck for {settings.loading_timeout_s:g} s (option.model_loading_timeout)")
            elif self._owes_events and silence > settings.predict_timeout_s:
                self._process.kill(f"was stuck for {settings.predict_timeout_s:g} s (option.predict_timeout)")
