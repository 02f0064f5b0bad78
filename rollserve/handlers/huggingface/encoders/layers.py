"""The modules of sentence-transformers that follow a network: pooling, and the small layers around it.

Each is given one text at a time, so no padding and no neighbour can change a result.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollserve.engine import vectors
from rollserve.engine.weights.tensor import Floats

# One text's arrays, by sentence-transformers' names for them. Those of a torch network stay on its device until needed.
Features = dict[str, Any]
TOKEN_STATES = "token_embeddings"  # [token, size]
LAYER_STATES = "all_layer_embeddings"  # [layer, token, size]
VECTORS = "sentence_embedding"  # [size]
SCORES = "scores"  # [label]

Weights = dict[str, Floats]
Layer = Callable[[Features, int], Features]  # from the features and the prompt's length to the features that it sets


def on_host(array: Any) -> Floats:
    floats: Floats = array if isinstance(array, np.ndarray) else array.cpu().numpy()
    return floats


def _by_position(states: Any, first: int) -> Floats:
    weights = np.arange(first + 1, first + 1 + len(states), dtype=np.float32)
    return vectors.linear(weights / weights.sum(), on_host(states).T)


# Each takes the states that are pooled, of which there is at least one, and the position of the first.
POOLS: dict[str, Callable[[Any, int], Any]] = {
    "cls": lambda states, _: states[0],
    "max": lambda states, _: on_host(states).max(0),
    "mean": lambda states, _: states.sum(0) / len(states),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(0) / len(states) ** 0.5,
    "weightedmean": _by_position,
    "lasttoken": lambda states, _: states[-1],
}


@dataclass(frozen=True)
class Pooling:
    modes: Sequence[str]
    includes_prompt: bool = True
    is_default: bool = False  # If so, a network that pools for itself has the last word.

    def __call__(self, features: Features, prompt_length: int) -> Features:
        if self.is_default and VECTORS in features:
            return {}
        first = 0 if self.includes_prompt else prompt_length
        states = features[TOKEN_STATES][first:]
        if not len(states):
            return {VECTORS: np.zeros(states.shape[1] * len(self.modes), np.float32)}
        return {VECTORS: np.concatenate([on_host(POOLS[mode](states, first)) for mode in self.modes])}


@dataclass(frozen=True)
class WeightedLayerPooling:
    weights: Floats
    first_layer: int

    def __call__(self, features: Features, prompt_length: int) -> Features:
        if LAYER_STATES not in features:  # The library too passes over it unless the config has output_hidden_states.
            return {}
        layers = on_host(features[LAYER_STATES][self.first_layer :])
        return {TOKEN_STATES: np.einsum("l,lts->ts", self.weights / self.weights.sum(), layers)}


@dataclass(frozen=True)
class Dense:
    weights: Weights
    activation: vectors.Function
    has_residual: bool = False
    source: str = VECTORS
    target: str = VECTORS

    def __call__(self, features: Features, prompt_length: int) -> Features:
        inputs, weights = on_host(features[self.source]), self.weights
        outputs = self.activation(vectors.linear(inputs, weights["linear.weight"], weights.get("linear.bias")))
        if self.has_residual:
            projection = weights.get("residual.weight")
            outputs = outputs + (inputs if projection is None else vectors.linear(inputs, projection))
        return {self.target: outputs}


@dataclass(frozen=True)
class LayerNorm:
    weights: Weights

    def __call__(self, features: Features, prompt_length: int) -> Features:
        gains, biases = self.weights["norm.weight"], self.weights["norm.bias"]
        return {VECTORS: vectors.layer_norm(on_host(features[VECTORS]), gains, biases)}


@dataclass(frozen=True)
class Normalize:
    source: str = VECTORS
    target: str = VECTORS

    def __call__(self, features: Features, prompt_length: int) -> Features:
        return {self.target: vectors.normalize(on_host(features[self.source]))} if self.source in features else {}
