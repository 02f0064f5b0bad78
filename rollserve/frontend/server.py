"""The server's life: open the port, load the models, serve, drain."""

import asyncio
import dataclasses
import logging
import os
import signal
import time

from aiohttp import web

from rollserve import __version__
from rollserve.config.deployment import Deployment
from rollserve.config.kinds import Address
from rollserve.config.schema import Settings
from rollserve.errors import StartupError
from rollserve.frontend.placement import place
from rollserve.frontend.pool import Pool
from rollserve.frontend.registry import Registry
from rollserve.frontend.routes import Routes
from rollserve.host import Host

logger = logging.getLogger(__name__)

_DRAIN_S = 25.0  # SageMaker and Kubernetes send SIGKILL after 30
_FAILURE_LINGER_S = 1.5  # lets a health check read why loading failed before the port closes
_BACKLOG = 2048


async def serve(deployment: Deployment, host: Host) -> int:
    """Returns the process's exit code."""
    logger.info("rollserve %s: %d CPUs, %d GPUs", __version__, host.num_cpus, len(host.gpus))
    _log_settings("server", deployment.server)
    for model in deployment.models:
        _log_settings(f"model {model.label}" + (f" in {model.folder}" if model.folder else ""), model.settings)
    placements = place(deployment.models, host, os.environ)
    pools = [Pool(model, workers) for model, workers in zip(deployment.models, placements, strict=True)]
    routes = Routes(Registry(pools), deployment.server)

    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    runner = web.AppRunner(routes.application(), handler_cancellation=True, access_log=None, shutdown_timeout=1)
    await runner.setup()
    exit_code = 0
    try:
        address = await _listen(runner, deployment.server.inference_address)
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in (*(pool.run() for pool in pools), _announce(pools, address))]
            await stop.wait()
            await _drain(routes, stop)
            for task in tasks:
                task.cancel()
    except* StartupError as failures:
        logger.error("%s", failures.exceptions[0])
        exit_code = 1
        if runner.addresses:
            await asyncio.sleep(_FAILURE_LINGER_S)
    finally:
        await runner.cleanup()
    return exit_code


def _log_settings(title: str, settings: Settings) -> None:
    logger.info("%s:%s", title, "" if settings.given else " default settings")
    for entry in settings.given.values():
        logger.info("  %s  (%s)", entry.shown, entry.source)
    for note in settings.notes:
        logger.warning("%s", note)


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


async def _announce(pools: list[Pool], address: Address) -> None:
    for pool in pools:
        await pool.has_served.wait()
    logger.info("ready on %s", address)


async def _drain(routes: Routes, stop: asyncio.Event) -> None:
    routes.is_draining = True
    stop.clear()
    if routes.num_active:
        logger.info("finishing %d requests; signal again to stop at once", routes.num_active)
    deadline = time.monotonic() + _DRAIN_S
    while routes.num_active and not stop.is_set() and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    logger.info("stopping")
