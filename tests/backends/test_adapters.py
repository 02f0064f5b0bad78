"""Adapters on the engines that read them by themselves."""

import contextlib

import pytest
from msgspec.structs import replace

from rollserve.config.adapters import Adapter
from rollserve.errors import AdapterError, StartupError
from rollserve.handlers.choice import plan_backend
from tests.backends import rig
from tests.support import models
from tests.support.adapters import KINDS, save_adapter, with_adapter
from tests.support.loading import load_backend

pytestmark = pytest.mark.usefixtures("doubles")
entrypoints = pytest.mark.parametrize("entrypoint", ["trtllm", pytest.param("vllm", marks=rig.needs_vllm)])

PROMPT = list(range(40, 80))


@entrypoints
def test_a_mixed_batch_equals_peft(tiny, tmp_path, entrypoint):
    kinds = [KINDS["all linear"], KINDS["plain"], KINDS["rslora"]]
    folders = [save_adapter(tiny, tmp_path / str(seed), seed, **kind) for seed, kind in enumerate(kinds)]
    expected = [models.greedy(with_adapter(tiny, folder), PROMPT, 12) for folder in (None, *folders)]
    backend = load_backend(rig.context(tiny, entrypoint, enable_lora=True, max_loras=2, dtype="fp32"))
    loader, driver = backend.adapters, rig.Driver(backend.engine)
    with contextlib.closing(backend.engine):
        assert loader.limits[:2] == (2, 2)
        first, second, third = (loader.load(replace(Adapter.at("a", "", f), id=i)) for i, f in enumerate(folders, 1))
        for loaded in (first, second):
            loader.install(loaded)
        rids = [driver.add(PROMPT, adapter=loaded) for loaded in (None, first, second)]
        assert [result.tokens for result in driver.finish(*rids)] == expected[:3]
        loader.remove(first)
        loader.install(third)
        assert driver.run(PROMPT, adapter=third, cache_salt="mine").tokens == expected[3]


@entrypoints
@pytest.mark.parametrize(
    ("kind", "named"),
    [
        ("dora", "use_dora"),
        ("lora_bias", "lora_bias"),
        ("saved layers", "modules_to_save"),
        ("vocabulary", "layer"),
        ("high rank", "option.max_lora_rank is 16"),
    ],
)
def test_what_the_library_lacks_is_refused_by_name(tiny, tmp_path, entrypoint, kind, named):
    plan = plan_backend(rig.context(tiny, entrypoint, enable_lora=True))
    with pytest.raises(AdapterError, match=named):
        plan.open_adapter(save_adapter(tiny, tmp_path, **KINDS[kind]))


def test_trtllm_gets_a_merged_copy_of_an_adapter_that_is_the_model(tiny, tmp_path):
    adapter = save_adapter(tiny, tmp_path / "adapter", **KINDS["dora"])
    with rig.open_engine(adapter, "trtllm") as engine:
        assert rig.Driver(engine).run(PROMPT).tokens == models.greedy(with_adapter(tiny, adapter), PROMPT, 12)


def test_trtllm_refuses_limits_that_contradict_each_other(tiny):
    with pytest.raises(StartupError, match=r"max_cpu_loras=2: expected at least option\.max_loras, which is 3"):
        plan_backend(rig.context(tiny, "trtllm", enable_lora=True, max_loras=3, max_cpu_loras=2))
