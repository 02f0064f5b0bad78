"""OpenVINO GenAI's continuous batching, with its prefix cache on."""

import subprocess
import sys
from collections import deque
from pathlib import Path

import openvino_genai as genai

from benchmarks.peers import Run
from benchmarks.workloads import Request


def load(checkpoint: Path, precision: str, cache: Path) -> Run:
    if not cache.exists():
        partial = cache.with_suffix(".partial")
        export = [Path(sys.executable).with_name("optimum-cli"), "export", "openvino", "-m", checkpoint, partial]
        export += ["--task", "text-generation-with-past", "--weight-format", precision]
        subprocess.run(export, stdout=sys.stderr, check=True)
        partial.rename(cache)
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size, scheduler.enable_prefix_caching = 1, True
    pipeline = genai.ContinuousBatchingPipeline(cache, scheduler, "CPU")

    def run(requests: list[Request], clients: int) -> None:
        waiting, running, missing = deque(enumerate(requests)), [], sum(count for _, count in requests)
        while waiting or running:
            while waiting and len(running) < clients:
                number, (prompt, count) = waiting.popleft()
                config = genai.GenerationConfig(max_new_tokens=count, ignore_eos=True, apply_chat_template=False)
                running.append(pipeline.add_request(number, prompt, config))
            pipeline.step()
            for handle in running:
                while handle.can_read():
                    missing -= sum(len(output.generated_ids) for output in handle.read().values())
            running = [handle for handle in running if handle.get_status() == genai.GenerationStatus.RUNNING]
        if missing:
            raise RuntimeError(f"OpenVINO generated {missing} tokens too few")

    return run
