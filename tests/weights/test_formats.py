"""Quantized safetensors checkpoints compute what transformers computes from the weights that their writers mean."""

import logging
import random
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from rollserve.engine.precision import Precision
from rollserve.engine.runners import widening
from rollserve.engine.runners.native import _kernels
from rollserve.handlers.checkpoint.opening import open_checkpoint
from rollserve.sampling import Sampling
from tests.backends.tiny import save_tiny_checkpoint
from tests.support import models, quantizers as q
from tests.support.engines import run, tokens
from tests.support.loading import context_for, load_backend
from tests.support.native import all_logits, reference_logits, runner_of

TOKENS = random.Random(1).choices(range(3, 259), k=40)
# Nothing here fills a strip, and the MLP's inputs end in the middle of a group of 64.
SIZES = {"hidden_size": 96, "intermediate_size": 160, "num_attention_heads": 6}
WHOLE_GROUPS = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 8}
ODD = {"hidden_size": 66, "intermediate_size": 101}
MOE = SIZES | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 96}


@dataclass
class Case:
    writer: object
    name: str  # of its weights, in the log
    config: dict = field(default_factory=lambda: SIZES)
    family: str = "llama"


def by_input(name):
    """Layers with the same input have the same order, as they do after real calibration."""
    return name.replace("k_proj", "q_proj").replace("v_proj", "q_proj").replace("up_proj", "gate_proj")


CASES = {
    "awq": Case(q.awq(), "AWQ int4", WHOLE_GROUPS),
    "awq, qwen2": Case(q.awq(32), "AWQ int4", family="qwen2"),
    "awq, one group": Case(q.awq(-1), "AWQ int4", {"hidden_size": 72, "intermediate_size": 104}),
    "awq, groups of 96": Case(q.awq(96), "AWQ int4", SIZES | {"intermediate_size": 288}),
    "awq, phi3": Case(q.awq(32), "AWQ int4", SIZES | {"head_dim": ...}, "phi3"),
    "awq, experts": Case(q.awq(32), "AWQ int4", MOE, "qwen3_moe"),
    "gptq": Case(q.gptq(), "GPTQ int4"),
    "gptq, asymmetric": Case(q.gptq(4, 64, sym=False), "GPTQ int4"),
    "gptq v2, asymmetric": Case(q.gptq(4, 32, sym=False, version="gptq_v2"), "GPTQ int4"),
    "gptq, 8 bits": Case(q.gptq(8, -1, sym=False), "GPTQ int8"),
    "gptq v2, 8 bits": Case(q.gptq(8, 64, version="gptq_v2"), "GPTQ int8"),
    "gptq, desc_act": Case(q.gptq(4, 64, sym=False, order_by=by_input), "GPTQ int4"),
    "gptq, an order for each layer": Case(q.gptq(4, 32, order_by=str), "GPTQ int4"),
    "gptq, an order for each expert": Case(q.gptq(4, 32, order_by=str), "GPTQ int4", MOE, "qwen3_moe"),
    "gptq, dynamic": Case(q.gptq(dynamic={".*up_proj": {"bits": 8, "group_size": 32}}), "GPTQ int4+GPTQ int8"),
    "gptq, groups of 16": Case(q.gptq(4, 16, sym=False), "float32"),
    "W4A16": Case(q.compressed_tensors("W4A16"), "int4", WHOLE_GROUPS),
    "W4A16_ASYM": Case(q.compressed_tensors("W4A16_ASYM", group_size=32), "int4"),
    "W4A16 by channel": Case(q.compressed_tensors("W4A16_ASYM", group_size=None, strategy="channel"), "int4", ODD),
    "W8A16": Case(q.compressed_tensors("W8A16"), "int8", WHOLE_GROUPS),
    "W8A8": Case(q.compressed_tensors("W8A8"), "int8", ODD),
    "W8A8, asymmetric": Case(q.compressed_tensors("W8A8", symmetric=False), "int8", ODD),
    "FP8": Case(q.compressed_tensors("FP8"), "FP8", ODD),
    "FP8_DYNAMIC": Case(q.compressed_tensors("FP8_DYNAMIC"), "FP8", ODD),
    "FP8_BLOCK": Case(q.compressed_tensors("FP8_BLOCK"), "FP8", WHOLE_GROUPS),
    "fp8": Case(q.fp8(), "FP8", ODD),
    "fp8 in blocks": Case(q.fp8([128, 128]), "FP8", SIZES | {"intermediate_size": 300}),
    "fp8, mixtral": Case(q.fp8([32, 32]), "FP8", SIZES | {"num_local_experts": 3}, "mixtral"),
    "fbgemm_fp8": Case(q.fp8(method="fbgemm_fp8"), "FP8", ODD),
    "nf4": Case(q.bitsandbytes("nf4"), "bitsandbytes nf4", WHOLE_GROUPS),
    "nf4, nested, blocks across rows": Case(q.bitsandbytes("nf4", nested=True), "bitsandbytes nf4"),
    "fp4": Case(q.bitsandbytes("fp4"), "bitsandbytes fp4", WHOLE_GROUPS, "gemma2"),
    "bitsandbytes int8": Case(q.bitsandbytes("int8"), "bitsandbytes int8", ODD),
}


