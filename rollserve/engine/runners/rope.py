"""A model's rotary position settings, as transformers 4 and 5 both spell them."""

from typing import Any

import torch
from transformers import PretrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS


def rope_parameters(config: PretrainedConfig) -> dict[str, Any]:
    given = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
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


def frequencies(config: PretrainedConfig, head_dim: int) -> tuple[torch.Tensor, float]:
    """Returns each rotated pair's angle per position, and the scale of the sines and cosines, below switch_length()."""
    parameters = rope_parameters(config)
    if parameters["rope_type"] != "default":
        scaled, factor = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config, None)
        return scaled.float(), float(factor)
    size = int(head_dim * parameters.get("partial_rotary_factor", 1.0))
    return 1.0 / parameters["rope_theta"] ** (torch.arange(0, size, 2, dtype=torch.float32) / size), 1.0
