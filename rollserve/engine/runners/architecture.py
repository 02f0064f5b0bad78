"""The exact shape of one model, as our own kernels compute it on a CPU or a GPU."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from transformers import PretrainedConfig

from rollserve.engine.runners import rope
from rollserve.engine.runners.base import UnsupportedModelError
from rollserve.engine.runners.families import FAMILIES, Family
from rollserve.engine.weights.tensor import Floats

_IS_GELU = {"silu": False, "swish": False, "gelu_pytorch_tanh": True, "gelu_new": True}
_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "dynamic", "longrope")
_LAYER_TYPES = (rope.FULL, rope.SLIDING)  # Each has its own table of frequencies.
_UNLIMITED = 2**30


class LayerShape(NamedTuple):
    window: int  # how many tokens a token sees
    rotary: int  # which table of frequencies applies, or -1 for none
    is_routed: bool


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """native/csrc/model.c reads these fields by name."""

    family: Family
    layers: tuple[LayerShape, ...]
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    epsilon: float
    gelu: bool
    frequencies: Floats  # [table, pair]
    rotary_scales: Floats
    embedding_scale: float
    attention_scale: float
    residual_scale: float
    logit_scale: float
    attention_cap: float  # 0 for none
    logit_cap: float
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    tied: bool
    num_experts: int = 0
    experts_per_token: int = 0
    expert_size: int = 0
    renormalizes_experts: bool = False

    @property
    def num_rotaries(self) -> int:
        return len(self.frequencies)

    @property
    def num_frequencies(self) -> int:
        return len(self.frequencies[0])

    @property
    def norms_across_heads(self) -> bool:
        return self.family.norms_across_heads


def describe(config: PretrainedConfig) -> Architecture:
    """Raises UnsupportedModelError for anything that the kernels would not compute as transformers does."""
    family = FAMILIES.get(config.model_type)
    if family is None or (config.architectures and family.architecture not in config.architectures):
        raise UnsupportedModelError(f"it knows only these families: {', '.join(FAMILIES)}")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    activation = getattr(config, family.activation)
    layers = _layers(config, family)
    _check_features(config, family, head_dim, activation, layers)
    layer_types = _LAYER_TYPES[: 1 + any(layer.rotary == 1 for layer in layers)]
    rotaries = [rope.frequencies(config, head_dim, layer_type) for layer_type in layer_types]
    scales, attention_bias = family.scales(config), bool(getattr(config, "attention_bias", False))
    return Architecture(
        family=family,
        layers=layers,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=getattr(config, family.mlp.size),
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads or config.num_attention_heads,
        head_dim=head_dim,
        epsilon=config.rms_norm_eps,
        gelu=_IS_GELU[activation],
        frequencies=np.stack([frequencies.numpy() for frequencies, _ in rotaries]),
        rotary_scales=np.array([scale for _, scale in rotaries], np.float32),
        embedding_scale=scales.embedding,
        attention_scale=head_dim**-0.5 if scales.attention is None else scales.attention,
        residual_scale=scales.residual,
        logit_scale=scales.logits,
        attention_cap=abs(scales.attention_cap or 0),
        logit_cap=abs(scales.logit_cap or 0),
        qkv_bias=family.qkv_bias or attention_bias,
        output_bias=attention_bias,
        mlp_bias=bool(getattr(config, "mlp_bias", False)),
        tied=bool(config.tie_word_embeddings),
        **(_experts(config, family) if any(layer.is_routed for layer in layers) else {}),
    )


def _check_features(
    config: PretrainedConfig, family: Family, head_dim: int, activation: str, layers: tuple[LayerShape, ...]
) -> None:
    rotaries = [rope.rope_parameters(config, layer_type) for layer_type in _LAYER_TYPES]
    is_partial = any(rotary.get("partial_rotary_factor", 1) != 1 for rotary in rotaries)
    lacking = {
        "models without layers": not layers,
        "bidirectional attention": getattr(config, "use_bidirectional_attention", False),
        f"the activation {activation}": activation not in _IS_GELU,
        f"a head size of {head_dim}": head_dim % 16 or head_dim > 256,
        **{f"RoPE of type {rotary['rope_type']}": rotary["rope_type"] not in _ROPE_TYPES for rotary in rotaries},
        "partial RoPE in this family": is_partial and not family.partial_rotary,
        **family.lacking(config),
    }
    for feature, is_used in lacking.items():
        if is_used:
            raise UnsupportedModelError(f"it lacks {feature}")


def _layers(config: PretrainedConfig, family: Family) -> tuple[LayerShape, ...]:
    window = min(config.sliding_window or _UNLIMITED, _UNLIMITED) if family.sliding else _UNLIMITED
    uniform = rope.FULL if window == _UNLIMITED else rope.SLIDING
    layer_types = getattr(config, "layer_types", None) or [uniform] * config.num_hidden_layers
    layer_types = [rope.FULL if name == "attention" else name for name in layer_types]
    if others := set(layer_types) - set(_LAYER_TYPES if family.layer_types else [uniform]):
        raise UnsupportedModelError(f"it lacks layers of type {min(others)} in this family")
    return tuple(
        LayerShape(
            window if layer_type == rope.SLIDING else _UNLIMITED,
            _LAYER_TYPES.index(layer_type) if family.rotates(config, index) else -1,
            bool(family.experts and family.experts.in_layer(config, index)),
        )
        for index, layer_type in enumerate(layer_types)
    )


def _experts(config: PretrainedConfig, family: Family) -> dict[str, Any]:
    assert family.experts
    count = getattr(config, family.experts.number)
    if not 0 < config.num_experts_per_tok <= count:
        raise UnsupportedModelError(f"it cannot choose {config.num_experts_per_tok} of {count} experts")
    return {
        "num_experts": count,
        "experts_per_token": config.num_experts_per_tok,
        "expert_size": getattr(config, family.experts.mlp.size),
        "renormalizes_experts": bool(family.experts.renormalizes(config)),
    }
