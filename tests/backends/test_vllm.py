import sys
from types import SimpleNamespace

import pytest

from rollserve.errors import InvalidRequestError, StartupError
from rollserve.handlers.choice import plan_backend
from tests.backends import rig

pytestmark = pytest.mark.usefixtures("doubles")

PROMPT = [5, 6, 7, 8]


def newest_engine():
    from vllm import LLMEngine

    return LLMEngine.instances[-1]


@pytest.fixture
def driver(tiny, doubles):
    with rig.open_engine(tiny, "vllm") as engine:
        yield rig.Driver(engine)


def test_options_reach_the_library_and_closing_ends_its_core(tiny):
    options = {"dtype": "bf16", "quantize": "AWQ", "max_model_len": 99, "enforce_eager": True, "kv_cache_mb": 2}
    with rig.open_engine(
        tiny, "vllm", tuple("0123"), tensor_parallel_degree="max", pipeline_parallel_degree=2, **options
    ):
        args = newest_engine().args
        assert not newest_engine().engine_core.is_dead
    assert newest_engine().engine_core.is_dead
    assert (args.tensor_parallel_size, args.pipeline_parallel_size, args.distributed_executor_backend) == (2, 2, None)
    assert (args.dtype, args.quantization, args.max_model_len) == ("bfloat16", "awq", 99)
    assert (args.enforce_eager, args.kv_cache_memory_bytes) == (True, 2 << 20)


def test_on_ray_the_degrees_count_the_clusters_gpus(tiny, monkeypatch):
    options = {"distributed_executor_backend": "ray", "tensor_parallel_degree": 8, "pipeline_parallel_degree": 3}
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(init=None))
    with rig.open_engine(tiny, "vllm", **options):
        args = newest_engine().args
    assert (args.tensor_parallel_size, args.pipeline_parallel_size, args.distributed_executor_backend) == (8, 3, "ray")
    with pytest.raises(StartupError, match="max means this machine's GPUs"):
        plan_backend(rig.context(tiny, "vllm", (), **options | {"tensor_parallel_degree": "max"}))
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(StartupError, match="every machine of the cluster"):
        plan_backend(rig.context(tiny, "vllm", **options))


def test_a_method_of_quantization_that_it_lacks_is_refused(tiny):
    with pytest.raises(StartupError, match=r"^OPTION_QUANTIZE: .*expected one of awq, fp8, gptq"):
        plan_backend(rig.context(tiny, "vllm", quantize="int8"))


def test_a_value_that_it_refuses_is_the_clients_error(driver):
    with pytest.raises(InvalidRequestError, match=r"temperature must be in \[0, 2\]"):
        driver.add(PROMPT, temperature=3.0)
    assert driver.run(PROMPT).finish == "length"


def test_an_abort_reaches_the_library_and_an_idle_core_is_not_waited_for(driver):
    driver.abort(driver.start(PROMPT))
    assert newest_engine().requests == {}
    assert driver.engine.step() == []


def test_a_dead_core_ends_the_worker_even_if_it_was_idle(driver):
    from vllm.exceptions import EngineDeadError

    newest_engine().engine_core.shutdown()
    driver.add(PROMPT)
    with pytest.raises(EngineDeadError):
        driver.engine.step()
