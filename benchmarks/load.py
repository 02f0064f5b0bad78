"""Closed-loop load on a local OpenAI-compatible server.

usage: python -m benchmarks.load PORT [WORKLOAD ...]
"""

import asyncio
import json
import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, pairwise

import aiohttp

from benchmarks.workloads import WARM_UP, WORKLOADS, make_requests


@dataclass(frozen=True)
class Result:
    tokens_per_s: float  # output tokens over the whole run's time, prefill included
    first_token_p50_ms: float
    gap_p50_ms: float
    gap_p99_ms: float

    def __str__(self) -> str:
        return (
            f"{self.tokens_per_s:.1f} tokens/s, first token {self.first_token_p50_ms:.0f} ms, "
            f"gap p50 {self.gap_p50_ms:.1f} ms, p99 {self.gap_p99_ms:.1f} ms"
        )


async def measure(
    port: int, name: str, seed: int, *, keep_alive: bool = True, models: Sequence[str] = ("any",)
) -> Result:
    """llama.cpp's server drops its connection after a stream, so it needs `keep_alive` off.

    The requests name the `models` in turn.
    """
    requests = make_requests(name, seed)
    pending, arrivals = zip(requests, cycle(models)), []
    connector, timeout = aiohttp.TCPConnector(force_close=not keep_alive), aiohttp.ClientTimeout(total=900)
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector, timeout=timeout) as http:
        await _stream(http, *WARM_UP, models[0])

        async def client() -> None:
            for request, model in pending:
                arrivals.append(await _stream(http, *request, model))

        start = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(WORKLOADS[name].clients)))
        seconds = time.perf_counter() - start
    gaps = sorted(later - earlier for times in arrivals for earlier, later in pairwise(times))
    return Result(
        tokens_per_s=sum(count for _, count in requests) / seconds,
        first_token_p50_ms=1000 * statistics.median(times[0] for times in arrivals if times),
        gap_p50_ms=1000 * gaps[len(gaps) // 2],
        gap_p99_ms=1000 * gaps[len(gaps) * 99 // 100],
    )


async def _stream(http: aiohttp.ClientSession, prompt: str, num_tokens: int, model: str) -> list[float]:
    """Seconds from sending to each piece of text. Fails unless exactly `num_tokens` were generated."""
    body = {"model": model, "prompt": prompt, "max_tokens": num_tokens, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    start, times, generated = time.perf_counter(), [], None
    async with http.post("/v1/completions", json=body) as reply:
        if reply.status != 200:
            raise RuntimeError(f"HTTP {reply.status}: {await reply.text()}")
        async for line in reply.content:
            if line.startswith(b"data: {"):
                event = json.loads(line.removeprefix(b"data: "))
                if event.get("choices") and event["choices"][0].get("text"):
                    times.append(time.perf_counter() - start)
                generated = (event.get("usage") or {}).get("completion_tokens", generated)
    if generated != num_tokens:
        raise RuntimeError(f"asked for {num_tokens} tokens, and the server reported {generated}")
    return times


if __name__ == "__main__":
    for workload in sys.argv[2:] or WORKLOADS:
        print(f"{workload}: {asyncio.run(measure(int(sys.argv[1]), workload, time.time_ns()))}", flush=True)
