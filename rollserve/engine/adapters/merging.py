"""A checkpoint's weights with an adapter merged into them. A tensor is computed when it is read."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from rollserve.engine.adapters.layers import BaseLayers, Kind, Layer
from rollserve.engine.adapters.lora import Change, Lora
from rollserve.engine.adapters.update import read_update
from rollserve.engine.weights.files import Weights
from rollserve.engine.weights.tensor import Floats, Plain, Quantized, Tensor, to_float32
from rollserve.errors import AdapterError


def unties(base: BaseLayers, lora: Lora) -> bool:
    """Whether the embedding and the output layer, which shared a weight, now differ."""
    return base.is_tied and bool({base.embedding, base.head} & lora.changes.keys())


def merge(weights: Weights, base: BaseLayers, lora: Lora) -> Weights:
    """`lora` has been fitted to `base`. Changed tensors become float32, so that no part of the adapter is lost."""
    if weights.tensors is None:
        return replace(weights, is_renamed=True)
    untied = {base.embedding: Change(), base.head: Change()} if unties(base, lora) else {}
    tensors = {**weights.tensors, **merged_tensors(weights.tensors, base, untied | lora.changes)}
    return replace(weights.with_tensors(tensors), files=["merged.safetensors"], is_renamed=True)


def merged_tensors(stored: Mapping[str, Tensor], base: BaseLayers, changes: Mapping[str, Change]) -> dict[str, Tensor]:
    """The tensors that the changes replace or add."""
    find, tensors = base.finder({name: name for name in stored}), dict[str, Tensor]()
    for name, change in changes.items():
        layer = base.layers[name]
        weight_name, bias_name = (find(f"{name}.{part}") or f"{name}.{part}" for part in ("weight", "bias"))
        tied = find(f"{base.embedding}.weight") if base.is_tied and name == base.head else None
        weight, bias = stored.get(weight_name) or stored.get(tied or ""), stored.get(bias_name)
        if not (weight or change.weight):
            raise AdapterError(f"It changes {name}, for which the base's files have no weight. Merge it with PEFT.")
        if change.lora_bias and not layer.has_bias:
            raise AdapterError(
                f"Its lora_bias cannot be merged into {name}, which has no bias. Use option.enable_lora."
            )
        if isinstance(weight, Quantized) and layer.is_transposed and layer.kind == Kind.LINEAR:
            weight = Plain(weight_name, "F32", layer.shape, partial(_transposed, weight.read))
        if change.a or change.weight:
            tensors[weight_name] = Plain(weight_name, "F32", layer.shape, partial(_weight, change, layer, weight))
        elif weight and weight_name not in stored:
            tensors[weight_name] = weight
        if change.bias or change.lora_bias:
            shape = layer.outputs_and_inputs[:1]
            tensors[bias_name] = Plain(bias_name, "F32", shape, partial(_bias, change, layer, bias))
    return tensors


def _transposed(read: Callable[[], Floats]) -> Floats:
    return read().T.copy()


def _weight(change: Change, layer: Layer, base: Tensor | None) -> Floats:
    return read_update(change, layer, base, None).merged(layer, base)


def _bias(change: Change, layer: Layer, base: Tensor | None) -> Floats:
    only_biases = Change(scale=change.scale, bias=change.bias, lora_bias=change.lora_bias)
    bias = read_update(only_biases, layer, None, to_float32(base.read()) if base else None).bias
    assert bias is not None
    return bias
