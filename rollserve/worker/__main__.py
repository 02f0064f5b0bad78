"""`python -m rollserve.worker FD`: serves the front-end at the other end of that socket."""

import gc
import logging
import os
import socket
import sys
from collections import deque
from typing import NoReturn

import msgspec

from rollserve import logs
from rollserve.config.secrets import hide_secrets_in
from rollserve.engine.interface import WeightsFile
from rollserve.errors import StartupError
from rollserve.handlers.backend import LoadContext, is_out_of_memory
from rollserve.handlers.staging import Staging
from rollserve.protocol import LoadFailed, Progress
from rollserve.worker.channel import Channel
from rollserve.worker.loop import Loop
from rollserve.worker.plan import make_plan

logger = logging.getLogger("rollserve.worker")

_MAX_WARNINGS, _MAX_WARNING_CHARACTERS = 30, 1000  # for the console


def main() -> int:
    logs.install(logs.WorkerFormatter())
    logging.getLogger().setLevel(logging.INFO)  # Handlers expect their own INFO records to be shown.
    for chatty in ("httpx", "httpx2", "botocore"):
        logging.getLogger(chatty).setLevel(logging.WARNING)
    channel = Channel(socket.socket(fileno=int(sys.argv.pop(1))))
    load = channel.wait_for_load()
    if load.weights_file is not None:
        os.set_inheritable(load.weights_file, False)  # A child would keep the weights in memory.
    gc.disable()  # Collections would take a quarter of the time that importing torch and transformers takes.
    warnings: deque[str] = deque(maxlen=_MAX_WARNINGS)
    context = LoadContext(
        load.model,
        load.placement,
        lambda text: channel.send(Progress(text)),
        finds_adapters=load.finds_adapters,
        shared_weights=WeightsFile(load.weights_file),
    )
    try:
        with logs.copying_warnings(lambda text: warnings.append(text[:_MAX_WARNING_CHARACTERS])):
            plan = make_plan(context, Staging())
            gc.freeze()  # The loop collects these objects once, when it starts.
            gc.enable()
            service = plan.load()
            channel.send(Progress("warming up"))
            loop = Loop(service, channel.send, context.health_checks, plan.adapter_changes(service))
    except StartupError as error:
        channel.send(LoadFailed(hide_secrets_in(str(error)), is_out_of_memory(error)))
        return 1
    except Exception as error:
        logger.exception("loading failed")
        message = f"{type(error).__name__}: {hide_secrets_in(str(error))} (the log has the traceback)"
        channel.send(LoadFailed(message.encode(errors="replace").decode(), is_out_of_memory(error)))
        return 1
    channel.deliver_to(loop.receive)
    channel.send(msgspec.structs.replace(service.ready, adapters=plan.adapters, warnings=list(warnings)))
    loop.run()
    service.close()
    return 0


def _exit_at_once(error: BaseException) -> NoReturn:
    """Python would wait for the threads that a handler has started, and the worker would look alive meanwhile."""
    status = error.code if isinstance(error, SystemExit) else error
    if isinstance(status, BaseException):
        logger.critical("the worker failed", exc_info=error)
    elif not isinstance(status, int | None):
        logger.critical("%s", status)
    os._exit(status or 0 if isinstance(status, int | None) else 1)


if __name__ == "__main__":
    try:
        code = main()
    except BaseException as error:
        _exit_at_once(error)
    sys.exit(code)
