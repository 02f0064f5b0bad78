"""A replica's server process. It exits when its standard input closes, as it does if the replica dies."""

import os
import shutil
import signal
import sys
import threading
import time
from dataclasses import dataclass

import msgspec

from rollserve.config.deployment import Flags
from rollserve.frontend.server import run_server
from rollserve.host import Host

_EXIT_GRACE_S = 10.0


@dataclass(frozen=True)
class ReplicaConfig:
    """The replica sends this as one line of standard input."""

    flags: Flags
    host: Host  # the replica's share of the node
    socket_folder: str


def main() -> int:
    config = msgspec.json.decode(sys.stdin.buffer.readline(), type=ReplicaConfig)
    threading.Thread(target=_end_with_input, args=(config.socket_folder,), daemon=True).start()
    return run_server(config.flags, config.host)


def _end_with_input(socket_folder: str) -> None:
    os.read(sys.stdin.fileno(), 1)  # Reading sys.stdin would hold a lock that the interpreter needs to exit.
    shutil.rmtree(socket_folder, ignore_errors=True)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_EXIT_GRACE_S)
    os._exit(1)  # workers end when their sockets close


if __name__ == "__main__":
    sys.exit(main())
