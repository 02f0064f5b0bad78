"""The jobs that wait for one of a model's workers."""

from collections import OrderedDict, deque
from collections.abc import Iterable

from rollserve.frontend.fleet.jobs import Job, RequestHandle


class JobQueue:
    """Requests take turns in order of arrival, one job each, so a request with many sequences holds up no other."""

    def __init__(self) -> None:
        self._by_request: OrderedDict[RequestHandle, deque[Job]] = OrderedDict()
        self._num_jobs = 0
        self.num_places = 0  # One for each job, but no more than its request's `max_places`.

    def __len__(self) -> int:
        return self._num_jobs

    def add(self, handle: RequestHandle, jobs: Iterable[Job]) -> None:
        waiting = self._by_request[handle] = deque(jobs)
        self._count(handle, 0, len(waiting))

    def put_back(self, job: Job) -> None:
        """Makes the job the next one."""
        waiting = self._by_request.setdefault(job.handle, deque())
        waiting.appendleft(job)
        self._by_request.move_to_end(job.handle, last=False)
        self._count(job.handle, len(waiting) - 1, len(waiting))

    def remove(self, handle: RequestHandle) -> None:
        if waiting := self._by_request.pop(handle, None):
            self._count(handle, len(waiting), 0)

    def peek(self) -> Job:
        return next(iter(self._by_request.values()))[0]

    def pop(self) -> Job:
        handle, waiting = self._by_request.popitem(last=False)
        job = waiting.popleft()
        if waiting:
            self._by_request[handle] = waiting
        self._count(handle, len(waiting) + 1, len(waiting))
        return job

    def _count(self, handle: RequestHandle, before: int, after: int) -> None:
        self._num_jobs += after - before
        self.num_places += min(after, handle.max_places) - min(before, handle.max_places)
