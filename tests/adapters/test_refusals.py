"""Adapters that cannot work, and deployments that have some."""

import contextlib
import json
import os
import shutil

import pytest
import torch
from hypothesis import given, settings, strategies as st
from safetensors.torch import load_file

from rollserve.config.adapters import Adapter, is_adapter_name
from rollserve.errors import AdapterError
from tests.backends.tiny import save_tiny_checkpoint
from tests.support import models
from tests.support.adapters import KINDS, edit_config, edit_tensors, save_adapter
from tests.support.deploy import write
from tests.support.loading import context_for, load_backend

FIRST = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def loader(base):
    return load_backend(context_for(base, OPTION_ENABLE_LORA="true", OPTION_MAX_LORA_RANK="32")).adapters


@pytest.fixture
def adapter(three, tmp_path):
    return shutil.copytree(three[0], tmp_path / "adapter")


def refusal(loader, folder):
    """Checking and loading refuse alike."""
    messages = set()
    for attempt in (loader.check, loader.load):
        with pytest.raises(AdapterError) as error:
            attempt(Adapter.at("a", "", folder))
        messages.add(str(error.value))
    (message,) = messages
    return message


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("peft_type", "IA3"),
        ("init_lora_weights", "pissa_niter_4"),
        ("init_lora_weights", "loftq"),
        ("alora_invocation_tokens", [5]),
        ("layer_replication", [[0, 1]]),
        ("target_parameters", ["mlp.experts.gate_up_proj"]),
        ("trainable_token_indices", [3]),
        ("use_qalora", True),
        ("use_bdlora", {"nblocks": 2}),
        ("arrow_config", {"top_k": 2}),
        ("use_next_years_variant", True),
        ("use_dora", True),
        ("lora_bias", True),
        ("r", 8),
        ("r", 0),
        ("r", "16"),
        ("lora_alpha", float("nan")),
        ("rank_pattern", {"q_proj": 4}),
    ],
)
def test_a_field_is_refused_by_name(loader, adapter, field, value):
    edit_config(adapter, **{field: value})
    assert field in refusal(loader, adapter)


def test_an_unknown_field_that_names_no_variant_draws_a_warning(loader, adapter, caplog):
    edit_config(adapter, trained_by="me", use_next_years_variant=False)
    assert loader.load(Adapter.at("a", "", adapter)).num_bytes
    assert caplog.messages == ["adapter_config.json has the unknown field 'trained_by', which is ignored"]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda own: own[f"{FIRST}.lora_B.weight"][3].fill_(torch.nan), "q_proj.lora_B.weight has values that are not"),
        (lambda own: own[f"{FIRST}.lora_A.weight"][0].fill_(torch.inf), "q_proj.lora_A.weight has values that are not"),
        (lambda own: own.pop(f"{FIRST}.lora_B.weight"), "q_proj lacks its lora_B"),
        (lambda own: own.update({f"{FIRST}.lora_B.weight": torch.ones(95, 16)}), "(95, 16), and this model needs (96"),
        (lambda own: own.update({f"{FIRST}.lora_A.weight": torch.ones(16)}), "shapes (16,)"),
        (lambda own: own.update({f"{FIRST}.lora_A.weight": torch.ones(16, 72).int()}), "is of type I32"),
        (lambda own: own.update({f"{FIRST}.lora_E": torch.ones(3)}), "lora_E, which is no part of LoRA"),
        (lambda own: own.update({f"{FIRST}.bias": torch.ones(96)}), "that layer has no bias here"),
        (lambda own: own.update({"base_model.model.score.weight": torch.ones(2, 72)}), "changes score, and this"),
        (lambda own: own.update({"base_model.model.lm_head.weight": torch.ones(300, 72)}), "vocabulary of 300 tokens"),
        (lambda own: own.clear(), "It has no tensors"),
    ],
)
def test_bad_tensors(loader, adapter, edit, message):
    edit_tensors(adapter, edit)
    assert message in refusal(loader, adapter)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hidden_size": 48}, "and this model needs"),
        ({"num_hidden_layers": 3}, "model.layers.2."),
        ({"num_hidden_layers": 1}, "weights for 1 blocks, and this model has 2"),
    ],
)
def test_an_adapter_for_another_base(loader, tmp_path, options, message):
    other = save_tiny_checkpoint(tmp_path / "other", **options)
    said = refusal(loader, save_adapter(other, tmp_path / "adapter", **KINDS["plain"]))
    assert message in said
    assert f"It was made for {other}" in said


