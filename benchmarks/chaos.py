"""Mixed requests on a tiny model, some malformed and some abandoned, while its workers are killed.

The model takes images, has more adapters than a worker keeps in memory, and drafts from n-grams.
Each reply is compared with the one that the same request got before the trouble began.
"""

import argparse
import asyncio
import base64
import io
import json
import os
import random
import shutil
import signal
import tempfile
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import serving
from benchmarks.adapters import write_adapter
from benchmarks.workloads import checkpoint

CLIENTS = 24
CASES = 60
ADAPTERS = [f"adapter{number}" for number in range(6)]
CORRECT, REFUSED, ABANDONED, TWO_CRASHES = "correct", "malformed, refused", "abandoned", "blamed for two crashes"

SETTINGS = {
    "SERVING_MIN_WORKERS": "2",
    "OPTION_MAX_ROLLING_BATCH_SIZE": "12",  # A larger batch would draft nothing.
    "OPTION_SPECULATIVE_MODEL": "[ngram]",
    "OPTION_ENABLE_LORA": "true",
    "OPTION_MAX_LORAS": "4",
    "OPTION_MAX_CPU_LORAS": "4",
    "OPTION_MM_PROCESSOR_KWARGS": '{"do_image_splitting": false, "size": {"longest_edge": 512}}',
}
_REPORTED = (
    *("restarts_total", "resumed_total", "lost_total", "adapter_requests_total", "drafted_tokens_total"),
    *("accepted_tokens_total", "queue_depth", "batch_size", "queued_bytes"),
)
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
    with_image: int = 0  # of the correct replies
    levels: list[tuple[int, float, int]] = field(default_factory=list)  # requests so far; front-end MB and descriptors
    metrics: Counter[str] = field(default_factory=Counter)  # the server's own, at the end, summed over labels


def save_tiny_model(folder: Path) -> None:
    """Its weights are large, so that a wrong adapter, image or cached key changes the text."""
    import torch
    from transformers import Idefics3Config, Idefics3ForConditionalGeneration

    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "initializer_range": 0.5}
    config = Idefics3Config(
        text_config=shape | {"num_hidden_layers": 2, "vocab_size": 49280, "pad_token_id": 2},
        vision_config=shape | {"num_hidden_layers": 1, "image_size": 512, "patch_size": 16},
        scale_factor=4,
        image_token_id=49190,
    )
    Idefics3ForConditionalGeneration(config).save_pretrained(folder)
    for pattern in ("tokenizer*.json", "*processor_config.json", "chat_template.json"):
        for file in checkpoint("HuggingFaceTB/SmolVLM-256M-Instruct").glob(pattern):
            shutil.copy(file, folder)
    (folder / "adapters").mkdir()
    for seed, name in enumerate(ADAPTERS):
        write_adapter(folder, folder / "adapters" / name, seed, scale=0.1)


def make_case(rng: random.Random) -> tuple[str, dict[str, Any]]:
    prompt, length, stream = f"Tale {rng.random()} " * rng.randint(1, 9), rng.randint(4, 48), rng.random() < 0.7
    adapter = rng.choice(ADAPTERS) if rng.random() < 0.5 else ""
    if rng.random() < 0.3:
        extra = rng.choice([{}, {"stop_sequences": ["ing ", "ee"]}, {"repetition_penalty": 1.3, "do_sample": True}])
        parameters = {"max_new_tokens": length, "seed": rng.randrange(99), "details": True, **extra}
        return "/invocations", {"inputs": prompt, "parameters": parameters, "stream": stream, "adapters": adapter}
    body = {"max_tokens": length, "temperature": rng.choice([0, 1]), "seed": rng.randrange(99), "stream": stream}
    body["model"] = adapter or "lmi"
    if rng.random() < 0.3:
        return "/v1/completions", body | {"prompt": prompt, "logprobs": 1, "frequency_penalty": 0.3}
    if rng.random() < 0.5:
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "colours", "schema": _SCHEMA}}
    content = [*([_image_part(rng)] if rng.random() < 0.6 else []), {"type": "text", "text": prompt}]
    return "/v1/chat/completions", body | {"messages": [{"role": "user", "content": content}]}


def _image_part(rng: random.Random) -> dict[str, Any]:
    Image.frombytes("RGB", (8, 8), rng.randbytes(8 * 8 * 3)).save(file := io.BytesIO(), "PNG")
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"},
    }


def essence(body: bytes) -> dict[str, list[object]]:
    """Every value of a reply in order, by field, without ids and times.

    Accepted drafts put several tokens in one event, so it does not matter where a stream's texts and lists are cut.
    """
    fields: dict[str, list[object]] = defaultdict(list)

    def add(path: str, value: object) -> None:
        if isinstance(value, dict):
            for key in value.keys() - {"index"}:
                add(f"{path}.{key}", value[key])
        elif isinstance(value, list):
            for item in value:
                add(path, item)
        elif value is not None:
            fields[path] += value if isinstance(value, str) else [value]

    for line in filter(None, (line.removeprefix(b"data: ") for line in body.split(b"\n"))):
        event = {"end": True} if line == b"[DONE]" else json.loads(line)
        add("", event.get("choices", event) if isinstance(event, dict) else event)
    return fields


class Chaos:
    def __init__(self, http: aiohttp.ClientSession, server: serving.Server, seed: int) -> None:
        self.report = Report()
        self._http, self._server, self._rng = http, server, random.Random(seed)
        self._cases = [make_case(self._rng) for _ in range(CASES)]
        self._expected: list[dict[str, list[object]]] = []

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
        if essence(received) != self._expected[index]:
            return self._failure(reply.status, str(received))
        self.report.with_image += "image_url" in str(body)
        return CORRECT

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
        with serving.rollserve(folder, SETTINGS) as server:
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
    print(f"{report.with_image} of the correct replies were about an image")
    print(f"the server ended {report.metrics['requests_total'] - CASES:.0f} requests, and its metrics say:")
    for name in _REPORTED:
        print(f"  {name}: {report.metrics[name]:.0f}")
    for count, megabytes, descriptors in report.levels:
        print(f"after {count} requests the front-end had {megabytes:.0f} MB and {descriptors} descriptors")
    return bool(report.outcomes.keys() - {CORRECT, REFUSED, ABANDONED})


if __name__ == "__main__":
    raise SystemExit(main())
