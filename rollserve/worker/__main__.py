"""`python -m rollserve.worker FD`: serves the front-end at the other end of that socket."""

import logging
import socket
import sys

from rollserve.errors import StartupError
from rollserve.handlers.backend import LoadContext
from rollserve.protocol import LoadFailed, Progress, Ready
from rollserve.worker.channel import Channel
from rollserve.worker.entrypoints import load_backend
from rollserve.worker.loop import GenerationLoop

logger = logging.getLogger("rollserve.worker")


def main() -> int:
    logging.basicConfig(format="%(levelname)s %(message)s")  # the front-end adds the time and the worker's name
    logging.getLogger("rollserve").setLevel(logging.INFO)
    channel = Channel(socket.socket(fileno=int(sys.argv[1])))
    load = channel.wait_for_load()
    try:
        backend = load_backend(LoadContext(load.model, load.placement, lambda text: channel.send(Progress(text))))
        loop = GenerationLoop(backend, channel.send)
        channel.send(Progress("warming up"))
        loop.warm_up()
    except StartupError as error:
        channel.send(LoadFailed(str(error)))
        return 1
    except Exception as error:
        logger.exception("loading failed")
        channel.send(LoadFailed(f"{type(error).__name__}: {error} (the log above has the traceback)"))
        return 1
    channel.deliver_to(loop.receive)
    channel.send(Ready())
    try:
        loop.run()
    finally:
        backend.engine.close()
    return 0


if __name__ == "__main__":
    sys.exit(main())
