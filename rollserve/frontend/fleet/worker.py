"""The front-end's view of one worker and its jobs."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from rollserve import protocol
from rollserve.config.entries import printable
from rollserve.config.secrets import hide_secrets_in
from rollserve.errors import (
    AdapterError,
    GenerationError,
    InsufficientMemoryError,
    InvalidRequestError,
    OutOfMemoryError,
    StartupError,
    UnavailableError,
)
from rollserve.frontend.fleet.jobs import Job
from rollserve.frontend.fleet.process import MEMORY_ENDING, WorkerProcess
from rollserve.frontend.fleet.stats import ModelStats

logger = logging.getLogger(__name__)

_PROGRESS_LOG_INTERVAL_S = 2.0
_WATCH_INTERVAL_S = 0.25
_PING_AFTER_S = 0.5  # of silence
_PONG_WITHIN_S = 1.0

OnFree = Callable[["Worker", list[Job]], None]
Introduce = Callable[["Worker"], Awaitable[None]]


class ProgressLog:
    """Keeps the latest report of a download or load, and logs each new stage but only some of its steps."""

    def __init__(self, name: str) -> None:
        self.text = "starting"
        self._name = name
        self._last_logged = 0.0

    def note(self, text: str) -> None:
        is_new_stage = text.split(" ", 1)[0] != self.text.split(" ", 1)[0]
        self.text = printable(hide_secrets_in(text))
        if is_new_stage or time.monotonic() - self._last_logged >= _PROGRESS_LOG_INTERVAL_S:
            self._last_logged = time.monotonic()
            logger.info("%s: %s", self._name, self.text)


class Worker:
    def __init__(
        self, name: str, load: protocol.Load, stats: ModelStats, on_free: OnFree, introduce: Introduce | None = None
    ) -> None:
        """`on_free` is called, with any jobs to requeue, whenever the worker may have gained room.

        `introduce` runs once the worker has loaded, and before it is given any job.
        """
        self.name = name
        self.progress = ProgressLog(name)
        self.ready_since: float | None = None
        self.is_ready = False
        self.is_responsive = True  # false while a Ping is overdue
        self.abilities = protocol.Ready(capacity=0)
        self.started_at = time.time()
        self.jobs: dict[int, Job] = {}
        self.pid: int | None = None
        self.has_finished_work = False
        self.died_at_work = False  # If so, a request may have been the cause.
        self.kv_fraction = 0.0
        self._num_in_batch: int | None = None
        self._totals = 0, 0, 0  # as the engine last reported them
        self._stats = stats
        self._load, self._settings = load, load.model.settings
        self._introduce = introduce
        self._introducing: asyncio.Task[None] | None = None
        self._load_failure: StartupError | None = None
        self._change: asyncio.Future[protocol.AdapterChanged] | None = None  # under way
        self._change_began = 0.0
        self._on_free = on_free
        self._is_ending = False
        self._cancelled: set[int] = set()  # ids that the worker has yet to confirm; a hung one never does
        self._ahead: dict[int, Job] = {}  # those of its jobs that were sent beyond its capacity, and still wait
        self._suspect: Job | None = None  # a job from a crash, until it has made progress
        self._last_heard = time.monotonic()  # of its work or its loading; a Pong does not count
        self._pinged_at: float | None = None  # set until the worker answers

    async def run(self) -> str:
        """Serves until the process ends, and returns how it ended. Raises StartupError if it never got ready."""
        self._process = await WorkerProcess.start(self.name, self._load)
        self.pid, self._launched_at = self._process.pid, time.monotonic()
        watchdog = asyncio.create_task(self._watch())
        try:
            self._process.send(self._load)
            await self._listen()
        except protocol.ProtocolError as error:
            self._process.kill(f"broke the protocol ({error})")
        finally:
            self.is_ready, self.kv_fraction = False, 0.0
            watchdog.cancel()
            if self._introducing:
                self._introducing.cancel()
            ending = await self._close()
        if self._load_failure:
            raise self._load_failure
        if self.ready_since is None:
            output = f" Its last output: {self._process.last_line}" if self._process.last_line else ""
            kind = OutOfMemoryError if ending == MEMORY_ENDING else StartupError
            raise kind(f"Its worker {ending} while {self.progress.text}.{output}")
        return ending

    def accepts(self, job: Job) -> bool:
        """Says whether the worker may be given the job if it has room.

        Jobs from a crash rejoin one at a time, so that a second crash leaves one suspect. That one then runs alone.
        """
        if not self.is_ready:
            return False
        if job.must_run_alone:
            return not self._owes_events
        return not (self._suspect and (job.num_crashes or self._suspect.must_run_alone))

    def start_job(self, job: Job) -> None:
        if not self._owes_events:
            self._last_heard = time.monotonic()
        self._process.send(job.message())
        self.jobs[job.id] = job
        job.cancel = self._cancel_job
        if job.num_crashes:
            self._suspect = job
        if self.room < 0:
            self._ahead[job.id] = job
        else:
            self._note_start(job)

    def _note_start(self, job: Job) -> None:
        job.note_start(self.name)
        if not job.num_crashes:
            self._stats.queue_wait.add(time.monotonic() - job.queued_at)

    def _cancel_job(self, job: Job) -> None:
        """A sequence's slot is free at once, since the worker reads the cancellation before any later job. A handler
        may be in mid-call, so its slot stays taken until the worker says otherwise."""
        if job.id not in self.jobs or job.id in self._cancelled:
            return
        self._process.send(protocol.Cancel(job.id))
        self._cancelled.add(job.id)
        if isinstance(job.work, protocol.Generation):
            del self.jobs[job.id]
        if job is self._suspect:
            self._suspect = None

    async def change_adapter(self, change: protocol.ChangeAdapter) -> str:
        """Returns the message of a handler's hook, if there is one."""
        if self.ready_since is not None and not self.is_ready:
            raise UnavailableError("The worker has ended. Send the request again.")
        self._change, self._change_began = asyncio.get_running_loop().create_future(), time.monotonic()
        self._process.send(change)
        try:
            reply = await self._change
        finally:
            self._change = None
        if reply.status == InsufficientMemoryError.status:
            raise InsufficientMemoryError(reply.message)
        if reply.status >= 300:
            raise AdapterError(reply.message, reply.status)
        return reply.message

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

    async def _close(self) -> str:
        """Even if this is cancelled, the process ends and its jobs are settled."""
        closing = asyncio.create_task(self._process.close())
        closing.add_done_callback(lambda _: self._give_up_jobs(closing.result()))
        try:
            return await asyncio.shield(closing)
        finally:
            await asyncio.wait([closing])

    def _give_up_jobs(self, ending: str) -> None:
        """Requeues the jobs that can resume, and fails the rest."""
        self.died_at_work = self._owes_events or bool(self._change and self.ready_since)
        if self._change and not self._change.done():
            self._change.set_exception(UnavailableError(f"The worker that was changing the adapter {ending}."))
        was_alone = len(self.jobs.keys() | self._cancelled) == 1
        jobs, capacity = list(self.jobs.values()), self.abilities.capacity
        self.jobs.clear()
        self._ahead.clear()
        started, unstarted = (
            [job for job in part if job.id not in self._cancelled] for part in (jobs[:capacity], jobs[capacity:])
        )
        resumed = []
        for job in started:
            if job.num_crashes and was_alone:
                problem = "This request was in two crashes or more, the last of them alone, so it is the likely cause."
                self._lose(job, f"{problem} Its worker {ending}.")
            elif job.can_resume_on(self.abilities):
                job.note_crash()
                resumed.append(job)
            else:
                self._lose(job, f"The worker that had this request {ending}. Send the request again.")
        if resumed:
            logger.warning("%s: %d sequences will resume on another worker", self.name, len(resumed))
            self._stats.resumed += len(resumed)
        self._on_free(self, resumed + unstarted)

    def _lose(self, job: Job, message: str) -> None:
        logger.warning("%s", message, extra={"worker": self.name, "request_id": job.handle.context.request_id})
        self._stats.lost += 1
        job.deliver(UnavailableError(message))

    async def _listen(self) -> None:
        async for message in self._process.messages():
            if not isinstance(message, protocol.Pong):
                self._last_heard = time.monotonic()
            match message:
                case protocol.Step(events, usage):
                    if usage:
                        self._note_usage(*usage)
                    self._dispatch(events)
                case protocol.Pong():
                    self._pinged_at, self.is_responsive = None, True
                    self._on_free(self, [])
                case protocol.Progress(text) if not self.is_ready:
                    self.progress.note(text)
                case protocol.LoadFailed(reason, is_out_of_memory):
                    raise (OutOfMemoryError if is_out_of_memory else StartupError)(reason)
                case protocol.AdapterChanged() if self._change and not self._change.done():
                    self._change.set_result(message)
                case protocol.Ready():
                    self.abilities = message
                    if self._introduce:
                        self._introducing = asyncio.create_task(self._get_ready(self._introduce))
                    else:
                        self._become_ready()

    async def _get_ready(self, introduce: Introduce) -> None:
        try:
            await introduce(self)
        except StartupError as error:
            self._load_failure = error
            self._process.hang_up()
        else:
            self._become_ready()

    def _become_ready(self) -> None:
        self.is_ready, self.ready_since = True, time.monotonic()
        logger.info("%s: loaded in %.1f s (pid %d)", self.name, self.ready_since - self._launched_at, self.pid)
        self._on_free(self, [])

    def _note_usage(self, num_running: int, kv_fraction: float, preemptions: int, drafted: int, accepted: int) -> None:
        stats, (last_preemptions, last_drafted, last_accepted) = self._stats, self._totals
        stats.preemptions += preemptions - last_preemptions
        stats.drafted_tokens += drafted - last_drafted
        stats.accepted_tokens += accepted - last_accepted
        self._num_in_batch, self.kv_fraction, self._totals = num_running, kv_fraction, (preemptions, drafted, accepted)

    def _dispatch(self, events: list[protocol.Event]) -> None:
        may_take_more = False
        for event in events:
            job = None if event.id in self._cancelled else self.jobs.get(event.id)
            if event.is_terminal:
                self.jobs.pop(event.id, None)
                self._ahead.pop(event.id, None)
                self._cancelled.discard(event.id)
                self.has_finished_work |= job is not None
                may_take_more = True
            if job is None:
                continue
            if isinstance(event, protocol.Update):
                self._stats.record(job, event, self._last_heard)
            if isinstance(event, protocol.Failure):
                job.deliver(_error_of(event))
            else:
                job.deliver(event)
            if job is self._suspect and (event.is_terminal or not job.num_crashes):
                self._suspect, may_take_more = None, True
        while self._ahead and len(self.jobs) - len(self._ahead) < self.abilities.capacity:
            self._note_start(self._ahead.pop(next(iter(self._ahead))))
        if may_take_more:
            self._on_free(self, [])

    async def _watch(self) -> None:
        """A worker that owes events and stays silent gets no new jobs, and in the end is killed."""
        settings = self._settings
        while True:
            await asyncio.sleep(_WATCH_INTERVAL_S)
            silence = time.monotonic() - self._last_heard
            grace_s = _PONG_WITHIN_S if self.is_responsive else 0  # A live worker may end the request itself.
            if self._is_ending and not (self._owes_events or self._change):
                self._process.hang_up()
            elif self._change and self.is_ready and time.monotonic() - self._change_began > settings.predict_timeout_s:
                self._process.kill(
                    f"was stuck on an adapter for {settings.predict_timeout_s:g} s (option.predict_timeout)"
                )
            elif not self.is_ready and silence > settings.loading_timeout_s:
                self._process.kill(f"was stuck for {settings.loading_timeout_s:g} s (option.model_loading_timeout)")
            elif self._owes_events and silence > settings.predict_timeout_s + grace_s:
                self._process.kill(f"was stuck for {settings.predict_timeout_s:g} s (option.predict_timeout)")
            elif self._pinged_at is not None:
                self.is_responsive = time.monotonic() - self._pinged_at < _PONG_WITHIN_S
            elif self._owes_events and silence > _PING_AFTER_S:
                self._pinged_at = time.monotonic()
                self._process.send(protocol.Ping())


def _error_of(failure: protocol.Failure) -> InvalidRequestError | GenerationError:
    return (InvalidRequestError if failure.is_invalid else GenerationError)(hide_secrets_in(failure.message))
