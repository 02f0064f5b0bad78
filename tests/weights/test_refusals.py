"""A quantized checkpoint that is damaged, unknown or at odds with the settings is refused by `check`, by name."""

import json
import logging
import os
import random
import re
import shutil

import pytest
import torch

from rollserve.engine.runners import widening
from rollserve.errors import StartupError
from rollserve.handlers.huggingface import precision
from rollserve.sampling import Sampling
from tests.backends.tiny import save_tiny_checkpoint
from tests.support import models, quantizers as q
from tests.support.engines import run
from tests.support.loading import context_for, load_backend
from tests.support.mocks import model_hub

UP = "model.layers.1.mlp.up_proj"
WRITERS = {
    "awq": q.awq(32),
    "gptq": q.gptq(4, 32, sym=False, order_by=str),
    "packed": q.compressed_tensors("W4A16_ASYM", group_size=32),
    "compressed fp8": q.compressed_tensors("FP8_DYNAMIC"),
    "fp8": q.fp8([32, 32]),
    "nf4": q.bitsandbytes("nf4", nested=True),
    "int8": q.bitsandbytes("int8"),
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    source = save_tiny_checkpoint(tmp_path_factory.mktemp("source"), hidden_size=96, intermediate_size=64)
    quantized = {name: q.quantize(source, tmp_path_factory.mktemp("q"), each)[0] for name, each in WRITERS.items()}
    return quantized | {"floats": source}


@pytest.fixture
def copy_of(originals, tmp_path):
    return lambda name: shutil.copytree(originals[name], tmp_path / "model")


def tensor(suffix, change):
    """`change` gives the new tensor, or None to leave it out."""

    def edit(tensors):
        if (changed := change(tensors.pop(f"{UP}.{suffix}", None))) is not None:
            tensors[f"{UP}.{suffix}"] = changed

    return lambda folder: q.edit_tensors(folder, edit)


def stated(**changes):
    def edit(folder):
        given = json.loads((folder / "config.json").read_text()).get("quantization_config", {})
        q.edit_config(folder, quantization_config=given | changes)

    return edit


def cut_short(folder):
    os.truncate(folder / "model.safetensors", (folder / "model.safetensors").stat().st_size - 1)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("awq", tensor("scales", lambda each: each / 0), rf"{UP}\.scales has scales that are not finite.*again"),
        ("awq", tensor("qzeros", lambda _: None), rf"there is no {UP}\.qzeros"),
        ("awq", tensor("act.scales", lambda _: torch.ones(64)), rf"{UP}\.act\.scales.* has no place"),
        ("awq", stated(group_size=16), r"qzeros is I32 of shape \[\d, \d+\], and quantization_config implies I32 of"),
        ("awq", stated(version="gemv"), "AWQ of version gemv.*another format"),
        ("awq", stated(bits="four"), r"value that we do not know.*\$\.bits"),
        ("awq", lambda folder: q.edit_config(folder, intermediate_size=96), r"down_proj\.weight has another shape"),
        ("awq", lambda folder: q.edit_config(folder, quantization_config=None), r"qzeros belongs to a quantized layer"),
        ("awq", cut_short, r"model\.safetensors: .*fetch it again"),
        ("gptq", tensor("g_idx", lambda each: each + 1), rf"{UP}\.g_idx does not put 32 inputs in each group"),
        ("gptq", tensor("bias", lambda each: each + 1), rf"no place for, such as {UP}\.bias"),
        ("gptq", stated(bits=3), "3 bits, and only 4 and 8"),
        ("gptq", stated(checkpoint_format="bitblas"), "format bitblas"),
        ("gptq", stated(checkpoint_format="marlin"), "the marlin layout.*GPTQ or AWQ"),
        ("gptq", stated(is_marlin_format=True), "the marlin layout"),
        ("gptq", stated(checkpoint_format="marlin_24"), "the gptq_marlin_24 layout"),
        ("gptq", stated(quant_method="squeezellm"), "the squeezellm layout"),
        ("gptq", stated(quant_method="tomorrow"), "its quantization method is tomorrow"),
        ("packed", tensor("weight_shape", lambda each: each << 30), rf"{UP}\.weight_scale is F32 of shape"),
        ("packed", tensor("weight_shape", lambda each: -each), rf"{UP}\.weight_shape is \[-64, -96\]"),
        ("packed", tensor("weight_zero_point", lambda each: each[1:]), rf"{UP}\.weight_zero_point is I32 of shape"),
        ("compressed fp8", tensor("weight_scale", lambda _: None), rf"{UP}\.weight is F8_E4M3, and has no place"),
        ("fp8", tensor("weight_scale_inv", lambda each: each * torch.nan), "weight_scale_inv has scales that are not"),
        ("fp8", lambda folder: q.edit_config(folder, quantization_config=None), "belongs to a quantized layer"),
        ("nf4", tensor("weight.quant_state.bitsandbytes__nf4", lambda each: each[:9]), "__nf4 cannot be read"),
        ("nf4", tensor("weight.nested_absmax", lambda each: each / 0), "nested_absmax has scales that are not finite"),
        ("nf4", tensor("weight", lambda each: each[1:]), rf"{UP}\.weight is U8 of shape \[3071, 1\]"),
        ("int8", tensor("SCB", lambda each: each / 0), "SCB has scales that are not finite"),
    ],
)
def test_a_bad_checkpoint_is_a_blocker(copy_of, check, name, damage, message):
    damage(folder := copy_of(name))
    assert re.search(rf"^blocker weights: .*{message}", findings := check(folder), re.MULTILINE), findings


