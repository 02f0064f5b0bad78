"""One model's workers and its queue."""

import asyncio
import contextlib
import itertools
import operator
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from rollserve import host
from rollserve.config.adapters import Adapter
from rollserve.config.model import ModelConfig
from rollserve.errors import InvalidRequestError, OverloadedError, StartupError, UnavailableError
from rollserve.frontend.fleet.adapters import Adapters
from rollserve.frontend.fleet.jobs import Job, RequestContext, RequestHandle, Work
from rollserve.frontend.fleet.placement import Devices
from rollserve.frontend.fleet.queue import JobQueue
from rollserve.frontend.fleet.stats import ModelStats
from rollserve.frontend.fleet.supervisor import Supervisor
from rollserve.frontend.fleet.worker import ProgressLog, Worker
from rollserve.protocol import Invocation, Load, Placement, Ready

_RESCALE_INTERVAL_S = 0.25
_LOOKAHEAD = 64
_LOOKAHEAD_BYTES = 1 << 16
_ROOM = operator.attrgetter("room")


@dataclass(frozen=True)
class Health:
    status: Literal["Healthy", "PENDING", "Unhealthy", "FAILED"]  # DJL's words
    reason: str = ""


@dataclass
class Group:
    """The workers on one device, or on one set of GPUs."""

    devices: Devices
    min_workers: int
    max_workers: int
    supervisors: list[Supervisor] = field(default_factory=list)
    was_scaled: bool = False  # over HTTP


