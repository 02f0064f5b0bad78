"""The modules of sentence-transformers that follow a network: pooling, and the small layers around it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.nn import functional

from rollserve.handlers.huggingface.encoders.networks import LAYER_STATES, TOKEN_STATES, VECTORS, Features

Weights = dict[str, torch.Tensor]


class Span(NamedTuple):
    """The tokens of a batch that are not padding, and how many of each text's are its prompt."""

    mask: torch.Tensor  # [text, token]
    prompt_length: int


Layer = Callable[[Features, Span], Features]  # returns the features that it adds or replaces


def _mean(states: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return (states * weights).sum(1) / weights.sum(1).clamp(min=1)


def _at(states: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    return states[range(len(states)), positions[:, 0]]


# Each takes states [text, token, size], which are zero where the mask [text, token, 1] is.
POOLS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "cls": lambda states, mask: _at(states, mask.argmax(1)),
    "max": lambda states, mask: states.masked_fill(mask == 0, -torch.inf).amax(1).nan_to_num(torch.nan, neginf=0),
    "mean": _mean,
    "mean_sqrt_len_tokens": lambda states, mask: states.sum(1) / mask.sum(1).clamp(min=1).sqrt(),
    "weightedmean": lambda states, mask: _mean(states, torch.ones_like(mask).cumsum(1) * mask),
    "lasttoken": lambda states, mask: _at(states, mask.cumsum(1).argmax(1)),
}


@dataclass(frozen=True)
class Pooling:
    modes: Sequence[str]
    includes_prompt: bool = True
    is_default: bool = False  # If so, a network that pools for itself has the last word.

    def __call__(self, features: Features, span: Span) -> Features:
        if self.is_default and VECTORS in features:
            return {}
        states = features[TOKEN_STATES]
        mask = span.mask[..., None].to(states)
        if not self.includes_prompt:
            mask[:, : span.prompt_length] = 0
        states = states.masked_fill(mask == 0, 0)
        return {VECTORS: torch.cat([POOLS[mode](states, mask) for mode in self.modes], dim=1)}


@dataclass(frozen=True)
class WeightedLayerPooling:
    weights: torch.Tensor
    first_layer: int

    def __call__(self, features: Features, span: Span) -> Features:
        if LAYER_STATES not in features:  # The library too passes over it unless the config has output_hidden_states.
            return {}
        layers = features[LAYER_STATES][self.first_layer :]
        return {TOKEN_STATES: torch.tensordot((self.weights / self.weights.sum()).to(layers), layers, dims=1)}


@dataclass(frozen=True)
class Dense:
    weights: Weights
    activation: torch.nn.Module
    has_residual: bool = False
    source: str = VECTORS
    target: str = VECTORS

    def __call__(self, features: Features, span: Span) -> Features:
        inputs = features[self.source]
        weights = {name: tensor.to(inputs) for name, tensor in self.weights.items()}
        outputs = self.activation(functional.linear(inputs, weights["linear.weight"], weights.get("linear.bias")))
        if self.has_residual:
            outputs = outputs + (inputs @ weights["residual.weight"].T if "residual.weight" in weights else inputs)
        return {self.target: outputs}


@dataclass(frozen=True)
class LayerNorm:
    weights: Weights

    def __call__(self, features: Features, span: Span) -> Features:
        weight, bias = (self.weights[name].to(features[VECTORS]) for name in ("norm.weight", "norm.bias"))
        return {VECTORS: functional.layer_norm(features[VECTORS], weight.shape, weight, bias)}


@dataclass(frozen=True)
class Normalize:
    source: str = VECTORS
    target: str = VECTORS

    def __call__(self, features: Features, span: Span) -> Features:
        return {self.target: functional.normalize(features[self.source], dim=-1)} if self.source in features else {}
