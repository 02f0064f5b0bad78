"""The table of model families that our own kernels compute, each by how it departs from Llama."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

Config = Any  # transformers' config of a text model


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


def _gemma3(config: Config) -> Scales:
    return Scales(config.hidden_size**0.5, config.query_pre_attn_scalar**-0.5, logit_cap=config.final_logit_softcapping)


def _granite(config: Config) -> Scales:
    multipliers = config.embedding_multiplier, config.attention_multiplier, config.residual_multiplier
    return Scales(*multipliers, logits=1 / config.logits_scaling)


def _qwen3_routes(config: Config, layer: int) -> bool:
    return bool(config.num_experts and (layer + 1) % config.decoder_sparse_step == 0) and (
        layer not in config.mlp_only_layers
    )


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
    "mistral": Family("MistralForCausalLM", sliding=True),
    "mixtral": Family(
        "MixtralForCausalLM",
        sliding=True,
        experts=Experts(Mlp("block_sparse_moe", "w1", "w3", "w2"), "num_local_experts"),
    ),
    "qwen2": Family("Qwen2ForCausalLM", sliding=True, layer_types=True, qkv_bias=True),
    "qwen3": Family("Qwen3ForCausalLM", sliding=True, layer_types=True, head_norms=True),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        sliding=True,
        head_norms=True,
        experts=Experts(Mlp(size="moe_intermediate_size"), "num_experts", lambda c: c.norm_topk_prob, _qwen3_routes),
    ),
    "phi3": Family(
        "Phi3ForCausalLM",
        sliding=True,
        fused_qkv=True,
        mlp=Mlp(gate="gate_up_proj", up="gate_up_proj"),
        partial_rotary=True,
    ),
    "gemma": Family("GemmaForCausalLM", norm_offset=1.0, scales=lambda c: Scales(c.hidden_size**0.5)),
    "gemma2": Family(
        "Gemma2ForCausalLM", scales=lambda c: _gemma3(c)._replace(attention_cap=c.attn_logit_softcapping), **_GEMMA2
    ),
    "gemma3_text": Family("Gemma3ForCausalLM", head_norms=True, scales=_gemma3, **_GEMMA2),
    "smollm3": Family(
        "SmolLM3ForCausalLM", sliding=True, layer_types=True, rotates=lambda c, layer: c.no_rope_layers[layer]
    ),
    "granite": Family("GraniteForCausalLM", scales=_granite),
    "granitemoehybrid": Family(  # Granite 4's dense models
        "GraniteMoeHybridForCausalLM",
        mlp=Mlp("shared_mlp", "input_linear", "input_linear", "output_linear", "shared_intermediate_size"),
        rotates=lambda c, _: c.position_embedding_type == "rope",
        scales=_granite,
        lacking=lambda c: {"experts in this family": c.num_local_experts},
    ),
    "olmo2": Family(
        "Olmo2ForCausalLM",
        head_norms=True,
        norms_across_heads=True,
        norms=Norms(None, "post_attention_layernorm", None, "post_feedforward_layernorm"),
    ),
}
