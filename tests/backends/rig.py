"""Loads an entrypoint in the test's own process, and drives its engine."""

import contextlib
import dataclasses
import importlib.util
import os
import sys
from collections import defaultdict
from pathlib import Path
from unittest import mock

import pytest

from rollserve.engine.interface import Request
from rollserve.protocol import Placement
from rollserve.sampling import Sampling
from tests.support.loading import context_for, load_backend

DOUBLES = Path(__file__).with_name("doubles")
VLLM_PLUGIN = Path(__file__).with_name("vllm_plugin")
VLLM_ON_CPU = {
    "PYTHONPATH": f"{Path(__file__).parents[2]}:{VLLM_PLUGIN}",
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
needs_vllm = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="`make test-vllm` runs this")
DEVICES = {"trtllm": ("0",), "vllm": ("0",), "neuronx": ("nc0", "nc1")}


@contextlib.contextmanager
def doubles():
    """Makes them importable, and leaves none behind for a later test to find."""
    names = {path.stem for path in DOUBLES.iterdir()}

    def take():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in names}

    real = take()
    try:
        with mock.patch.object(sys, "path", [str(DOUBLES), *sys.path]):
            yield
    finally:
        take()
        sys.modules.update(real)


@contextlib.contextmanager
def vllm_on_cpu():
    with mock.patch.dict(os.environ, VLLM_ON_CPU), mock.patch.object(sys, "path", [str(VLLM_PLUGIN), *sys.path]):
        yield


def own_environment(cache):
    """An entrypoint sets variables, as it has a worker to itself."""
    return mock.patch.dict(os.environ, SERVING_DOWNLOAD_DIR=str(cache))


def context(folder, entrypoint, devices=None, report=lambda _: None, **options):
    environ = {f"OPTION_{name.upper()}": str(value) for name, value in {"entrypoint": entrypoint, **options}.items()}
    placement = Placement(DEVICES.get(entrypoint, ()) if devices is None else devices, 1, 1.0)
    return dataclasses.replace(context_for(folder, report, **environ), placement=placement)


def open_engine(*arguments, **options):
    return contextlib.closing(load_backend(context(*arguments, **options)).engine)


@dataclasses.dataclass
class Result:
    deltas: list = dataclasses.field(default_factory=list)

    @property
    def tokens(self):
        return [token for delta in self.deltas for token in delta.token_ids]

    @property
    def scores(self):
        return [score for delta in self.deltas for score in delta.scores]

    @property
    def finish(self):
        return self.deltas[-1].finish if self.deltas else None


class Driver:
    """Holds an engine to its contract at every step."""

    def __init__(self, engine):
        self.engine, self.results, self.live = engine, defaultdict(Result), set()
        self._last_rid = 10

    def add(self, prompt, max_new_tokens=12, constraint=None, adapter=None, cache_salt="", rid=None, **sampling):
        self._last_rid += 1
        rid = rid or self._last_rid
        sampling = Sampling(max_new_tokens=max_new_tokens, **sampling)
        self.engine.add(Request(rid, prompt, sampling, constraint, adapter, cache_salt))
        self.live.add(rid)
        return rid

    def abort(self, rid):
        self.engine.abort(rid)
        self.live.discard(rid)

    def step_until(self, condition):
        while not condition():
            assert self.live
            for delta in self.engine.step():
                assert delta.rid in self.live
                assert all(type(token) is int for token in delta.token_ids)
                self.results[delta.rid].deltas.append(delta)
                if delta.finish:
                    self.live.remove(delta.rid)

    def start(self, *arguments, **options):
        """Adds a request, and steps until it has a token."""
        rid = self.add(*arguments, **options)
        self.step_until(lambda: self.results[rid].deltas)
        return rid

    def finish(self, *rids):
        self.step_until(lambda: not self.live)
        return [self.results[rid] for rid in rids]

    def run(self, *arguments, **options):
        return self.finish(self.add(*arguments, **options))[0]
