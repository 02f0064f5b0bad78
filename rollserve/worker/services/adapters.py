"""The adapters that a worker knows, and which of them are in memory."""

from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from rollserve.config.adapters import Adapter
from rollserve.engine.interface import AdapterLoader, LoadedAdapter
from rollserve.errors import InsufficientMemoryError
from rollserve.protocol import ChangeAdapter
from rollserve.worker.loop import Commit


@dataclass
class _Resident:
    name: str
    loaded: LoadedAdapter
    num_users: int = 0


class AdapterCache:
    """An adapter stays in memory while it is pinned or a request uses it. Of the others, the least recently used leave.

    Weights are read on other threads, so that steps go on. Only prepare() is called outside the engine's thread.
    """

    def __init__(self, loader: AdapterLoader) -> None:
        self.registered: dict[str, Adapter] = {}
        self._loader, self._limits = loader, loader.limits
        self._resident: OrderedDict[int, _Resident] = OrderedDict()  # by id, least recently used first
        self._num_bytes = 0
        self._waiting: dict[int, Adapter] = {}  # by request, in order of arrival
        self._using: dict[int, _Resident] = {}  # by request
        self._reader = ThreadPoolExecutor(1, "adapters")
        self._reading: tuple[int, Future[LoadedAdapter]] | None = None  # the one that requests wait for

    def prepare(self, change: ChangeAdapter) -> Commit:
        adapter, action = change.adapter, change.action
        if action == "unregister":
            return partial(self._replace, adapter.name, None)
        others_pinned = sum(other.pin and other.name != adapter.name for other in self.registered.values())
        if action != "restore" and others_pinned >= self._limits.max_resident:
            raise InsufficientMemoryError(
                f"All {others_pinned} slots hold pinned adapters. Raise option.max_cpu_loras, or unregister one."
            )
        loaded = None
        if (adapter.pin or (adapter.preload and action != "restore")) and adapter.id not in self._resident:
            loaded = self._loader.load(adapter)
        elif action == "register":
            self._loader.check(adapter)
        return partial(self._register, adapter, loaded)

    def enqueue(self, rid: int, adapter: Adapter) -> None:
        self._waiting[rid] = adapter

    def admit(self) -> list[tuple[int, LoadedAdapter | BaseException]]:
        """Returns the waiting requests that can start or have failed. One that lacks room holds up those behind it."""
        outcomes: list[tuple[int, LoadedAdapter | BaseException]] = []
        if self._reading and all(adapter.id != self._reading[0] for adapter in self._waiting.values()):
            self._reading[1].cancel()
            self._reading = None
        for rid, adapter in list(self._waiting.items()):
            in_batch = {resident.loaded.id for resident in self._using.values()}
            if adapter.id not in in_batch and len(in_batch) >= self._limits.max_in_batch:
                break
            if adapter.id not in self._resident:
                if not (future := self._read(adapter)):
                    continue
                try:
                    if not self._bring_in(adapter.name, future.result()):
                        break
                except Exception as error:
                    outcomes.append((rid, error))
                self._reading = None
            del self._waiting[rid]
            if resident := self._resident.get(adapter.id):
                resident.num_users += 1
                self._using[rid] = resident
                outcomes.append((rid, resident.loaded))
        return outcomes

    def release(self, rid: int) -> None:
        self._waiting.pop(rid, None)
        if resident := self._using.pop(rid, None):
            resident.num_users -= 1
            self._resident.move_to_end(resident.loaded.id)
            self._drop_if_outdated(resident)

    def close(self) -> None:
        self._reader.shutdown(wait=False, cancel_futures=True)

    def _read(self, adapter: Adapter) -> Future[LoadedAdapter] | None:
        """Returns None until the adapter has been read. Only one is read at a time, which bounds the memory."""
        self._reading = self._reading or (adapter.id, self._reader.submit(self._loader.load, adapter))
        adapter_id, future = self._reading
        return future if adapter_id == adapter.id and future.done() else None

    def _register(self, adapter: Adapter, loaded: LoadedAdapter | None) -> None:
        """If running requests leave no room now, the adapter is read again at its first use."""
        if loaded and loaded.id not in self._resident:
            self._require_room(loaded, apart_from=adapter.name)
            if self._make_room(loaded):
                self._install(adapter.name, loaded)
        self._replace(adapter.name, adapter)

    def _replace(self, name: str, adapter: Adapter | None) -> None:
        old = self.registered.pop(name, None)
        if adapter:
            self.registered[name] = adapter
        if old and (resident := self._resident.get(old.id)):
            self._drop_if_outdated(resident)

    def _bring_in(self, name: str, loaded: LoadedAdapter) -> bool:
        """Returns False if it must wait for running requests to end."""
        self._require_room(loaded)
        if has_room := self._make_room(loaded):
            self._install(name, loaded)
        return has_room

    def _require_room(self, loaded: LoadedAdapter, apart_from: str | None = None) -> None:
        pinned = [each for each in self._resident.values() if self._is_pinned(each) and each.name != apart_from]
        if len(pinned) >= self._limits.max_resident:
            raise InsufficientMemoryError("Every slot holds a pinned adapter. Raise option.max_cpu_loras.")
        if (free := self._limits.max_bytes - sum(each.loaded.num_bytes for each in pinned)) < loaded.num_bytes:
            raise InsufficientMemoryError(
                f"It needs {loaded.num_bytes / 2**20:.1f} MB, and {max(0, free) / 2**20:.1f} MB are free for adapters "
                "that are not pinned. Raise option.lora_cache_mb."
            )

    def _make_room(self, loaded: LoadedAdapter) -> bool:
        """Evicts nothing unless that makes enough room."""
        leaving, count, size = [], len(self._resident) + 1, self._num_bytes + loaded.num_bytes
        idle = (each for each in self._resident.values() if not (each.num_users or self._is_pinned(each)))
        while count > self._limits.max_resident or size > self._limits.max_bytes:
            if not (resident := next(idle, None)):
                return False
            leaving.append(resident)
            count, size = count - 1, size - resident.loaded.num_bytes
        for resident in leaving:
            self._remove(resident)
        return True

    def _install(self, name: str, loaded: LoadedAdapter) -> None:
        self._loader.install(loaded)
        self._resident[loaded.id] = _Resident(name, loaded)
        self._num_bytes += loaded.num_bytes

    def _remove(self, resident: _Resident) -> None:
        del self._resident[resident.loaded.id]
        self._num_bytes -= resident.loaded.num_bytes
        self._loader.remove(resident.loaded)

    def _current(self, resident: _Resident) -> Adapter | None:
        adapter = self.registered.get(resident.name)
        return adapter if adapter and adapter.id == resident.loaded.id else None

    def _is_pinned(self, resident: _Resident) -> bool:
        return bool((adapter := self._current(resident)) and adapter.pin)

    def _drop_if_outdated(self, resident: _Resident) -> None:
        if not (resident.num_users or self._current(resident)):
            self._remove(resident)
