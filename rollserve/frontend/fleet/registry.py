"""The loaded models: adding and removing them, and which of them a request means."""

import asyncio
import contextlib
import dataclasses
import itertools
import logging
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

from rollserve import logs
from rollserve.config.deployment import Deployment
from rollserve.config.entries import printable
from rollserve.config.model import ModelConfig
from rollserve.config.schema import Settings
from rollserve.config.secrets import hide_secrets_in, shown_location
from rollserve.config.specs import ModelSpec
from rollserve.errors import BadRequestError, ConflictError, ModelNotFoundError, StartupError, UnavailableError
from rollserve.frontend.fleet.placement import Devices, Placer
from rollserve.frontend.fleet.pool import Pool
from rollserve.host import Host
from rollserve.protocol import Placement
from rollserve.sources.fetch import fetch_folder

logger = logging.getLogger(__name__)

T = TypeVar("T")

_UNLOAD_GRACE_S = 25.0
_MAX_FAILURES = 5


@dataclass(eq=False)
class Model:
    spec: ModelSpec
    pool: Pool
    is_from_startup: bool
    task: asyncio.Task[StartupError | None] = dataclasses.field(init=False)  # its result is why loading failed

    @property
    def location(self) -> str:
        return shown_location(self.spec.remote or str(self.spec.folder or self.pool.model.settings.model_id))

    async def loaded(self) -> None:
        """Waits for the first worker, or raises StartupError."""
        served = asyncio.ensure_future(self.pool.has_served.wait())
        try:
            await asyncio.wait([served, self.task], return_when=asyncio.FIRST_COMPLETED)
        finally:
            served.cancel()
        if not self.pool.has_served.is_set():
            raise (not self.task.cancelled() and self.task.result()) or StartupError("It was unloaded meanwhile.")


@dataclass(frozen=True)
class FailedLoad:
    label: str
    reason: str
    time: float


