"""Reads config.json as transformers would, for the families that the native runner computes.

Whatever is in doubt here is left to transformers, which then either reads the file or says what is wrong with it.
"""

import copy
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta

from rollserve.engine.runners import encoder_families, families, rope
from rollserve.engine.runners.base import UnsupportedModelError
from rollserve.engine.runners.families import Config, Fields
from rollserve.errors import NeedsTransformersError

_Size = Annotated[int, Meta(gt=0, le=1 << 30)]
_Count = Annotated[int, Meta(ge=0, le=1 << 16)]
_Positive = Annotated[float, Meta(gt=0)]

_REQUIRED = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    "max_position_embeddings",
)
_TYPES: dict[str, Any] = {
    **dict.fromkeys((*_REQUIRED, "dim", "hidden_dim", "n_heads", "moe_intermediate_size", "local_attention"), _Size),
    **dict.fromkeys(("num_hidden_layers", "n_layers", "num_labels", "type_vocab_size", "max_window_layers"), _Count),
    **dict.fromkeys(("num_experts", "num_local_experts", "num_experts_per_tok"), _Count),
    **dict.fromkeys(("num_key_value_heads", "head_dim", "sliding_window"), _Size | None),
    **dict.fromkeys(("rms_norm_eps", "layer_norm_eps", "norm_eps", "query_pre_attn_scalar"), _Positive),
    **dict.fromkeys(("rope_theta", "rope_local_base_freq", "global_rope_theta", "local_rope_theta"), _Positive),
    **dict.fromkeys(("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"), float),
    **dict.fromkeys(("final_logit_softcapping", "attn_logit_softcapping"), float | None),
    **dict.fromkeys(("tie_word_embeddings", "attention_bias", "mlp_bias", "norm_bias", "classifier_bias"), bool),
    **dict.fromkeys(("use_sliding_window", "norm_topk_prob"), bool),
    **dict.fromkeys(("architectures", "layer_types"), list[str] | None),
    **dict.fromkeys(("rope_parameters", "rope_scaling", "auto_map"), dict[str, Any] | None),
    **dict.fromkeys(("bos_token_id", "pad_token_id"), int | None),
    **dict.fromkeys(("dtype", "torch_dtype"), Literal["float32", "float16", "bfloat16", None]),
    "eos_token_id": int | list[int] | None,
    "id2label": dict[int, str] | None,
    "problem_type": Literal["regression", "single_label_classification", "multi_label_classification", None],
    "classifier_pooling": Literal["cls", "mean"],
}
# transformers gives each of these a meaning that is not reproduced here.
_UNREAD = ("per_layer_config", "configuration_files", "layers_block_type", "custom_pipelines", "text_config")
_OLDER_ROPE = ("rope_theta", "rope_local_base_freq")


class PlainConfig(SimpleNamespace):
    """It has the attributes of transformers' config that we read. `original` gives that config itself."""

    def get_text_config(self, decoder: bool = False) -> Self:
        return self

    def to_dict(self) -> Fields:
        return vars(self)


def in_transformers(config: Config) -> Any:
    return config.original() if isinstance(config, PlainConfig) else config


def read_config(raw: Mapping[str, Any], original: Callable[[], Any], check: Callable[[Config], object]) -> PlainConfig:
    """`check` raises if the kernels cannot compute a model of this config."""
    model_type = str(raw.get("model_type"))
    if not (family := families.FAMILIES.get(model_type) or encoder_families.ENCODER_FAMILIES.get(model_type)):
        raise NeedsTransformersError(f"the native runner does not know the type {model_type}")
    if name := next(filter(raw.get, _UNREAD), None):
        raise NeedsTransformersError(f"config.json has {name}")
    shared = families.DEFAULTS if isinstance(family, families.Family) else encoder_families.DEFAULTS
    config = PlainConfig(architectures=None, problem_type=None, is_encoder_decoder=False)
    fields = vars(config)
    fields |= shared | family.defaults | {name: _typed(name, value) for name, value in copy.deepcopy(raw).items()}
    try:
        fields |= family.derived(config) | _labels(fields)
        fields |= {"dtype": raw.get("dtype") or raw.get("torch_dtype"), "original": original}
        _settle_rope(fields)
        _check_consistent(config)
        check(config)
    except UnsupportedModelError as reason:
        raise NeedsTransformersError(f"the native runner cannot serve: {reason}") from reason
    except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError) as error:
        raise NeedsTransformersError(f"config.json is incomplete or unusual ({error!r})") from error
    return config


def _typed(name: str, value: Any) -> Any:
    try:
        return msgspec.convert(value, _TYPES[name], str_keys=True) if name in _TYPES else value
    except msgspec.ValidationError as error:
        raise NeedsTransformersError(f"config.json has an unusual {name} ({error})") from error


def _labels(fields: Fields) -> Fields:
    labels = fields.get("id2label") or {index: f"LABEL_{index}" for index in range(fields.get("num_labels", 2))}
    if sorted(labels) != list(range(fields.get("num_labels", len(labels)))):
        raise ValueError("id2label does not number the labels from 0")
    return {"id2label": labels, "num_labels": len(labels)}


def _settle_rope(fields: Fields) -> None:
    """Leaves either transformers 4's spelling or 5's, and not a mix."""
    if not (parameters := fields.get("rope_parameters")):
        return
    is_by_layer = "rope_local_base_freq" in fields
    parts = [parameters[name] for name in (rope.FULL, rope.SLIDING)] if is_by_layer else [parameters]
    if fields.get("rope_scaling") or not all(part["rope_theta"] > 0 for part in parts):
        raise ValueError("rope_parameters are not complete in themselves")
    for name in _OLDER_ROPE:
        fields.pop(name, None)


def _check_consistent(c: PlainConfig) -> None:
    scaling = getattr(c, "rope_scaling", None) or getattr(c, "rope_parameters", None) or {}
    rope_type = scaling.get("rope_type", scaling.get("type", "default"))
    needs_factor = rope_type in ("linear", "dynamic", "llama3", "yarn")
    problems = {
        "a size is missing": not all(getattr(c, name) for name in _REQUIRED),
        "the heads do not divide hidden_size": c.hidden_size % c.num_attention_heads,
        "the KV heads do not divide the heads": c.num_attention_heads % (getattr(c, "num_key_value_heads", 0) or 1),
        "layer_types has another length": len(getattr(c, "layer_types", None) or ()) not in (0, c.num_hidden_layers),
        "layer_types makes it another family": c.model_type == "mistral" and c.layer_types,
        "one label cannot be chosen": c.num_labels == 1 and c.problem_type == "single_label_classification",
        "RoPE has no factor": needs_factor and not scaling["factor"] >= 1,
        "this family reads RoPE in its own way": rope_type != "default"
        and (c.model_type == "modernbert" or (c.model_type == "phi3") != (rope_type == "longrope")),
        "RoPE's type is not given as rope_type": c.model_type == "gemma3_text"
        and scaling.get("rope_type", "default") != rope_type,
        "it is an encoder-decoder": c.is_encoder_decoder,
    }
    if problem := next(filter(problems.get, problems), None):
        raise ValueError(problem)