@dataclass
class Subject:
    case: Case
    folder: object
    reference: object


@pytest.fixture(scope="module", params=CASES)
def subject(request, tmp_path_factory):
    case, folder = CASES[request.param], tmp_path_factory.mktemp("format")
    source = save_tiny_checkpoint(folder / "source", case.family, **case.config)
    return Subject(case, *q.quantize(source, folder, case.writer))


def greedy_tokens(backend, prompts, count=12):
    return tokens(run(backend.engine, [(prompt, Sampling(max_new_tokens=count)) for prompt in prompts]))


def test_the_weights_are_those_that_the_writer_means(subject):
    tensors = open_checkpoint(context_for(subject.folder)).weights.tensors
    for name, expected in load_file(subject.reference / "model.safetensors").items():
        np.testing.assert_allclose(tensors[name].read(), expected.numpy(), rtol=3e-7, atol=1e-7, err_msg=name)


def test_the_native_runner_is_exact(subject):
    expected = reference_logits(subject.reference, TOKENS)
    for instruction_set in _kernels.instruction_sets():
        runner = runner_of(subject.folder, instruction_set=instruction_set)
        assert runner.description.startswith(f"{subject.case.name} weights, float32 activations, float32 KV cache")
        np.testing.assert_allclose(all_logits(runner, TOKENS), expected, atol=5e-4)


@pytest.mark.parametrize("width", ["int8", "int4"])
def test_quantize_narrows_only_the_activations(subject, width):
    exact, results = all_logits(runner_of(subject.folder), TOKENS), []
    for instruction_set in _kernels.instruction_sets():
        runner = runner_of(subject.folder, precision=Precision(weights=width), instruction_set=instruction_set)
        floats = "bfloat16" if _kernels.has_bfloat16(instruction_set) else "float32"
        activations = {"FP8": floats, "float32": "float32"}.get(subject.case.name, "int8")
        assert runner.description.startswith(f"{subject.case.name} weights, {activations} activations")
        results.append(logits := all_logits(runner, TOKENS))
        np.testing.assert_array_equal(all_logits(runner, TOKENS[:1]), logits[:1])
    # A few tokens may go to other experts, so this takes the typical row.
    errors = np.linalg.norm(np.array(results) - exact, axis=2) / np.linalg.norm(exact, axis=1)
    assert 0 < np.median(errors, axis=1).max() < 0.15


@pytest.mark.parametrize("runner", ["native", "torch"])
def test_greedy_tokens_equal_transformers(subject, runner, monkeypatch, caplog):
    monkeypatch.setattr(widening, "find_spec", lambda _: None)
    prompts, model = [TOKENS[:1], TOKENS[5:30]], models.reference_model(subject.reference)
    backend = load_backend(context_for(subject.folder, **({} if runner == "native" else {"OPTION_RUNNER": runner})))
    assert backend.engine.runner.name == runner
    assert greedy_tokens(backend, prompts) == [models.greedy(model, prompt, 12) for prompt in prompts]
    assert ("are widened from" in caplog.text) == (runner == "torch" or subject.case.name == "float32")


def test_a_family_that_only_transformers_knows(tmp_path):
    """Some of GPT-2's transposed matrices are square, and no check of shapes could tell that they were read wrongly."""
    sizes = {"hidden_size": 96, "intermediate_size": ..., "head_dim": ..., "num_key_value_heads": ...}
    folder, reference = q.quantize(save_tiny_checkpoint(tmp_path / "a", "gpt2", **sizes), tmp_path, q.gptq(4, 32))
    expected = models.greedy(models.reference_model(reference), TOKENS, 12)
    assert greedy_tokens(load_backend(context_for(folder)), [TOKENS]) == [expected]

    pipeline = load_backend(context_for(folder, OPTION_ROLLING_BATCH="disable")).pipeline
    assert models.greedy(pipeline.model, TOKENS, 12) == expected


def test_the_torch_runner_keeps_weights_packed_if_their_library_is_installed(tmp_path, caplog):
    source = save_tiny_checkpoint(tmp_path / "source", **WHOLE_GROUPS)
    folder, reference = q.quantize(source, tmp_path, q.bitsandbytes("nf4"))
    with caplog.at_level(logging.INFO):
        runner = load_backend(context_for(folder, OPTION_RUNNER="torch")).engine.runner
    assert "widened" not in caplog.text
    assert runner._model._model.model.layers[0].mlp.up_proj.weight.dtype == torch.uint8
    runner.allocate(80)
    expected = reference_logits(reference, TOKENS)
    assert np.linalg.norm(all_logits(runner, TOKENS) - expected) < 0.2 * np.linalg.norm(expected)
