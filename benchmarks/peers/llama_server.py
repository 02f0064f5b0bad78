"""The server of llama.cpp, or of a fork such as ik_llama.cpp, over HTTP and with the best flags that are known."""

import asyncio
import contextlib
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from benchmarks.load import measure
from benchmarks.peers import converted
from benchmarks.peers.gguf_file import write_gguf
from benchmarks.workloads import WORKLOADS, Workload, checkpoint
from rollserve.host import usable_cpus


def gguf_of(model: str, precision: str, program: Path) -> Path:
    """Quantizes with the peer's own llama-quantize, which keeps the output layer wider than the rest."""
    floats = converted(model, "F16.gguf", lambda target: write_gguf(checkpoint(model), target))
    if precision == "F16":
        return floats

    def quantize(target: Path) -> None:
        subprocess.run(
            [program.with_name("llama-quantize"), floats, target, precision], capture_output=True, check=True
        )

    return converted(model, f"{precision}.gguf", quantize)


def rates(program: Path, model: str, precision: str, workloads: list[str], seed: int) -> list[float]:
    cache = "q8_0" if precision.startswith("Q") else precision.lower()
    flags = ["-m", gguf_of(model, precision, program), "-t", usable_cpus(), "-ctk", cache, "-ctv", cache]
    if "--run-time-repack" in subprocess.run([program, "--help"], capture_output=True, text=True).stdout:
        flags.append("--run-time-repack")  # llama.cpp itself repacks without being asked.
    results = []
    for name in workloads:
        with serving([program, *flags, *_slots(WORKLOADS[name])]) as port:
            results.append(asyncio.run(measure(port, name, seed, keep_alive=False)).tokens_per_s)
    return results


def _slots(load: Workload) -> list[object]:
    """Slots do not share a prefix, so one slot serves a shared prefix about three times as fast as many."""
    count = 1 if load.shared_tokens else load.clients
    return ["-np", count, "-c", count * (load.shared_tokens + load.prompt_tokens[1] + load.new_tokens[1]) * 5 // 4]


@contextlib.contextmanager
def serving(command: list[object]) -> Iterator[int]:
    with socket.socket() as probe:  # The server cannot say which port the system gave it.
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with (
        tempfile.TemporaryDirectory() as folder,
        Path(folder, "output").open("w") as log,
        subprocess.Popen(words, cwd=folder, stdout=log, stderr=log) as server,
    ):
        try:
            while not _is_ready(port):
                if server.poll() is not None:
                    raise RuntimeError(f"{' '.join(words)} exited:\n{Path(log.name).read_text()[-2000:]}")
                time.sleep(0.005)
            yield port
        finally:
            server.terminate()


def _is_ready(port: int) -> bool:
    with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
        return True
    return False
