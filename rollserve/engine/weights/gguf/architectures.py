"""The table of GGUF architectures, and the config.json that a file's metadata amounts to."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from rollserve.engine.weights.tensor import LayoutError, UnknownLayoutError

T = TypeVar("T")

_REQUIRED: Any = object()


class Metadata:
    """A file's keys and values. A key that begins with a dot is one of the architecture's own."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values
        self.architecture = ""
        self.architecture = self.get("general.architecture", str)

    def get(self, key: str, kind: type[T], default: Any = _REQUIRED) -> T:
        key = self.architecture + key if key.startswith(".") else key
        if (value := self.values.get(key, default)) is _REQUIRED:
            raise LayoutError(f"its header has no {key}")
        if key not in self.values:
            return value  # type: ignore[no-any-return]
        if kind is int and isinstance(value, list) and len(set(value)) == 1:  # It is given for each layer.
            value = value[0]
        try:
            return msgspec.convert(value, kind)
        except msgspec.ValidationError as error:
            raise LayoutError(f"{key} in its header is wrong ({error})") from error

    def size(self, key: str, default: Any = _REQUIRED) -> int:
        if not 0 < (size := self.get(key, int, default)) <= 1 << 24:
            raise LayoutError(f"{self.architecture}{key} in its header is {size}")
        return size


Fields = dict[str, Any]


@dataclass(frozen=True)
class Architecture:
    model_type: str
    class_name: str
    fields: Callable[[Metadata, Fields], Fields] = lambda *_: {}  # of its config, given those that all have
    interleaves_rotary: bool = False  # The rows of q and k that turn together are neighbours.
    norm_offset: float = 0.0  # was added to the weights of every norm
    mlp_norm: str = "post_attention_layernorm"  # what ffn_norm is
    fused: bool = False  # ffn_up holds the gate too.
    experts: tuple[str, str, str, str] = ("mlp", "gate_proj", "up_proj", "down_proj")


def _window(metadata: Metadata, default: int | None = None) -> Fields:
    return {"sliding_window": metadata.get(".attention.sliding_window", int, default) or None}


def _gemma(metadata: Metadata, common: Fields, layers_of_27b: int) -> Fields:
    """The files do not say how queries are scaled. Only the largest model departs from the head size."""
    is_27b = common["num_hidden_layers"] == layers_of_27b
    size = common["hidden_size"] // common["num_attention_heads"] if is_27b else common["head_dim"]
    return _window(metadata, 4096) | {"query_pre_attn_scalar": size}


def _gemma2(metadata: Metadata, common: Fields) -> Fields:
    return _gemma(metadata, common, 46) | {
        "attn_logit_softcapping": metadata.get(".attn_logit_softcapping", float, 50.0),
        "final_logit_softcapping": metadata.get(".final_logit_softcapping", float, 30.0),
    }


def _gemma3(metadata: Metadata, common: Fields) -> Fields:
    return _gemma(metadata, common, 62) | {
        "rope_local_base_freq": metadata.get(".rope.freq_base_swa", float, 10000.0),
        "sliding_window_pattern": metadata.size(".attention.sliding_window_pattern", 6),
        "final_logit_softcapping": metadata.get(".final_logit_softcapping", float, 0.0) or None,
    }


def _experts(metadata: Metadata, count_field: str) -> Fields:
    return {count_field: metadata.size(".expert_count"), "num_experts_per_tok": metadata.size(".expert_used_count")}


def _qwen3_moe(metadata: Metadata, _: Fields) -> Fields:
    size = metadata.size(".expert_feed_forward_length")
    return _experts(metadata, "num_experts") | {"moe_intermediate_size": size, "norm_topk_prob": True}


def _granite(metadata: Metadata, common: Fields) -> Fields:
    if not metadata.get(".rope.scaling.finetuned", bool, True):  # Granite's files use this key to switch RoPE off.
        raise UnknownLayoutError("it is a Granite without RoPE")
    return {
        "attention_multiplier": metadata.get(".attention.scale", float, 0.0) or common["head_dim"] ** -0.5,
        "embedding_multiplier": metadata.get(".embedding_scale", float, 0.0) or 1.0,
        "residual_multiplier": metadata.get(".residual_scale", float, 0.0) or 1.0,
        "logits_scaling": metadata.get(".logit_scale", float, 0.0) or 1.0,
    }


