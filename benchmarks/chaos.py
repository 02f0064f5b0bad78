"""Mixed requests on a tiny model, some malformed and some abandoned, while its workers are killed.

Each reply is compared with the one that the same request got before the trouble began.
"""

import argparse
import asyncio
import json
import os
import random
import shutil
import signal
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import serving
from benchmarks.workloads import DEFAULT_MODEL, checkpoint

CLIENTS = 24
CASES = 60
CORRECT, REFUSED, ABANDONED, TWO_CRASHES = "correct", "malformed, refused", "abandoned", "blamed for two crashes"

_SCHEMA = {"type": "array", "items": {"enum": ["red", "grün", "파랑"]}, "minItems": 4, "maxItems": 9}
_MALFORMED = [
    b"{",
    b"\xff" * 300_000,
    b"[" * 100_000,
    b'{"inputs": 5, "prompt": {}}',
    b'{"inputs": "a", "parameters": {"top_k": 0.01}, "prompt": [99999999]}',
    json.dumps({"inputs": "long " * 9000, "prompt": "long " * 9000}).encode(),
    b'{"inputs": "a", "parameters": {"grammar": {"type": "regex", "value": "("}}}',
]


@dataclass
class Report:
    outcomes: Counter[str] = field(default_factory=Counter)
    kills: int = 0
    levels: list[tuple[int, float, int]] = field(default_factory=list)  # requests so far; front-end MB and descriptors
    metrics: Counter[str] = field(default_factory=Counter)  # the server's own, at the end, summed over labels


def save_tiny_model(folder: Path) -> None:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=49152, initializer_range=0.5, **shape)).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(checkpoint(DEFAULT_MODEL) / name, folder)


def make_case(rng: random.Random) -> tuple[str, dict[str, Any]]:
    prompt, length, stream = f"Tale {rng.random()} " * rng.randint(1, 9), rng.randint(4, 48), rng.random() < 0.7
    if rng.random() < 0.4:
        extra = rng.choice([{}, {"stop_sequences": ["ing ", "ee"]}, {"repetition_penalty": 1.3, "do_sample": True}])
        parameters = {"max_new_tokens": length, "seed": rng.randrange(99), "details": True, **extra}
        return "/invocations", {"inputs": prompt, "parameters": parameters, "stream": stream}
    body = {"max_tokens": length, "temperature": rng.choice([0, 1]), "seed": rng.randrange(99), "stream": stream}
    if rng.random() < 0.5:
        return "/v1/completions", body | {"prompt": prompt, "logprobs": 1, "frequency_penalty": 0.3}
    shaped = {"response_format": {"type": "json_schema", "json_schema": {"name": "colours", "schema": _SCHEMA}}}
    return "/v1/chat/completions", body | {"messages": [{"role": "user", "content": prompt}], **shaped}


def essence(body: bytes) -> list[object]:
    """Every event of a reply, terminal ones included, without what differs from call to call."""
    lines = (line.removeprefix(b"data: ") for line in body.split(b"\n") if line)
    events = (line if line == b"[DONE]" else json.loads(line) for line in lines)
    return [event.get("choices", event) if isinstance(event, dict) else event for event in events]


class Chaos:
    def __init__(self, http: aiohttp.ClientSession, server: serving.Server, seed: int) -> None:
        self.report = Report()
        self._http, self._server, self._rng = http, server, random.Random(seed)
        self._cases = [make_case(self._rng) for _ in range(CASES)]
        self._expected: list[list[object]] = []

    async def run(self, num_requests: int, num_kills: int) -> None:
        for path, body in self._cases:
            async with self._http.post(path, json=body, raise_for_status=True) as reply:
                self._expected.append(essence(await reply.read()))
        numbers, period = iter(range(num_requests)), num_requests // num_kills

        async def client() -> None:
            for number in numbers:
                if number % period == period // 2:
                    await self._kill_busiest()
                self.report.outcomes[await self._request()] += 1
                if (number + 1) % (num_requests // 5) == 0:
                    process = self._server.process
                    self.report.levels.append((number + 1, process.memory_info().rss / 1e6, process.num_fds()))

        await asyncio.gather(*(client() for _ in range(CLIENTS)))
        await asyncio.sleep(1)  # for the last abandoned requests to be noticed
        async with self._http.get("/metrics") as reply:
            for family in text_string_to_metric_families(await reply.text()):
                for sample in family.samples:
                    if sample.labels.get("route") != "/status":
                        self.report.metrics[sample.name.removeprefix("rollserve_")] += sample.value

    async def _request(self) -> str:
        index, fate = self._rng.randrange(CASES), self._rng.random()
        path, body = self._cases[index]
        if fate < 0.1:
            headers = {"Content-Type": "application/json"}
            async with self._http.post(path, data=self._rng.choice(_MALFORMED), headers=headers) as reply:
                text = await reply.text()
                return REFUSED if 400 <= reply.status < 500 else self._failure(reply.status, text)
        async with self._http.post(path, json=body) as reply:
            if fate < 0.25 and body["stream"]:
                await reply.content.readline()
                reply.close()
                return ABANDONED
            received = await reply.read()
        return CORRECT if essence(received) == self._expected[index] else self._failure(reply.status, str(received))

    @staticmethod
    def _failure(status: int, text: str) -> str:
        return TWO_CRASHES if text.count("two crashes") == 1 else f"WRONG: {status} {text[-300:]}"

    async def _kill_busiest(self) -> None:
        while True:
            async with self._http.get("/status") as reply:
                (model,) = (await reply.json())["models"]
            if ready := [worker for worker in model["workers"] if worker["state"] == "READY"]:
                os.kill(max(ready, key=lambda worker: worker["requests"])["pid"], signal.SIGKILL)
                self.report.kills += 1
                return
            await asyncio.sleep(0.1)


def run_chaos(num_requests: int, num_kills: int, seed: int = 0) -> Report:
    async def drive(server: serving.Server) -> Report:
        async with aiohttp.ClientSession(f"http://127.0.0.1:{server.port}") as http:
            chaos = Chaos(http, server, seed)
            await chaos.run(num_requests, num_kills)
            return chaos.report

    with tempfile.TemporaryDirectory() as folder:
        save_tiny_model(Path(folder))
        with serving.rollserve(folder, {"SERVING_MIN_WORKERS": "2"}) as server:
            return asyncio.run(drive(server))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options, start = parser.parse_args(), time.perf_counter()
    report = run_chaos(options.requests, options.kills, options.seed)
    print(f"{report.outcomes.total()} requests and {report.kills} kills in {time.perf_counter() - start:.0f} s")
    for outcome, count in report.outcomes.most_common():
        print(f"  {outcome}: {count}")
    print(f"the server ended {report.metrics['requests_total'] - CASES:.0f} requests, and its metrics say:")
    for name in ("restarts_total", "resumed_total", "lost_total", "queue_depth", "batch_size", "queued_bytes"):
        print(f"  {name}: {report.metrics[name]:.0f}")
    for count, megabytes, descriptors in report.levels:
        print(f"after {count} requests the front-end had {megabytes:.0f} MB and {descriptors} descriptors")
    return any(outcome.startswith("WRONG") for outcome in report.outcomes)


if __name__ == "__main__":
    raise SystemExit(main())
