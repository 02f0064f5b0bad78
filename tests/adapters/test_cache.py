"""Which adapters a worker keeps in memory, and which requests wait."""

import random

import pytest

from rollserve.config.adapters import Adapter
from rollserve.engine.interface import AdapterLimits, LoadedAdapter
from rollserve.errors import AdapterError, InsufficientMemoryError
from rollserve.protocol import ChangeAdapter
from rollserve.worker.services.adapters import AdapterCache
from tests.support.server import eventually


class Loader:
    """An adapter's name is as long as it has bytes."""

    def __init__(self, **limits):
        self.limits, self.installed, self.loads = AdapterLimits(**limits), {}, []

    def check(self, adapter):
        pass

    def load(self, adapter):
        self.loads.append(adapter.name)
        if adapter.name == "bad":
            raise AdapterError("it is bad")
        return LoadedAdapter(adapter.id, adapter.name, len(adapter.name))

    def install(self, loaded):
        assert loaded.id not in self.installed
        self.installed[loaded.id] = loaded
        assert len(self.installed) <= self.limits.max_resident
        assert sum(each.num_bytes for each in self.installed.values()) <= self.limits.max_bytes

    def remove(self, loaded):
        del self.installed[loaded.id]


class Rig:
    def __init__(self, **limits):
        self.loader = Loader(**limits)
        self.cache, self.started, self._last_id = AdapterCache(self.loader), {}, 0

    @property
    def resident(self):
        return sorted(each.weights for each in self.loader.installed.values())

    def register(self, name, action="register", **options):
        self._last_id += 1
        fields = {"src": "", "source_folder": "", "folder": "", "stamp": "", "has_code": False}
        adapter = Adapter(name=name, id=self._last_id, **fields, **options)
        self.cache.prepare(ChangeAdapter(action, adapter))()
        return adapter

    def admit(self):
        self.started |= dict(self.cache.admit())
        return self.started

    def start(self, rid, name):
        self.cache.enqueue(rid, self.cache.registered[name])
        return eventually(lambda: self.admit().get(rid))


def test_the_least_recently_used_leave_and_come_back():
    rig = Rig(max_resident=2)
    for name in "ab":
        rig.register(name)
    rig.start(1, "a")
    rig.cache.release(1)
    rig.register("c")
    assert rig.resident == ["a", "c"]
    assert rig.start(2, "b").weights == "b"
    assert (rig.resident, rig.loader.loads) == (["b", "c"], ["a", "b", "c", "b"])


def test_only_what_is_wanted_is_loaded():
    rig = Rig()
    rig.register("later", preload=False)
    rig.register("restored", "restore")
    rig.register("pinned", "restore", pin=True)
    assert rig.resident == ["pinned"]


def test_pinned_adapters_stay():
    rig = Rig(max_resident=2, max_bytes=10)
    rig.register("aaaa", pin=True)
    for name in "bc":
        rig.register(name)
    assert rig.resident == ["aaaa", "c"]
    with pytest.raises(InsufficientMemoryError, match="lora_cache_mb"):
        rig.register("toolarge")
    rig.register("d", pin=True)
    with pytest.raises(InsufficientMemoryError, match="max_cpu_loras"):
        rig.register("e")
    assert isinstance(rig.start(1, "b"), InsufficientMemoryError)
    assert sorted(rig.cache.registered) == ["aaaa", "b", "c", "d"]


def test_a_replaced_version_stays_until_its_requests_end():
    rig = Rig()
    old = rig.register("a")
    assert rig.start(1, "a").id == old.id
    new = rig.register("a")
    assert (rig.start(2, "a").id, rig.resident) == (new.id, ["a", "a"])
    rig.cache.release(1)
    assert list(rig.loader.installed) == [new.id]


def test_a_request_that_waits_for_a_place_is_not_overtaken():
    rig = Rig(max_in_batch=1)
    a, b = rig.register("a"), rig.register("b")
    for rid, adapter in enumerate([a, a, b, a]):
        rig.cache.enqueue(rid, adapter)
    assert list(rig.admit()) == [0, 1]
    for rid in (0, 1):
        rig.cache.release(rid)
    assert list(rig.admit()) == [0, 1, 2]


@pytest.mark.parametrize("seed", range(20))
def test_every_request_ends_and_keeps_its_adapter_meanwhile(seed):
    rng = random.Random(seed)
    rig = Rig(max_in_batch=rng.randint(1, 3), max_resident=rng.randint(1, 4), max_bytes=rng.randint(4, 9))
    names, live = ["a", "bb", "ccc", "dddd"], {}
    versions = [*map(rig.register, names), rig.register("bad", preload=False)]

    def settle():
        outcomes = {rid: outcome for rid, outcome in rig.admit().items() if rid in live}
        running = {rid: outcome for rid, outcome in outcomes.items() if isinstance(outcome, LoadedAdapter)}
        assert all(live[rid].name == "bad" for rid in outcomes.keys() - running.keys())
        assert all(rig.loader.installed[live[rid].id] is loaded for rid, loaded in running.items())
        assert len({loaded.id for loaded in running.values()}) <= rig.loader.limits.max_in_batch
        return outcomes

    for rid in range(100):
        live[rid] = rng.choice(versions)
        rig.cache.enqueue(rid, live[rid])
        if rng.random() < 0.2:
            versions.append(rig.register(rng.choice(names)))
        if rng.random() < 0.7:
            rig.cache.release(ended := rng.choice(list(settle() or live)))
            del live[ended]
    while live:
        for rid in eventually(settle):
            rig.cache.release(rid)
            del live[rid]
    assert rig.loader.installed.keys() <= {adapter.id for adapter in rig.cache.registered.values()}
