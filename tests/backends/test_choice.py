"""Which entrypoint serves, on which devices, and what is said when its library is not there."""

import contextlib
import importlib
import importlib.util
import json
import sys

import pytest

from djl_python.huggingface import HuggingFaceService
from djl_python.tensorrt_llm import TRTLLMService
from djl_python.test_model import create_json_request
from djl_python.transformers_neuronx import TransformersNeuronXService
from rollserve import host
from rollserve.errors import StartupError
from rollserve.frontend.fleet.placement import Placer
from rollserve.handlers.choice import entrypoint_name, plan_backend
from rollserve.host import Host
from rollserve.worker.djl import wrapped
from tests.backends import rig
from tests.backends.tiny import save_tiny_checkpoint
from tests.support.deploy import write
from tests.support.loading import context_for, load_backend
from tests.support.models import erase_values

INF2 = Host(8, neuron_cores=tuple(f"nc{core}" for core in range(4, 10)))
VLLM = pytest.param("vllm", marks=rig.needs_vllm)


def without(*modules):
    return pytest.mark.skipif(any(map(importlib.util.find_spec, modules)), reason="the library is installed")


@pytest.mark.parametrize(
    ("entrypoint", "options", "expected"),
    [
        ("", {}, "huggingface"),
        ("", {"rolling_batch": "trtllm"}, "trtllm"),
        ("", {"rolling_batch": "vllm"}, "vllm"),
        ("djl_python.huggingface", {"rolling_batch": "vllm"}, "vllm"),
        ("djl_python.huggingface", {"rolling_batch": "trtllm"}, "trtllm"),
        ("djl_python.lmi_vllm.vllm_async_service", {}, "vllm"),
        ("djl_python.transformers_neuronx", {"rolling_batch": "vllm"}, "neuronx"),
    ],
)
def test_the_settings_choose(tiny, tmp_path, monkeypatch, entrypoint, options, expected):
    monkeypatch.syspath_prepend(write(tmp_path, {"vllm/__init__.py": ""}))  # The choice only looks for the package.
    assert entrypoint_name(rig.context(tiny, entrypoint, **options).model) == expected


def test_a_tensor_degree_on_a_neuron_machine_means_neuronx(tiny, monkeypatch):
    models = [rig.context(tiny, name, tensor_parallel_degree=2).model for name in ("", "huggingface")]
    monkeypatch.setenv("NEURON_RT_VISIBLE_CORES", "0-1")
    assert list(map(entrypoint_name, models)) == ["neuronx", "huggingface"]


@without("vllm")
def test_djls_vllm_batch_is_ours_where_vllm_is_missing_and_the_log_says_so(tiny, caplog):
    with rig.open_engine(tiny, "", rolling_batch="vllm", fuse_qkv=True) as engine:
        assert engine.limits.can_resume
    assert "ask for vLLM, which is not installed" in caplog.text
    assert "option.fuse_qkv=True has no effect on the huggingface entrypoint" in caplog.text


@pytest.mark.parametrize(
    ("entrypoint", "message"),
    [
        pytest.param("trtllm", r"tensorrt-llm is not installed.*'\.\[trtllm\]'", marks=without("tensorrt_llm")),
        pytest.param("vllm", r"vllm is not installed.*option\.pythonExecutable", marks=without("vllm")),
        pytest.param("openvino", r"openvino-genai is not installed.*'\.\[openvino\]'", marks=without("openvino_genai")),
        pytest.param(
            "neuronx",
            "inference is not installed.*transformers-neuronx is not installed.*AWS's Neuron package index",
            marks=without("transformers_neuronx", "neuronx_distributed_inference"),
        ),
    ],
)
def test_a_missing_library_stops_the_start_and_nothing_stands_in(tiny, tmp_path, entrypoint, message):
    with rig.own_environment(tmp_path), pytest.raises(StartupError, match=message):
        load_backend(rig.context(tiny, entrypoint))


@without("transformers_neuronx", "neuronx_distributed_inference")
@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"transformers_neuronx/__init__.py": ""}, "transformers-neuronx has no .* placeholder"),
        ({"neuronx_distributed_inference/__init__.py": ""}, "inference has no .* placeholder"),
        (
            {"transformers_neuronx-0.1.dist-info/METADATA": "Name: transformers-neuronx\nVersion: 0.1\n"},
            r"transformers-neuronx 0\.1 has no .* placeholder",
        ),
        ({"transformers_neuronx/__init__.py": "import torch_neuronx"}, "cannot be imported .*'torch_neuronx'"),
    ],
)
def test_a_placeholder_or_a_broken_install_is_told_from_the_real_thing(tiny, tmp_path, doubles, files, message):
    sys.path[0] = str(write(tmp_path, files))  # in place of the doubles
    with pytest.raises(StartupError, match=message):
        load_backend(rig.context(tiny, "neuronx"))


@pytest.mark.parametrize("entrypoint", ["trtllm", "neuronx", VLLM])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rolling_batch": "disable"}, "^OPTION_ROLLING_BATCH: .*always uses a rolling batch"),
        ({"enable_streaming": True}, "^OPTION_ENABLE_STREAMING: .*always uses a rolling batch"),
        ({"task": "text-embedding"}, "is a llama for text-embedding. Use option.entryPoint=huggingface"),
        ({"max_model_len": 999}, "more than the 256 positions"),
        ({"chat_template": "{% for %}"}, "^OPTION_CHAT_TEMPLATE: "),
    ],
)
def test_planning_refuses_what_no_vendor_does(tiny, doubles, entrypoint, options, message):
    with pytest.raises(StartupError, match=message):
        plan_backend(rig.context(tiny, entrypoint, **options))