_GEMMA: Fields = {"norm_offset": 1.0, "mlp_norm": "pre_feedforward_layernorm"}
ARCHITECTURES = {
    "llama": Architecture("llama", "LlamaForCausalLM", interleaves_rotary=True),
    "qwen2": Architecture("qwen2", "Qwen2ForCausalLM"),
    "qwen3": Architecture("qwen3", "Qwen3ForCausalLM"),
    "qwen3moe": Architecture("qwen3_moe", "Qwen3MoeForCausalLM", _qwen3_moe),
    "phi3": Architecture("phi3", "Phi3ForCausalLM", lambda metadata, _: _window(metadata), fused=True),
    "gemma": Architecture("gemma", "GemmaForCausalLM", norm_offset=1.0),
    "gemma2": Architecture("gemma2", "Gemma2ForCausalLM", _gemma2, **_GEMMA),
    "gemma3": Architecture("gemma3_text", "Gemma3ForCausalLM", _gemma3, **_GEMMA),
    "smollm3": Architecture("smollm3", "SmolLM3ForCausalLM", interleaves_rotary=True),
    "granite": Architecture("granite", "GraniteForCausalLM", _granite, interleaves_rotary=True),
    "olmo2": Architecture("olmo2", "Olmo2ForCausalLM"),
}
_MIXTRAL = Architecture(
    "mixtral",
    "MixtralForCausalLM",
    lambda metadata, _: _experts(metadata, "num_local_experts"),
    interleaves_rotary=True,
    experts=("block_sparse_moe", "w1", "w3", "w2"),
)


def architecture_of(metadata: Metadata) -> Architecture:
    name = metadata.architecture
    if name not in ARCHITECTURES:
        raise UnknownLayoutError(f"its architecture is {name}, and only these are read: {', '.join(ARCHITECTURES)}")
    if metadata.get(".pooling_type", int, 0) or not metadata.get(".attention.causal", bool, True):
        raise UnknownLayoutError("it is an embedding model, and a GGUF file serves only for text generation")
    if name == "olmo2" and _window(metadata)["sliding_window"]:
        raise UnknownLayoutError("it is an OLMo 3")
    return _MIXTRAL if name == "llama" and metadata.get(".expert_count", int, 0) else ARCHITECTURES[name]


def config_of(metadata: Metadata, divisors: Mapping[str, list[float]]) -> Fields:
    """`divisors` are the tensors by which RoPE's frequencies are divided."""
    architecture = architecture_of(metadata)
    hidden, num_heads = metadata.size(".embedding_length"), metadata.size(".attention.head_count")
    head_dim = metadata.size(".attention.key_length", hidden // num_heads)
    common = {
        "model_type": architecture.model_type,
        "architectures": [architecture.class_name],
        "hidden_size": hidden,
        "intermediate_size": metadata.size(".feed_forward_length"),
        "num_hidden_layers": metadata.size(".block_count"),
        "num_attention_heads": num_heads,
        "num_key_value_heads": metadata.size(".attention.head_count_kv", num_heads),
        "head_dim": head_dim,
        "max_position_embeddings": metadata.size(".context_length"),
        "rms_norm_eps": metadata.get(".attention.layer_norm_rms_epsilon", float),
        "rope_theta": metadata.get(".rope.freq_base", float, 10000.0),
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),  # The tokenizer has them.
    }
    if (rotated := metadata.size(".rope.dimension_count", head_dim)) != head_dim:
        if not architecture.fused:
            raise UnknownLayoutError(f"its RoPE turns {rotated} of a head's {head_dim} numbers")
        common["partial_rotary_factor"] = rotated / head_dim
    return common | _rope_scaling(metadata, divisors) | architecture.fields(metadata, common)


def _rope_scaling(metadata: Metadata, divisors: Mapping[str, list[float]]) -> Fields:
    kind = metadata.get(".rope.scaling.type", str, "linear")
    factor = metadata.get(".rope.scaling.factor", float, metadata.get(".rope.scale_linear", float, 0.0)) or 1.0
    length = metadata.size(".context_length")
    original = {"original_max_position_embeddings": metadata.size(".rope.scaling.original_context_length", length)}
    if divisors:  # LongRoPE is the type that takes any divisors. Llama 3's scaling is stored in this way too.
        fixed = divisors.get("rope_freqs")
        original = {"original_max_position_embeddings": length} if fixed else original
        scaling = {
            "rope_type": "longrope",
            "short_factor": fixed or divisors.get("rope_factors_short"),
            "long_factor": fixed or divisors.get("rope_factors_long"),
            "attention_factor": metadata.get(".rope.scaling.attn_factor", float, 1.0),
            "factor": length / original["original_max_position_embeddings"],
        }
        return {"rope_scaling": scaling | original} | original
    if kind == "none" or factor == 1:
        return {}
    if kind not in ("linear", "yarn"):
        raise UnknownLayoutError(f"its RoPE scaling is of type {kind}")
    scaling = {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        betas = {f"beta_{end}": metadata.get(f".rope.scaling.yarn_beta_{end}", float, 0.0) for end in ("fast", "slow")}
        scaling |= original | {name: beta for name, beta in betas.items() if beta}
    return {"rope_scaling": scaling}
