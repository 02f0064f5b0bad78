"""What becomes of vLLM's engine arguments and LMCache's settings on our own engine."""

import json
import sys

import pytest

from rollserve import host
from rollserve.config import lmcache
from rollserve.engine.sequence import BLOCK_SIZE
from rollserve.errors import StartupError
from rollserve.handlers.choice import plan_backend
from tests.backends import rig
from tests.support.deploy import write

LMCACHE = json.dumps({"kv_connector": "LMCacheConnectorV1", "kv_role": "kv_both"})


def warnings_of(context, caplog):
    """Both the front-end's and the plan's."""
    plan_backend(context)
    return [*context.model.settings.unused_notes, *(text for text in caplog.messages if text.startswith("OPTION_"))]


@pytest.mark.parametrize("rolling_batch", ["auto", "vllm"])
def test_each_unused_key_gets_one_warning_and_a_neutral_one_none(tiny, caplog, monkeypatch, rolling_batch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    options = {"block_size": 32, "blok": 1, "load_format": "dummy", "tokenizer_mode": "AUTO", "hf_overrides": "{}"}
    known, unknown = warnings_of(rig.context(tiny, "", rolling_batch=rolling_batch, **options), caplog)
    assert known == "OPTION_BLOCK_SIZE: option.block_size=32 has no effect in rollserve"
    assert unknown.startswith("OPTION_BLOK: ")
    assert "is not a known setting" in unknown


@pytest.mark.parametrize("entrypoint", ["huggingface", "trtllm"])
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("tokenizer", "org/other"),
        ("tokenizer_mode", "mistral"),
        ("hf_overrides", '{"rope_theta": 5}'),
        ("rope_scaling", '{"rope_type": "yarn"}'),
        ("logits_processors", "mine:Processor"),
        ("load_format", "bitsandbytes"),
        ("disable_sliding_window", "true"),
    ],
)
def test_a_key_that_would_change_the_output_is_refused(tiny, entrypoint, key, value):
    with pytest.raises(StartupError, match=f"^OPTION_{key.upper()}: .*cannot be honoured"):
        plan_backend(rig.context(tiny, entrypoint, **{key: value}))


def test_vllms_names_for_our_own_settings_are_read(tiny):
    options = {"tensor_parallel_size": 2, "pipeline_parallel_size": 3, "max_num_batched_tokens": 99}
    settings = rig.context(tiny, "", quantization="awq", **options).model.settings
    assert (settings.tensor_parallel_degree, settings.pipeline_parallel_degree) == (2, 3)
    assert (settings.max_prefill_tokens, settings.quantize) == (99, "awq")


@pytest.mark.parametrize(
    ("options", "is_kept"),
    [({}, False), ({"kv_transfer_config": LMCACHE}, True), ({"lmcache_auto_config": True}, True)],
)
def test_lmcache_makes_room_for_more_prefixes(tiny, monkeypatch, options, is_kept):
    monkeypatch.setattr(host, "available_memory", lambda: 64 << 20)
    prompts = [[token] * (12 * BLOCK_SIZE + 1) for token in range(5, 10)]
    with rig.open_engine(tiny, "", **options) as engine:
        driver = rig.Driver(engine)
        *_, again = [driver.run(prompt, 1) for prompt in [*prompts, prompts[0]]]
    assert again.deltas[0].num_cached_tokens == (12 * BLOCK_SIZE if is_kept else 0)


@pytest.mark.parametrize(
    ("text", "environ", "on_gpu", "megabytes", "lost"),
    [
        ("", {}, False, 5120, None),
        ("chunk_size: 256\nmax_local_cpu_size: 0.5", {}, False, 512, None),
        ("max_local_cpu_size: 0.5", {"LMCACHE_MAX_LOCAL_CPU_SIZE": "2"}, False, 2048, None),
        ("max_local_cpu_size: 1", {}, True, 1024, "the GPU's memory, and not in the host's memory"),
        (
            "local_cpu: False\nlocal_disk: file:///cache\nremote_url: redis://user:secret@store",
            {},
            False,
            0,
            "memory, and not on disk (local_disk) or in a remote store (remote_url)",
        ),
    ],
)
def test_lmcaches_file_gives_the_size_and_one_warning(
    tmp_path, monkeypatch, caplog, text, environ, on_gpu, megabytes, lost
):
    folder = write(tmp_path, {"config.json": "{}", "cache.yaml": text})
    for name, value in environ.items():
        monkeypatch.setenv(name, value)
    model = rig.context(folder, "", kv_transfer_config=LMCACHE, lmcache_config_file="cache.yaml").model
    assert lmcache.prefix_cache_mb(model, on_gpu=on_gpu) == megabytes
    assert caplog.messages == ([f"rollserve's engine keeps prefixes only in {lost}"] if lost else [])


def test_vllms_own_offloading_gives_the_size_and_another_connector_is_named(tiny, caplog):
    model = rig.context(tiny, "", kv_offloading_size=3, kv_transfer_config='{"kv_connector": "NixlConnector"}').model
    assert lmcache.prefix_cache_mb(model, on_gpu=False) == 3072
    assert "not through NixlConnector" in caplog.text


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {"lmcache_config_file": "absent.yaml"}, "^OPTION_LMCACHE_CONFIG_FILE: .*does not exist"),
        ("", {"lmcache_auto_config": True}, "^OPTION_LMCACHE_AUTO_CONFIG: .*conflicts"),
        ("max_local_cpu_size: much", {}, r"cache\.yaml.*max_local_cpu_size"),
        ("max_local_cpu_size: .nan", {}, r"cache\.yaml.*max_local_cpu_size"),
        ("a: [", {}, r"Cannot read LMCache's settings from .*cache\.yaml"),
    ],
)
def test_settings_of_lmcache_that_cannot_work_are_refused(tiny, tmp_path, text, options, message):
    given = {"kv_transfer_config": LMCACHE, "lmcache_config_file": write(tmp_path, {"cache.yaml": text}) / "cache.yaml"}
    with pytest.raises(StartupError, match=message):
        plan_backend(rig.context(tiny, "", **given | options))
