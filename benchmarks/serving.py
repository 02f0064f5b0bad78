"""Starts a server on a loopback port for the length of a measurement."""

import contextlib
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class Server:
    port: int
    process: psutil.Process
    start_s: float  # from launch to ready

    @property
    def resident_mb(self) -> float:
        """Of all its processes. Libraries that they share count once for each."""
        return sum(each.memory_info().rss for each in (self.process, *self.process.children(recursive=True))) / 1e6


@contextlib.contextmanager
def rollserve(model: str | None, environ: Mapping[str, str] = {}) -> Iterator[Server]:
    """Gives the server once its models are ready. Without `model`, the variables name them."""
    command = [
        sys.executable,
        "-m",
        "rollserve",
        "serve",
        *([model] if model else []),
        "--host",
        "127.0.0.1",
        "--port",
        "0",
    ]
    launched = time.perf_counter()
    with subprocess.Popen(command, env={**os.environ, **environ}, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            while not (ready := re.search(r"ready on http://127\.0\.0\.1:(\d+)", log)):
                if not (line := server.stderr.readline()):
                    raise RuntimeError(f"the server did not start:\n{log}")
                log += line
            threading.Thread(target=server.stderr.read, daemon=True).start()
            yield Server(int(ready[1]), psutil.Process(server.pid), time.perf_counter() - launched)
        finally:
            server.terminate()
            server.wait()
