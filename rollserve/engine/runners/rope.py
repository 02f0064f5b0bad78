"""A model's rotary position settings, as transformers 4 and 5 both spell them, and the frequencies that they give."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rollserve.engine.runners.families import Config
from rollserve.engine.weights.tensor import Floats

FULL, SLIDING = "full_attention", "sliding_attention"
_TRAINED_LENGTH = "original_max_position_embeddings"

Parameters = dict[str, Any]


def rope_parameters(config: Config, layer_type: str = FULL) -> dict[str, Any]:
    if layer_type == SLIDING and _has_local_base(config):
        return {"rope_type": "default", "rope_theta": config.rope_local_base_freq}
    given = _given(config)
    given = given.get(layer_type, given) or {}
    older = ("rope_theta", "partial_rotary_factor", _TRAINED_LENGTH)
    return {
        "rope_type": given.get("type", "default"),
        **{name: getattr(config, name) for name in older if getattr(config, name, None) is not None},
        **given,
    }


def switch_length(config: Config) -> int | None:
    """The length beyond which the frequencies of every position change, if there is one.

    Keys computed earlier are then stale, and in a shared call one long sequence would alter the others.
    """
    parameters = rope_parameters(config)
    if parameters["rope_type"] == "longrope":
        return int(parameters.get(_TRAINED_LENGTH, config.max_position_embeddings))
    if "dynamic" in parameters["rope_type"]:
        return int(config.max_position_embeddings)
    return None


def frequencies(config: Config, head_dim: int, layer_type: str = FULL) -> tuple[Floats, float]:
    """Returns each rotated pair's angle per position, and the scale of the sines and cosines, below switch_length().

    The arithmetic is in float32, as transformers' is, because a long context multiplies any difference.
    """
    longest = config.max_position_embeddings
    given = rope_parameters(config, layer_type)
    given["trained_length"] = _trained_length(config, layer_type) or longest
    given["stretch"] = given.get("factor") or longest / given["trained_length"]
    size = int(head_dim * given.get("partial_rotary_factor", 1.0))
    exponents = np.arange(0, size, 2, dtype=np.float32) / size
    periods = (np.float64(np.float32(given["rope_theta"])) ** exponents.astype(np.float64)).astype(np.float32)
    scaled, magnitude = SCALINGS[given["rope_type"]](periods, given)
    return scaled.astype(np.float32), magnitude


def _llama3(periods: Floats, given: Parameters) -> tuple[Floats, float]:
    """Slow pairs are stretched, fast ones are kept, and those between get a mix."""
    own, low, high = 1 / periods, given["low_freq_factor"], given["high_freq_factor"]
    turns = 1 / (1 / own * (2 * math.pi)) * given["trained_length"]  # torch divides a number by a tensor in this way.
    kept = np.clip((turns - low) / (high - low), 0, 1) if high != low else (turns > high).astype(np.float32)
    return (1 - kept) * own / given["factor"] + kept * own, 1.0


def _yarn(periods: Floats, given: Parameters) -> tuple[Floats, float]:
    """Like _llama3, with a mix that is linear in the pair's index."""
    stretch, size = given["stretch"], 2 * len(periods)

    def pair_with(turns: float) -> float:
        period = given["trained_length"] / (2 * math.pi * turns)
        return size * math.log(period) / (2 * math.log(given["rope_theta"]))

    def magnitude(weight: float) -> float:
        return 0.1 * weight * math.log(max(stretch, 1)) + 1

    first, last = pair_with(given.get("beta_fast") or 32), pair_with(given.get("beta_slow") or 1)
    if given.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    kept = 1 - np.clip((np.arange(len(periods), dtype=np.float32) - first) / (last - first or 0.001), 0, 1)
    weights = given.get("mscale"), given.get("mscale_all_dim")
    scale = magnitude(weights[0]) / magnitude(weights[1]) if weights[0] and weights[1] else magnitude(1)
    return 1 / (stretch * periods) * (1 - kept) + 1 / periods * kept, given.get("attention_factor") or scale


def _longrope(periods: Floats, given: Parameters) -> tuple[Floats, float]:
    growth = math.log(max(given["stretch"], 1)) / math.log(given["trained_length"])
    scale = given.get("attention_factor") or math.sqrt(1 + growth)
    return 1 / (np.array(given["short_factor"], np.float32) * periods), scale


# Each takes the positions that each pair needs to turn by one radian.
SCALINGS: dict[str, Callable[[Floats, Parameters], tuple[Floats, float]]] = {
    "default": lambda periods, _: (np.reciprocal(periods), 1.0),
    "dynamic": lambda periods, _: (np.reciprocal(periods), 1.0),
    "linear": lambda periods, given: (1 / periods / given["factor"], 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}


def _given(config: Config) -> dict[str, Any]:
    return getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}


def _trained_length(config: Config, layer_type: str) -> int | None:
    """The config's own field comes first, but transformers ignores it where each type of layer has its parameters."""
    given = _given(config)
    own = None if _has_local_base(config) or layer_type in given else getattr(config, _TRAINED_LENGTH, None)
    return own or (given.get(layer_type, given) or {}).get(_TRAINED_LENGTH)


def _has_local_base(config: Config) -> bool:
    """This is how transformers 4 describes Gemma 3's sliding layers. 5 has parameters for each type of layer."""
    return hasattr(config, "rope_local_base_freq")
