"""The openvino entrypoint on the real library. See also test_conformance.py and test_served.py."""

import json
import shutil

import pytest

from rollserve.errors import InvalidRequestError, StartupError
from rollserve.handlers.choice import entrypoint_name, plan_backend
from rollserve.handlers.openvino import export
from tests.backends import rig
from tests.support import models

PROMPT = [5, 6, 7, 8]


@pytest.fixture(autouse=True)
def _environment(cache):
    with rig.own_environment(cache):
        yield


@pytest.fixture
def exported(tiny, cache, tmp_path):
    """As optimum-cli would leave it: the graph beside the config and the tokenizer."""
    with rig.open_engine(tiny, "openvino"):
        (graph,) = cache.rglob("openvino_model.xml")
    folder = shutil.copytree(tiny, tmp_path / "exported", ignore=shutil.ignore_patterns("*.safetensors"))
    return shutil.copytree(graph.parent, folder, dirs_exist_ok=True)


def test_a_checkpoint_is_exported_only_once(tiny, exported):
    reports = []
    with rig.open_engine(tiny, "openvino", report=reports.append):
        assert reports == ["importing the entrypoint openvino", "compiling the model for CPU"]


def test_an_export_is_recognised_and_served_in_full_precision(tiny, exported):
    assert entrypoint_name(rig.context(exported, "").model) == "openvino"
    assert not export.is_quantized(exported)
    with rig.open_engine(exported, "", max_rolling_batch_prefill_tokens=1, max_rolling_batch_size=2) as engine:
        assert rig.Driver(engine).run(PROMPT).tokens == models.greedy(models.reference_model(tiny), PROMPT, 12)


def test_a_stateless_export_is_refused_with_the_command_that_mends_it(exported):
    import openvino
    from openvino import opset13

    names = ["input_ids", "position_ids", "past_key_values.0.key", "past_key_values.0.value"]
    inputs = [opset13.parameter([-1]) for _ in names]
    for parameter, name in zip(inputs, names, strict=True):
        parameter.output(0).set_names({name})  # the exporter names these tensors, and not their layers
    openvino.save_model(openvino.Model([opset13.concat(inputs, 0)], inputs), exported / "openvino_model.xml")
    with pytest.raises(StartupError, match=r"as 2 past_key_values inputs.* --task text-generation-with-past --model"):
        plan_backend(rig.context(exported, "openvino"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "openvino_model.bin").unlink(), "not its weights"),
        (lambda f: (f / "openvino_model.xml").write_text("<net"), "Cannot read .*openvino_model.xml"),
        (lambda f: (f / "openvino_model.xml").rename(f / "openvino_config.json"), "hf download"),
    ],
)
def test_a_broken_export_explains_itself(exported, damage, message):
    damage(exported)
    with pytest.raises(StartupError, match=message):
        plan_backend(rig.context(exported, "openvino"))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("quantize", "awq", "expected one of int8, int4"),
        ("openvino_device", "TPU", "expected one that OpenVINO finds here: CPU"),
        ("kv_cache_mb", 500, "OpenVINO sizes its cache in whole GB"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(tiny, name, value, message):
    with pytest.raises(StartupError, match=f"^OPTION_{name.upper()}: .*{message}"):
        plan_backend(rig.context(tiny, "openvino", **{name: value}))


def test_a_full_cache_and_a_refused_value_fail_only_requests(exported, monkeypatch):
    import openvino_genai

    class TwoBlocks(openvino_genai.SchedulerConfig):
        def __init__(self):
            super().__init__()
            self.num_kv_blocks = 2

    monkeypatch.setattr(openvino_genai, "SchedulerConfig", TwoBlocks)
    with rig.open_engine(exported, "openvino") as engine:
        driver = rig.Driver(engine)
        with pytest.raises(InvalidRequestError, match=r"refuses this request: When 'do_sample' is true, top_p must"):
            driver.add(PROMPT, temperature=1.0, top_p=2.0)
        (failure,) = driver.run(list(range(3, 200))).deltas
        assert (failure.finish, "raise option.kv_cache_mb" in failure.error) == ("error", True)
        assert driver.run(PROMPT).finish == "length"


def test_transformers_4_is_not_left_to_misread_the_rope_of_a_newer_checkpoint(tiny, tmp_path):
    import transformers

    if not transformers.__version__.startswith("4."):
        pytest.skip("transformers 5 reads both spellings")
    folder = shutil.copytree(tiny, tmp_path / "newer")
    config = json.loads((folder / "config.json").read_text())
    del config["rope_theta"]
    config["rope_parameters"] = {"rope_type": "default", "rope_theta": 500000.0}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=r'Add "rope_theta": 500000\.0 beside'):
        plan_backend(rig.context(folder, "openvino"))
    (folder / "config.json").write_text(json.dumps(config | {"rope_theta": 500000.0}))
    plan_backend(rig.context(folder, "openvino"))
