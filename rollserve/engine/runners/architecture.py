"""The exact shape of one model, as our own kernels compute it on a CPU or a GPU."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from rollserve.engine.runners import rope
from rollserve.engine.runners.base import UnsupportedModelError
from rollserve.engine.runners.families import FAMILIES, Config, Family
from rollserve.engine.weights.tensor import Floats

LAYER_TYPES = (rope.FULL, rope.SLIDING)  # Each has its own table of frequencies.
UNLIMITED = 2**30


class Activation(IntEnum):
    """native/csrc/kernels.h has the same list."""

    SILU = 0
    GELU_TANH = 1
    GELU = 2
    RELU = 3


# By transformers' names.
ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), Activation.SILU),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new"), Activation.GELU_TANH),
    "gelu": Activation.GELU,
    "relu": Activation.RELU,
}
_OF_DECODERS = (Activation.SILU, Activation.GELU_TANH)


class LayerShape(NamedTuple):
    window: int  # how many tokens a token sees
    rotary: int  # which table of frequencies applies, or -1 for none
    is_routed: bool


@dataclass(frozen=True, kw_only=True)
class NetworkShape:
    """native/csrc/model.c reads these fields by name, and network.h explains them."""

    layers: tuple[LayerShape, ...]
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    epsilon: float
    activation: Activation
    frequencies: Floats  # [table, pair]
    rotary_scales: Floats
    attention_scale: float
    embedding_scale: float = 1
    residual_scale: float = 1
    attention_cap: float = 0  # 0 for none
    logit_cap: float = 0
    is_gated: bool = True
    is_bidirectional: bool = False
    has_layer_norms: bool = False
    norms_in_place: bool = False
    norms_across_heads: bool = False
    num_experts: int = 0
    experts_per_token: int = 0
    expert_size: int = 0
    renormalizes_experts: bool = False

    @property
    def num_rotaries(self) -> int:
        return len(self.frequencies)

    @property
    def num_frequencies(self) -> int:
        return int(self.frequencies.shape[1])


@dataclass(frozen=True, kw_only=True)
class Architecture(NetworkShape):
    """A decoder's."""

    family: Family
    logit_scale: float
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    tied: bool


def describe(config: Config, *, generates: bool = True) -> Architecture:
    """Raises UnsupportedModelError for anything that the kernels would not compute as transformers does."""
    family = FAMILIES.get(config.model_type)
    if family is None or (generates and config.architectures and family.architecture not in config.architectures):
        raise UnsupportedModelError(f"it knows only these families: {', '.join(FAMILIES)}")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    activation = getattr(config, family.activation)
    layers = _layers(config, family)
    _check_features(config, family, head_dim, activation, layers)
    layer_types = LAYER_TYPES[: 1 + any(layer.rotary == 1 for layer in layers)]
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
        activation=ACTIVATIONS[activation],
        norms_across_heads=family.norms_across_heads,
        frequencies=np.stack([frequencies for frequencies, _ in rotaries]),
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
    config: Config, family: Family, head_dim: int, activation: str, layers: tuple[LayerShape, ...]
) -> None:
    rotaries = [rope.rope_parameters(config, layer_type) for layer_type in LAYER_TYPES]
    is_partial = any(rotary.get("partial_rotary_factor", 1) != 1 for rotary in rotaries)
    lacking = {
        "models without layers": not layers,
        "bidirectional attention": getattr(config, "use_bidirectional_attention", False),
        f"the activation {activation}": ACTIVATIONS.get(activation) not in _OF_DECODERS,
        f"a head size of {head_dim}": head_dim % 16 or head_dim > 256,
        **{f"RoPE of type {rotary['rope_type']}": rotary["rope_type"] not in rope.SCALINGS for rotary in rotaries},
        "partial RoPE in this family": is_partial and not family.partial_rotary,
        **family.lacking(config),
    }
    refuse_any(lacking)


def refuse_any(lacking: Mapping[str, Any]) -> None:
    """`lacking` says whether the model uses each feature that the kernels lack."""
    for feature, is_used in lacking.items():
        if is_used:
            raise UnsupportedModelError(f"it lacks {feature}")


def _layers(config: Config, family: Family) -> tuple[LayerShape, ...]:
    window = min(config.sliding_window or UNLIMITED, UNLIMITED) if family.sliding else UNLIMITED
    uniform = rope.FULL if window == UNLIMITED else rope.SLIDING
    layer_types = getattr(config, "layer_types", None) or [uniform] * config.num_hidden_layers
    layer_types = [rope.FULL if name == "attention" else name for name in layer_types]
    if others := set(layer_types) - set(LAYER_TYPES if family.layer_types else [uniform]):
        raise UnsupportedModelError(f"it lacks layers of type {min(others)} in this family")
    return tuple(
        LayerShape(
            window if layer_type == rope.SLIDING else UNLIMITED,
            LAYER_TYPES.index(layer_type) if family.rotates(config, index) else -1,
            bool(family.experts and family.experts.in_layer(config, index)),
        )
        for index, layer_type in enumerate(layer_types)
    )


def _experts(config: Config, family: Family) -> dict[str, Any]:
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
