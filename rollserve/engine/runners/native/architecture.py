"""The model families that the native runner knows, and the exact shape of one model."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from transformers import PretrainedConfig

from rollserve.engine.runners import rope
from rollserve.engine.runners.base import UnsupportedModelError


@dataclass(frozen=True)
class Family:
    """How a family departs from Llama."""

    architecture: str
    sliding: bool = False  # heeds config.sliding_window
    qkv_bias: bool = False  # overrides the config
    head_norms: bool = False  # an RMS norm on each query and key head
    fused: bool = False  # the checkpoint holds qkv_proj and gate_up_proj
    partial_rotary: bool = False
    norm_offset: float = 0.0  # added to the weights of every norm
    scaled_embedding: bool = False  # by the root of the hidden size


FAMILIES = {
    "llama": Family("LlamaForCausalLM"),
    "mistral": Family("MistralForCausalLM", sliding=True),
    "qwen2": Family("Qwen2ForCausalLM", sliding=True, qkv_bias=True),
    "qwen3": Family("Qwen3ForCausalLM", sliding=True, head_norms=True),
    "phi3": Family("Phi3ForCausalLM", sliding=True, fused=True, partial_rotary=True),
    "gemma": Family("GemmaForCausalLM", norm_offset=1.0, scaled_embedding=True),
}

_IS_GELU = {"silu": False, "swish": False, "gelu_pytorch_tanh": True, "gelu_new": True}
_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "dynamic", "longrope")
_UNLIMITED = 2**30


@dataclass(frozen=True)
class Architecture:
    """csrc/module.c reads these fields by name."""

    family: Family
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    epsilon: float
    gelu: bool
    frequencies: NDArray[np.float32]
    rotary_scale: float
    windows: tuple[int, ...]  # for each layer, how many tokens a token sees
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    tied: bool

    @property
    def num_frequencies(self) -> int:
        return len(self.frequencies)

    @property
    def embedding_scale(self) -> float:
        return float(self.hidden_size**0.5) if self.family.scaled_embedding else 1.0


def describe(config: PretrainedConfig) -> Architecture:
    """Raises UnsupportedModelError for anything that the kernels would not compute as transformers does."""
    family = FAMILIES.get(config.model_type)
    if family is None or (config.architectures and family.architecture not in config.architectures):
        raise UnsupportedModelError(f"it knows only these families: {', '.join(FAMILIES)}")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rotary = rope.rope_parameters(config)
    lacking = {
        "quantized checkpoints": getattr(config, "quantization_config", None),
        "bidirectional attention": getattr(config, "use_bidirectional_attention", False),
        f"the activation {config.hidden_act}": config.hidden_act not in _IS_GELU,
        f"a head size of {head_dim}": head_dim % 16 or head_dim > 256,
        f"RoPE of type {rotary['rope_type']}": rotary["rope_type"] not in _ROPE_TYPES,
        "partial RoPE in this family": rotary.get("partial_rotary_factor", 1) != 1 and not family.partial_rotary,
    }
    for feature, is_used in lacking.items():
        if is_used:
            raise UnsupportedModelError(f"it lacks {feature}")
    frequencies, rotary_scale = rope.frequencies(config, head_dim)
    attention_bias = bool(getattr(config, "attention_bias", False))
    return Architecture(
        family=family,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads or config.num_attention_heads,
        head_dim=head_dim,
        epsilon=config.rms_norm_eps,
        gelu=_IS_GELU[config.hidden_act],
        frequencies=frequencies.numpy(),
        rotary_scale=rotary_scale,
        windows=_windows(config, family),
        qkv_bias=family.qkv_bias or attention_bias,
        output_bias=attention_bias,
        mlp_bias=bool(getattr(config, "mlp_bias", False)),
        tied=bool(config.tie_word_embeddings),
    )


def _windows(config: PretrainedConfig, family: Family) -> tuple[int, ...]:
    window = min(config.sliding_window or _UNLIMITED, _UNLIMITED) if family.sliding else _UNLIMITED
    layer_types = getattr(config, "layer_types", None)
    if layer_types is None:
        return (window,) * int(config.num_hidden_layers)
    # Only the families whose config has this switch choose layer by layer.
    per_layer = {"full_attention", "sliding_attention"} if hasattr(config, "use_sliding_window") else set()
    if not (set(layer_types) <= per_layer or (set(layer_types) == {"full_attention"} and window == _UNLIMITED)):
        raise UnsupportedModelError("it lacks this model's layer_types")
    return tuple(window if kind == "sliding_attention" else _UNLIMITED for kind in layer_types)
