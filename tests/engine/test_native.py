"""The C kernels, on every instruction set that this processor has."""

import random

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from rollserve.engine.precision import Precision
from rollserve.engine.runners.native import _kernels
from rollserve.engine.sequence import Chunk, Sequence
from tests.support import models
from tests.support.native import all_logits, reference_logits, runner_of, sequence
from tests.support.quantizers import edit_tensors

SHAPES = {
    "odd": {},
    "one KV head of 80": {"num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 80, "hidden_size": 33},
    "deep products": {"intermediate_size": 2100, "head_dim": 128, "num_attention_heads": 2, "hidden_size": 66},
    "wide groups": {"num_attention_heads": 50, "num_key_value_heads": 1, "hidden_size": 50},
}
FAMILIES = {
    "mistral": {"sliding_window": 70},
    "gemma2": {"sliding_window": 70, "attn_logit_softcapping": 2.0},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 40},  # so, over 144 rows each
    "mixtral": {"num_local_experts": 9, "num_experts_per_tok": 3},
}
TOKENS = random.Random(1).choices(range(211), k=150)

MODES = {
    "exact": Precision(),
    "bf16": Precision(compute="bf16"),
    "int8": Precision(weights="int8"),
    "int4 and an int8 cache": Precision(weights="int4", cache="int8"),
    "an fp16 cache": Precision(cache="fp16"),
    "a bf16 cache": Precision(cache="bf16"),
}

instruction_sets = pytest.mark.parametrize("instruction_set", _kernels.instruction_sets())


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return models.save_tiny(tmp_path_factory.mktemp("tiny"), "mistral", "bfloat16", sliding_window=70)


@pytest.fixture(scope="module", params=FAMILIES)
def any_family(request, tmp_path_factory):
    return models.save_tiny(tmp_path_factory.mktemp("tiny"), request.param, "bfloat16", **FAMILIES[request.param])


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("shape", SHAPES)
def test_logits_match_float64(tmp_path, shape, dtype):
    folder = models.save_tiny(tmp_path, "llama", dtype, attention_bias=True, mlp_bias=True, **SHAPES[shape])
    expected = reference_logits(folder, TOKENS, "float64")
    for instruction_set in _kernels.instruction_sets():
        runner = runner_of(folder, instruction_set=instruction_set)
        assert (
            runner.description == f"{dtype} weights, float32 activations, float32 KV cache, {instruction_set} kernels"
        )
        np.testing.assert_allclose(all_logits(runner, TOKENS), expected, atol=2e-4)


@instruction_sets
@pytest.mark.parametrize("mode", MODES)
def test_logits_are_the_same_bits_in_any_batch(any_family, instruction_set, mode):
    expected = all_logits(runner_of(any_family, 1, instruction_set=instruction_set, precision=MODES[mode]), TOKENS)
    runner, rng = runner_of(any_family, 3, instruction_set=instruction_set, precision=MODES[mode]), random.Random(3)
    runner._cache[:] = 0xFF  # NaN wherever a token has not been written
    subject, neighbour, start = sequence(TOKENS), sequence(TOKENS[::-1], first_block=20), 0
    while start < len(TOKENS):
        end = min(len(TOKENS), start + rng.choice([1, 1, 2, 3, 4, 5, 7, 23]))
        logits = runner.forward([Chunk(neighbour, 0, rng.randint(1, 150), 1), Chunk(subject, start, end, end - start)])
        np.testing.assert_array_equal(logits[1:], expected[start:end])
        start = end


@instruction_sets
@pytest.mark.parametrize("mode", MODES)
def test_sequences_that_share_a_prefix_get_the_same_bits_together(tiny, instruction_set, mode):
    runner, rng = runner_of(tiny, instruction_set=instruction_set, precision=MODES[mode]), random.Random(4)
    runner._cache[:] = 0xFF
    all_logits(runner, TOKENS)
    chunks, shared = [], sequence(TOKENS).block_table
    for index, num_shared in enumerate([8, 4, 8, 5, 9, 8, 0]):
        token_ids = TOKENS[: 16 * num_shared] + rng.choices(range(211), k=rng.choice([1, 2, 17]))
        own = Sequence(0, token_ids, 1, 0, block_table=[*shared[:num_shared], 20 + 2 * index, 21 + 2 * index])
        chunks.append(Chunk(own, 16 * num_shared, len(token_ids), 1))
    together = runner.forward(chunks).copy()
    np.testing.assert_array_equal(together, [runner.forward([chunk])[0].copy() for chunk in chunks])


