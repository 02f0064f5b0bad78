"""The vllm entrypoint on the real library. `make test-vllm` runs these."""

import contextlib
import json
import os
import sys
from types import SimpleNamespace

import msgspec
import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from rollserve import host
from rollserve.errors import InvalidRequestError, StartupError
from rollserve.handlers.choice import plan_backend
from tests.backends import rig
from tests.backends.tiny import VOCAB_SIZE, WINDOW, save_tiny_checkpoint
from tests.media.families import ask, chat_about, items_for, save_family
from tests.support import media, models
from tests.support.deploy import write
from tests.support.generating import Generating

pytestmark = [rig.needs_vllm, pytest.mark.usefixtures("doubles")]

PROMPT = [5, 6, 7, 8]
LMCACHE = json.dumps({"kv_connector": "LMCacheConnectorV1", "kv_role": "kv_both"})


@pytest.fixture
def arguments(tiny, doubles, monkeypatch):
    """Returns the EngineArgs that vLLM would be started with. Starting it takes most of a minute."""
    from vllm import LLMEngine

    started = []
    monkeypatch.setattr(LLMEngine, "from_engine_args", started.append)

    def arguments(devices=None, **options):
        plan_backend(rig.context(tiny, "vllm", devices, **options)).load()
        return started.pop()

    return arguments


def test_our_own_settings_reach_it(arguments):
    options = {"dtype": "bf16", "quantization": "AWQ", "max_model_len": 99, "enforce_eager": True, "kv_cache_mb": 2}
    args = arguments(tuple("0123"), tensor_parallel_degree="max", pipeline_parallel_degree=2, **options)
    assert (args.tensor_parallel_size, args.pipeline_parallel_size, args.distributed_executor_backend) == (2, 2, None)
    assert (args.dtype, args.quantization, args.max_model_len) == ("bfloat16", "awq", 99)
    assert (args.enforce_eager, args.kv_cache_memory_bytes) == (True, 2 << 20)


def test_djls_names_for_bitsandbytes_become_vllms(arguments, monkeypatch):
    for options in ({"quantize": "bitsandbytes8"}, {"load_in_4bit": True}):
        assert arguments(**options).quantization == "bitsandbytes"
    monkeypatch.setattr("vllm.model_executor.layers.quantization.QUANTIZATION_METHODS", ["awq"])
    with pytest.raises(StartupError, match=r"load_in_4bit=.*pip install vllm-bnb-plugin"):
        arguments(load_in_4bit=True)


def test_on_ray_the_degrees_count_the_clusters_gpus(arguments, monkeypatch):
    options = {"distributed_executor_backend": "ray", "tensor_parallel_degree": 8, "pipeline_parallel_degree": 3}
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(init=None))
    args = arguments(**options)
    assert (args.tensor_parallel_size, args.pipeline_parallel_size, args.distributed_executor_backend) == (8, 3, "ray")
    with pytest.raises(StartupError, match="max means this machine's GPUs"):
        arguments((), **options | {"tensor_parallel_degree": "max"})
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(StartupError, match="every machine of the cluster"):
        arguments(**options)


def test_its_own_arguments_are_forwarded_without_a_warning(arguments, caplog):
    args = arguments(
        load_format="dummy",
        kv_cache_dtype="fp8",
        cpu_offload_gb_per_gpu=1.5,
        max_num_batched_tokens=512,
        enable_chunked_prefill=False,
        disable_custom_all_reduce=True,
        async_scheduling=False,
        disable_log_stats=False,
        cudagraph_capture_sizes="[1, 4]",
        ignore_patterns="a*,b*",
        compilation_config='{"cudagraph_num_of_warmups": 3}',
        speculative_config='{"method": "ngram", "num_speculative_tokens": 2}',
        watermark=0.25,
    )
    assert (args.load_format, args.kv_cache_dtype, args.cpu_offload_gb, args.watermark) == ("dummy", "fp8", 1.5, 0.25)
    assert (args.max_num_batched_tokens, args.enable_chunked_prefill) == (512, False)
    assert (args.disable_custom_all_reduce, args.async_scheduling, args.disable_log_stats) == (True, False, False)
    assert (args.cudagraph_capture_sizes, args.ignore_patterns) == ([1, 4], ["a*", "b*"])
    assert (args.compilation_config.cudagraph_num_of_warmups, args.speculative_config["method"]) == (3, "ngram")
    assert "OPTION_" not in caplog.text


def test_djls_flat_keys_for_speculation_become_its_speculative_config(arguments):
    args = arguments(
        speculative_model="[ngram]", speculative_length=3, ngram_prompt_lookup_max=4, kv_cache_dtype="bf16"
    )
    assert args.speculative_config == {"model": "[ngram]", "num_speculative_tokens": 3, "prompt_lookup_max": 4}
    assert args.kv_cache_dtype == "bfloat16"


