"""A model's rotary position settings, as transformers 4 and 5 both spell them."""

from typing import Any

import torch
from transformers import PretrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

FULL, SLIDING = "full_attention", "sliding_attention"


def rope_parameters(config: PretrainedConfig, layer_type: str = FULL) -> dict[str, Any]:
    if layer_type == SLIDING and _has_local_base(config):
        return {"rope_type": "default", "rope_theta": config.rope_local_base_freq}
    given = _given(config)
    given = given.get(layer_type, given) or {}
    older = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
    return {
        "rope_type": given.get("type", "default"),
        **{name: getattr(config, name) for name in older if getattr(config, name, None) is not None},
        **given,
    }


def switch_length(config: PretrainedConfig) -> int | None:
    """The length beyond which the frequencies of every position change, if there is one.

    Keys computed earlier are then stale, and in a shared call one long sequence would alter the others.
    """
    parameters = rope_parameters(config)
    if parameters["rope_type"] == "longrope":
        return int(parameters.get("original_max_position_embeddings", config.max_position_embeddings))
    if "dynamic" in parameters["rope_type"]:
        return int(config.max_position_embeddings)
    return None


def frequencies(config: PretrainedConfig, head_dim: int, layer_type: str = FULL) -> tuple[torch.Tensor, float]:
    """Returns each rotated pair's angle per position, and the scale of the sines and cosines, below switch_length()."""
    parameters = rope_parameters(config, layer_type)
    if parameters["rope_type"] != "default":
        by_layer = {"layer_type": layer_type} if layer_type in _given(config) and not _has_local_base(config) else {}
        scaled, factor = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config, None, **by_layer)
        return scaled.float(), float(factor)
    size = int(head_dim * parameters.get("partial_rotary_factor", 1.0))
    return 1.0 / parameters["rope_theta"] ** (torch.arange(0, size, 2, dtype=torch.float32) / size), 1.0


def _given(config: PretrainedConfig) -> dict[str, Any]:
    return getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}


def _has_local_base(config: PretrainedConfig) -> bool:
    """This is how transformers 4 describes Gemma 3's sliding layers. 5 has parameters for each type of layer."""
    return hasattr(config, "rope_local_base_freq")