@instruction_sets
def test_int8_products_do_not_saturate(tmp_path, instruction_set):
    """Equal weights and equal activations are the worst case for sums of pairs in 16 bits."""
    model = models.reference_model(models.save_tiny(tmp_path, "llama"))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.fill_(0.5)
        model.save_pretrained(tmp_path)
        expected = model(torch.tensor([TOKENS[:3]])).logits[0].numpy()
    actual = all_logits(runner_of(tmp_path, instruction_set=instruction_set, precision=MODES["int8"]), TOKENS[:3])
    np.testing.assert_allclose(actual, expected, rtol=0.02)


def test_narrow_modes_stay_close_to_float32_on_prose():
    from benchmarks.quality import PROSE, divergence, logits_of, round_to_q4_0

    folder = models.download(models.SMOLLM)
    token_ids = AutoTokenizer.from_pretrained(folder).encode(PROSE.read_text())
    assert len(token_ids) >= 1000
    exact = all_logits(runner_of(folder), token_ids)

    def error_of(**precision):
        return divergence(exact, all_logits(runner_of(folder, precision=Precision(**precision)), token_ids))

    mean_kl, agreement = error_of(weights="int8")
    assert 0 < mean_kl <= 0.006
    assert agreement >= 0.94
    assert 0 < error_of(weights="int8", cache="int8")[0] <= 0.006
    assert 0 < error_of(compute="bf16")[0] <= 0.001
    q4_0 = logits_of(round_to_q4_0(models.reference_model(folder)), token_ids)
    assert mean_kl < error_of(weights="int4")[0] <= divergence(exact, q4_0)[0]


def test_dtype_narrows_weights_and_never_widens_them(tmp_path, tiny):
    def weights_of(folder, width):
        return runner_of(folder, precision=Precision(weights=width)).description.split()[0]

    assert weights_of(models.save_tiny(tmp_path, "llama"), "fp16") == "float16"
    assert weights_of(tiny, "fp32") == weights_of(tiny, "fp16") == "bfloat16"


@instruction_sets
@pytest.mark.parametrize("shape", SHAPES)
def test_narrow_modes_stay_close_to_float32_at_any_shape(tmp_path, shape, instruction_set):
    folder = models.save_tiny(tmp_path, "llama", attention_bias=True, mlp_bias=True, **SHAPES[shape])
    exact = all_logits(runner_of(folder), TOKENS[:40])
    for mode, precision in MODES.items():
        actual = all_logits(runner_of(folder, precision=precision, instruction_set=instruction_set), TOKENS[:40])
        assert np.linalg.norm(actual - exact) / np.linalg.norm(exact) < (0.6 if "int4" in mode else 0.1), mode


@pytest.mark.parametrize(
    ("chunk", "complaint"),
    [
        (Chunk(sequence([211]), 0, 1, 1), "token ids within the vocabulary"),
        (Chunk(sequence([-1]), 0, 1, 1), "token ids within the vocabulary"),
        (Chunk(sequence([1], first_block=80), 0, 1, 1), "blocks within the cache"),
        (Chunk(Sequence(0, TOKENS, 1, 0, block_table=[0]), 0, 17, 1), "within their tokens and block tables"),
        (Chunk(sequence([1]), 0, 2, 1), "within their tokens and block tables"),
        (Chunk(sequence([1]), 0, 1, 2), "within their tokens and block tables"),
    ],
)
def test_a_bad_index_is_an_exception(tiny, chunk, complaint):
    with pytest.raises(ValueError, match=complaint):
        runner_of(tiny).forward([chunk])


def test_experts_that_no_token_chose_are_not_computed(tmp_path):
    folder = models.save_tiny(tmp_path, "mixtral", num_hidden_layers=1, num_local_experts=4)
    with torch.no_grad():
        scores = models.reference_model(folder)(torch.tensor([TOKENS[:1]]), output_router_logits=True).router_logits
    expected, unchosen = all_logits(runner_of(folder), TOKENS[:1]), scores[0][0].argsort()[:2].tolist()

    def spoil(tensors):
        for name in (name for name in tensors if any(f".experts.{index}." in name for index in unchosen)):
            tensors[name].fill_(torch.nan)

    edit_tensors(folder, spoil)
    runner = runner_of(folder)
    assert np.isnan(all_logits(runner, TOKENS)).any()
    np.testing.assert_array_equal(all_logits(runner, TOKENS[:1]), expected)
