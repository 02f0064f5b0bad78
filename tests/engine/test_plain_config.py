"""The config and the RoPE frequencies that need no transformers, against those of transformers."""

import copy
import json
import random

import numpy as np
import pytest
import torch
from transformers import AutoConfig
from transformers.models.gemma3.modeling_gemma3 import Gemma3RotaryEmbedding
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding
from transformers.models.phi3.modeling_phi3 import Phi3RotaryEmbedding

from rollserve.engine.plain_config import in_transformers, read_config
from rollserve.engine.runners import rope
from rollserve.engine.runners.encoder_families import ENCODER_FAMILIES
from rollserve.engine.runners.families import FAMILIES
from rollserve.engine.runners.native.encoder import shape_of
from rollserve.errors import NeedsTransformersError

SIZES = {"vocab_size": 130_000, "max_position_embeddings": 8192}
LAYERS = {"hidden_size": 1024, "intermediate_size": 96, "num_hidden_layers": 7, "num_attention_heads": 32}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
# What a family's config must state, besides the sizes.
STATED = {
    "mixtral": EXPERTS,
    "qwen3_moe": {"num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True},
    "granitemoehybrid": EXPERTS
    | {"num_local_experts": 0, "shared_intermediate_size": 64, "layer_types": ["attention"] * 7},
}
TRAINED = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, TRAINED: 2048}
LONGROPE = {"type": "longrope", "short_factor": [1 + i / 7 for i in range(16)], "long_factor": [9.0] * 16}
SCALINGS = [
    None,
    {"type": "linear", "factor": 3.0},
    {"rope_type": "dynamic", "factor": 2.0},
    {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, TRAINED: 2048},
    YARN,
    {"type": "yarn", "factor": 2.5},
    YARN | {"beta_fast": 16, "beta_slow": 2, "truncate": False},
    YARN | {"mscale": 0.7, "mscale_all_dim": 1.3},
    YARN | {"attention_factor": 1.5},
]
ANY_MODEL = {
    "pad_token_id": (0, 5),
    "torch_dtype": ("bfloat16", "float32"),
    "id2label": ({"0": "no", "1": "maybe", "2": "yes"}, {"0": "score"}),
    "problem_type": ("regression", "multi_label_classification"),
}
ANY_DECODER = ANY_MODEL | {"eos_token_id": (7, [7, 8], None), "rope_scaling": SCALINGS, "rope_theta": (5e5, 1000)}
MIXED_LAYERS = ["sliding_attention", "full_attention", *["sliding_attention"] * 5]
# Each is varied in the families whose config has it.
OWN_FIELDS = {
    **dict.fromkeys(("tie_word_embeddings", "attention_bias", "mlp_bias", "use_sliding_window"), (True, False)),
    **dict.fromkeys(("norm_topk_prob", "norm_bias", "classifier_bias"), (True, False)),
    **dict.fromkeys(("rms_norm_eps", "layer_norm_eps", "norm_eps"), (1e-3, 1e-7)),
    **dict.fromkeys(("hidden_act", "hidden_activation", "activation"), ("silu", "gelu_pytorch_tanh")),
    **dict.fromkeys(("embedding_multiplier", "attention_multiplier", "residual_multiplier"), (0.5, 12.0)),
    **dict.fromkeys(("final_logit_softcapping", "attn_logit_softcapping"), (None, 20.0)),
    **dict.fromkeys(("max_window_layers", "no_rope_layer_interval", "decoder_sparse_step"), (2, 3)),
    **dict.fromkeys(("num_key_value_heads", "type_vocab_size", "num_local_experts"), (2, 8)),
    **dict.fromkeys(("head_dim", "query_pre_attn_scalar", "local_attention"), (32, 64)),
    "sliding_window": (16, 1000),
    "logits_scaling": (8.0,),
    "mlp_only_layers": ([1, 5],),
    "no_rope_layers": ([1, 0, 0, 1, 1, 1, 0],),
    "classifier_pooling": ("cls", "mean"),
    "classifier_activation": ("silu",),
}
BY_FAMILY = {
    **{name: {"layer_types": (MIXED_LAYERS,)} for name in ("gemma2", "qwen2", "qwen3", "smollm3")},
    "phi3": {"rope_scaling": (None, LONGROPE), TRAINED: (2048,)},
    "gemma3_text": {
        "rope_scaling": [each for each in SCALINGS if each and "rope_type" in each],
        "sliding_window_pattern": (2, 3),
        "rope_local_base_freq": (500.0,),
    },
    "granitemoehybrid": {"num_local_experts": (0,), "position_embedding_type": ("rope", "nope")},
    "modernbert": {"global_attn_every_n_layers": (2,), "global_rope_theta": (8e4,), "local_rope_theta": (500.0,)},
}
READ = (
    *("model_type", "architectures", "is_encoder_decoder", "id2label", "num_labels", "problem_type", "pad_token_id"),
    *("max_position_embeddings", "hidden_size", "num_hidden_layers", "num_attention_heads"),
)
READ_BY_ENCODERS = ("type_vocab_size", "norm_bias", "attention_bias", "mlp_bias")