@pytest.mark.parametrize("entrypoint", ["huggingface", "trtllm", "neuronx", VLLM])
def test_planning_needs_no_weights(tmp_path, doubles, entrypoint):
    folder = save_tiny_checkpoint(tmp_path / "model")
    if entrypoint == "huggingface":  # It reads the tensors' names and shapes, but none of their numbers.
        erase_values(folder / "model.safetensors")
    else:
        (folder / "model.safetensors").unlink()
    plan_backend(rig.context(folder, entrypoint))
    (folder / "tokenizer.json").unlink()
    with pytest.raises(StartupError, match="tokenizer"):
        plan_backend(rig.context(folder, entrypoint))


def groups(machine, **environ):
    return [";".join(group) for group in Placer(machine, {}).groups(context_for("org/x", **environ).model.settings)]


@pytest.mark.parametrize(
    ("machine", "environ", "expected"),
    [
        (INF2, {}, [""]),
        (INF2, {"OPTION_TENSOR_PARALLEL_DEGREE": "2"}, ["nc4;nc5", "nc6;nc7", "nc8;nc9"]),
        (INF2, {"OPTION_TENSOR_PARALLEL_DEGREE": "4", "OPTION_ENTRYPOINT": "my_handler"}, ["nc4;nc5;nc6;nc7"]),
        (INF2, {"OPTION_TENSOR_PARALLEL_DEGREE": "max"}, ["nc4;nc5;nc6;nc7;nc8;nc9"]),
        (INF2, {"SERVING_LOAD_ON_DEVICES": "nc9;nc5"}, ["nc9", "nc5"]),
        (INF2, {"OPTION_TENSOR_PARALLEL_DEGREE": "2", "OPTION_ENTRYPOINT": "huggingface"}, [""]),
        (Host(8, ("0", "1")), {"OPTION_ENTRYPOINT": "openvino"}, [""]),
        (Host(8, ("0", "1")), {"OPTION_ENTRYPOINT": "neuronx"}, [""]),
        (
            Host(8, ("0", "1")),
            {"OPTION_ENTRYPOINT": "vllm", "OPTION_DISTRIBUTED_EXECUTOR_BACKEND": "ray", "SM_NUM_GPUS": "16"},
            ["0;1"],
        ),
    ],
)
def test_each_worker_gets_devices_of_its_own(machine, environ, expected):
    assert groups(machine, **environ) == expected


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        ({"OPTION_TENSOR_PARALLEL_DEGREE": "8"}, "would need 8 Neuron cores, and there are 6"),
        ({"SERVING_LOAD_ON_DEVICES": "nc0"}, r"nc0 is not one of this machine's Neuron cores \(nc4;"),
        ({"SERVING_LOAD_ON_DEVICES": "nc4;nc6", "OPTION_TENSOR_PARALLEL_DEGREE": "2"}, "must be consecutive"),
        ({"SERVING_LOAD_ON_DEVICES": "nc4", "OPTION_ENTRYPOINT": "vllm"}, "need option.entryPoint=neuronx"),
    ],
)
def test_neuron_cores_that_cannot_be_given(environ, message):
    with pytest.raises(StartupError, match=message):
        groups(INF2, **environ)


@pytest.mark.parametrize(
    ("listing", "environ", "expected"),
    [
        ('[{"nc_count": 2}, {"nc_count": 2}]', {}, "nc0 nc1 nc2 nc3"),
        ('[{"nc_count": 2}, {"nc_count": 2}]', {"NEURON_RT_NUM_CORES": "3"}, "nc0 nc1 nc2"),
        ('[{"nc_count": 8}]', {"NEURON_RT_VISIBLE_CORES": "2-4,7"}, "nc2 nc3 nc4 nc7"),
        ("no neuron device found", {}, ""),
    ],
)
def test_neuron_cores_come_from_the_driver(tmp_path, listing, environ, expected):
    write(tmp_path, {"neuron-ls": f"#!/bin/sh\necho '{listing}'\n"}).joinpath("neuron-ls").chmod(0o755)
    assert host.visible_neuron_cores({"PATH": str(tmp_path), **environ}) == tuple(expected.split())


@pytest.mark.parametrize(
    ("service", "entrypoint"),
    [(TRTLLMService, "trtllm"), (TransformersNeuronXService, "neuronx")],
    ids=["trt", "neuron"],
)
def test_a_model_py_can_wrap_djls_service_class(tiny, doubles, monkeypatch, service, entrypoint):
    def text(service, entrypoint):
        monkeypatch.setattr(wrapped, "worker_state", wrapped.WorkerState(rig.context(tiny, entrypoint)))
        (instance := service()).initialize({"model_dir": str(tiny)})
        request = create_json_request({"inputs": "Hello", "parameters": {"max_new_tokens": 9}})
        with contextlib.closing(instance.rolling_batch):
            return json.loads(instance.inference(request).content.value_at(0))["generated_text"]

    assert text(service, entrypoint) == text(HuggingFaceService, "huggingface") != ""
