"""Applies adapters to one of transformers' models, through hooks on its layers. Each row may have another."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rollserve.engine.adapters.layers import Kind, Layer
from rollserve.engine.adapters.lora import Lora
from rollserve.engine.adapters.modules import layers_of
from rollserve.engine.adapters.update import Update, read_update
from rollserve.engine.runners.widening import to_torch
from rollserve.engine.sequence import Chunk
from rollserve.engine.weights.pickled import to_numpy
from rollserve.engine.weights.tensor import Array, Floats, Plain, to_float32

# A trial has so many rows of each kind. No other size in a model is likely to be either of these primes.
TRIAL_TOKENS, TRIAL_LOGITS = 13, 11
_ALIGNMENT = 8  # in values, so that a GPU's kernels can load 16 bytes at once


@dataclass(frozen=True, kw_only=True)
class LayerUpdate:
    """An Update on the layer's device."""

    layer: Layer
    a: Tensor | None = None
    b: Tensor | None = None  # transposed to [rank, outputs], and times the scale
    gain: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    shift: Tensor | None = None

    def apply(self, module: Any, inputs: Tensor, output: Tensor) -> Tensor:
        is_embedding, scale = self.layer.kind == Kind.EMBEDDING, getattr(module, "embed_scale", 1)
        if self.weight is not None and is_embedding:
            output = self.weight[inputs] * scale
        elif self.weight is not None:
            output = functional.linear(inputs, self.weight.T if self.layer.is_transposed else self.weight, module.bias)
        if self.a is not None and self.b is not None:
            shrunk = self.a.T[inputs] * scale if is_embedding else functional.linear(inputs.to(self.a.dtype), self.a)
            output = output + shrunk.to(self.b.dtype) @ self.b
        output = output if self.gain is None else output * self.gain
        return output if self.shift is None else output + self.shift

    def recompute(self, module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Tensor:
        """Runs a layer of another kind with its own code. The copy leaves the module alone for other threads."""
        own, replaced = copy.copy(module), {"weight": self.weight, "bias": self.bias}
        vars(own)["_parameters"] = module._parameters | {k: v for k, v in replaced.items() if v is not None}
        output: Tensor = type(module).forward(own, *arguments, **keywords)
        return output


@dataclass(frozen=True)
class HookedAdapter:
    updates: dict[str, LayerUpdate]  # by the name of the layer


class _Run(NamedTuple):
    adapter: HookedAdapter
    tokens: slice
    logits: slice


class _Axis(NamedTuple):
    """Where a layer's input and output have their rows."""

    dimension: int = 0
    is_of_logits: bool = False


class AdapterHooks:
    def __init__(self, model: Any, trial: Callable[[], object] | None = None) -> None:
        """With a `trial`, which runs the model once, a call may have several sequences. Otherwise it has one."""
        self._model, self._is_packed = model, trial is not None
        self._modules = dict(model.named_modules())
        self.layers = layers_of(model)
        self._axes = self._find_axes(trial) if trial else dict.fromkeys(self.layers.layers, _Axis())
        self.layers = replace(self.layers, layers={name: self.layers.layers[name] for name in self._axes})
        self._hooked: set[str] = set()
        self._runs: list[_Run] = []

    @torch.inference_mode()
    def pack(self, lora: Lora, narrow: Callable[[Array], Array]) -> tuple[HookedAdapter, int]:
        by_device = defaultdict[torch.device, dict[tuple[str, str], Tensor]](dict)
        for name, change in lora.changes.items():
            module, layer = self._modules[name], self.layers.layers[name]
            weight = Plain(name, "F32", layer.shape, partial(self._read_weight, module, layer))
            bias = to_float32(to_numpy(module.bias)) if layer.has_bias else None
            for field, tensor in _tensors(read_update(change, layer, weight, bias, narrow), bias).items():
                by_device[_device_of(module)][name, field] = tensor.to(self._model.dtype)
        fields, num_bytes = defaultdict[str, dict[str, Tensor]](dict), 0
        for device, tensors in by_device.items():
            for (name, field), tensor in zip(tensors, _move_together(list(tensors.values()), device), strict=True):
                fields[name][field] = tensor
                num_bytes += tensor.nbytes
        updates = {name: LayerUpdate(layer=self.layers.layers[name], **own) for name, own in fields.items()}
        return HookedAdapter(updates), num_bytes

    @contextmanager
    def applied(self, chunks: list[Chunk]) -> Iterator[None]:
        tokens = logits = slice(0, 0)
        for loaded, group in groupby(chunks, lambda chunk: chunk.sequence.adapter):
            run = list(group)
            tokens = slice(tokens.stop, tokens.stop + sum(chunk.end - chunk.start for chunk in run))
            logits = slice(logits.stop, logits.stop + sum(chunk.num_logits for chunk in run))
            if loaded:
                self._runs.append(_Run(loaded.weights, tokens if self._is_packed else slice(None), logits))
                self._hook(loaded.weights)
        try:
            yield
        finally:
            self._runs = []

    def _hook(self, adapter: HookedAdapter) -> None:
        for name in adapter.updates.keys() - self._hooked:
            self._modules[name].register_forward_hook(partial(self._adapt, name), with_kwargs=True)
            self._hooked.add(name)

    def _adapt(self, name: str, module: Any, arguments: Any, keywords: dict[str, Any], output: Tensor) -> None:
        axis = self._axes[name]
        for run in self._runs:
            if update := run.adapter.updates.get(name):
                rows = (*[slice(None)] * axis.dimension, run.logits if axis.is_of_logits else run.tokens)
                if update.layer.kind == Kind.OTHER:
                    output[rows] = update.recompute(module, arguments, keywords)[rows]
                else:  # The output may have been moved back to the input's device.
                    device = _device_of(module)
                    output[rows] = update.apply(module, arguments[0][rows].to(device), output[rows].to(device))

    def _find_axes(self, trial: Callable[[], object]) -> dict[str, _Axis]:
        """A layer that is never called with every row, as an expert is not, cannot be changed for some of them."""
        axes = {}

        def note(name: str, _: Any, arguments: tuple[Any, ...], output: Any) -> None:
            if arguments and isinstance(arguments[0], Tensor) and isinstance(output, Tensor):
                for index, (size, other) in enumerate(zip(output.shape[:-1], arguments[0].shape, strict=False)):
                    if size == other and size in (TRIAL_TOKENS, TRIAL_LOGITS):
                        axes[name] = _Axis(index, size == TRIAL_LOGITS)

        names = (name for name in self.layers.layers if ".experts." not in name)
        handles = [self._modules[name].register_forward_hook(partial(note, name)) for name in names]
        with torch.inference_mode():
            trial()
        for handle in handles:
            handle.remove()
        return axes

    def _read_weight(self, module: Any, layer: Layer) -> Array:
        weight = getattr(module, "weight", None)
        if type(weight) is torch.nn.Parameter and weight.shape == layer.shape and weight.element_size() > 1:
            return to_numpy(weight)
        identity = torch.eye(layer.shape[1], dtype=self._model.dtype, device=_device_of(module))  # It is packed.
        return to_numpy((module.forward(identity).float() - (module.bias if layer.has_bias else 0)).T.contiguous())


def _tensors(update: Update, base_bias: Floats | None) -> dict[str, Tensor]:
    """The fields of a LayerUpdate, on the host."""
    arrays = {name: getattr(update, name) for name in ("a", "b", "gain", "weight", "bias")}
    arrays["shift"] = update.shift(base_bias)
    tensors = {name: to_torch(array) for name, array in arrays.items() if array is not None}
    return tensors | ({"b": tensors["b"].float().T * update.scale} if "b" in tensors else {})


def _move_together(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    """A copy to a GPU waits for the steps that are queued there, so hundreds of copies would take seconds."""
    ends = list(accumulate(-(-tensor.numel() // _ALIGNMENT) * _ALIGNMENT for tensor in tensors))

    def views(whole: Tensor) -> list[Tensor]:
        parts = zip(whole.tensor_split(ends[:-1]), tensors, strict=True)
        return [part[: tensor.numel()].view(tensor.shape) for part, tensor in parts]

    whole = tensors[0].new_empty(ends[-1])
    for view, tensor in zip(views(whole), tensors, strict=True):
        view.copy_(tensor)
    return views(whole.to(device))


def _device_of(module: torch.nn.Module) -> torch.device:
    return next(tensor.device for tensors in (module.parameters(), module.buffers()) for tensor in tensors)
