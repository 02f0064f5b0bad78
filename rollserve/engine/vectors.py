"""The small layers that follow a network, in numpy. Each works along the last axis.

None of them calls BLAS, whose threads would compete with the kernels', and whose sums depend on the batch.
"""

import math
from collections.abc import Callable

import numpy as np

from rollserve.engine.weights.tensor import Floats

Function = Callable[[Floats], Floats]

_erf = np.vectorize(math.erf, otypes=[np.float32])


def linear(inputs: Floats, weight: Floats, bias: Floats | None = None) -> Floats:
    outputs: Floats = np.einsum("...i,oi->...o", inputs, weight)
    return outputs if bias is None else outputs + bias


def layer_norm(inputs: Floats, gains: Floats, biases: Floats, epsilon: float = 1e-5) -> Floats:
    centred = inputs - inputs.mean(-1, keepdims=True)
    outputs: Floats = centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + epsilon) * gains + biases
    return outputs


def normalize(inputs: Floats) -> Floats:
    outputs: Floats = inputs / np.maximum(np.sqrt((inputs * inputs).sum(-1, keepdims=True)), np.float32(1e-12))
    return outputs


def softmax(inputs: Floats) -> Floats:
    weights = np.exp(inputs - inputs.max(-1, keepdims=True))
    outputs: Floats = weights / weights.sum(-1, keepdims=True)
    return outputs


def sigmoid(inputs: Floats) -> Floats:
    outputs: Floats = np.exp(-np.logaddexp(np.float32(0), -inputs))
    return outputs


# By the lower-case names of torch's classes, which transformers uses too.
ACTIVATIONS: dict[str, Function] = {
    "identity": lambda inputs: inputs,
    "tanh": np.tanh,
    "relu": lambda inputs: np.maximum(inputs, 0),
    "sigmoid": sigmoid,
    "silu": lambda inputs: inputs * sigmoid(inputs),
    "gelu": lambda inputs: inputs * (1 + _erf(inputs / math.sqrt(2))) / 2,
}
