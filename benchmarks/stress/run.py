"""Sends the requests, and watches the stream, /ping and the processes' memory meanwhile."""

import asyncio
import contextlib
import http.client
import io
import itertools
import multiprocessing
import random
import re
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import psutil

from benchmarks import serving
from benchmarks.chaos import essence
from benchmarks.stress.models import save_model
from benchmarks.stress.requests import make_request

SERVED, REFUSED, TIMED_OUT = "served", "refused with a 4xx", "timed out, with 503 or 504"
MEMORY_CAP_MB = 4000  # for each process
PING_LIMIT_MS = 200

_CLIENTS = 6
_NOTABLE_S = 10
_WITNESS = {"prompt": "Once upon a time", "max_tokens": 32, "seed": 1, "ignore_eos": True, "stream": True}
_LATE = re.compile(rb"option\.predict_timeout\)\. Split|X-Request-Timeout")
_OVERLOADED = b"is full (job_queue_size"
# DJL's and TGI's routes give a 4xx for the server's own faults too, and a stream has sent its status before it fails.
_FAULT = re.compile(
    rb"(prompt|request|output) failed: |No token could be chosen|server_error|PanicException|CPUAllocator"
)


@dataclass
class Report:
    outcomes: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)
    refusals: Counter[str] = field(default_factory=Counter)  # their messages, without numbers
    num_streams: int = 0
    ping_ms: list[float] = field(default_factory=list)
    peak_mb: dict[str, float] = field(default_factory=dict)

    def add_fault(self, fault: str) -> None:
        print(f"FAULT after {self.outcomes.total()} requests: {fault}", flush=True)
        self.faults.append(fault)


def run_stress(numbers: Sequence[int], kinds: Sequence[str], *, is_real: bool = False, seed: int = 0) -> Report:
    """A request depends only on its number, the seed and the kinds, so one that fails can be sent again alone."""
    limit_s = 60 if is_real else 15
    with tempfile.TemporaryDirectory() as store:
        for kind in kinds:
            save_model(kind, Path(store, kind), is_real=is_real)
        environ = {"SERVING_MODEL_STORE": store, "OPTION_PREDICT_TIMEOUT": str(limit_s), "OMP_NUM_THREADS": "1"}
        with serving.rollserve(None, environ | {"SERVING_REQUEST_TIMEOUT": str(2 * limit_s)}) as server:
            return _watched(server, _Stress(server, kinds, seed), numbers)


def _watched(server: serving.Server, stress: "_Stress", numbers: Sequence[int]) -> Report:
    """/ping is timed in another process, since making a large request holds this one up."""
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other:
        pings = other.submit(_time_pings, server.port, stop := Path(folder, "stop"))
        try:
            asyncio.run(stress.run(numbers))
        finally:
            stop.touch()
        stress.report.ping_ms = pings.result()
    return stress.report


def _time_pings(port: int, stop: Path) -> list[float]:
    times = []
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        while not stop.exists():
            began = time.perf_counter()
            connection.request("GET", "/ping")
            connection.getresponse().read()
            times.append(1000 * (time.perf_counter() - began))
            if times[-1] > PING_LIMIT_MS:
                print(f"FAULT at {time.strftime('%X')}: /ping took {times[-1]:.0f} ms", flush=True)
            time.sleep(0.05)
    return times


class _Stress:
    def __init__(self, server: serving.Server, kinds: Sequence[str], seed: int) -> None:
        self.report = Report()
        self._server, self._kinds, self._seed = server, kinds, seed
        self._is_done = False

    async def run(self, numbers: Sequence[int]) -> None:
        timeout = aiohttp.ClientTimeout(total=None)
        async with aiohttp.ClientSession(f"http://127.0.0.1:{self._server.port}", timeout=timeout) as self._http:
            watchers = asyncio.gather(self._watch_stream(await self._stream()), self._watch_memory())
            pending = iter(numbers)

            async def client() -> None:
                for number in pending:
                    await self._send(number)

            await asyncio.gather(*(client() for _ in range(_CLIENTS)))
            self._is_done = True
            await watchers
            async with self._http.get("/status") as reply:
                for model in (await reply.json())["models"]:
                    if model["restarts"]:
                        self.report.add_fault(f"{model['name']} lost a worker: {model['workers'][0]['last_error']}")

    async def _send(self, number: int) -> None:
        rng = random.Random(f"{self._seed} {number}")
        kind = rng.choices(self._kinds, [6 if kind == "generation" else 1 for kind in self._kinds])[0]
        request = make_request(rng, kind)
        began = time.perf_counter()
        async with self._http.post(request.path, data=io.BytesIO(request.body), headers=request.headers) as reply:
            status, ending = reply.status, (await reply.read())[-2000:]
        if (seconds := time.perf_counter() - began) > _NOTABLE_S:
            print(f"{time.strftime('%X')}: request {number}, to {kind}, took {seconds:.0f} s", flush=True)
        if _LATE.search(ending):
            outcome = TIMED_OUT
        elif (
            status >= 500 or b"Received server error" in ending or _FAULT.search(ending)
        ) and _OVERLOADED not in ending:
            outcome = "failed"
            self.report.add_fault(f"request {number}, to {kind} on {request.path}: {status} {ending[-400:]!r}")
        else:
            outcome = SERVED if status < 300 else REFUSED
        if outcome == REFUSED:
            self.report.refusals[f"{kind}: " + re.sub(r"\d+", "N", ending[:160].decode(errors="replace"))] += 1
        self.report.outcomes[outcome] += 1

    async def _stream(self) -> list[object]:
        async with self._http.post("/v1/completions", json=_WITNESS, headers={"model_name": "generation"}) as reply:
            return essence(await reply.read())

    async def _watch_stream(self, expected: list[object]) -> None:
        while not self._is_done:
            if (events := await self._stream()) != expected:
                change = next(pair for pair in itertools.zip_longest(expected, events) if pair[0] != pair[1])
                self.report.add_fault(f"the stream beside the requests changed: {change}")
            self.report.num_streams += 1
            await asyncio.sleep(0.05)

    async def _watch_memory(self) -> None:
        """A process that passes the cap is killed, as it would be in a container."""
        async with self._http.get("/status") as reply:
            names = {model["workers"][0]["pid"]: model["name"] for model in (await reply.json())["models"]}
        names[self._server.process.pid] = "front-end"
        while not self._is_done:
            for process in (self._server.process, *self._server.process.children()):
                with contextlib.suppress(psutil.NoSuchProcess):
                    name, megabytes = names.get(process.pid, "other"), process.memory_info().rss / 1e6
                    self.report.peak_mb[name] = max(megabytes, self.report.peak_mb.get(name, 0))
                    if megabytes > MEMORY_CAP_MB:
                        self.report.add_fault(f"{name} took more than {MEMORY_CAP_MB} MB")
                        process.kill()
            await asyncio.sleep(0.2)
