import json
import shutil
import threading

import numpy as np
import pytest

from benchmarks.peers.gguf_file import write_gguf
from rollserve.errors import InvalidRequestError, StartupError
from rollserve.handlers.choice import entrypoint_name, plan_backend
from tests.backends import rig
from tests.backends.tiny import save_as_engine
from tests.support.quantizers import edit_config
from tests.support.server import eventually

pytestmark = pytest.mark.usefixtures("doubles")

PROMPT = [5, 6, 7, 8]


def newest_llm():
    from tensorrt_llm import LLM

    return LLM.instances[-1]


@pytest.fixture
def driver(tiny, doubles):
    with rig.open_engine(tiny, "trtllm") as engine:
        yield rig.Driver(engine)


def test_djls_options_reach_the_library_and_closing_ends_its_ranks(tiny):
    options = {
        "tensor_parallel_degree": 2,
        "pipeline_parallel_degree": 2,
        "dtype": "fp16",
        "max_input_len": 100,
        "max_output_len": 50,
        "max_num_tokens": 512,
        "max_num_sequences": 6,
        "kv_cache_free_gpu_mem_fraction": 0.5,
        "tokens_per_block": 64,
        "enable_kv_cache_reuse": False,
        "batch_scheduler_policy": "max_utilization",
    }
    with rig.open_engine(tiny, "djl_python.tensorrt_llm", tuple("0123"), **options) as engine:
        limits, llm = engine.limits, newest_llm()
        assert [rank.poll() for rank in llm.ranks] == [None] * 4
    assert None not in [rank.poll() for rank in llm.ranks]
    assert (limits.max_prompt_tokens, limits.max_new_tokens, limits.max_total_tokens) == (100, 50, 150)
    names = (
        "tensor_parallel_size",
        "pipeline_parallel_size",
        "dtype",
        "max_seq_len",
        "max_num_tokens",
        "max_batch_size",
    )
    assert [llm.keywords[name] for name in names] == [2, 2, "float16", 150, 512, 6]
    assert list(vars(llm.keywords["kv_cache_config"]).values()) == [0.5, 64, False]
    assert llm.keywords["scheduler_config"].capacity_scheduler_policy.name == "MAX_UTILIZATION"


def test_without_chunked_prefill_a_prompt_must_fit_one_step(tiny):
    with rig.open_engine(tiny, "trtllm", enable_chunked_prefill=False, max_num_tokens=40) as engine:
        assert engine.limits.max_prompt_tokens == 40
        assert rig.Driver(engine).run([5] * 40).finish == "length"


def test_a_prebuilt_engine_is_recognised_and_its_limits_hold(tiny, tmp_path):
    folder = save_as_engine(tiny, tmp_path / "engine", tp_size=2, max_seq_len=64, max_input_len=32, max_batch_size=3)
    assert entrypoint_name(rig.context(folder, "").model) == "trtllm"
    with rig.open_engine(folder, "", ("0", "1")) as engine:
        assert (engine.limits.max_prompt_tokens, engine.limits.max_total_tokens) == (32, 64)
        assert newest_llm().keywords["max_batch_size"] == 3
    with pytest.raises(StartupError, match=r"built for 2 GPUs, and this worker has 1.*tensor_parallel_degree=2"):
        plan_backend(rig.context(folder, "trtllm"))
    (folder / "rank1.engine").unlink()
    with pytest.raises(StartupError, match=r"has no rank1\.engine"):
        plan_backend(rig.context(folder, "trtllm"))
    (folder / "config.json").write_text(json.dumps({"version": "1.2.0", "build_config": {}}))
    with pytest.raises(StartupError, match=r"config\.json of another form"):
        plan_backend(rig.context(folder, "trtllm"))


@pytest.mark.parametrize("inner", ["", "tensorrt_llm"])
def test_a_triton_model_repository_serves_if_this_version_built_it(tiny, tmp_path, driver, inner):
    repository = tmp_path / "repository"
    engine = save_as_engine(tiny, repository / inner / "1")
    for file in (*engine.glob("tokenizer*"), *engine.glob("*.jinja"), engine / "generation_config.json"):
        file.rename(engine.parent / file.name)
    (engine.parent / "config.pbtxt").touch()
    assert plan_backend(rig.context(repository, "", ("0",))).tokenizer.eos_token == "</s>"
    with rig.open_engine(repository, "", ("0",)) as served:
        assert rig.Driver(served).run(PROMPT).tokens == driver.run(PROMPT).tokens
    for config in ({"version": "0.12.0", "build_config": {}}, {"builder_config": {}}):
        (engine / "config.json").write_text(json.dumps(config))
        with pytest.raises(StartupError, match=r"Triton model repository, was built by .* 1\.2\.1 is .*build it again"):
            plan_backend(rig.context(repository, "", ("0",)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": ()}, "needs an NVIDIA GPU"),
        ({"quantize": "smoothquant"}, "^OPTION_QUANTIZE: .*quantized already"),
        ({"max_beam_width": 2}, "^OPTION_MAX_BEAM_WIDTH: .*expected 1"),
        ({"dtype": "int8"}, "^OPTION_DTYPE: .*expected one of auto, fp32"),
    ],
)
def test_what_cannot_work_is_refused_before_the_library_starts(tiny, options, message):
    with pytest.raises(StartupError, match=message):
        plan_backend(rig.context(tiny, "trtllm", **options))


