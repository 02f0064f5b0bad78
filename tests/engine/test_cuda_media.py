"""Images on a GPU's runner, where a step with their tokens leaves the fused kernels."""

import contextlib
from dataclasses import replace

import pytest

from rollserve.handlers.huggingface import entrypoint
from rollserve.protocol import Placement
from tests.media.families import chat_about, items_for, save_family, tokens_of
from tests.support import media
from tests.support.generating import Generating
from tests.support.gpu import StandInGpu, standing_in
from tests.support.loading import context_for


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_greedy_tokens_equal_transformers(tmp_path, monkeypatch, device, family):
    model, processor = save_family(tmp_path, family, num_attention_heads=2, num_key_value_heads=1)
    settings = {"OPTION_KV_CACHE_MB": "1", "OPTION_MAX_MODEL_LEN": "64", "OPTION_MAX_ROLLING_BATCH_SIZE": "2"}
    context = context_for(tmp_path, **settings, OPTION_MAX_ROLLING_BATCH_PREFILL_TOKENS="24")
    if device.type == "cuda":
        context = replace(context, placement=Placement(("0",), 1, 1.0))
    else:
        build = entrypoint.build_engine

        def build_for_a_gpu(plan, *others):
            return build(replace(plan, runner="torch", options=replace(plan.options, num_gpus=1)), *others)

        monkeypatch.setattr(entrypoint, "build_engine", build_for_a_gpu)
    with standing_in(StandInGpu()) if device.type == "cpu" else contextlib.nullcontext():
        generating = Generating(context=context)
    assert generating.backend.engine.runner.is_fused
    prompts = [["See ", item, "!"] for item in items_for(family)[:2]]
    replies = generating.together([chat_about(items, max_tokens=4) for items in prompts])
    assert list(map(tokens_of, replies)) == [media.generated(model, processor, items, 4) for items in prompts]
