"""GGUF files mean to us what they mean to llama.cpp and to the gguf package."""

import random
from dataclasses import dataclass

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from benchmarks.peers.gguf_file import write_gguf
from rollserve.engine.precision import Precision
from rollserve.engine.runners.native import _kernels
from rollserve.engine.weights.gguf.blocks import BLOCK_TYPES
from rollserve.handlers.checkpoint.opening import open_checkpoint
from rollserve.sampling import Sampling
from tests.backends.tiny import VOCAB_SIZE, save_tiny_checkpoint
from tests.support import llama_cpp, models
from tests.support.cases import GRANITE, LLAMA3, YARN
from tests.support.engines import run, tokens
from tests.support.loading import context_for, load_backend
from tests.support.native import all_logits, reference_logits, runner_of

TOKENS = random.Random(1).choices(range(3, VOCAB_SIZE), k=40)
SIZES = {"hidden_size": 96, "intermediate_size": 160}
GEMMA = {"sliding_window": 21, "query_pre_attn_scalar": 16}
FAMILIES = {
    "llama": ("llama", {"attention_bias": True, "tie_word_embeddings": True}),
    "llama 3": ("llama", {"rope_scaling": LLAMA3}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen2": ("qwen2", {"rope_scaling": YARN}),
    "qwen3": ("qwen3", {}),
    "qwen3_moe": (
        "qwen3_moe",
        {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True},
    ),
    "phi3": ("phi3", {"partial_rotary_factor": 0.5}),
    "gemma": ("gemma", {}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}),
    "gemma3": ("gemma3_text", GEMMA | {"num_hidden_layers": 6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "granite": ("granite", GRANITE),
    "olmo2": ("olmo2", {}),
}


@dataclass
class Converted:
    checkpoint: object
    file: object


@pytest.fixture(scope="module", params=FAMILIES)
def converted(request, tmp_path_factory):
    (family, config), folder = FAMILIES[request.param], tmp_path_factory.mktemp("family")
    checkpoint = save_tiny_checkpoint(folder / "original", family, **SIZES | config)
    write_gguf(checkpoint, folder / "model.gguf", "F32")
    return Converted(checkpoint, folder / "model.gguf")


def test_a_converted_model_computes_what_the_original_does(converted):
    expected = reference_logits(converted.checkpoint, TOKENS)
    np.testing.assert_allclose(all_logits(runner_of(converted.file), TOKENS), expected, atol=5e-4)


def test_so_does_the_torch_runner(converted):
    engine = load_backend(context_for(converted.file, OPTION_RUNNER="torch")).engine
    expected = models.greedy(models.reference_model(converted.checkpoint), TOKENS, 8)
    assert tokens(run(engine, [(TOKENS, Sampling(max_new_tokens=8))])) == [expected]


@llama_cpp.needed
def test_llama_cpp_reads_the_file_as_we_do(converted):
    """Otherwise the tests' converter could share a mistake with our reader. llama.cpp's GELU is a float16 table."""
    ours = torch.from_numpy(all_logits(runner_of(converted.file), TOKENS)[-1]).log_softmax(0)
    with llama_cpp.server(converted.file) as client:
        np.testing.assert_allclose(ours, client.log_probabilities(TOKENS, VOCAB_SIZE), atol=0.02)


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_any_bytes_decode_as_in_the_gguf_package(kind):
    fields, decode = BLOCK_TYPES[kind]
    rng = np.random.default_rng(0)
    data = rng.integers(0, 256, (5, 3 * fields.itemsize), np.uint8)
    for name in {"d", "dmin", "m"} & {*fields.names}:
        data.view(fields)[name] = rng.normal(size=(5, 3))
    np.testing.assert_array_equal(
        decode(data.view(fields)).widen(), gguf.dequantize(data, gguf.GGMLQuantizationType[kind])
    )


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    """The MLP's inputs are no whole blocks of 256, so the quantizer falls back to other types there."""
    folder = tmp_path_factory.mktemp("floats")
    sizes = {"hidden_size": 256, "intermediate_size": 288, "num_attention_heads": 8, "head_dim": 32}
    checkpoint = save_tiny_checkpoint(folder / "original", **sizes)
    with torch.no_grad():
        model = models.reference_model(checkpoint)
        for parameter in (each for each in model.parameters() if each.ndim == 2):
            parameter /= 2
    model.save_pretrained(checkpoint)
    write_gguf(checkpoint, folder / "model.gguf", "F32")
    return Converted(checkpoint, folder / "model.gguf")


def dequantized(file, checkpoint, folder):
    """A checkpoint with the numbers that the gguf package reads from the file."""
    stored = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in gguf.GGUFReader(file).tensors}
    names, weights = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2), {}
    for name in models.reference_model(checkpoint).state_dict():
        weight = torch.tensor(stored[names.get_name(name, try_suffixes=(".weight",))])
        is_rotated = name.split(".")[-2] in ("q_proj", "k_proj")
        weights[name] = weight.unflatten(0, (-1, 16, 2)).transpose(1, 2).flatten(0, 2) if is_rotated else weight
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_bytes((checkpoint / "config.json").read_bytes())
    return folder


