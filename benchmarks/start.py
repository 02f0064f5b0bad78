"""The time from launch to the first token, the memory of all processes then, and the pause that a crash causes."""

import argparse
import http.client
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import psutil

from benchmarks import serving
from benchmarks.peers import llama_server
from benchmarks.workloads import DEFAULT_MODEL, checkpoint
from rollserve.host import usable_cpus

Row = tuple[float, ...]


def _stream(port: int, num_tokens: int) -> Iterator[float]:
    """The time at which each event arrives."""
    body = {"prompt": "The capital of France is", "max_tokens": num_tokens, "stream": True, "ignore_eos": True}
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
    with connection.getresponse() as reply:
        for line in reply:
            if reply.status != 200 or b'"error"' in line:
                raise RuntimeError(line.decode())
            if line.startswith(b"data: {"):
                yield time.perf_counter()


def _memory_mb(process: psutil.Process) -> float:
    """A page that several processes share is divided among them."""
    return sum(each.memory_full_info().pss for each in (process, *process.children(recursive=True))) / 1e6


def _workers(server: serving.Server) -> list[psutil.Process]:
    return [each for each in server.process.children() if "rollserve.worker" in each.cmdline()]


def _ours(model: str) -> Row:
    launched = time.perf_counter()
    with serving.rollserve(model) as server:
        seconds = min(_stream(server.port, 1)) - launched
        megabytes, stream = _memory_mb(server.process), _stream(server.port, 40)
        times = [next(stream) for _ in range(10)]
        _workers(server)[0].kill()
        return seconds, megabytes, max(later - earlier for earlier, later in pairwise([*times, *stream]))


def _two_workers(model: str) -> float:
    with serving.rollserve(model, {"SERVING_MIN_WORKERS": "2"}) as server:
        time.sleep(5)
        for _ in range(2):  # A worker that has computed has read all of its weights.
            streams = [_stream(server.port, 20) for _ in _workers(server)]
            list(zip(*streams, strict=False))
        return _memory_mb(server.process)


def _peer(program: Path, model: str) -> Row:
    file, ours = llama_server.gguf_of(model, "F16", program), psutil.Process()
    launched = time.perf_counter()
    with llama_server.serving([program, "-m", file, "-t", usable_cpus(), "-c", 2048]) as port:
        return min(_stream(port, 1)) - launched, _memory_mb(ours.children()[0])


def _importing_torch() -> Row:
    launched = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import torch"], check=True)
    return (time.perf_counter() - launched,)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--llama-server", type=Path, metavar="PATH")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    folder = str(checkpoint(options.model))
    cases = {"rollserve": lambda: _ours(folder), '`python -c "import torch"`': _importing_torch}
    if options.llama_server:
        cases["llama-server, F16"] = lambda: _peer(options.llama_server.resolve(), options.model)
    rounds = [[case() for case in cases.values()] for _ in range(1 + options.rounds)][1:]  # The first fills caches.
    print("| | Seconds | MB | Seconds that a crash pauses a stream |\n|---|---|---|---|")
    for name, rows in zip(cases, zip(*rounds, strict=True), strict=True):
        medians = map(statistics.median, zip(*rows, strict=True))
        cells = [f"{median:.{digits}f}" for median, digits in zip(medians, (2, 0, 2), strict=False)]
        print(f"| {name} | {' | '.join([*cells, '', ''][:3])} |")
    print(f"| rollserve, two workers | | {_two_workers(folder):.0f} | |")


if __name__ == "__main__":
    main()