class Pool:
    def __init__(self, model: ModelConfig, place: Callable[[Devices], Placement]) -> None:
        self.created_at = time.time()
        self.has_served = asyncio.Event()
        self.progress = ProgressLog(model.label)  # of the download, before any worker starts
        self.known_abilities = Ready(capacity=0)
        self.placement_warnings: list[str] = []
        self.stats = ModelStats()
        self.adapters = Adapters(lambda: [worker for worker in self._workers if worker.is_ready], self.stats)
        self._queue = JobQueue()
        self._resuming: list[Job] = []  # from crashed workers; they go before the queue
        self._retiring: set[Supervisor] = set()  # no longer in a group, but finishing their jobs
        self._place = place
        self._job_ids = itertools.count(1)
        self._worker_ids = itertools.count()
        self._failure: str | None = None
        self._weights_file: int | None = None
        self.configure(model, ())

    def configure(self, model: ModelConfig, groups: Sequence[Devices]) -> None:
        """This must come before run(). A remote model's settings are known only once it is fetched."""
        self.model = model
        self.groups = [Group(devices, model.settings.min_workers, model.settings.most_workers) for devices in groups]

    @property
    def health(self) -> Health:
        if self._failure:
            return Health("FAILED", self._failure)
        if any(worker.is_ready for worker in self._workers):
            return Health("Healthy")
        if self.has_served.is_set():
            return Health("Unhealthy", f"restarting: {self._last_crash}")
        return Health("PENDING", next((worker.progress for worker in self._workers), self.progress).text)

    @property
    def abilities(self) -> Ready:
        """Raises UnavailableError unless the pool takes requests. During a restart it queues them."""
        if self._failure or not self.has_served.is_set():
            raise self._unavailable()
        return self.known_abilities

    async def run(self) -> None:
        """Keeps the workers going until cancelled, or until none can restart. Raises StartupError if loading fails."""
        try:
            async with contextlib.AsyncExitStack() as stack:
                self._weights_file = stack.enter_context(host.memory_file("rollserve-weights"))
                tasks = await stack.enter_async_context(asyncio.TaskGroup())
                self._add_worker(self.groups[0], tasks)
                # The first worker loads alone, so there is one download, and one error if the model is broken.
                await self.has_served.wait()
                for group in self.groups:
                    while len(group.supervisors) < group.min_workers:
                        self._add_worker(group, tasks)
                while not all(supervisor.has_given_up for supervisor in self.supervisors):
                    await asyncio.sleep(_RESCALE_INTERVAL_S)
                    self._rescale(tasks)
        except* StartupError as errors:
            raise errors.exceptions[0] from None
        self.fail(f"no worker can restart (retry_threshold={self.model.settings.retry_threshold}): {self._last_crash}")

    def fail(self, reason: str) -> None:
        """Fails the queued jobs, and refuses all later ones."""
        self._failure = reason
        while self._resuming or self._queue:
            (self._resuming or self._queue).pop().deliver(self._unavailable())

    @property
    def supervisors(self) -> list[Supervisor]:
        return [supervisor for group in self.groups for supervisor in group.supervisors]

    @property
    def num_waiting(self) -> int:
        return len(self._resuming) + len(self._queue) + sum(max(0, -worker.room) for worker in self._workers)

    @property
    def num_running(self) -> int:
        return sum(worker.num_running for worker in self._workers_at_work)

    @property
    def kv_fraction(self) -> float:
        """The highest KV cache usage among the workers."""
        return max((worker.kv_fraction for worker in self._workers), default=0.0)

    @property
    def is_busy(self) -> bool:
        return any(worker.jobs for worker in self._workers_at_work)

    def submit(
        self,
        works: Sequence[Work],
        context: RequestContext,
        *,
        is_batch: bool = False,
        adapters: Sequence[Adapter | None] = (),
    ) -> RequestHandle:
        """Takes all of a request's work, or none. A batch's records take turns in the places of one worker's batch."""
        if timeline := context.timeline:
            timeline.model, timeline.adapters = self.model.label, {adapter.name for adapter in adapters if adapter}
        num_places = min(len(works), self.abilities.capacity) if is_batch else len(works)
        self._check_room(num_places)
        handle = RequestHandle(context, self._withdraw, num_places)
        handle.jobs = [Job(next(self._job_ids), work, handle, index) for index, work in enumerate(works)]
        if self.model.settings.has_adapters:
            self._assign(adapters, handle)
        if timeline:
            for job in handle.jobs:
                timeline.enter(job.index, "queue")
        is_next = len(works) == 1 and not (self._queue or self._resuming)
        if is_next and (worker := self._worker_for(handle.jobs[0])):
            worker.start_job(handle.jobs[0])
        else:
            self._queue.add(handle, handle.jobs)
            self._dispatch()
        return handle

    def _assign(self, adapters: Sequence[Adapter | None], handle: RequestHandle) -> None:
        handle.context.adapter_table = self.adapters.table
        for job, adapter in zip(handle.jobs, adapters, strict=False):
            job.adapter = adapter
        for name in {adapter.name for adapter in adapters if adapter}:
            self.stats.of_adapter(name).requests += 1

    def _withdraw(self, handle: RequestHandle) -> None:
        self._queue.remove(handle)
        if self._resuming:
            self._resuming = [job for job in self._resuming if job.handle is not handle]
        for job in handle.jobs:
            if job.cancel:
                job.cancel(job)
        self._dispatch()

    @property
    def _workers(self) -> list[Worker]:
        return [supervisor.worker for group in self.groups for supervisor in group.supervisors]

    @property
    def _workers_at_work(self) -> list[Worker]:
        return [*self._workers, *(supervisor.worker for supervisor in self._retiring)]

    @property
    def _is_loading(self) -> bool:
        return any(supervisor.state == "LOADING" for supervisor in self.supervisors)

    @property
    def _last_crash(self) -> str:
        return next((supervisor.last_crash for supervisor in self.supervisors if supervisor.last_crash), "")

    def _check_room(self, num_jobs: int) -> None:
        label, size, capacity = self.model.label, self.model.settings.job_queue_size, self.abilities.capacity
        if self._queue.num_places + _LOOKAHEAD + num_jobs <= size:
            return
        if num_jobs > (most := len(self._workers) * capacity + size):
            raise InvalidRequestError(f"This request makes {num_jobs} sequences, and {label} holds {most}. Split it.")
        if self._queue.num_places + num_jobs > sum(worker.room for worker in self._workers) + size:
            raise OverloadedError(f"The queue of {label} is full (job_queue_size={size}). Try again shortly.")

    def _on_free(self, worker: Worker, returned: list[Job]) -> None:
        if worker.is_ready:
            if self.known_abilities is not worker.abilities:
                self.known_abilities = worker.abilities
                self.model = replace(self.model, generation_defaults=worker.abilities.generation_defaults)
            self.has_served.set()
        for job in reversed(returned):
            job.cancel = None
            if job.num_crashes:
                self._resuming.insert(0, job)
            else:
                self._queue.put_back(job)
        if self._failure:
            self.fail(self._failure)
        self._dispatch()

    def _dispatch(self) -> None:
        """Jobs wait here and not in a worker, so that the first worker with room gets the next."""
        if self._resuming and not self._resume():
            return
        while self._queue and (worker := self._worker_for(self._queue.peek())):
            worker.start_job(self._queue.pop())

    def _resume(self) -> bool:
        """Starts what it can of the jobs from crashes, and returns whether new jobs may start too.

        They may not take the room that those jobs wait for, unless that is a whole worker and one is being loaded.
        """
        for job in sorted(self._resuming, key=lambda job: not job.must_run_alone):
            if worker := self._worker_for(job):
                self._resuming.remove(job)
                worker.start_job(job)
        return all(job.must_run_alone and self._is_loading for job in self._resuming)

    def _worker_for(self, job: Job) -> Worker | None:
        """A silent worker is passed over, unless there can be no other."""
        workers = self._workers
        if len(workers) == self.groups[0].max_workers == 1:
            only = workers[0]
            return only if only.accepts(job) and (only.room > 0 or _may_wait_in(only, job)) else None
        willing = (worker for worker in workers if worker.room > 0 and worker.is_responsive and worker.accepts(job))
        return max(willing, key=_ROOM, default=None)

    def _rescale(self, tasks: asyncio.TaskGroup) -> None:
        """Keeps each group within its bounds, adding a worker for a backlog or retiring an idle one."""
        settings = self.model.settings
        wants_more = len(self._queue) > 2 * settings.batch_size and not self._is_loading
        for group in sorted(self.groups, key=lambda group: len(group.supervisors)):
            count = len(group.supervisors)
            serving = [supervisor for supervisor in group.supervisors if _is_serving(supervisor)]
            if count < group.min_workers or (wants_more and count < group.max_workers):
                self._add_worker(group, tasks)
                wants_more = False
            elif count > group.max_workers:
                self._retire(_least_useful(group.supervisors), group)
            elif len(serving) > group.min_workers and _least_useful(serving).worker.idle_s > settings.max_idle_s:
                self._retire(_least_useful(serving), group)
        self._dispatch()

    def _add_worker(self, group: Group, tasks: asyncio.TaskGroup) -> None:
        name = f"{self.model.label}[{next(self._worker_ids)}]"

        def make_worker() -> Worker:
            load = Load(self.model, self._place(group.devices), not self.has_served.is_set(), self._weights_file)
            introduce = self.adapters.introduce if self.model.settings.has_adapters else None
            return Worker(name, load, self.stats, self._on_free, introduce)

        supervisor = Supervisor(make_worker, self.stats)
        group.supervisors.append(supervisor)
        running = supervisor.run(self.model.settings.retry_threshold, is_first=not self.has_served.is_set())
        supervisor.task = tasks.create_task(running)

    def _retire(self, supervisor: Supervisor, group: Group) -> None:
        group.supervisors.remove(supervisor)
        self._retiring.add(supervisor)
        supervisor.task.add_done_callback(lambda _: self._retiring.discard(supervisor))
        supervisor.retire()

    def _unavailable(self) -> UnavailableError:
        label = self.model.label
        if self._failure:
            return UnavailableError(f"{label} cannot serve: {self._failure}")
        return UnavailableError(f"{label} is not ready yet ({self.health.reason}). Wait for /ping to say 200.")


def _is_serving(supervisor: Supervisor) -> bool:
    return supervisor.worker.is_ready and supervisor.worker.is_responsive


def _least_useful(supervisors: list[Supervisor]) -> Supervisor:
    """Prefers one that has given up, then one that cannot serve now, then the longest idle, and then the newest."""
    return min(reversed(supervisors), key=lambda each: (not each.has_given_up, _is_serving(each), -each.worker.idle_s))


def _may_wait_in(worker: Worker, job: Job) -> bool:
    """Queueing small calls in a model's only worker saves it a round trip between calls."""
    is_small = isinstance(job.work, Invocation) and len(job.work.body) <= _LOOKAHEAD_BYTES
    return is_small and worker.abilities.is_sequential and worker.room > -_LOOKAHEAD
