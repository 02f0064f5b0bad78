"""The counts behind /metrics and /status, kept as plain numbers for speed."""

from bisect import bisect_left
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field

from rollserve.frontend.fleet.jobs import Job
from rollserve.protocol import Update

BOUNDS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)
MAX_ADAPTER_LABELS = 1000
MAX_RECENT_ERRORS = 20
OTHER_ADAPTERS = "(other)"  # No adapter can have this name.


class Durations:
    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS_S) + 1)  # up to each bound, and beyond the last
        self.total_s = 0.0

    def add(self, seconds: float, count: int = 1) -> None:
        self.counts[bisect_left(BOUNDS_S, seconds)] += count
        self.total_s += seconds * count


@dataclass
class RequestStats:
    """The keys are route templates and not paths, so that clients cannot add labels."""

    counts: Counter[tuple[str, int]] = field(default_factory=Counter)
    durations: defaultdict[str, Durations] = field(default_factory=lambda: defaultdict(Durations))

    def record(self, route: str, status: int, seconds: float) -> None:
        self.counts[route, status] += 1
        self.durations[route].add(seconds)


@dataclass
class AdapterStats:
    requests: int = 0
    prompt_tokens: int = 0
    generated_tokens: int = 0


@dataclass(frozen=True)
class RecentError:
    time: float
    request_id: str
    status: int
    cause: str


@dataclass
class ModelStats:
    requests: int = 0
    errors: int = 0
    request_s: float = 0.0  # the total of the requests' durations
    recent_errors: deque[RecentError] = field(default_factory=lambda: deque(maxlen=MAX_RECENT_ERRORS))
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0
    restarts: int = 0
    resumed: int = 0
    lost: int = 0
    queue_wait: Durations = field(default_factory=Durations)
    time_to_first_token: Durations = field(default_factory=Durations)
    time_between_tokens: Durations = field(default_factory=Durations)
    by_adapter: dict[str, AdapterStats] = field(default_factory=dict)

    def add_adapter(self, name: str) -> None:
        if len(self.by_adapter) < MAX_ADAPTER_LABELS:
            self.by_adapter.setdefault(name, AdapterStats())

    def of_adapter(self, name: str) -> AdapterStats:
        return self.by_adapter.get(name) or self.by_adapter.setdefault(OTHER_ADAPTERS, AdapterStats())

    def record(self, job: Job, update: Update, now: float) -> None:
        count = len(update.tokens)
        self.generated_tokens += count
        if update.prompt and not update.prompt.spans:
            self.prompt_tokens += update.prompt.num_tokens
            self.cached_tokens += update.prompt.num_cached_tokens
            self.time_to_first_token.add(now - job.handle.context.arrived_at)
        elif count:
            self.time_between_tokens.add((now - job.updated_at) / count, count)
        if job.adapter:
            own = self.of_adapter(job.adapter.name)
            own.generated_tokens += count
            own.prompt_tokens += update.prompt.num_tokens if update.prompt and not update.prompt.spans else 0
        job.updated_at = now
