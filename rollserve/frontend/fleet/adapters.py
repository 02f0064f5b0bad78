"""A model's registered adapters. Every worker that serves has been told of all of them."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import msgspec

from rollserve.config.adapters import Adapter
from rollserve.errors import AdapterNotFoundError, ConflictError, RequestError, StartupError, UnavailableError
from rollserve.frontend.fleet.stats import ModelStats
from rollserve.frontend.fleet.worker import Worker
from rollserve.protocol import ChangeAdapter

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class AdapterTable:
    """The adapters at one moment. A request holds on to its table, and so keeps their copied files in place."""

    adapters: Mapping[str, Adapter] = field(default_factory=dict)
    copies: Mapping[str, object] = field(default_factory=dict)
    has_code: bool = False

    def changed(self, name: str, adapter: Adapter | None, copy: object) -> "AdapterTable":
        adapters, copies = {**self.adapters}, {**self.copies, name: copy}
        if adapter:
            adapters[name] = adapter
        else:
            del adapters[name], copies[name]
        return AdapterTable(adapters, copies, any(each.has_code for each in adapters.values()))


class Adapters:
    """Changes are made one at a time, in all workers or in none. Each returns the message of a handler's hook."""

    def __init__(self, ready_workers: Callable[[], list[Worker]], stats: ModelStats) -> None:
        self.table = AdapterTable()
        self._ready_workers, self._stats = ready_workers, stats
        self._ids = itertools.count(1)
        self._turn = asyncio.Lock()

    def get(self, name: str, alias: str | None = None) -> Adapter:
        if adapter := self.table.adapters.get(name):
            return adapter
        raise AdapterNotFoundError(f"The adapter {(alias or name)[:256]} was not found.")

    def require_new(self, name: str, alias: str | None) -> None:
        if name in self.table.adapters:
            raise ConflictError(f"Adapter {alias or name} already exists. Unregister it first, or choose another name.")

    async def register(self, adapter: Adapter, copy: object, alias: str | None, *, may_replace: bool = False) -> str:
        """`copy` is whatever keeps the adapter's folder in place."""
        async with self._turn:
            if not may_replace:
                self.require_new(adapter.name, alias)
            elif old := self.table.adapters.get(adapter.name):
                adapter = msgspec.structs.replace(adapter, pin=old.pin)
            adapter = msgspec.structs.replace(adapter, id=next(self._ids))
            message = await self._apply(ChangeAdapter("register", adapter, alias))
            self._record(adapter.name, adapter, copy)
            return message

    async def update(self, name: str, edit: Callable[[Adapter], Adapter], alias: str | None) -> str:
        async with self._turn:
            adapter = edit(self.get(name, alias))
            message = await self._apply(ChangeAdapter("update", adapter, alias))
            self._record(name, adapter, self.table.copies[name])
            return message

    async def unregister(self, name: str, alias: str | None) -> str:
        async with self._turn:
            message = await self._apply(ChangeAdapter("unregister", self.get(name, alias), alias))
            self._record(name, None, None)
            return message

    async def introduce(self, worker: Worker) -> None:
        """Runs before a worker serves. A model's first worker brings the adapters that it found at start-up."""
        async with self._turn:
            for adapter in self.table.adapters.values():
                try:
                    await worker.change_adapter(ChangeAdapter("restore", adapter))
                except RequestError as error:
                    logger.error("%s: cannot load the adapter %s. %s", worker.name, adapter.name, error)
            for found in worker.abilities.adapters:
                worker.progress.note(f"registering the adapter {found.name}")
                adapter = msgspec.structs.replace(found, id=next(self._ids))
                try:
                    await worker.change_adapter(ChangeAdapter("register", adapter))
                except RequestError as error:
                    raise StartupError(adapter.refusal(error)) from error
                self._record(adapter.name, adapter, None)

    async def _apply(self, change: ChangeAdapter) -> str:
        workers, is_removal = self._ready_workers(), change.action == "unregister"
        if not (workers or is_removal):
            raise UnavailableError("No worker is ready to load the adapter. Try again shortly.")
        outcomes = await asyncio.gather(*(worker.change_adapter(change) for worker in workers), return_exceptions=True)
        errors = (each for each in outcomes if isinstance(each, BaseException))
        if error := next((each for each in errors if not (is_removal and isinstance(each, UnavailableError))), None):
            old = self.table.adapters.get(change.adapter.name)
            undo = ChangeAdapter("restore", old) if old else ChangeAdapter("unregister", change.adapter)
            changed = (worker for worker, outcome in zip(workers, outcomes, strict=True) if isinstance(outcome, str))
            await asyncio.gather(*(worker.change_adapter(undo) for worker in changed), return_exceptions=True)
            raise error
        return next((outcome for outcome in outcomes if isinstance(outcome, str)), "")

    def _record(self, name: str, adapter: Adapter | None, copy: object) -> None:
        self.table = self.table.changed(name, adapter, copy)
        if adapter:
            self._stats.add_adapter(name)
        else:
            self._stats.by_adapter.pop(name, None)