def least(model_type):
    layers = {"dim": 1024, "hidden_dim": 96, "n_layers": 7, "n_heads": 32} if model_type == "distilbert" else LAYERS
    return {"model_type": model_type} | SIZES | layers | STATED.get(model_type, {})


def original(raw):
    return AutoConfig.for_model(**copy.deepcopy(raw))


def plain(raw):
    return read_config(raw, lambda: original(raw), shape_of)


def described(config):
    """An encoder is described by BERT's names for its fields, which only some of transformers' configs have."""
    if config.model_type == "distilbert":
        vars(config).update(intermediate_size=config.hidden_dim, hidden_act=config.activation)
        vars(config).setdefault("layer_norm_eps", 1e-12)
    if config.model_type == "modernbert":
        vars(config).setdefault("hidden_act", config.hidden_activation)
        vars(config).setdefault("layer_norm_eps", config.norm_eps)
    shape = {
        name: each.tolist() if isinstance(each, np.ndarray) else each for name, each in vars(shape_of(config)).items()
    }
    shape |= {name: getattr(config, name) for name in READ} | {"dtype": str(config.dtype).removeprefix("torch.")}
    if family := ENCODER_FAMILIES.get(config.model_type):
        read = READ_BY_ENCODERS[1:] if family.is_modern else READ_BY_ENCODERS[: family.has_token_types]
        heads = family.text_head(config), family.token_head(config)
        return shape | {name: getattr(config, name) for name in read} | {"heads": heads}
    return shape | {"eos_token_id": config.eos_token_id, "switch_length": rope.switch_length(config)}


def assert_same(raw):
    """This also compares the config as transformers saves it, which spells RoPE in another way."""
    theirs = original(raw)
    saved = json.loads(json.dumps(theirs.to_diff_dict()))
    assert described(plain(raw)) == described(theirs), raw
    assert described(plain(saved)) == described(original(saved)), saved


@pytest.mark.parametrize("model_type", [*FAMILIES, *ENCODER_FAMILIES])
def test_fields_that_are_left_out_have_the_defaults_of_transformers(model_type):
    assert_same(least(model_type))


@pytest.mark.parametrize("model_type", [*FAMILIES, *ENCODER_FAMILIES])
def test_random_configs_describe_the_model_that_transformers_reads(model_type):
    rng, known = random.Random(model_type), original(least(model_type)).to_dict()
    choices = {name: values for name, values in OWN_FIELDS.items() if name in known}
    choices |= (ANY_DECODER if model_type in FAMILIES else ANY_MODEL) | BY_FAMILY.get(model_type, {})
    for _ in range(15):
        assert_same(least(model_type) | {key: rng.choice(each) for key, each in choices.items() if rng.random() < 0.5})


def test_the_config_of_transformers_is_at_hand_and_the_raw_one_is_unchanged():
    raw = least("llama") | {"rope_scaling": dict(YARN)}
    theirs = in_transformers(plain(raw))
    assert theirs == original(raw)
    assert in_transformers(theirs) is theirs
    assert raw == least("llama") | {"rope_scaling": YARN}


