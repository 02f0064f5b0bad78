"""The text model inside a vision-language checkpoint, as a checkpoint of its own."""

from dataclasses import replace
from typing import Any

from rollserve.engine.weights.files import Weights

# Given only text, each of these computes just what its text model does. PaliGemma, for one, does not.
_WRAPPERS = {
    *("gemma3", "idefics2", "idefics3", "internvl", "llava", "llava_next", "llava_onevision", "mistral3", "smolvlm"),
    *("qwen2_vl", "qwen2_5_vl", "qwen2_audio", "qwen3_vl", "vipllava"),
}
# These give a token three positions, which are all the same in a text.
_WITH_ONE_POSITION = {"qwen2_vl_text": "qwen2", "qwen2_5_vl_text": "qwen2", "qwen3_vl_text": "qwen3"}
_OF_THREE_POSITIONS = ("mrope_section", "mrope_interleaved", "type")
_OF_THE_WRAPPER = ("model_type", "architectures", "_name_or_path", "transformers_version")
_BODIES = ("language_model.model.", "model.language_model.", "model.text_model.", "model.")
_HEADS = ("language_model.lm_head.", "lm_head.")


def has_text_model(model_type: str, weights: Weights) -> bool:
    return model_type in _WRAPPERS and not weights.is_pickled and not weights.unknown_layout


def text_model(config: Any, weights: Weights) -> tuple[str, dict[str, Any], Weights]:
    """`config` is the wrapper's. Returns the text model's type, the fields of its config, and its weights."""
    text = config.get_text_config()
    fields = {name: value for name, value in text.to_dict().items() if name not in _OF_THE_WRAPPER}
    fields["dtype"] = text.dtype or config.dtype
    if text.model_type in _WITH_ONE_POSITION:
        for name in filter(fields.get, ("rope_parameters", "rope_scaling")):
            fields[name] = {key: value for key, value in fields[name].items() if key not in _OF_THREE_POSITIONS}
    model_type = _WITH_ONE_POSITION.get(text.model_type, text.model_type)
    if weights.tensors is None:
        return model_type, fields, replace(weights, is_renamed=True)

    body = next((prefix for prefix in _BODIES if f"{prefix}embed_tokens.weight" in weights.tensors), _BODIES[0])
    prefixes = {body: "model.", **dict.fromkeys(_HEADS, "lm_head.")}
    names = {
        name: new + name.removeprefix(old)
        for name in weights.tensors
        for old, new in prefixes.items()
        if name.startswith(old)
    }
    tensors = {new: weights.tensors[old] for old, new in names.items()}
    may_tie = any(getattr(each, "tie_word_embeddings", False) for each in (config, text))
    fields["tie_word_embeddings"] = may_tie and "lm_head.weight" not in tensors
    spare = frozenset(names[name] for name in weights.spare_biases if name in names)
    return model_type, fields, replace(weights.with_tensors(tensors), is_renamed=True, spare_biases=spare)