def test_damaged_and_missing_files(loader, adapter):
    weights = adapter / "adapter_model.safetensors"
    os.truncate(weights, weights.stat().st_size - 100)
    assert "Cannot read adapter_model.safetensors" in refusal(loader, adapter)
    weights.unlink()
    assert "There is no adapter_model.safetensors or adapter_model.bin" in refusal(loader, adapter)
    (adapter / "adapter_config.json").write_text("{")
    assert "Cannot read adapter_config.json" in refusal(loader, adapter)
    (adapter / "adapter_config.json").unlink()
    assert "There is no adapter_config.json" in refusal(loader, adapter)


def test_a_pickle_runs_no_code(loader, adapter, tmp_path):
    class Touch:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "touched"),)

    torch.save(load_file(adapter / "adapter_model.safetensors") | {"x": Touch()}, adapter / "adapter_model.bin")
    (adapter / "adapter_model.safetensors").unlink()
    assert "holds more than tensors" in refusal(loader, adapter)
    assert not (tmp_path / "touched").exists()


def test_the_rank_is_limited_only_when_set(loader, base, tmp_path):
    assert "rank 70, and option.max_lora_rank is 32" in refusal(
        loader, save_adapter(base, tmp_path, **KINDS["high rank"])
    )


def test_files_that_change_after_registration_are_not_used(loader, adapter, three):
    registered = Adapter.at("a", "", adapter)
    shutil.copyfile(three[1] / "adapter_model.safetensors", adapter / "adapter_model.safetensors")
    with pytest.raises(AdapterError, match="have changed or gone since it was registered"):
        loader.load(registered)


def test_any_config_is_refused_or_loads(loader, adapter):
    original = json.loads((adapter / "adapter_config.json").read_text())
    atoms = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["(", "q_proj", "", "LORA"])
    values = atoms | st.lists(atoms, max_size=2) | st.dictionaries(st.sampled_from(["(", "q_proj"]), atoms)

    @settings(max_examples=200)
    @given(st.dictionaries(st.sampled_from(sorted(original)), values, max_size=2))
    def check(changes):
        (adapter / "adapter_config.json").write_text(json.dumps(original | changes))
        with contextlib.suppress(AdapterError):
            assert loader.load(Adapter.at("a", "", adapter)).num_bytes

    check()


def test_names():
    assert all(map(is_adapter_name, ["a1", "org/name-v1.2", "français", "my adapter", "arn:aws:x@3"]))
    assert not any(map(is_adapter_name, ["", "../x", "a/../b", "/a", "a/", ".a", "a\n", "a ", "a\0", "<b>", "a" * 257]))


def test_check_validates_each_adapter(check, base, three, tmp_path):
    folder = write(tmp_path / "model", {"serving.properties": f"option.model_id={base}", "adapters/README": ""})
    for name, source in zip("ab", three, strict=False):
        shutil.copytree(source, folder / "adapters" / name)
    found = check(folder, OPTION_MAX_LORAS="2")
    assert (
        f"warning adapters: {folder}/adapters holds LoRA adapters, which are not served. Set option.enable_lo" in found
    )
    assert "option.max_loras=2 has no effect in rollserve without option.enable_lora=true" in found

    edit_tensors(folder / "adapters/b", lambda own: own[f"{FIRST}.lora_B.weight"].fill_(torch.nan))
    for runner in ("native", "torch"):
        found = check(folder, OPTION_ENABLE_LORA="true", OPTION_RUNNER=runner)
        assert "ok adapters: a fits: rank 16, in 14 layers" in found
        assert f"blocker adapters: The adapter b in {folder}/adapters/b cannot be served. {FIRST}.lora_B" in found
    assert "blocker adapters: The adapter a in" in check(folder, OPTION_ENABLE_LORA="true", OPTION_MAX_LORA_RANK="8")
    assert "blocker adapters: Two adapters are named a" in check(folder, LORA_ADAPTERS=f"a={three[2]}")
    assert "there is no folder /no/such" in check(base, LORA_ADAPTERS="a=/no/such")
    assert "expected a list of ID[=PATH][@REVISION]" in check(base, LORA_ADAPTERS="a=b=c")


def test_adapters_need_a_rolling_batch(check, base):
    message = "option.enable_lora=true: adapters need text generation in a rolling batch"
    assert message in check(base, OPTION_ENABLE_LORA="true", OPTION_ROLLING_BATCH="disable")
    assert message in check(models.download(models.SST2), OPTION_ENABLE_LORA="true")
