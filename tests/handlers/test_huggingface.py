"""Loading a checkpoint, in process."""

import json
import re
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants

from rollserve.engine.runners.native import _kernels
from rollserve.errors import StartupError
from rollserve.handlers.checkpoint.hub import ModelSource
from rollserve.sampling import Sampling
from tests.support import models
from tests.support.engines import run
from tests.support.loading import context_for, load_backend
from tests.support.quantizers import edit_config


@pytest.fixture
def tiny(tmp_path):
    return models.save_tiny_chat(tmp_path, eos_token_id=[7, 8])


def resave(folder, model_type, **options):
    """Replaces the weights, and keeps config.json."""
    config = (folder / "config.json").read_text()
    (models.save_tiny(folder, model_type, **options) / "config.json").write_text(config)


def test_end_of_text_ids_come_from_every_file(tiny):
    (tiny / "generation_config.json").write_text('{"eos_token_id": 9}')
    assert load_backend(context_for(tiny)).eos_token_ids == {2, 7, 8, 9}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "config.json").unlink(), "has no config.json"),
        (lambda f: (f / "config.json").write_text("{"), r"Cannot read .*config\.json"),
        (lambda f: edit_config(f, model_type="mine", auto_map={"AutoConfig": "a.B"}), "option.trust_remote_code=true"),
        (lambda f: edit_config(f, intermediate_size=64), "do not fit its config.json"),
        (lambda f: edit_config(f, num_hidden_layers=1), r"9 weights .* no place for, such as model\.layers\.1\."),
        (lambda f: resave(f, "llama", vocab_size=49152, attention_bias=True), r"no place for, such as .*_proj\.bias"),
        (lambda f: models.save_tiny(f, "llama", vocab_size=128), "only 128 embeddings"),
        (lambda f: models.save_tiny(f, "t5", vocab_size=128, decoder_start_token_id=0), "only 128 embeddings"),
        (lambda f: [(f / name).unlink() for name in ("tokenizer.json", "tokenizer_config.json")], "save_pretrained"),
        (lambda f: (f / "model.safetensors").unlink(), "Cannot load the weights"),
        (lambda f: (f / "model.safetensors").write_bytes((f / "model.safetensors").read_bytes()[:9999]), "cut short"),
    ],
)
def test_a_broken_checkpoint_explains_itself(tiny, damage, message):
    damage(tiny)
    with pytest.raises(StartupError, match=message):
        load_backend(context_for(tiny))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("OPTION_QUANTIZE", "int3", "expected one of int8"),
        ("OPTION_KV_CACHE_DTYPE", "int3", "expected one of auto, fp32"),
        ("OPTION_TASK", "dancing", "expected one of .*fill-mask"),
        ("OPTION_MODEL_ID", "/no/such/folder", "there is no such folder"),
        ("OPTION_CHAT_TEMPLATE", "missing.jinja", "expected a Jinja template or a file"),
        ("OPTION_CHAT_TEMPLATE", "{% for %}", "expected a Jinja template or a file"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(tiny, name, value, message):
    with pytest.raises(StartupError, match=f"^{name}: .*{message}"):
        load_backend(context_for(tiny, **{name: value}))


def test_a_download_shows_progress_and_then_serves_offline(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    reports = []
    source = ModelSource(context_for(models.PYTHIA, reports.append))
    assert not list(source.fetch_config().glob("*.safetensors"))
    folder = source.fetch_weights()
    assert (folder / "model.safetensors").stat().st_size == 166_029_852
    assert reports[-1] == f"downloading {models.PYTHIA}: 166 of 166 MB"

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert ModelSource(context_for(models.PYTHIA)).fetch_config() == folder
    with pytest.raises(StartupError, match="Cannot download org/absent from the Hub"):
        ModelSource(context_for("org/absent")).fetch_config()


def test_which_files_of_a_repository_are_fetched(tmp_path, monkeypatch):
    small = ["config.json", "additional_chat_templates/tool_use.jinja", "1_Router/query_0_Dense/model.safetensors"]
    others = ["model.safetensors", "pytorch_model.bin", "onnx/model.onnx", "checkpoint-500/config.json", "1_A/onnx/b"]
    siblings = [SimpleNamespace(rfilename=name, size=1) for name in (*small, *others)]
    fetched = []
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: SimpleNamespace(siblings=siblings))
    monkeypatch.setattr(
        huggingface_hub,
        "snapshot_download",
        lambda *_, allow_patterns, **__: fetched.append(allow_patterns) or tmp_path,
    )
    source = ModelSource(context_for("org/model"))
    source.fetch_config()
    source.fetch_weights()
    assert list(map(set, fetched)) == [set(small), {"config.json", "model.safetensors"}]


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize(
    ("settings", "has_bfloat16", "types"),
    [
        ({"OPTION_DTYPE": "bf16"}, True, "bfloat16 float32 float32"),
        ({"OPTION_KV_CACHE_DTYPE": "FP8_e4m3"}, True, "float32 float32 int8"),
        ({"OPTION_KV_CACHE_DTYPE": "float16"}, True, "float32 float32 float16"),
        ({"OPTION_COMPUTE_DTYPE": "bf16"}, True, "bfloat16 bfloat16 bfloat16"),
        ({"OPTION_COMPUTE_DTYPE": "bf16"}, False, "float32 float32 float16"),
        ({"OPTION_QUANTIZE": "int4"}, True, "int4 int8 bfloat16"),
        ({"OPTION_QUANTIZE": "int8"}, False, "int8 int8 float16"),
        ({"OPTION_QUANTIZE": "int8", "OPTION_KV_CACHE_DTYPE": "fp32"}, False, "int8 int8 float32"),
    ],
)
def test_settings_choose_the_types_of_weights_activations_and_cache(
    tiny, monkeypatch, caplog, settings, has_bfloat16, types
):
    if not has_bfloat16:
        monkeypatch.setattr(_kernels, "instruction_sets", lambda: ["portable"])
    elif "bfloat16" in types.split()[1:] and not _kernels.has_bfloat16(_kernels.instruction_sets()[0]):
        pytest.skip("This processor has no bf16 instructions.")
    description = load_backend(context_for(tiny, **settings)).engine.runner.description
    assert [part.split()[0] for part in description.split(", ")[:3]] == types.split()
    assert ("computes in fp32" in caplog.text) == ("OPTION_COMPUTE_DTYPE" in settings and not has_bfloat16)


def test_the_torch_runner_says_that_it_has_no_narrow_cache(tiny, caplog):
    load_backend(context_for(tiny, OPTION_RUNNER="torch", OPTION_KV_CACHE_DTYPE="fp8"))
    assert warnings_in(caplog) == ["OPTION_KV_CACHE_DTYPE: option.kv_cache_dtype=fp8 has no effect on the torch runner"]


def swap_two_tokens(folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


@pytest.mark.parametrize(
    ("config", "damage", "reason"),
    [
        ({"method": "eagle3"}, str, "Only vLLM has the method 'eagle3'"),
        ({"method": "draft_model", "model": None}, str, 'needs a "model"'),
        ({"num_speculative_tokens": "x"}, str, "num_speculative_tokens"),
        ({"prompt_lookup_min": 3, "prompt_lookup_max": 2}, str, "Lower prompt_lookup_min"),
        ({"model": "/no/such/folder"}, str, "no such draft model"),
        ({}, lambda folder: models.save_tiny(folder, "llama", vocab_size=49152, hidden_size=240), "too slow"),
        ({}, swap_two_tokens, "another vocabulary"),
        ({}, lambda folder: (folder / "model.safetensors").write_text("?"), "Cannot load the weights"),
        ({}, lambda folder: resave(folder, "llama", vocab_size=49152, hidden_size=12), "do not fit its config.json"),
        ({}, lambda folder: models.save_tiny(folder, "bloom", vocab_size=49152), "needs the fallback runner"),
    ],
)
def test_a_model_serves_without_speculation_that_cannot_work(tiny, tmp_path_factory, caplog, config, damage, reason):
    draft = shutil.copytree(tiny, tmp_path_factory.mktemp("draft") / "model")
    damage(draft)
    context = context_for(tiny, OPTION_SPECULATIVE_CONFIG=json.dumps({"model": str(draft)} | config))
    engine = load_backend(context).engine
    run(engine, [([5] * 20, Sampling(max_new_tokens=9))])
    assert engine.usage().num_drafted == 0
    (warning,) = warnings_in(caplog)
    assert re.search(f"option.speculative_config: serving without speculation. .*{reason}", warning)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"OPTION_SPECULATIVE_LENGTH": "3"}, "has no effect without option.speculative_model"),
        ({"OPTION_SPECULATIVE_LENGTH": "many", "OPTION_SPECULATIVE_MODEL": "[ngram]"}, "many: expected an integer"),
        ({"OPTION_SPECULATIVE_CONFIG": "{'method': 'ngram'}"}, "expected a JSON object"),
    ],
)
def test_a_bad_setting_for_speculation_draws_one_warning(tiny, caplog, settings, expected):
    load_backend(context_for(tiny, **settings))
    (warning,) = warnings_in(caplog)
    assert expected in warning
