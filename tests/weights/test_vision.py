"""The text model inside a vision-language checkpoint gives the tokens that the whole model gives for a text."""

import json
import random

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoModelForSeq2SeqLM

from rollserve.engine.weights import vision
from rollserve.protocol import Chat
from rollserve.sampling import Sampling
from rollserve.worker.text.chat import render_chat
from tests.backends.tiny import VOCAB_SIZE, save_tiny_checkpoint
from tests.support import models
from tests.support.cases import GEMMA3
from tests.support.engines import run, tokens
from tests.support.loading import context_for, load_backend

PROMPT = random.Random(1).choices(range(3, VOCAB_SIZE), k=40)
TEXT = models.TINY | {"vocab_size": VOCAB_SIZE, "hidden_size": 96}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
QWEN_TOWER = {
    "depth": 1,
    "hidden_size": 16,
    "embed_dim": 16,
    "intermediate_size": 16,
    "num_heads": 1,
    "out_hidden_size": 96,
}
THREE_POSITIONS = {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
WRAPPERS = {
    "gemma3": {"text_config": GEMMA3},
    "idefics2": {"perceiver_config": {"hidden_size": 96, "resampler_depth": 1}},
    "qwen2_audio": {"audio_config": {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 1}},
    "qwen2_vl": {"text_config": THREE_POSITIONS, "vision_config": QWEN_TOWER},
    "qwen2_5_vl": {"text_config": THREE_POSITIONS, "vision_config": QWEN_TOWER},
    "qwen3_vl": {
        "text_config": {
            "rope_scaling": {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}
        },
        "vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0]},
    },
}


@pytest.mark.parametrize("model_type", sorted(vision._WRAPPERS))
def test_greedy_tokens_equal_transformers(tmp_path, model_type):
    own = WRAPPERS.get(model_type, {})
    parts = {"text_config": TEXT | own.get("text_config", {}), "vision_config": own.get("vision_config", TOWER)}
    loader = AutoModelForImageTextToText
    if "audio_config" in own:
        loader, parts = AutoModelForSeq2SeqLM, {"text_config": TEXT}
    torch.manual_seed(0)
    model = loader.from_config(AutoConfig.for_model(model_type, **own | parts)).eval()
    models.randomize(model).save_pretrained(save_tiny_checkpoint(tmp_path))
    expected = models.greedy(model, PROMPT, 12)
    for settings, runner in (({}, "native"), ({"OPTION_RUNNER": "torch"}, "torch")):
        engine = load_backend(context_for(tmp_path, **settings)).engine
        assert engine.runner.name == runner
        assert tokens(run(engine, [(PROMPT, Sampling(max_new_tokens=12))])) == [expected]


def test_a_processors_template_that_takes_only_parts_shows_the_text(tmp_path):
    template = "{% for part in messages[0].content if part.type == 'text' %}[{{ part.text }}]{% endfor %}"
    (save_tiny_checkpoint(tmp_path) / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    tokenizer = load_backend(context_for(tmp_path)).tokenizer
    assert render_chat(Chat([{"role": "user", "content": "Hello"}]), tokenizer).text == "[Hello]"