def test_a_quantized_checkpoint_is_passed_on_and_a_gguf_file_is_refused(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    edit_config(folder, quantization_config={"quant_method": "fp8"})
    for options in ({}, {"quantize": "fp8"}):
        assert plan_backend(rig.context(folder, "trtllm", **options)).stored_bytes > 0
    with pytest.raises(StartupError, match=r"^OPTION_QUANTIZE: .*from the checkpoint"):
        plan_backend(rig.context(folder, "trtllm", quantize="awq"))
    write_gguf(tiny, tmp_path / "model.gguf")
    with pytest.raises(StartupError, match=r"GGUF file, which the trtllm entrypoint cannot load.*huggingface"):
        plan_backend(rig.context(tmp_path / "model.gguf", "trtllm"))


def test_a_response_may_hold_no_token_one_or_many(driver):
    assert [len(delta.token_ids) for delta in driver.run(PROMPT, 7).deltas] == [3, 1, 2, 1]


@pytest.mark.parametrize(
    "nest", [lambda ids: [ids], lambda ids: np.array([[ids, ids]], np.int32)], ids=["beam", "array"]
)
def test_token_ids_under_further_axes(driver, monkeypatch, nest):
    from tensorrt_llm import RequestOutput

    expected, advance = driver.run(PROMPT).tokens, RequestOutput.__anext__

    async def nested(self):
        output = self.outputs[0]
        output.token_ids = vars(output).get("flat", [])
        await advance(self)
        output.flat, output.token_ids = output.token_ids, nest(output.token_ids)
        return self

    monkeypatch.setattr(RequestOutput, "__anext__", nested)
    assert driver.run(PROMPT).tokens == expected


def test_log_probabilities_may_be_plain_numbers(driver):
    expected = driver.run(PROMPT, logprobs=True).scores
    newest_llm()._logprob_entry = lambda request: request.decoding.table(0).popitem()[1].logprob
    assert driver.run(PROMPT, logprobs=True).scores == expected


def test_an_abort_reaches_the_library(driver):
    gate, seen = threading.Event(), []
    newest_llm().fault = lambda request: (seen.append(request), gate.wait())
    rid = driver.add(PROMPT, 200)
    eventually(lambda: seen)
    driver.abort(rid)
    eventually(lambda: seen[0].is_aborted)
    gate.set()
    eventually(lambda: seen[0].finished)
    assert seen[0].outputs[0].finish_reason == "cancelled"
    assert driver.run(PROMPT).finish == "length"


def test_one_requests_error_is_its_own(driver):
    from tensorrt_llm.executor.utils import RequestError

    def fault(request):
        if request.decoding.prompt == [9] and request.decoding.tokens:
            raise RequestError("no room")

    expected, newest_llm().fault = driver.run(PROMPT).tokens, fault
    failed, neighbour = driver.finish(driver.add([9]), driver.add(PROMPT))
    assert (failed.finish, failed.deltas[-1].error) == ("error", "TensorRT-LLM failed on this request: no room")
    assert neighbour.tokens == expected


def test_the_executors_error_ends_the_worker(driver):
    newest_llm().fault = lambda _: 1 / 0
    with pytest.raises(ZeroDivisionError):
        driver.run(PROMPT)
    with pytest.raises(RuntimeError, match="shutting down"):
        driver.run(PROMPT)


def test_a_silent_executor_ends_the_worker(tiny):
    gate = threading.Event()
    with rig.open_engine(tiny, "trtllm", predict_timeout=0.05) as engine:
        newest_llm().fault = lambda _: gate.wait()
        with pytest.raises(TimeoutError, match=r"option\.predict_timeout"):
            rig.Driver(engine).run(PROMPT)
    gate.set()


def test_silence_counts_across_clients_that_give_up(tiny):
    def come_and_go(driver):
        for _ in range(20):
            rid = driver.add(PROMPT)
            driver.engine.step()
            driver.abort(rid)

    gate = threading.Event()
    with rig.open_engine(tiny, "trtllm", predict_timeout=0.05) as engine:
        newest_llm().fault = lambda _: gate.wait()
        with pytest.raises(TimeoutError):
            come_and_go(rig.Driver(engine))
    gate.set()


def test_a_minimum_length_that_it_could_not_keep_is_refused(driver):
    with pytest.raises(InvalidRequestError, match="min_new_tokens only with one stop token"):
        driver.add(PROMPT, min_new_tokens=3, stop_token_ids=frozenset([2, 3]))
