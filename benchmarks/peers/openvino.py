"""OpenVINO GenAI's continuous batching, in process and with its prefix cache on. Prints a JSON list of its rates.

usage: python -m benchmarks.peers.openvino MODEL PRECISION SEED WORKLOAD...
"""

import json
import subprocess
import sys
import time
from collections import deque
from pathlib import Path

import openvino_genai as genai

from benchmarks.peers import converted
from benchmarks.workloads import WARM_UP, WORKLOADS, Request, checkpoint, make_requests


def export(model: str, precision: str, target: Path) -> None:
    command = [sys.executable, "-m", "optimum.commands.optimum_cli", "export", "openvino", "-m", checkpoint(model)]
    options = ["--task", "text-generation-with-past", "--weight-format", precision]
    subprocess.run([*command, target, *options], stdout=sys.stderr, check=True)


def tokens_per_s(pipeline: genai.ContinuousBatchingPipeline, requests: list[Request], clients: int) -> float:
    waiting, running, generated = deque(enumerate(requests)), [], 0
    start = time.perf_counter()
    while waiting or running:
        while waiting and len(running) < clients:
            number, (prompt, count) = waiting.popleft()
            config = genai.GenerationConfig(max_new_tokens=count, ignore_eos=True, apply_chat_template=False)
            running.append(pipeline.add_request(number, prompt, config))
        pipeline.step()
        for handle in running:
            while handle.can_read():
                generated += sum(len(output.generated_ids) for output in handle.read().values())
        running = [handle for handle in running if handle.get_status() == genai.GenerationStatus.RUNNING]
    if generated != (asked := sum(count for _, count in requests)):
        raise RuntimeError(f"asked for {asked} tokens, and OpenVINO generated {generated}")
    return generated / (time.perf_counter() - start)


def main(model: str, precision: str, seed: str, *names: str) -> None:
    folder = converted(model, f"openvino-{precision}", lambda target: export(model, precision, target))
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size, scheduler.enable_prefix_caching = 1, True
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU")
    tokens_per_s(pipeline, [WARM_UP], 1)
    rates = [tokens_per_s(pipeline, make_requests(name, int(seed)), WORKLOADS[name].clients) for name in names]
    print(json.dumps(rates))


if __name__ == "__main__":
    main(*sys.argv[1:])