@pytest.mark.parametrize(
    ("model_type", "fields", "reason"),
    [
        ("gpt2", {}, "does not know the type gpt2"),
        ("llama", {"text_config": {"hidden_size": 8}}, "has text_config"),
        ("llama", {"hidden_size": "1024"}, "unusual hidden_size"),
        ("llama", {"num_attention_heads": 0}, "unusual num_attention_heads"),
        ("llama", {"rms_norm_eps": -1}, "unusual rms_norm_eps"),
        ("llama", {"vocab_size": ...}, "incomplete.*vocab_size"),
        ("llama", {"num_hidden_layers": 0}, "a size is missing"),
        ("llama", {"num_attention_heads": 24}, "heads do not divide hidden_size"),
        ("llama", {"num_key_value_heads": 5}, "KV heads do not divide"),
        ("llama", {"hidden_act": "relu"}, "lacks the activation relu"),
        ("llama", {"is_encoder_decoder": True}, "encoder-decoder"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "factor"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 0}}, "RoPE has no factor"),
        ("llama", {"rope_scaling": {"type": "spiral"}}, "RoPE of type spiral"),
        ("llama", {"rope_scaling": YARN, "rope_parameters": {"rope_theta": 1e4}}, "not complete in themselves"),
        ("phi3", {"rope_scaling": YARN}, "reads RoPE in its own way"),
        ("phi3", {"rope_scaling": LONGROPE | {"short_factor": [1.0] * 3}}, "unusual"),
        ("gemma3_text", {"rope_scaling": {"type": "linear", "factor": 8.0}}, "not given as rope_type"),
        ("qwen2", {"layer_types": ["full_attention"]}, "layer_types has another length"),
        ("mistral", {"layer_types": MIXED_LAYERS}, "another family"),
        ("mixtral", {"num_experts_per_tok": 5}, "cannot choose 5 of 4 experts"),
        ("bert", {"id2label": {"1": "yes"}}, "does not number the labels from 0"),
        ("bert", {"num_labels": 1, "problem_type": "single_label_classification"}, "one label"),
    ],
)
def test_an_inconsistent_or_unusual_config_is_left_to_transformers_with_the_reason(model_type, fields, reason):
    raw = {name: value for name, value in (least(model_type) | fields).items() if value is not ...}
    with pytest.raises(NeedsTransformersError, match=reason):
        plain(raw)


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        *(("llama", {"rope_scaling": scaling, "head_dim": 128}) for scaling in SCALINGS),
        ("llama", {"rope_scaling": YARN, TRAINED: 1024}),
        ("phi3", {"partial_rotary_factor": 0.5}),
        ("phi3", {"rope_scaling": LONGROPE}),
        ("phi3", {"rope_scaling": LONGROPE, TRAINED: 8192}),
        ("phi3", {"rope_scaling": LONGROPE | {"factor": 8.0}, TRAINED: 1024}),
        ("phi3", {"rope_scaling": LONGROPE | {"attention_factor": 1.25}}),
        ("phi3", {"rope_scaling": LONGROPE, "num_attention_heads": 16, "partial_rotary_factor": 0.5}),
    ],
)
def test_the_rope_frequencies_are_those_of_transformers(model_type, fields):
    for theta in (10_000.0, 500_000, 1234567.8):
        raw = least(model_type) | fields | {"rope_theta": theta}
        shape, theirs = shape_of(plain(raw)), rotary_of(raw)
        assert shape.rotary_scales[0] == np.float32(theirs.attention_scaling)
        # torch's power is sometimes one unit off in the last place. Everywhere else, the frequencies are the very same.
        exponents = torch.arange(0, 1, 1 / shape.num_frequencies)
        is_rounded_well = (theta**exponents == (float(np.float32(theta)) ** exponents.double()).float()).numpy()
        assert is_rounded_well.mean() > 0.8
        np.testing.assert_array_equal(shape.frequencies[0][is_rounded_well], theirs.inv_freq.numpy()[is_rounded_well])
        np.testing.assert_allclose(shape.frequencies[0], theirs.inv_freq.numpy(), rtol=1e-6)


def test_gemma_3_ignores_a_trained_length_outside_its_rope_parameters():
    raw = least("gemma3_text") | {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}, TRAINED: 64}
    theirs = Gemma3RotaryEmbedding(original(raw)).full_attention_inv_freq
    ours, _ = rope.frequencies(plain(raw), 2 * len(theirs))
    np.testing.assert_allclose(ours, theirs.numpy(), rtol=1e-6)


def rotary_of(raw):
    return (Phi3RotaryEmbedding if raw["model_type"] == "phi3" else LlamaRotaryEmbedding)(original(raw))


def test_every_type_of_rope_is_compared():
    compared = {each.get("rope_type", each.get("type")) if each else "default" for each in [*SCALINGS, LONGROPE]}
    assert compared == rope.SCALINGS.keys()