def test_an_fp8_weight_that_is_not_a_number_stops_the_load(copy_of):
    tensor("weight", lambda each: (each.float() * torch.nan).to(each.dtype))(folder := copy_of("fp8"))
    with pytest.raises(StartupError, match=rf"{UP}\.weight has weights that are not numbers"):
        load_backend(context_for(folder))


@pytest.mark.parametrize("name", ["awq", "nf4"])
def test_scales_on_the_hub_are_checked_once_they_are_fetched(copy_of, tmp_path, monkeypatch, check, name):
    tensor("scales" if name == "awq" else "weight.quant_map", lambda each: each / 0)(folder := copy_of(name))
    with model_hub("org/m", {path.name: path.read_bytes() for path in folder.iterdir()}, tmp_path / "hub", monkeypatch):
        assert "ok runner: native" in check("org/m")
        with pytest.raises(StartupError, match="has scales that are not finite"):
            load_backend(context_for("org/m"))


def test_an_old_checkpoint_of_autogptq(copy_of):
    folder = copy_of("gptq")
    config = json.loads((folder / "config.json").read_text())
    given = config.pop("quantization_config")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "quantize_config.json").write_text(
        json.dumps({key: given[key] for key in ("bits", "group_size", "desc_act")})
    )
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")
    assert load_backend(context_for(folder)).engine.runner.description.startswith("GPTQ int4 weights")


@pytest.mark.parametrize("content", ['{"bits": 4, "desc_act": false}', '{"something": "else"}'])
def test_such_a_file_beside_float_weights_changes_nothing(copy_of, content):
    ((folder := copy_of("floats")) / "quantize_config.json").write_text(content)
    assert load_backend(context_for(folder, OPTION_QUANTIZE="int8")).engine.runner.description.startswith(
        "int8 weights"
    )


@pytest.mark.parametrize("name", WRITERS)
def test_random_damage_is_refused_or_harmless(originals, tmp_path, name):
    changes = [
        *(
            lambda _: None,
            lambda each: each.flatten()[:0],
            torch.flatten,
            lambda each: each[None],
            lambda each: each.transpose(0, -1),
        ),
        *(lambda each: each[1:], lambda each: each[..., :1], torch.Tensor.float, torch.Tensor.char, torch.Tensor.int),
        lambda each: torch.randint_like(each.flatten().view(torch.uint8), 256).view(each.dtype).view(each.shape),
    ]
    values, refusals = [None, -1, 0, 1, 8, 48, 1 << 40, "x", True, [], [0, 0], [1, 1], {}, {"a": 1}], 0
    for seed in range(int(os.environ.get("FUZZ_EXAMPLES", 25))):
        rng, folder = random.Random(seed), shutil.copytree(originals[name], tmp_path / "model", dirs_exist_ok=True)
        torch.manual_seed(seed)
        config = json.loads((folder / "config.json").read_text())["quantization_config"]
        if seed % 3:
            names = [key for key in q.load_file(folder / "model.safetensors") if key.startswith(UP)]
            change = rng.choice(changes)
            tensor(rng.choice(sorted(names)).removeprefix(f"{UP}."), lambda each, f=change: f(torch.atleast_1d(each)))(
                folder
            )
        else:
            part = config["config_groups"]["group_0"]["weights"] if "config_groups" in config and seed % 2 else config
            part[rng.choice(sorted(part))] = rng.choice(values)
            q.edit_config(folder, quantization_config=config)
        try:
            run(load_backend(context_for(folder)).engine, [([3, 4], Sampling(max_new_tokens=1))])
        except StartupError:
            refusals += 1
    assert refusals


# The settings


@pytest.mark.parametrize(
    ("name", "settings", "served"),
    [
        ("awq", {"OPTION_QUANTIZE": "awq"}, "AWQ int4 weights, float32"),
        ("awq", {"OPTION_QUANTIZATION": "awq_marlin", "OPTION_DTYPE": "fp16"}, "AWQ int4 weights, float32"),
        ("awq", {"OPTION_QUANTIZE": "int8"}, "AWQ int4 weights, int8"),
        ("gptq", {"OPTION_QUANTIZE": "GPTQ"}, "GPTQ int4 weights, float32"),
        ("packed", {"OPTION_QUANTIZE": "compressed-tensors"}, "int4 weights, float32"),
        ("compressed fp8", {"OPTION_QUANTIZE": "fp8"}, "FP8 weights, float32"),
        ("fp8", {"OPTION_QUANTIZE": "fp8"}, "FP8 weights, float32"),
        ("nf4", {"OPTION_LOAD_IN_4BIT": "true", "OPTION_LOAD_IN_8BIT": "false"}, "bitsandbytes nf4 weights, float32"),
        ("floats", {"OPTION_LOAD_IN_4BIT": "false"}, "float32 weights, float32"),
        ("int8", {"OPTION_QUANTIZE": "bitsandbytes"}, "bitsandbytes int8 weights, float32"),
    ],
)
def test_a_setting_may_name_the_checkpoints_own_format(originals, name, settings, served):
    assert load_backend(context_for(originals[name], **settings)).engine.runner.description.startswith(served)


