"""The fused kernels give transformers' logits for every family that they know."""

import pytest
import torch

from rollserve.engine.runners.base import UnsupportedModelError
from rollserve.engine.runners.cuda.decoder import FusedDecoder
from rollserve.engine.runners.cuda.step import Layout, Step
from rollserve.engine.runners.paged_attention import PagedCache
from rollserve.engine.sequence import Chunk, Sequence
from tests.support import models
from tests.support.cases import TINY_CASES
from tests.support.gpu import ON_A_GPU, interpreted

FUSED = [name for name, case in TINY_CASES.items() if case.runner == "native"]
TOKENS = list(range(5, 29))  # more than any case's sliding window


def load(folder, name, dtype="float32"):
    case = TINY_CASES[name]
    return models.reference_model(models.save_tiny(folder, case.source, dtype, **case.config), dtype)


@torch.inference_mode()
def fused_logits(model):
    decoder, cache, logits = FusedDecoder(model), PagedCache(2), []
    sequence = Sequence(0, TOKENS, 24, 0, block_table=[1, 0])
    for start, end in ((0, 20), (20, 23), (23, 24)):
        layout = Layout([Chunk(sequence, start, end, end - start)], split_budget=1)
        step = Step(layout.pack().to(model.device), layout.shape)
        logits.append(decoder(cache, step, step.token_ids))
    return torch.cat(logits).float().cpu()


@torch.inference_mode()
def own_logits(model):
    return model(torch.tensor([TOKENS], device=model.device)).logits[0].float().cpu()


@pytest.mark.parametrize("name", FUSED)
def test_logits_equal_the_models_own_which_do_not_change(tmp_path, name):
    model = load(tmp_path, name)
    expected = own_logits(model)
    with interpreted():
        torch.testing.assert_close(fused_logits(model), expected, atol=2e-4, rtol=1e-4)
    torch.testing.assert_close(own_logits(model), expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", [pytest.param(name, marks=ON_A_GPU) for name in ("qwen2", "gemma3", "phi3", "olmo2")])
def test_16_bit_logits_are_about_as_near_to_float32_as_the_models_own(tmp_path, name, dtype):
    model = load(tmp_path, name, dtype).to("cuda")
    exact = own_logits(models.reference_model(tmp_path))
    assert (fused_logits(model) - exact).norm() < 1.2 * (own_logits(model) - exact).norm()


def test_no_weight_is_held_twice(tmp_path):
    model = load(tmp_path, "qwen2")
    layer = FusedDecoder(model)._layers[0]
    own = model.model.layers[0]
    for whole, part in ((layer.qkv.bias, own.self_attn.v_proj.bias), (layer.mlp[0].weight, own.mlp.up_proj.weight)):
        assert whole.untyped_storage().data_ptr() == part.untyped_storage().data_ptr()


def test_a_model_that_a_library_has_changed_keeps_its_own_layers(tmp_path):
    model = load(tmp_path, "qwen2")
    model.lm_head.forward = lambda hidden: hidden
    with pytest.raises(UnsupportedModelError, match="hooks"):
        FusedDecoder(model)