class Registry:
    def __init__(self, deployment: Deployment, host: Host) -> None:
        self.models: list[Model] = []
        self.failures: dict[str, FailedLoad] = {}  # the latest registrations that were refused, by label
        self._deployment = deployment
        self._placer = Placer(host, os.environ)
        self._turns: dict[str, itertools.count[int]] = defaultdict(itertools.count)
        self._tasks: set[asyncio.Task[StartupError | None]] = set()

    def add(self, spec: ModelSpec, *, is_from_startup: bool = False) -> Model:
        """Starts loading a model. Raises StartupError if its settings are wrong."""
        config = self._deployment.configure(spec)
        if any(model.pool.model.label == config.label for model in self.models):
            raise ConflictError(f"A model {config.label} is loaded already. Unload it first, or choose another name.")
        model = Model(spec, Pool(config, self._place), is_from_startup)
        if not spec.remote:
            self._configure(model.pool, config)
        model.task = asyncio.create_task(self._run(model))
        model.task.add_done_callback(self._tasks.discard)
        self._tasks.add(model.task)
        self.models.append(model)
        self.failures.pop(config.label, None)
        return model

    def note_failure(self, label: str, error: StartupError) -> None:
        self.failures.pop(label := printable(label[:200]), None)
        self.failures[label] = FailedLoad(label, logs.one_line(str(error)), time.time())
        if len(self.failures) > _MAX_FAILURES:
            del self.failures[next(iter(self.failures))]

    async def remove(self, model: Model) -> None:
        """Lets running requests finish, for a while, and returns once the workers have exited."""
        if model not in self.models:
            return
        self.models.remove(model)
        self._turns.pop(model.spec.name, None)
        model.pool.fail("it was unloaded")
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_UNLOAD_GRACE_S):
                    while model.pool.is_busy:  # noqa: ASYNC110
                        await asyncio.sleep(0.05)
        finally:
            model.task.cancel()
        await asyncio.wait([model.task])

    async def close(self) -> None:
        for model in self.models:
            model.pool.fail("the server has stopped")
        for task in self._tasks:
            if not task.cancelling():
                task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def select(self, name: str | None, version: str | None = None) -> list[Model]:
        """Returns every version of a model, or only the named version."""
        matches = [m for m in self.models if name in (None, m.spec.name) and version in (None, m.spec.version)]
        if not matches:
            wanted = ":".join(filter(None, [name, version]))
            raise ModelNotFoundError(f"There is no model {wanted[:200]!r}. The loaded models are: {self._labels()}.")
        return matches

    def find(self, name: str | None, version: str | None = None) -> Pool:
        """Without a name, picks the only model. Without a version, rotates among the healthy ones."""
        if name is version is None and len(self.models) == 1:
            return self.models[0].pool
        if name is None and not self.models:
            raise UnavailableError("No model is loaded. Register one with POST /models.")
        if name is None and self._has_several():
            raise BadRequestError(
                f"Several models are loaded: {self._labels()}. Name one with /predictions/NAME, the model_name "
                "query parameter or header, or the `model` field on /v1."
            )
        pools = [model.pool for model in self.select(name, version)]
        if len(pools) == 1:
            return pools[0]
        pools = [pool for pool in pools if pool.health.status == "Healthy"] or pools
        return pools[next(self._turns[pools[0].model.name]) % len(pools)]

    def find_by_any_name(self, name: str | None) -> Pool:
        """Matches a name, name:version, Hub id or adapter. A lone model matches anything, so clients need no change."""
        if any(name == model.spec.name for model in self.models):
            return self.find(name)
        for pool in (model.pool for model in self.models):
            if name and (
                name in (pool.model.label, pool.model.settings.model_id) or name in pool.adapters.table.adapters
            ):
                return pool
        return self.find(name if self._has_several() else None)

    def _has_several(self) -> bool:
        return any(model.spec.name != self.models[0].spec.name for model in self.models)

    def _labels(self) -> str:
        return ", ".join(model.pool.model.label for model in self.models) or "none"

    def _configure(self, pool: Pool, config: ModelConfig) -> None:
        title = f"model {config.label}" + (f" in {config.folder}" if config.folder else "")
        log_settings(title, config.settings, config.warnings)
        with logs.copying_warnings(pool.placement_warnings.append, Placer.__module__):
            pool.configure(config, self._placer.groups(config.settings))

    def _place(self, gpus: Devices) -> Placement:
        """A model that is still being fetched has no devices yet, so it is counted as if it will share these."""
        workers: list[Devices] = []
        for pool in (model.pool for model in self.models):
            workers += [group.devices for group in pool.groups for _ in range(group.max_workers)]
            if not pool.groups and pool.health.status == "PENDING":
                workers += [gpus] * pool.model.settings.most_workers
        return self._placer.place(gpus, workers if gpus in workers else [*workers, gpus])

    async def _run(self, model: Model) -> StartupError | None:
        pool = model.pool
        try:
            if remote := model.spec.remote:
                allowed = None if model.is_from_startup else self._deployment.server.model_url_pattern
                pool.progress.note(f"fetching {model.location}")
                folder = await in_thread(lambda: fetch_folder(remote, pool.progress.note, allowed=allowed))
                config = self._deployment.configure(dataclasses.replace(model.spec, folder=folder, remote=None))
                self._configure(pool, config)
            await pool.run()
        except Exception as error:
            unexpected = StartupError(f"{hide_secrets_in(repr(error))} (the log has the traceback)")
            failure, trace = (error, None) if isinstance(error, StartupError) else (unexpected, error)
            logger.error("%s failed to load: %s", pool.model.label, logs.one_line(str(failure)), exc_info=trace)
            pool.fail(f"failed to load: {failure}")
            return failure
        return None


def log_settings(title: str, settings: Settings, warnings: Iterable[str]) -> None:
    logger.info("%s:%s", printable(title), "" if settings.given else " default settings")
    for entry in settings.given.values():
        logger.info("  %s  (%s)", entry.shown, entry.source)
    for warning in warnings:
        logger.warning("%s", warning)


async def in_thread(function: Callable[[], T]) -> T:
    """Like asyncio.to_thread, but a long download does not keep the process from exiting."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