def test_a_key_that_it_does_not_get_draws_a_warning(arguments, caplog):
    args = arguments(no_such_thing=1, reasoning_parser="qwen3", language_model_only=False, tokenizer_mode="auto")
    assert (args.reasoning_parser, args.language_model_only) == ("", True)
    warned = [message.partition(":")[0] for message in caplog.messages if message.startswith("OPTION_")]
    assert warned == ["OPTION_LANGUAGE_MODEL_ONLY", "OPTION_NO_SUCH_THING"]  # We honour the parser ourselves.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int8"}, "expected one of awq"),
        ({"tokenizer": "org/other"}, "beside the weights"),
        ({"logprobs_mode": "raw_logits"}, "the model's own"),
        ({"data_parallel_size": 2}, "a worker of its own"),
        ({"block_size": "many"}, "vLLM does not accept this .*many"),
        ({"async_scheduling": "maybe"}, "expected true or false"),
        ({"kv_transfer_config": '{"kv_connector": "NixlConnector"}'}, "vLLM does not accept this"),
        ({"kv_transfer_config": LMCACHE}, None),
    ],
)
def test_planning_refuses_by_name(tiny, options, message):
    expected = f"(?s)^OPTION_{next(iter(options)).upper()}: .*{message}" if message else "pip install lmcache"
    with pytest.raises(StartupError, match=expected):
        plan_backend(rig.context(tiny, "vllm", **options))


def test_overrides_of_the_config_may_widen_the_window(arguments):
    args = arguments(hf_overrides=json.dumps({"max_position_embeddings": 2 * WINDOW}))
    assert (args.hf_overrides, args.max_model_len) == ({"max_position_embeddings": 2 * WINDOW}, 2 * WINDOW)


def test_lmcache_gets_its_settings(arguments, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(write(tmp_path, {"lmcache/__init__.py": "", "cache.yaml": ""}))  # It needs a GPU.
    monkeypatch.setattr(host, "available_memory", lambda: 100 << 30)
    args = arguments(("0", "1"), lmcache_auto_config=True)
    assert (args.kv_transfer_config.kv_connector, args.kv_transfer_config.kv_role) == ("LMCacheConnectorV1", "kv_both")
    assert os.environ["LMCACHE_MAX_LOCAL_CPU_SIZE"] == "40.0"
    args = arguments(kv_transfer_config=LMCACHE, lmcache_config_file=tmp_path / "cache.yaml", kv_offloading_size=3)
    assert (args.kv_transfer_config.kv_connector, args.kv_offloading_size) == ("LMCacheConnectorV1", 3)
    assert os.environ["LMCACHE_CONFIG_FILE"] == str(tmp_path / "cache.yaml")


def test_a_checkpoint_with_a_vision_tower_serves_text_by_our_defaults_until_its_core_dies(tmp_path):
    from vllm.v1.engine.exceptions import EngineDeadError

    folder = save_tiny_checkpoint(tmp_path / "model")
    tower = {"model_type": "clip_vision_model", "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "llava",
        text_config=AutoConfig.from_pretrained(folder).to_dict(),
        vision_config=tower | {"num_hidden_layers": 2, "image_size": 28, "patch_size": 14, "hidden_act": "relu"},
        image_token_index=VOCAB_SIZE - 1,
    )
    reference = AutoModelForImageTextToText.from_config(config).eval()
    for weight in reference.parameters():
        torch.nn.init.normal_(weight, mean=float(weight.dim() == 1), std=0.2)
    reference.save_pretrained(folder)
    expected = models.greedy(reference, PROMPT, 12)
    defaults = {"do_sample": True, "repetition_penalty": 0.2, "max_new_tokens": 2, "eos_token_id": expected[3]}
    (folder / "generation_config.json").write_text(json.dumps(defaults))

    with rig.open_engine(folder, "vllm", dtype="fp32") as engine:
        driver = rig.Driver(engine)
        with pytest.raises(InvalidRequestError, match=r"temperature must be in \[0, 2\]"):
            driver.add(PROMPT, temperature=3.0)
        driver.abort(driver.start(PROMPT, 200))
        assert engine.step() == []  # vLLM's own step would wait for ever.
        assert driver.run(PROMPT).tokens == expected
        engine.check_health()

        engine.close()
        with pytest.raises(EngineDeadError):
            engine.check_health()
        driver.add(PROMPT)
        with pytest.raises(EngineDeadError):
            engine.step()


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "qwen2_audio"])
def test_images_and_sounds_reach_it(tmp_path, family):
    model, processor = save_family(tmp_path, family)
    first, second, like_first = items_for(family)
    prompts = [["This fills a block ", item, "and more"] for item in (first, like_first)] + [
        [first, "and", second, "?"]
    ]
    expected = [media.generated(model, processor, items, 6) for items in prompts]
    with contextlib.closing(Generating(context=rig.context(tmp_path, "vllm", dtype="fp32"))) as generating:
        assert [ask(generating, items, max_tokens=6)[0] for items in prompts] == expected
        (generation,) = generating.parse(chat_about(prompts[2], max_tokens=6)).generations
        (rest,) = generating.run([msgspec.structs.replace(generation, resumed=expected[2][:2])])
        assert [token.id for token in rest.tokens] == expected[2][2:]
