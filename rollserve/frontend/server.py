"""The server's life: open the port, load the models, serve, drain."""

import asyncio
import contextlib
import dataclasses
import gc
import logging
import os
import signal
import time

from aiohttp import web

from rollserve import __version__
from rollserve.config.deployment import Deployment
from rollserve.config.kinds import Address
from rollserve.errors import StartupError
from rollserve.frontend.registry import Model, Registry, log_settings
from rollserve.frontend.routes import Gate, Routes
from rollserve.host import Host

logger = logging.getLogger(__name__)

_DRAIN_S = 25.0  # SageMaker and Kubernetes send SIGKILL after 30
_FAILURE_LINGER_S = 1.5  # lets a health check read why loading failed before the port closes
_BACKLOG = 2048


async def serve(deployment: Deployment, host: Host) -> int:
    """Returns the process's exit code."""
    logger.info("rollserve %s: %d CPUs, %d GPUs", __version__, host.num_cpus, len(host.gpus))
    log_settings("server", deployment.server)
    if deployment.server.download_dir:  # for this process and for the workers, which change their folder
        os.environ["SERVING_DOWNLOAD_DIR"] = os.path.abspath(deployment.server.download_dir)  # noqa: ASYNC240, PTH100
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    registry = Registry(deployment, host)
    routes = Routes(registry, deployment.server)
    runner = web.AppRunner(routes.application(), handler_cancellation=True, access_log=None, shutdown_timeout=1)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(runner.cleanup)
        stack.push_async_callback(registry.close)
        models = [registry.add(spec, is_from_startup=True) for spec in deployment.specs]
        await runner.setup()
        gc.freeze()  # what has been imported stays, and need not be walked between requests
        address = await _listen(runner, deployment.server.inference_address)
        if await _serve_until(stop, models, address):
            await _drain(routes.gate, stop)
            return 0
        await asyncio.sleep(_FAILURE_LINGER_S)
        return 1


async def _serve_until(stop: asyncio.Event, models: list[Model], address: Address) -> bool:
    """False if one of the models failed to load, which the registry has logged."""

    async def announce() -> None:
        for model in models:
            await model.pool.has_served.wait()
        logger.info("ready on %s", address)

    announcing, stopping = asyncio.create_task(announce()), asyncio.create_task(stop.wait())
    try:
        running = {model.task for model in models}
        while not stop.is_set():
            await asyncio.wait([stopping, *running], return_when=asyncio.FIRST_COMPLETED)
            if any(task.done() and not task.cancelled() and task.result() for task in running):
                return False
            running = {task for task in running if not task.done()}
        return True
    finally:
        announcing.cancel()
        stopping.cancel()


async def _listen(runner: web.AppRunner, address: Address) -> Address:
    try:
        if address.path:
            await web.UnixSite(runner, address.path, backlog=_BACKLOG).start()
        else:
            await web.TCPSite(runner, address.host, address.port, backlog=_BACKLOG).start()
            address = dataclasses.replace(address, port=runner.addresses[0][1])
    except (OSError, UnicodeError) as error:
        raise StartupError(f"Cannot listen on {address}: {error}. Choose another with --host and --port.") from error
    logger.info("listening on %s", address)
    return address


async def _drain(gate: Gate, stop: asyncio.Event) -> None:
    gate.is_closed = True
    stop.clear()
    if gate.num_inside:
        logger.info("finishing %d requests; signal again to stop at once", gate.num_inside)
    deadline = time.monotonic() + _DRAIN_S
    while gate.num_inside and not stop.is_set() and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    logger.info("stopping")
