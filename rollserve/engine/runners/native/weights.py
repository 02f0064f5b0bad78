"""Reads a safetensors checkpoint into the kernels' layouts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open

from rollserve.engine.runners.base import UnsupportedModelError
from rollserve.engine.runners.memory import Arena
from rollserve.engine.runners.native.architecture import Architecture
from rollserve.engine.runners.native.packing import Matrix, interleave_gate, pack
from rollserve.engine.sampler import Floats
from rollserve.engine.weights import TensorHeader, Weights

_EMBEDDING = "model.embed_tokens"
_HEAD = "lm_head"


class Layer(NamedTuple):
    """csrc/module.c reads the fields in this order."""

    attention_norm: Floats
    qkv: Matrix
    query_norm: Floats | None
    key_norm: Floats | None
    attention_output: Matrix
    mlp_norm: Floats
    gate_up: Matrix
    down: Matrix
    window: int


@dataclass(frozen=True)
class PackedWeights:
    embedding: Matrix
    layers: list[Layer]
    final_norm: Floats
    head: Matrix


class _Linear(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor | None


def check_tensors(architecture: Architecture, tensors: Mapping[str, TensorHeader]) -> None:
    """The checkpoint must hold exactly what the kernels use. An extra tensor means an unsupported feature."""
    shapes = _expected_shapes(architecture)
    if architecture.tied and f"{_HEAD}.weight" not in tensors:
        del shapes[f"{_HEAD}.weight"]
    for name, shape in shapes.items():
        if name not in tensors:
            raise UnsupportedModelError(f"the checkpoint has no {name}")
        if tensors[name].shape != shape or tensors[name].dtype not in ("F32", "F16", "BF16"):
            raise UnsupportedModelError(f"{name} is {tensors[name].dtype} of shape {tensors[name].shape}")
    if unused := [name for name in tensors if name not in shapes and not name.endswith(".inv_freq")]:
        raise UnsupportedModelError(f"it has no use for {min(unused)}")


def _expected_shapes(a: Architecture) -> dict[str, tuple[int, ...]]:
    hidden, inner = a.hidden_size, a.intermediate_size
    queries, keys = a.num_heads * a.head_dim, a.num_kv_heads * a.head_dim
    # Each projection's outputs, inputs and whether it has a bias.
    linears = {"self_attn.o_proj": (hidden, queries, a.output_bias), "mlp.down_proj": (hidden, inner, a.mlp_bias)}
    if a.family.fused:
        linears["self_attn.qkv_proj"] = queries + 2 * keys, hidden, False
        linears["mlp.gate_up_proj"] = 2 * inner, hidden, False
    else:
        linears["self_attn.q_proj"] = queries, hidden, a.qkv_bias
        linears["self_attn.k_proj"] = linears["self_attn.v_proj"] = keys, hidden, a.qkv_bias
        linears["mlp.gate_proj"] = linears["mlp.up_proj"] = inner, hidden, a.mlp_bias
    layer: dict[str, tuple[int, ...]] = {f"{name}.weight": linear[:2] for name, linear in linears.items()}
    layer |= {f"{name}.bias": (size,) for name, (size, _, has_bias) in linears.items() if has_bias}
    layer |= {f"{name}_layernorm.weight": (hidden,) for name in ("input", "post_attention")}
    layer |= {f"self_attn.{name}_norm.weight": (a.head_dim,) for name in "qk" if a.family.head_norms}
    return {
        **{f"{name}.weight": (a.vocab_size, hidden) for name in (_EMBEDDING, _HEAD)},
        **{f"model.layers.{index}.{name}": shape for index in range(len(a.windows)) for name, shape in layer.items()},
        "model.norm.weight": (hidden,),
    }


class WeightLoader:
    """Packs a checkpoint that check_tensors() has accepted."""

    def __init__(
        self, folder: Path, stored: Weights, architecture: Architecture, narrow_to: torch.dtype | None
    ) -> None:
        """Matrices that are wider than `narrow_to` are converted to it; the rest keep the checkpoint's own format."""
        self._folder, self._tensors = folder, stored.tensors or {}
        self._architecture = architecture
        self._narrow_to = narrow_to
        self._arena = Arena()

    def load(self, report: Callable[[str], None]) -> PackedWeights:
        num_layers = len(self._architecture.windows)
        embedding, head = self._embedding_and_head()
        layers = []
        for index in range(num_layers):
            report(f"loading layer {index + 1} of {num_layers}")
            layers.append(self._layer(index))
        return PackedWeights(embedding, layers, self._norm("model.norm"), head)

    def _embedding_and_head(self) -> tuple[Matrix, Matrix]:
        embedding = self._linear(_EMBEDDING)
        if not self._architecture.tied:
            return self._pack(embedding), self._pack(self._linear(_HEAD))
        if f"{_HEAD}.weight" in self._tensors and not torch.equal(self._linear(_HEAD).weight, embedding.weight):
            raise UnsupportedModelError("the config ties two embeddings that differ in the checkpoint")
        packed = self._pack(embedding)
        return packed, packed

    def _layer(self, index: int) -> Layer:
        prefix, has_head_norms = f"model.layers.{index}", self._architecture.family.head_norms
        return Layer(
            attention_norm=self._norm(f"{prefix}.input_layernorm"),
            qkv=self._pack(self._qkv(f"{prefix}.self_attn")),
            query_norm=self._norm(f"{prefix}.self_attn.q_norm") if has_head_norms else None,
            key_norm=self._norm(f"{prefix}.self_attn.k_norm") if has_head_norms else None,
            attention_output=self._pack(self._linear(f"{prefix}.self_attn.o_proj")),
            mlp_norm=self._norm(f"{prefix}.post_attention_layernorm"),
            gate_up=self._pack(self._gate_up(f"{prefix}.mlp")),
            down=self._pack(self._linear(f"{prefix}.mlp.down_proj")),
            window=self._architecture.windows[index],
        )

    def _qkv(self, prefix: str) -> _Linear:
        if self._architecture.family.fused:
            return self._linear(f"{prefix}.qkv_proj")
        parts = [self._linear(f"{prefix}.{name}_proj") for name in "qkv"]
        biases = [part.bias for part in parts if part.bias is not None]
        return _Linear(torch.cat([part.weight for part in parts]), torch.cat(biases) if biases else None)

    def _gate_up(self, prefix: str) -> _Linear:
        if self._architecture.family.fused:
            return _Linear(interleave_gate(*self._linear(f"{prefix}.gate_up_proj").weight.chunk(2)), None)
        gate, up = self._linear(f"{prefix}.gate_proj"), self._linear(f"{prefix}.up_proj")
        bias = None if gate.bias is None or up.bias is None else interleave_gate(gate.bias, up.bias)
        return _Linear(interleave_gate(gate.weight, up.weight), bias)

    def _linear(self, name: str) -> _Linear:
        bias = self._read(f"{name}.bias") if f"{name}.bias" in self._tensors else None
        return _Linear(self._read(f"{name}.weight"), bias)

    def _norm(self, name: str) -> Floats:
        return (self._read(f"{name}.weight").float() + self._architecture.family.norm_offset).numpy()

    def _read(self, name: str) -> torch.Tensor:
        # Mapping the file anew for each tensor keeps its pages from piling up beside the packed copy.
        with safe_open(self._folder / self._tensors[name].file, "pt") as file:
            tensor: torch.Tensor = file.get_tensor(name)
        return tensor

    def _pack(self, linear: _Linear) -> Matrix:
        dtype = linear.weight.dtype
        if self._narrow_to is not None and self._narrow_to.itemsize < dtype.itemsize:
            dtype = self._narrow_to
        return pack(linear.weight, linear.bias, dtype, self._arena)
