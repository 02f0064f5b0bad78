import json
import os
import shutil
import sys

import pytest
import torch

from rollserve.errors import StartupError
from rollserve.handlers.choice import plan_backend
from tests.backends import rig
from tests.backends.tiny import save_tiny_checkpoint

pytestmark = pytest.mark.usefixtures("doubles")

NXDI, TNX = "neuronx_distributed_inference", "transformers_neuronx"


def loaded_by(loader):
    from neuronx_distributed_inference.models import NeuronLlamaForCausalLM
    from transformers_neuronx import NeuronAutoModelForCausalLM

    return {"nxdi": NeuronLlamaForCausalLM, "tnx": NeuronAutoModelForCausalLM}[loader].instances


def of_type(tiny, folder, model_type):
    """With no weights, as before their download."""
    shutil.copytree(tiny, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": model_type}))
    return folder


@pytest.mark.parametrize(("absent", "expected"), [(None, [1, 0]), (TNX, [1, 0]), (NXDI, [0, 1])])
def test_whichever_library_is_installed_serves(tiny, monkeypatch, absent, expected):
    instances = loaded_by("nxdi"), loaded_by("tnx")
    for name in [name for name in sys.modules if name.partition(".")[0] == absent]:
        monkeypatch.setitem(sys.modules, name, None)
    with rig.open_engine(tiny, "neuronx"):
        assert list(map(len, instances)) == expected


def test_djls_options_reach_transformers_neuronx(tiny):
    options = {
        "rolling_batch": "tnx",
        "n_positions": 200,
        "context_length_estimate": "64, 32",
        "max_rolling_batch_size": 3,
        "dtype": "bf16",
        "quantize": "static_int8",
        "fuse_qkv": True,
        "group_query_attention": "replicated-heads",
        "neuron_optimize_level": 1,
        "enable_saturate_infinity": True,
        "compiled_graph_path": "graphs",
    }
    os.environ["NEURON_CC_FLAGS"] = "--model-type=transformer"
    with rig.open_engine(tiny, "", ("nc2", "nc3"), **options):
        (model,) = loaded_by("tnx")
    assert (model.tp_degree, model.batch_size, model.amp) == (2, 3, "bf16")
    assert model.n_positions == model.context_length_estimate == [32, 64, 200]
    config = model.neuron_config
    assert (config.quant.dequant_dtype, config.fuse_qkv, config.group_query_attention) == (
        "bf16",
        True,
        "replicated-heads",
    )
    assert os.environ["NEURON_CC_FLAGS"] == "--model-type=transformer -O1 --enable-saturate-infinity"
    assert os.environ["NEURON_COMPILE_CACHE_URL"] == str(tiny / "graphs")


def test_the_defaults_are_the_checkpoints_width_and_an_affordable_window(tmp_path):
    folder = save_tiny_checkpoint(tmp_path / "long", dtype="bfloat16", max_position_embeddings=131072)
    with rig.open_engine(folder, "neuronx", max_rolling_batch_size=2):
        config = loaded_by("nxdi")[0].neuron_config
    assert (config.torch_dtype, config.tp_degree, config.seq_len) == (torch.bfloat16, 2, 2048)
    assert config.context_encoding_buckets == config.token_generation_buckets == [128, 256, 512, 1024, 2048]


@pytest.mark.parametrize("loader", ["nxdi", "tnx"])
def test_compiled_artifacts_are_reused_until_something_changes(tiny, loader):
    outputs = []
    for options in ({}, {}, {"n_positions": 100}, {}, {"neuron_optimize_level": 3}):
        with rig.open_engine(tiny, "neuronx", model_loader=loader, **options) as engine:
            outputs.append(rig.Driver(engine).run([5, 6, 7]).tokens)
    assert [model.has_compiled for model in loaded_by(loader)] == [True, False, True, False, True]
    assert outputs == [outputs[0]] * 5


@pytest.mark.parametrize(
    ("model_type", "ending"),
    [
        ("gemma", "The huggingface entrypoint serves it on a CPU or a GPU, and vllm, trtllm and openvino may."),
        ("gpt2", "The huggingface entrypoint serves it"),
        ("mllama", "The huggingface entrypoint serves it"),
        ("from_the_future", "does not know it either."),
    ],
)
def test_a_type_that_the_libraries_lack_is_refused_without_its_weights(tiny, tmp_path, model_type, ending):
    with pytest.raises(StartupError) as refusal:
        plan_backend(rig.context(of_type(tiny, tmp_path / "model", model_type), "neuronx"))
    assert f"model_type '{model_type}'" in str(refusal.value)
    assert "inference serves dbrx, gemma3, gpt_oss, llama, mistral, mixtral, qwen2, qwen3;" in str(refusal.value)
    assert "transformers-neuronx serves code_llama, llama, mistral, mixtral." in str(refusal.value)
    assert ending in str(refusal.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": ()}, "neuron-ls lists none"),
        ({"quantize": "int8", "model_loader": "nxdi"}, "^OPTION_QUANTIZE: .*needs transformers-neuronx"),
        ({"quantize": "awq"}, "^OPTION_QUANTIZE: .*expected one of int8"),
        ({"model_loader": "optimum"}, "^OPTION_MODEL_LOADER: .*expected one of auto, nxdi, tnx"),
        ({"context_length_estimate": "64,512"}, "^OPTION_CONTEXT_LENGTH_ESTIMATE: .*window of 256"),
        ({"context_length_estimate": "64,,"}, "^OPTION_CONTEXT_LENGTH_ESTIMATE: .*expected a list"),
        ({"pipeline_parallel_degree": 2}, "^OPTION_PIPELINE_PARALLEL_DEGREE: "),
    ],
)
def test_what_cannot_work_is_refused_before_compiling(tiny, options, message):
    with pytest.raises(StartupError, match=message):
        plan_backend(rig.context(tiny, "neuronx", **options))
