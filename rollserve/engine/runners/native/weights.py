"""Reads a safetensors checkpoint into the kernels' layouts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rollserve.engine.runners.base import UnsupportedModelError
from rollserve.engine.runners.native.architecture import Architecture
from rollserve.engine.runners.native.formats import Array, to_float32
from rollserve.engine.runners.native.packing import Linear, Matrix, Packer
from rollserve.engine.sampler import Floats
from rollserve.engine.tensors import Tensors
from rollserve.engine.weights import TensorHeader, Weights

_EMBEDDING = "model.embed_tokens"
_HEAD = "lm_head"


@dataclass(frozen=True)
class Layer:
    """csrc/module.c reads these fields by name, as it does those of PackedWeights."""

    attention_norm: Floats
    query: Matrix
    key: Matrix
    value: Matrix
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

    def __init__(self, folder: Path, stored: Weights, architecture: Architecture, packer: Packer) -> None:
        self._tensors = Tensors(folder, stored.tensors or {})
        self._architecture = architecture
        self._packer = packer

    def load(self, report: Callable[[str], None]) -> PackedWeights:
        num_layers = len(self._architecture.windows)
        embedding, head = self._embedding_and_head()
        layers = []
        for index in range(num_layers):
            report(f"loading layer {index + 1} of {num_layers}")
            layers.append(self._layer(index))
        return PackedWeights(embedding, layers, self._norm("model.norm"), head)

    def _embedding_and_head(self) -> tuple[Matrix, Matrix]:
        embedding = self._packer.pack(self._linear(_EMBEDDING), is_vocabulary=True)
        if not self._architecture.tied:
            return embedding, self._packer.pack(self._linear(_HEAD), is_vocabulary=True)
        if f"{_HEAD}.weight" in self._tensors and not np.array_equal(self._weight(_HEAD), self._weight(_EMBEDDING)):
            raise UnsupportedModelError("the config ties two embeddings that differ in the checkpoint")
        return embedding, embedding

    def _layer(self, index: int) -> Layer:
        prefix, has_head_norms = f"model.layers.{index}", self._architecture.family.head_norms
        pack = self._packer.pack
        query, key, value = map(pack, self._qkv(f"{prefix}.self_attn"))
        return Layer(
            attention_norm=self._norm(f"{prefix}.input_layernorm"),
            query=query,
            key=key,
            value=value,
            query_norm=self._norm(f"{prefix}.self_attn.q_norm") if has_head_norms else None,
            key_norm=self._norm(f"{prefix}.self_attn.k_norm") if has_head_norms else None,
            attention_output=pack(self._linear(f"{prefix}.self_attn.o_proj")),
            mlp_norm=self._norm(f"{prefix}.post_attention_layernorm"),
            gate_up=pack(*self._gate_up(f"{prefix}.mlp")),
            down=pack(self._linear(f"{prefix}.mlp.down_proj")),
            window=self._architecture.windows[index],
        )

    def _qkv(self, prefix: str) -> list[Linear]:
        a = self._architecture
        if a.family.fused:
            ends = np.cumsum([a.num_heads, a.num_kv_heads]) * a.head_dim
            return list(map(Linear, np.split(self._weight(f"{prefix}.qkv_proj"), ends)))
        return [self._linear(f"{prefix}.{name}_proj") for name in "qkv"]

    def _gate_up(self, prefix: str) -> list[Linear]:
        if self._architecture.family.fused:
            return list(map(Linear, np.split(self._weight(f"{prefix}.gate_up_proj"), 2)))
        return [self._linear(f"{prefix}.{name}_proj") for name in ("gate", "up")]

    def _linear(self, name: str) -> Linear:
        bias = self._tensors.get(f"{name}.bias")
        return Linear(self._weight(name), None if bias is None else to_float32(bias))

    def _norm(self, name: str) -> Floats:
        return to_float32(self._weight(name)) + np.float32(self._architecture.family.norm_offset)

    def _weight(self, name: str) -> Array:
        return self._tensors[f"{name}.weight"]