@llama_cpp.needed
@pytest.mark.parametrize(
    ("kind", "options", "names"),
    [
        ("F16", [], "float16"),
        ("BF16", [], "bfloat16"),
        ("Q8_0", [], "Q8_0"),
        ("Q4_0", [], "Q4_0"),
        ("Q4_1", [], "Q4_1"),
        ("Q5_0", [], "Q5_0"),
        ("Q4_K_M", [], "Q4_K+Q5_0+Q6_K+Q8_0"),
        ("Q5_K_M", [], "Q5_1+Q5_K+Q6_K+Q8_0"),
        ("Q6_K", [], "Q6_K+Q8_0"),
        ("Q4_0", ["--tensor-type", "ffn_up=q6_k"], "Q4_0+Q6_K"),
        ("IQ4_NL", ["--pure"], "float32"),
    ],
)
def test_files_from_llama_cpps_quantizer(floats, tmp_path, kind, options, names):
    file = llama_cpp.quantize(floats.file, kind, *options)
    expected = reference_logits(dequantized(file, floats.checkpoint, tmp_path), TOKENS)
    for instruction_set in _kernels.instruction_sets():
        runner = runner_of(file, instruction_set=instruction_set)
        assert runner.description.startswith(f"{names} weights, float32 activations")
        np.testing.assert_allclose(all_logits(runner, TOKENS), expected, atol=5e-4)
        if names.startswith("Q"):
            runner = runner_of(file, instruction_set=instruction_set, precision=Precision(weights="int4"))
            assert runner.description.startswith(f"{names} weights, int8 activations")
            assert np.linalg.norm(all_logits(runner, TOKENS) - expected) < 0.1 * np.linalg.norm(expected)


def test_a_file_of_floats_can_be_quantized_as_it_loads(floats):
    runner = load_backend(context_for(floats.file, OPTION_QUANTIZE="int4")).engine.runner
    assert runner.description.startswith("int4 weights, int8 activations")


def test_shards(floats, tmp_path):
    write_gguf(floats.checkpoint, tmp_path / "model.gguf", "F32", split_max_tensors=8)
    shards, expected = sorted(tmp_path.iterdir()), all_logits(runner_of(floats.file), TOKENS)
    assert [shard.name for shard in shards] == [f"model-0000{index}-of-00003.gguf" for index in (1, 2, 3)]
    for location in (tmp_path, shards[0], shards[2]):
        np.testing.assert_array_equal(all_logits(runner_of(location), TOKENS), expected)


def test_the_sizes_come_from_the_file_and_not_from_its_neighbours(floats, tmp_path):
    (tmp_path / "mine.GGUF").symlink_to(floats.file)
    for name in ("config.json", "generation_config.json", "adapter_config.json", "mmproj-mine.gguf", "._mine.gguf"):
        (tmp_path / name).write_text("{")
    for location in (tmp_path, tmp_path / "mine.GGUF"):
        assert open_checkpoint(context_for(location)).config.intermediate_size == 288
        assert load_backend(context_for(location)).eos_token_ids == {2}
