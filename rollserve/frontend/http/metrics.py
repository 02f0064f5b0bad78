"""Prometheus metrics. They are gathered at each scrape, so an unloaded model leaves no series."""

import itertools
from collections.abc import Callable, Iterator

from aiohttp import web
from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from rollserve.frontend.fleet.pool import Pool
from rollserve.frontend.fleet.registry import Registry
from rollserve.frontend.fleet.stats import BOUNDS_S, Durations, RequestStats
from rollserve.frontend.http.admission import AdmissionControl

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# Each model has these. A counter or histogram is named for its field of ModelStats.
GAUGES: dict[str, tuple[str, Callable[[Pool], float]]] = {
    "queue_depth": ("Requests or sequences that wait for a worker", lambda pool: pool.num_waiting),
    "batch_size": ("Requests or sequences that workers are running", lambda pool: pool.num_running),
    "kv_cache_usage": ("Part of the KV cache that running sequences hold", lambda pool: pool.kv_fraction),
    "workers_ready": ("Workers that can serve", lambda pool: sum(s.worker.is_ready for s in pool.supervisors)),
}
COUNTERS = {
    "prompt_tokens": "Tokens of prompts",
    "cached_tokens": "Tokens of prompts that the prefix cache had",
    "generated_tokens": "Tokens generated",
    "drafted_tokens": "Tokens that speculative decoding drafted",
    "accepted_tokens": "Drafted tokens that became output",
    "preemptions": "Sequences that gave up their KV blocks, to be computed again",
    "restarts": "Workers that were replaced",
    "resumed": "Sequences that outlived their worker",
    "lost": "Requests or sequences that failed with their worker",
}
ADAPTER_COUNTERS = {  # fields of AdapterStats
    "requests": "Requests that chose each adapter",
    "prompt_tokens": "Tokens of prompts, by adapter",
    "generated_tokens": "Tokens generated, by adapter",
}
HISTOGRAMS = {
    "queue_wait": "From entering the queue to being given to a worker",
    "time_to_first_token": "From a request's arrival to its first token",
    "time_between_tokens": "Between the tokens of a sequence",
}


class Metrics(Collector):
    def __init__(self, models: Registry, requests: RequestStats, admission: AdmissionControl) -> None:
        self._models = models
        self._requests = requests
        self._admission = admission
        self._collectors = CollectorRegistry(auto_describe=True)
        self._collectors.register(self)
        ProcessCollector(registry=self._collectors)

    async def reply(self, request: web.Request) -> web.Response:
        names = request.query.getall("name[]", None)
        chosen = self._collectors.restricted_registry(names) if names else self._collectors
        return web.Response(body=generate_latest(chosen), headers={"Content-Type": _CONTENT_TYPE})

    def collect(self) -> Iterator[Metric]:
        requests = CounterMetricFamily("rollserve_requests", "Requests that have ended", labels=["route", "status"])
        for (route, status), count in self._requests.counts.items():
            requests.add_metric([route, str(status)], count)
        yield requests
        yield _histogram("request_duration", "From arrival to the end of the reply", "route", self._requests.durations)
        yield GaugeMetricFamily("rollserve_queued_bytes", "Bodies of unfinished requests", self._admission.num_bytes)

        pools = {model.pool.model.label: model.pool for model in self._models.models}
        for name, (meaning, read) in GAUGES.items():
            gauge = GaugeMetricFamily(f"rollserve_{name}", meaning, labels=["model"])
            for label, pool in pools.items():
                gauge.add_metric([label], read(pool))
            yield gauge
        for name, meaning in COUNTERS.items():
            counter = CounterMetricFamily(f"rollserve_{name}", meaning, labels=["model"])
            for label, pool in pools.items():
                counter.add_metric([label], getattr(pool.stats, name))
            yield counter
        for name, meaning in ADAPTER_COUNTERS.items():
            counter = CounterMetricFamily(f"rollserve_adapter_{name}", meaning, labels=["model", "adapter"])
            for label, pool in pools.items():
                for adapter, stats in pool.stats.by_adapter.items():
                    counter.add_metric([label, adapter], getattr(stats, name))
            yield counter
        for name, meaning in HISTOGRAMS.items():
            yield _histogram(name, meaning, "model", {label: getattr(p.stats, name) for label, p in pools.items()})


def _histogram(name: str, meaning: str, label: str, series: dict[str, Durations]) -> Metric:
    family = HistogramMetricFamily(f"rollserve_{name}_seconds", meaning, labels=[label])
    bounds = [*(str(float(bound)) for bound in BOUNDS_S), "+Inf"]
    for value, durations in series.items():
        buckets = list(zip(bounds, itertools.accumulate(durations.counts), strict=True))
        family.add_metric([value], buckets, durations.total_s)
    return family
