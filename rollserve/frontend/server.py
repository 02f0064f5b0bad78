"""Loads the models, opens the port, serves, and drains on a signal."""

import asyncio
import contextlib
import dataclasses
import gc
import logging
import os
import resource
import shlex
import signal
import sys
from collections.abc import Awaitable, Callable

import uvloop

from rollserve import __version__, logs, reaper
from rollserve.config.deployment import Deployment, Flags, load_deployment
from rollserve.config.kinds import Address
from rollserve.config.server import ServerSettings
from rollserve.errors import StartupError
from rollserve.frontend.fleet.registry import Model, Registry, log_settings
from rollserve.host import Host

logger = logging.getLogger(__name__)

Drain = Callable[[asyncio.Event, float], Awaitable[None]]

DRAIN_S = 25.0  # SageMaker and Kubernetes send SIGKILL after 30
_YOUNG_OBJECTS = 20_000  # This exceeds what requests in flight hold, so most objects die before a collection.
_SWITCH_INTERVAL_S = 0.0005  # While a thread writes a large reply, each of the event loop's callbacks waits this long.
_FAILURE_LINGER_S = 1.5  # lets a health check read why loading failed before the port closes


def run_server(flags: Flags, host: Host) -> int:
    """Returns the process's exit code."""
    logs.install(logs.TextFormatter())
    try:
        return uvloop.run(_serve(load_deployment(flags, os.environ, has_gpus=bool(host.gpus)), host))
    except StartupError as error:
        logger.error("%s", error)
        return 1


async def _serve(deployment: Deployment, host: Host) -> int:
    logs.install(logs.JsonFormatter() if deployment.server.log_format == "json" else logs.TextFormatter())
    logger.info("rollserve %s: %d CPUs, %d GPUs", __version__, host.num_cpus, len(host.gpus))
    log_settings("server", deployment.server, deployment.server.warnings)
    if deployment.server.download_dir:  # Workers read this too, from another working folder.
        os.environ["SERVING_DOWNLOAD_DIR"] = os.path.abspath(deployment.server.download_dir)  # noqa: ASYNC240, PTH100
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    _allow_many_files()
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    registry = Registry(deployment, host)
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(reaper.guarded())
        port = await stack.enter_async_context(contextlib.AsyncExitStack())  # It closes after the workers have gone.
        stack.push_async_callback(registry.close)
        models = [registry.add(spec, is_from_startup=True) for spec in deployment.specs]
        address, drain = await _listen(registry, deployment.server, port)
        gc.freeze()  # Imported objects never die, so collections can skip them.
        gc.set_threshold(_YOUNG_OBJECTS)
        announcing = asyncio.create_task(_announce(models, address, has_key=bool(deployment.server.api_key)))
        stack.callback(announcing.cancel)
        if await _serve_until(stop, models):
            stop.clear()
            await drain(stop, DRAIN_S)
            logger.info("stopping")
            return 0
        await asyncio.sleep(_FAILURE_LINGER_S)
        return 1


def _allow_many_files() -> None:
    """The usual soft limit of 1,024 descriptors would be reached before the queue is full. Workers inherit this one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))


async def _listen(
    registry: Registry, settings: ServerSettings, stack: contextlib.AsyncExitStack
) -> tuple[Address, Drain]:
    """The HTTP modules are imported in a thread, so that the workers start meanwhile."""

    def prepare() -> tuple[contextlib.AbstractAsyncContextManager[Address], Drain]:
        from rollserve.frontend.http.listener import listening
        from rollserve.frontend.http.routes import Routes

        routes = Routes(registry, settings)
        return listening(routes.application(), settings), routes.admission.drain

    listener, drain = await asyncio.to_thread(prepare)
    return await stack.enter_async_context(listener), drain


async def _announce(models: list[Model], address: Address, *, has_key: bool) -> None:
    for model in models:
        await model.pool.has_served.wait()
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address.host, address.host)
    url = str(dataclasses.replace(address, host="localhost" if address.path else host, path=None))
    path, options = "/ping", []
    if name := next((model.spec.name for model in models if model.pool.known_abilities.generates), None):
        path = "/invocations" if len(models) == 1 else f"/predictions/{name}"
        options = ["-H", "Content-Type: application/json", "-d", '{"inputs": "The capital of France is"}']
    options += ["--unix-socket", address.path] if address.path else []
    options += ["--insecure"] if address.is_secure else []  # the certificate names the public host, not this address
    key = ' -H "Authorization: Bearer $SERVING_API_KEY"' if has_key else ""
    console = "" if address.path else f" (console: {url}/console)"
    logger.info("ready on %s%s. Try: %s%s", address, console, shlex.join(["curl", url + path, *options]), key)


async def _serve_until(stop: asyncio.Event, models: list[Model]) -> bool:
    """Returns False if a model failed to load, which the registry has logged."""
    stopping = asyncio.create_task(stop.wait())
    try:
        running = {model.task for model in models}
        while not stop.is_set():
            await asyncio.wait([stopping, *running], return_when=asyncio.FIRST_COMPLETED)
            if any(task.done() and not task.cancelled() and task.result() for task in running):
                return False
            running = {task for task in running if not task.done()}
        return True
    finally:
        stopping.cancel()
