"""Kills every process that a worker started, even one that left its process group, as MPI's ranks do.

A worker's descendants inherit a tag from its environment, and the front-end kills them when the worker ends. In case
the front-end is killed first, a shell waits for its standard input to close and runs `python -m rollserve.reaper TAG`.
"""

import contextlib
import functools
import os
import secrets
import signal
import subprocess
import sys
from collections.abc import Iterator

import psutil

VARIABLE = "ROLLSERVE_WORKER"

_EXIT_GRACE_S = 3  # a worker that is not hung exits by itself once its socket closes


def new_tag() -> str:
    return f"{_tag_prefix()}{secrets.token_hex(8)}"


def end(tag: str, grace_s: float = 0) -> None:
    """Kills every process whose tag starts with `tag`."""
    if grace_s:
        psutil.wait_procs(list(_tagged(tag)), grace_s)
    for process in _tagged(tag):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            # A worker leads its own session, so the group holds only its descendants, tagged or not.
            if os.getpgid(process.pid) != os.getpgid(0):
                os.killpg(os.getpgid(process.pid), signal.SIGKILL)


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """If this process dies within the block, every process that it tagged is killed."""
    reap = [sys.executable, "-P", "-m", "rollserve.reaper", _tag_prefix()]
    command = ["/bin/sh", "-c", 'read -r _; exec "$@"', "reaper", *reap]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as shell:
        try:
            yield
        finally:
            shell.kill()


@functools.cache
def _tag_prefix() -> str:
    return f"{secrets.token_hex(8)}-"


def _tagged(tag: str) -> Iterator[psutil.Process]:
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            if (process := psutil.Process(pid)).environ().get(VARIABLE, "").startswith(tag):
                yield process


if __name__ == "__main__":
    end(sys.argv[1], _EXIT_GRACE_S)
