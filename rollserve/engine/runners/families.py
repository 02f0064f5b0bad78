"""The table of model families that our own kernels compute, each by how it departs from Llama."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Config = Any  # of a text model: a PlainConfig, or transformers' own
Fields = dict[str, Any]  # of config.json


class Norms(NamedTuple):
    """The names of the norms before and after each branch of a layer."""

    attention: str | None = "input_layernorm"
    post_attention: str | None = None
    mlp: str | None = "post_attention_layernorm"
    post_mlp: str | None = None


class Mlp(NamedTuple):
    """The names of an MLP and of its matrices. If `gate` and `up` are the same, that one holds both."""

    name: str = "mlp"
    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"
    size: str = "intermediate_size"  # the config's field


class Experts(NamedTuple):
    mlp: Mlp
    number: str  # the config's field
    renormalizes: Callable[[Config], bool] = lambda _: True
    in_layer: Callable[[Config, int], bool] = lambda *_: True


class Scales(NamedTuple):
    embedding: float = 1.0
    attention: float | None = None  # of the scores; by default, one over the root of the head size
    residual: float = 1.0  # of each branch
    logits: float = 1.0
    attention_cap: float | None = None
    logit_cap: float | None = None


@dataclass(frozen=True)
class Family:
    architecture: str
    sliding: bool = False  # heeds config.sliding_window
    layer_types: bool = False  # but only in the layers that config.layer_types says
    qkv_bias: bool = False  # overrides the config
    fused_qkv: bool = False
    head_norms: bool = False  # an RMS norm on each query and key head
    norms_across_heads: bool = False  # or rather on all heads together
    partial_rotary: bool = False
    rotates: Callable[[Config, int], bool] = lambda *_: True  # whether a layer has RoPE
    norms: Norms = Norms()
    norm_offset: float = 0.0  # added to the weights of every norm
    mlp: Mlp = Mlp()
    activation: str = "hidden_act"  # the config's field
    experts: Experts | None = None
    scales: Callable[[Config], Scales] = lambda _: Scales()
    lacking: Callable[[Config], Mapping[str, Any]] = lambda _: {}  # whether it uses each feature that we lack
    defaults: Fields = field(default_factory=dict)  # transformers', where they are not those of DEFAULTS
    derived: Callable[[Config], Fields] = lambda _: {}  # the fields that transformers computes from the others


DEFAULTS: Fields = {
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "tie_word_embeddings": False,
    "num_key_value_heads": None,
    "sliding_window": None,
    "layer_types": None,
    "pad_token_id": None,
    "eos_token_id": 2,
}


def layer_types(config: Config, slides: Callable[[int], Any]) -> Fields:
    implied = ["sliding_attention" if slides(i) else "full_attention" for i in range(config.num_hidden_layers)]
    return {"layer_types": config.layer_types or implied}


def _qwen_window(config: Config) -> Fields:
    return {"sliding_window": config.sliding_window if config.use_sliding_window else None}


def _qwen_layers(config: Config) -> Fields:
    window = _qwen_window(config)
    return window | layer_types(config, lambda i: window["sliding_window"] and i >= config.max_window_layers)


def _qwen3_moe(config: Config) -> Fields:
    num_experts = getattr(config, "num_local_experts", config.num_experts)
    return _qwen_window(config) | {"num_experts": num_experts, "mlp_only_layers": config.mlp_only_layers or []}


def _smollm3(config: Config) -> Fields:
    rotates = config.no_rope_layers or [
        int((i + 1) % config.no_rope_layer_interval != 0) for i in range(config.num_hidden_layers)
    ]
    slides = config.use_sliding_window and config.sliding_window is not None
    return {"no_rope_layers": rotates} | layer_types(config, lambda i: slides and not rotates[i])


def _gemma3(config: Config) -> Scales:
    return Scales(config.hidden_size**0.5, config.query_pre_attn_scalar**-0.5, logit_cap=config.final_logit_softcapping)


def _granite(config: Config) -> Scales:
    multipliers = config.embedding_multiplier, config.attention_multiplier, config.residual_multiplier
    return Scales(*multipliers, logits=1 / config.logits_scaling)


def _qwen3_routes(config: Config, layer: int) -> bool:
    return bool(config.num_experts and (layer + 1) % config.decoder_sparse_step == 0) and (
        layer not in config.mlp_only_layers
    )


_QWEN = {
    "num_key_value_heads": 32,
    "eos_token_id": None,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_GRANITE = dict.fromkeys(("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"), 1.0)
_GEMMA = {"head_dim": 256, "tie_word_embeddings": True, "pad_token_id": 0, "eos_token_id": 1}
_LATER_GEMMA = _GEMMA | {
    "hidden_activation": "gelu_pytorch_tanh",
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
_GEMMA2: dict[str, Any] = {
    "sliding": True,
    "layer_types": True,
    "activation": "hidden_activation",
    "norm_offset": 1.0,
    "norms": Norms(
        "input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"
    ),
}

FAMILIES = {
    "llama": Family("LlamaForCausalLM"),
    "mistral": Family("MistralForCausalLM", sliding=True, defaults={"num_key_value_heads": 8, "sliding_window": 4096}),
    "mixtral": Family(
        "MixtralForCausalLM",
        sliding=True,
        experts=Experts(Mlp("block_sparse_moe", "w1", "w3", "w2"), "num_local_experts"),
        defaults={"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
    ),
    "qwen2": Family(
        "Qwen2ForCausalLM", sliding=True, layer_types=True, qkv_bias=True, defaults=_QWEN, derived=_qwen_layers
    ),
    "qwen3": Family(
        "Qwen3ForCausalLM",
        sliding=True,
        layer_types=True,
        head_norms=True,
        defaults=_QWEN | {"head_dim": 128},
        derived=_qwen_layers,
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        sliding=True,
        head_norms=True,
        experts=Experts(Mlp(size="moe_intermediate_size"), "num_experts", lambda c: c.norm_topk_prob, _qwen3_routes),
        defaults=_QWEN
        | {"num_key_value_heads": 4, "num_experts": 128, "decoder_sparse_step": 1, "mlp_only_layers": None},
        derived=_qwen3_moe,
    ),
    "phi3": Family(
        "Phi3ForCausalLM",
        sliding=True,
        fused_qkv=True,
        mlp=Mlp(gate="gate_up_proj", up="gate_up_proj"),
        partial_rotary=True,
        defaults={"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096}
        | dict.fromkeys(("pad_token_id", "eos_token_id"), 32000),
    ),
    "gemma": Family(
        "GemmaForCausalLM",
        norm_offset=1.0,
        scales=lambda c: Scales(c.hidden_size**0.5),
        defaults=_GEMMA | {"hidden_act": "gelu", "num_key_value_heads": 16},
        derived=lambda c: {"hidden_act": "gelu_pytorch_tanh"} if c.hidden_act == "gelu" else {},
    ),
    "gemma2": Family(
        "Gemma2ForCausalLM",
        scales=lambda c: _gemma3(c)._replace(attention_cap=c.attn_logit_softcapping),
        defaults=_LATER_GEMMA | {"final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0},
        derived=lambda c: layer_types(c, lambda i: i % 2 == 0),
        **_GEMMA2,
    ),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        head_norms=True,
        scales=_gemma3,
        defaults=_LATER_GEMMA
        | {
            "final_logit_softcapping": None,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
            "sliding_window_pattern": 6,
        },
        derived=lambda c: layer_types(c, lambda i: (i + 1) % c.sliding_window_pattern),
        **_GEMMA2,
    ),
    "smollm3": Family(
        "SmolLM3ForCausalLM",
        sliding=True,
        layer_types=True,
        rotates=lambda c, layer: c.no_rope_layers[layer],
        defaults={
            "num_key_value_heads": 4,
            "rope_theta": 2e6,
            "tie_word_embeddings": True,
            "use_sliding_window": False,
            "no_rope_layers": None,
            "no_rope_layer_interval": 4,
            "pad_token_id": 128004,
            "eos_token_id": 128001,
        },
        derived=_smollm3,
    ),
    "granite": Family("GraniteForCausalLM", scales=_granite, defaults=_GRANITE),
    "granitemoehybrid": Family(  # Granite 4's dense models
        "GraniteMoeHybridForCausalLM",
        mlp=Mlp("shared_mlp", "input_linear", "input_linear", "output_linear", "shared_intermediate_size"),
        rotates=lambda c, _: c.position_embedding_type == "rope",
        scales=_granite,
        lacking=lambda c: {"experts in this family": c.num_local_experts},
        defaults=_GRANITE | {"position_embedding_type": None, "layer_types": ["mamba"]},
    ),
    "olmo2": Family(
        "Olmo2ForCausalLM",
        head_norms=True,
        norms_across_heads=True,
        norms=Norms(None, "post_attention_layernorm", None, "post_feedforward_layernorm"),
        defaults={"rms_norm_eps": 1e-5, "pad_token_id": 1, "eos_token_id": 50279},
    ),
}
