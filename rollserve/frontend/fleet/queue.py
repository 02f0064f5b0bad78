"""The jobs that wait for one of a model's workers."""

from collections import OrderedDict, deque
from collections.abc import Iterable

from rollserve.frontend.fleet.jobs import Job, RequestHandle


class JobQueue:
    """Requests take turns in order of arrival, one job each, so a request with many sequences holds up no other."""

    def __init__(self) -> None:
        self._by_request: OrderedDict[RequestHandle, deque[Job]] = OrderedDict()
        self._num_jobs = 0

    def __len__(self) -> int:
        return self._num_jobs

    def add(self, handle: RequestHandle, jobs: Iterable[Job]) -> None:
        waiting = self._by_request[handle] = deque(jobs)
        self._num_jobs += len(waiting)

    def put_back(self, job: Job) -> None:
        """Makes the job the next one."""
        self._by_request.setdefault(job.handle, deque()).appendleft(job)
        self._by_request.move_to_end(job.handle, last=False)
        self._num_jobs += 1

    def remove(self, handle: RequestHandle) -> None:
        self._num_jobs -= len(self._by_request.pop(handle, ()))

    def peek(self) -> Job:
        return next(iter(self._by_request.values()))[0]

    def pop(self) -> Job:
        handle, waiting = self._by_request.popitem(last=False)
        job = waiting.popleft()
        if waiting:
            self._by_request[handle] = waiting
        self._num_jobs -= 1
        return job
