"""Reads a safetensors checkpoint into the kernels' layouts."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import safe_open

from rollserve.engine.runners.base import UnsupportedModelError
from rollserve.engine.runners.memory import Arena
from rollserve.engine.runners.native.architecture import Architecture
from rollserve.engine.runners.native.packing import FORMATS, Matrix, interleave_gate, pack

_EMBEDDING = "model.embed_tokens"
_HEAD = "lm_head"


class Layer(NamedTuple):
    """In the order that csrc/module.c reads."""

    attention_norm: NDArray[np.float32]
    qkv: Matrix
    query_norm: NDArray[np.float32] | None
    key_norm: NDArray[np.float32] | None
    attention_output: Matrix
    mlp_norm: NDArray[np.float32]
    gate_up: Matrix
    down: Matrix
    window: int


@dataclass(frozen=True)
class Weights:
    embedding: Matrix
    layers: list[Layer]
    final_norm: NDArray[np.float32]
    head: Matrix


class _Linear(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor | None


class _Checkpoint:
    """Hands out each tensor once, so that what is left over shows a feature that we would have ignored."""

    def __init__(self, folder: Path) -> None:
        single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
        if single.is_file():
            files = {single}
        elif index.is_file():
            files = {folder / name for name in json.loads(index.read_bytes())["weight_map"].values()}
        else:
            raise UnsupportedModelError("it reads only safetensors checkpoints")
        self.unread: dict[str, Path] = {}
        for file in files:
            with safe_open(file, "pt") as tensors:
                self.unread |= {name: file for name in tensors.keys() if not name.endswith(".inv_freq")}  # noqa: SIM118

    def take(self, name: str, *shape: int) -> torch.Tensor:
        if name not in self.unread:
            raise UnsupportedModelError(f"the checkpoint has no {name}")
        # Mapping the file anew for each tensor keeps its pages from piling up beside the packed copy.
        with safe_open(self.unread.pop(name), "pt") as tensors:
            tensor: torch.Tensor = tensors.get_tensor(name)
        if tensor.shape != shape or not tensor.is_floating_point() or tensor.dtype not in FORMATS:
            raise UnsupportedModelError(f"{name} is {tensor.dtype} of shape {tuple(tensor.shape)}")
        return tensor

    def linear(self, name: str, num_outputs: int, num_inputs: int, *, bias: bool = False) -> _Linear:
        weight = self.take(f"{name}.weight", num_outputs, num_inputs)
        return _Linear(weight, self.take(f"{name}.bias", num_outputs) if bias else None)


class WeightLoader:
    def __init__(self, folder: Path, architecture: Architecture, narrow_to: torch.dtype | None) -> None:
        """Matrices that are wider than `narrow_to` are converted to it; the rest keep the checkpoint's own format."""
        self._checkpoint = _Checkpoint(folder)
        self._architecture = architecture
        self._narrow_to = narrow_to
        self._arena = Arena()

    def load(self, report: Callable[[str], None]) -> Weights:
        num_layers = len(self._architecture.windows)
        embedding, head = self._embedding_and_head()
        layers = []
        for index in range(num_layers):
            report(f"loading layer {index + 1} of {num_layers}")
            layers.append(self._layer(index))
        final_norm = self._norm("model.norm", self._architecture.hidden_size)
        if self._checkpoint.unread:
            raise UnsupportedModelError(f"it has no use for {min(self._checkpoint.unread)}")
        return Weights(embedding, layers, final_norm, head)

    def _embedding_and_head(self) -> tuple[Matrix, Matrix]:
        shape = self._architecture.vocab_size, self._architecture.hidden_size
        embedding = self._checkpoint.linear(_EMBEDDING, *shape)
        if not self._architecture.tied:
            return self._pack(embedding), self._pack(self._checkpoint.linear(_HEAD, *shape))
        is_stored_twice = f"{_HEAD}.weight" in self._checkpoint.unread
        if is_stored_twice and not torch.equal(self._checkpoint.linear(_HEAD, *shape).weight, embedding.weight):
            raise UnsupportedModelError("the config ties two embeddings that differ in the checkpoint")
        packed = self._pack(embedding)
        return packed, packed

    def _layer(self, index: int) -> Layer:
        a, linear, prefix = self._architecture, self._checkpoint.linear, f"model.layers.{index}"
        attention, query_size = f"{prefix}.self_attn", a.num_heads * a.head_dim
        return Layer(
            attention_norm=self._norm(f"{prefix}.input_layernorm", a.hidden_size),
            qkv=self._pack(self._qkv(attention)),
            query_norm=self._norm(f"{attention}.q_norm", a.head_dim) if a.family.head_norms else None,
            key_norm=self._norm(f"{attention}.k_norm", a.head_dim) if a.family.head_norms else None,
            attention_output=self._pack(linear(f"{attention}.o_proj", a.hidden_size, query_size, bias=a.output_bias)),
            mlp_norm=self._norm(f"{prefix}.post_attention_layernorm", a.hidden_size),
            gate_up=self._pack(self._gate_up(f"{prefix}.mlp")),
            down=self._pack(linear(f"{prefix}.mlp.down_proj", a.hidden_size, a.intermediate_size, bias=a.mlp_bias)),
            window=a.windows[index],
        )

    def _qkv(self, prefix: str) -> _Linear:
        a, linear = self._architecture, self._checkpoint.linear
        sizes = {"q": a.num_heads * a.head_dim, "k": a.num_kv_heads * a.head_dim, "v": a.num_kv_heads * a.head_dim}
        if a.family.fused:
            return linear(f"{prefix}.qkv_proj", sum(sizes.values()), a.hidden_size)
        parts = [linear(f"{prefix}.{name}_proj", size, a.hidden_size, bias=a.qkv_bias) for name, size in sizes.items()]
        biases = [part.bias for part in parts if part.bias is not None]
        return _Linear(torch.cat([part.weight for part in parts]), torch.cat(biases) if biases else None)

    def _gate_up(self, prefix: str) -> _Linear:
        a, linear = self._architecture, self._checkpoint.linear
        if a.family.fused:
            both = linear(f"{prefix}.gate_up_proj", 2 * a.intermediate_size, a.hidden_size).weight
            return _Linear(interleave_gate(*both.chunk(2)), None)
        gate = linear(f"{prefix}.gate_proj", a.intermediate_size, a.hidden_size, bias=a.mlp_bias)
        up = linear(f"{prefix}.up_proj", a.intermediate_size, a.hidden_size, bias=a.mlp_bias)
        bias = None if gate.bias is None or up.bias is None else interleave_gate(gate.bias, up.bias)
        return _Linear(interleave_gate(gate.weight, up.weight), bias)

    def _norm(self, name: str, size: int) -> NDArray[np.float32]:
        return (self._checkpoint.take(f"{name}.weight", size).float() + self._architecture.family.norm_offset).numpy()

    def _pack(self, linear: _Linear) -> Matrix:
        dtype = linear.weight.dtype
        if self._narrow_to is not None and self._narrow_to.itemsize < dtype.itemsize:
            dtype = self._narrow_to
        return pack(linear.weight, linear.bias, dtype, self._arena)
