"""Reads an adapter's values for one layer, and works out what they come to."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from rollserve.engine.adapters.layers import Kind, Layer
from rollserve.engine.adapters.lora import Change, Lora
from rollserve.engine.weights.tensor import Array, Floats, Plain, Tensor, as_floats, to_float32
from rollserve.errors import AdapterError

_SLAB_WEIGHTS = 1 << 20
_BFLOAT16_EXPONENT = 0x7F80


@dataclass(frozen=True, kw_only=True)
class Update:
    """The layer's output becomes gain * (weight x + scale * b a x) + bias. Whatever is None stays as in the base."""

    a: Array | None = None
    b: Array | None = None
    scale: float = 1.0
    gain: Floats | None = None
    weight: Array | None = None  # in the layer's stored shape
    bias: Floats | None = None

    def shift(self, base_bias: Floats | None) -> Floats | None:
        """What to add if the base's own bias has been added already, before the gain."""
        if base_bias is None or (self.bias is None and self.gain is None):
            return self.bias
        shift: Floats = (base_bias if self.bias is None else self.bias) - base_bias * (
            1 if self.gain is None else self.gain
        )
        return shift

    def merged(self, layer: Layer, base: Tensor | None) -> Floats:
        """The one weight that does all of this, in the layer's stored shape."""
        if self.weight is None:
            assert base
            weight = to_float32(base.read())
        else:
            weight = to_float32(self.weight)
        by_output = weight.T if layer.is_transposed else weight
        if self.a is not None and self.b is not None:
            by_output += to_float32(self.b) * np.float32(self.scale) @ to_float32(self.a)
        if self.gain is not None:
            by_output *= self.gain[:, None]
        return weight


def read_update(
    change: Change,
    layer: Layer,
    weight: Tensor | None,
    bias: Floats | None,
    narrow: Callable[[Array], Array] = lambda floats: floats,
) -> Update:
    """`weight` and `bias` are the base's. The weight is read only for DoRA, or to compare it with a saved one."""
    a, b = (None if each is None else _read(each, narrow) for each in (change.a, change.b))
    is_replaced = change.weight and not (weight and _are_equal(change.weight, weight))
    own_bias = to_float32(_read(change.bias)) if change.bias else None
    if change.lora_bias:
        start = own_bias if change.bias else bias
        own_bias = to_float32(_read(change.lora_bias)) * np.float32(change.scale) + (0 if start is None else start)
    own_weight = _read(change.weight) if change.weight and is_replaced else None
    update = Update(a=a, b=b, scale=change.scale, weight=own_weight, bias=own_bias)
    if not change.magnitude:
        return update
    assert a is not None
    assert b is not None
    assert layer.kind != Kind.OTHER
    lengths = _lengths(change.weight or weight, layer, to_float32(a), to_float32(b) * np.float32(change.scale))
    if not (np.isfinite(lengths).all() and lengths.all()):
        raise AdapterError(f"{change.magnitude.name} would scale a row whose length is 0 or infinite. Train it again.")
    return replace(update, gain=to_float32(_read(change.magnitude)) / lengths)


def check_values(lora: Lora) -> None:
    for change in lora.changes.values():
        for tensor in change.tensors:
            _read(tensor)


def _read(tensor: Plain, narrow: Callable[[Array], Array] = lambda floats: floats) -> Array:
    stored = tensor.read()
    if _is_finite(values := narrow(stored)):
        return values
    if _is_finite(stored):
        raise AdapterError(f"{tensor.name} has values that are too large for option.lora_dtype. Remove that setting.")
    raise AdapterError(f"{tensor.name} has values that are not finite. Use an earlier checkpoint of the training.")


def _is_finite(values: Array) -> bool:
    if values.dtype == np.uint16:
        return not (values & _BFLOAT16_EXPONENT == _BFLOAT16_EXPONENT).any()
    return bool(np.isfinite(values).all())


def _slabs(tensor: Tensor) -> Iterator[tuple[slice, Floats]]:
    read, (length, *rest) = tensor.open(), tensor.shape
    step = max(1, _SLAB_WEIGHTS // int(np.prod(rest)))
    for first in range(0, length, step):
        rows = slice(first, min(first + step, length))
        yield rows, to_float32(as_floats(read(rows)))


def _are_equal(saved: Plain, base: Tensor) -> bool:
    """PEFT saves a whole embedding beside its LoRA, whether or not training has changed it."""
    pairs = zip(_slabs(saved), _slabs(base), strict=True)
    return saved.shape == base.shape and all(np.array_equal(own, other) for (_, own), (_, other) in pairs)


def _lengths(weight: Tensor | None, layer: Layer, a: Floats, b: Floats) -> Floats:
    """The Euclidean length of each output's weights in weight + b a."""
    assert weight
    squares = np.zeros(len(b), np.float64)
    for rows, slab in _slabs(weight):
        if layer.is_transposed:
            squares += np.square(slab + a.T[rows] @ b.T).sum(axis=0, dtype=np.float64)
        else:
            squares[rows] = np.square(slab + b[rows] @ a).sum(axis=1)
    return np.sqrt(squares).astype(np.float32)
