"""Starts a server on a loopback port for the length of a measurement."""

import contextlib
import os
import re
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping


@contextlib.contextmanager
def rollserve(model: str, environ: Mapping[str, str] = {}) -> Iterator[int]:
    """Gives the port, once the model is ready."""
    command = [sys.executable, "-m", "rollserve", "serve", model, "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(command, env={**os.environ, **environ}, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            while not (ready := re.search(r"ready on http://127\.0\.0\.1:(\d+)", log)):
                if not (line := server.stderr.readline()):
                    raise RuntimeError(f"the server did not start:\n{log}")
                log += line
            threading.Thread(target=server.stderr.read, daemon=True).start()
            yield int(ready[1])
        finally:
            server.terminate()
            server.wait()