@pytest.mark.parametrize(
    ("settings", "width"),
    [
        *(({"OPTION_QUANTIZE": value}, "int8") for value in ("fp8", "bitsandbytes8", "bitsandbytes", "smoothquant")),
        *(({"OPTION_QUANTIZE": value}, "int8") for value in ("dynamic_int8", "deepspeedfp")),
        ({"OPTION_QUANTIZE": "bitsandbytes4"}, "int4"),
        ({"OPTION_QUANTIZE": "bitsandbytes", "OPTION_ROLLING_BATCH": "vllm"}, "int4"),
        ({"OPTION_LOAD_IN_8BIT": "true"}, "int8"),
        ({"OPTION_LOAD_IN_4BIT": "True"}, "int4"),
    ],
)
def test_quantizing_at_load_uses_our_nearest_format(originals, caplog, settings, width):
    with caplog.at_level(logging.INFO):
        runner = load_backend(context_for(originals["floats"], **settings)).engine.runner
    assert runner.description.startswith(f"{width} weights, int8 activations")
    assert re.search(rf"{next(iter(settings))}: .* quantized to {width}, which is our nearest", caplog.text)


@pytest.mark.parametrize("is_installed", [True, False])
@pytest.mark.parametrize("rolling_batch", ["auto", "disable"])
def test_without_the_native_runner_bitsandbytes_quantizes_if_it_can(
    tmp_path, monkeypatch, caplog, is_installed, rolling_batch
):
    folder = save_tiny_checkpoint(tmp_path, "bloom", hidden_size=96, head_dim=..., num_key_value_heads=...)
    monkeypatch.setattr(precision, "find_spec", lambda _: is_installed)
    backend = load_backend(context_for(folder, OPTION_LOAD_IN_8BIT="true", OPTION_ROLLING_BATCH=rolling_batch))
    model = backend.pipeline.model if rolling_batch == "disable" else backend.engine.runner._model
    assert model.transformer.h[0].mlp.dense_h_to_4h.weight.dtype == (torch.int8 if is_installed else torch.float32)
    assert ("the weights stay floats. Install bitsandbytes" in caplog.text) != is_installed
    assert len(models.greedy(model, [3, 4], 2)) == 2


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("gptq", {"OPTION_QUANTIZE": "awq"}, "OPTION_QUANTIZE: .* is quantized with gptq, and not with awq"),
        ("awq", {"OPTION_QUANTIZE": "fp8"}, "is quantized with awq, and not with fp8"),
        ("packed", {"OPTION_QUANTIZE": "fp8"}, "is quantized with compressed-tensors, and not with fp8"),
        ("gptq", {"OPTION_QUANTIZE": "marlin"}, "is quantized with gptq, and not with marlin"),
        (
            "nf4",
            {"OPTION_LOAD_IN_8BIT": "true"},
            "OPTION_LOAD_IN_8BIT: .*with bitsandbytes4, and not with bitsandbytes8",
        ),
        ("floats", {"OPTION_QUANTIZE": "awq"}, "is not quantized, and awq names a checkpoint that is.*int8"),
        ("floats", {"OPTION_LOAD_IN_4BIT": "true", "OPTION_LOAD_IN_8BIT": "true"}, "4BIT: .*contradicts .*8BIT"),
        ("floats", {"OPTION_LOAD_IN_4BIT": "true", "OPTION_QUANTIZE": "int8"}, "4BIT: .*contradicts .*OPTION_QUANTIZE"),
    ],
)
def test_a_contradiction_names_both_sides(originals, check, name, settings, message):
    assert re.search(rf"^blocker \w+: .*{message}", findings := check(originals[name], **settings), re.MULTILINE), (
        findings
    )


def test_check_says_what_widening_costs(tmp_path, check, monkeypatch):
    source = save_tiny_checkpoint(tmp_path / "source", hidden_size=768, intermediate_size=2048, head_dim=128)
    folder, _ = q.quantize(source, tmp_path, q.awq())
    monkeypatch.setattr(widening, "find_spec", lambda _: None)
    assert "ok memory: 7 MB of weights" in check(folder)
    findings = check(folder, OPTION_RUNNER="torch")
    assert "14 quantized tensors are widened from 6 MB to 48 MB. Install gptqmodel" in findings
    assert "ok memory: 49 MB of weights" in findings
