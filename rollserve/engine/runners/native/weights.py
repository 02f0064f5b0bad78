"""Reads a checkpoint's tensors into the kernels' layouts."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from rollserve.engine.runners.architecture import Architecture, LayerShape
from rollserve.engine.runners.base import UnsupportedModelError
from rollserve.engine.runners.families import Mlp
from rollserve.engine.runners.native.arithmetic import Arithmetic, Role
from rollserve.engine.runners.native.linear import Linear, open_linear, open_linears
from rollserve.engine.runners.native.packing import Matrix, Packer
from rollserve.engine.weights.files import Weights
from rollserve.engine.weights.tensor import FLOAT_TYPES, Array, Floats, Plain, Quantized, Tensor, to_float32

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"
FINAL_NORM = "model.norm"

Shapes = Iterator[tuple[str, tuple[int, ...]]]


@dataclass(frozen=True, kw_only=True)
class Layer:
    """csrc/model.c reads these fields by name, as it does those of PackedWeights."""

    window: int
    rotary: int
    attention_norm: Floats | None
    post_attention_norm: Floats | None = None
    mlp_norm: Floats | None
    post_mlp_norm: Floats | None = None
    query_norm: Floats | None = None
    key_norm: Floats | None = None
    query: Matrix
    key: Matrix
    value: Matrix
    attention_output: Matrix
    router: Matrix | None = None
    gates: list[Matrix]  # for each expert, or just one
    ups: list[Matrix]  # empty if the gates hold them
    downs: list[Matrix]

    @property
    def matrices(self) -> list[Matrix]:
        return [self.query, self.key, self.value, self.attention_output, *self.gates, *self.ups, *self.downs]


@dataclass(frozen=True, kw_only=True)
class PackedWeights:
    layers: list[Layer]
    final_norm: Floats
    embedding: Matrix | None = None  # A network without these two takes vectors, and gives hidden states.
    head: Matrix | None = None
    embedding_norm: Floats | None = None
    position_bias: Floats | None = None  # [head, distance]
    norms: dict[str, Floats] = field(default_factory=dict)  # all that an adapter may replace, by name

    @property
    def bias_reach(self) -> int:
        return 0 if self.position_bias is None else int(self.position_bias.shape[1]) // 2

    @property
    def matrices(self) -> list[Matrix]:
        """All but the embedding."""
        others = filter(None, [*(layer.router for layer in self.layers), self.head])
        return [*(matrix for layer in self.layers for matrix in layer.matrices), *others]

    def describe(self, arithmetic: Arithmetic) -> str:
        matrices = [matrix for layer in self.layers for matrix in layer.matrices]
        return arithmetic.describe({each.format for each in matrices}, {each.activations for each in matrices})


def check_tensors(architecture: Architecture, weights: Weights) -> None:
    """The checkpoint must hold exactly what the kernels use. An extra tensor means an unsupported feature."""
    tensors = weights.tensors or {}
    has_head = f"{HEAD}.weight" in tensors or not architecture.tied
    shapes = ((name, shape) for name, shape in expected_shapes(architecture) if has_head or name != f"{HEAD}.weight")
    check_shapes(tensors, shapes, lambda name: name in weights.spare_biases or name.endswith(".inv_freq"))


def check_shapes(tensors: Mapping[str, Tensor], shapes: Shapes, is_harmless: Callable[[str], bool]) -> None:
    """`is_harmless` says whether a tensor may be left unused."""
    used = set()
    for name, shape in shapes:
        if (tensor := tensors.get(name)) is None:
            raise UnsupportedModelError(f"the checkpoint has no {name}")
        if tensor.shape != shape or (isinstance(tensor, Plain) and tensor.dtype not in FLOAT_TYPES):
            raise UnsupportedModelError(f"{tensor.name} is {tensor.dtype} of shape {tensor.shape}")
        used.add(name)
    if unused := [tensors[name].name for name in tensors if name not in used and not is_harmless(name)]:
        raise UnsupportedModelError(f"it has no use for {min(unused)}")


def linear_shapes(name: str, num_outputs: int, num_inputs: int, has_bias: bool) -> Shapes:
    yield f"{name}.weight", (num_outputs, num_inputs)
    if has_bias:
        yield f"{name}.bias", (num_outputs,)


def expected_shapes(a: Architecture) -> Shapes:
    yield from ((f"{name}.weight", (a.vocab_size, a.hidden_size)) for name in (EMBEDDING, HEAD))
    for index, layer in enumerate(a.layers):
        yield from ((f"model.layers.{index}.{name}", shape) for name, shape in _layer_shapes(a, layer))
    yield f"{FINAL_NORM}.weight", (a.hidden_size,)


def _layer_shapes(a: Architecture, layer: LayerShape) -> Shapes:
    family, hidden, sizes = a.family, a.hidden_size, _qkv_sizes(a)
    yield from ((f"{name}.weight", (hidden,)) for name in family.norms if name)
    for name, size in ({"qkv": sum(sizes)} if family.fused_qkv else dict(zip("qkv", sizes, strict=True))).items():
        yield from linear_shapes(f"self_attn.{name}_proj", size, hidden, a.qkv_bias)
    for name, size in zip("qk", sizes, strict=False) if family.head_norms else ():
        yield f"self_attn.{name}_norm.weight", (size if family.norms_across_heads else a.head_dim,)
    yield from linear_shapes("self_attn.o_proj", hidden, sizes[0], a.output_bias)
    mlp, inner = _mlp_of(a, layer), a.expert_size if layer.is_routed else a.intermediate_size
    if layer.is_routed:
        yield f"{mlp.name}.gate.weight", (a.num_experts, hidden)
    for prefix in _mlp_names(a, layer):
        for name in dict.fromkeys((mlp.gate, mlp.up)):
            yield from linear_shapes(f"{prefix}.{name}", 2 * inner if mlp.gate == mlp.up else inner, hidden, a.mlp_bias)
        yield from linear_shapes(f"{prefix}.{mlp.down}", hidden, inner, a.mlp_bias)


def _qkv_sizes(a: Architecture) -> list[int]:
    return [num_heads * a.head_dim for num_heads in (a.num_heads, a.num_kv_heads, a.num_kv_heads)]


def _mlp_of(a: Architecture, layer: LayerShape) -> Mlp:
    return a.family.experts.mlp if a.family.experts and layer.is_routed else a.family.mlp


def _mlp_names(a: Architecture, layer: LayerShape) -> Iterator[str]:
    name = _mlp_of(a, layer).name
    return (f"{name}.experts.{index}" for index in range(a.num_experts)) if layer.is_routed else iter([name])


class WeightLoader:
    """Packs a checkpoint that check_tensors() has accepted."""

    def __init__(self, weights: Weights, architecture: Architecture, packer: Packer) -> None:
        stored = weights.tensors or {}
        self._tensors = {name: stored[name] for name, _ in expected_shapes(architecture) if name in stored}
        self._architecture = architecture
        self._pack = packer.pack
        self._linear, self._linears = partial(open_linear, self._tensors), partial(open_linears, self._tensors)
        self._norms: dict[str, Floats] = {}

    def load(self, report: Callable[[str], None]) -> PackedWeights:
        embedding, head = self._embedding_and_head()
        return replace(self.load_layers(report), embedding=embedding, head=head)

    def load_layers(self, report: Callable[[str], None]) -> PackedWeights:
        shapes, layers = self._architecture.layers, []
        for index, shape in enumerate(shapes):
            report(f"loading layer {index + 1} of {len(shapes)}")
            layers.append(self._layer(f"model.layers.{index}", shape))
        return PackedWeights(layers=layers, final_norm=self._norm(FINAL_NORM), norms=self._norms)

    def _embedding_and_head(self) -> tuple[Matrix, Matrix]:
        embedding = self._pack(self._linear(EMBEDDING), role=Role.VOCABULARY)
        if embedding.order is not None:
            raise UnsupportedModelError("it lacks embeddings whose columns are reordered")
        head = self._tensors.get(f"{HEAD}.weight")
        if not self._architecture.tied or isinstance(head, Quantized):  # A head may have been quantized alone.
            return embedding, self._pack(self._linear(HEAD), role=Role.VOCABULARY)
        if head and not np.array_equal(head.read(), self._tensors[f"{EMBEDDING}.weight"].read()):
            raise UnsupportedModelError("the config ties two embeddings that differ in the checkpoint")
        return embedding, replace(embedding, sources=(embedding.sources[0]._replace(name=HEAD),))

    def _layer(self, prefix: str, shape: LayerShape) -> Layer:
        a, pack = self._architecture, self._pack
        family, mlp = a.family, _mlp_of(a, shape)

        def norm(name: str | None) -> Floats | None:
            return self._norm(f"{prefix}.{name}") if name else None

        names = ["qkv"] * 3 if family.fused_qkv else list("qkv")
        query, key, value = map(pack, self._linears([f"{prefix}.self_attn.{n}_proj" for n in names], _qkv_sizes(a)))
        attention_output = pack(self._linear(f"{prefix}.self_attn.o_proj"))
        router = pack(self._linear(f"{prefix}.{mlp.name}.gate"), role=Role.ROUTER) if shape.is_routed else None
        gates, ups, downs = self._mlps(prefix, shape)
        return Layer(
            window=shape.window,
            rotary=shape.rotary,
            attention_norm=norm(family.norms.attention),
            post_attention_norm=norm(family.norms.post_attention),
            mlp_norm=norm(family.norms.mlp),
            post_mlp_norm=norm(family.norms.post_mlp),
            query_norm=norm("self_attn.q_norm" if family.head_norms else None),
            key_norm=norm("self_attn.k_norm" if family.head_norms else None),
            query=query,
            key=key,
            value=value,
            attention_output=attention_output,
            router=router,
            gates=gates,
            ups=ups,
            downs=downs,
        )

    def _mlps(self, prefix: str, shape: LayerShape) -> tuple[list[Matrix], list[Matrix], list[Matrix]]:
        """Gates and ups share their matrices, unless any two of them are stored in different ways."""
        a, pack = self._architecture, self._pack
        mlp, names = _mlp_of(a, shape), [f"{prefix}.{name}" for name in _mlp_names(a, shape)]
        size = a.expert_size if shape.is_routed else a.intermediate_size

        def pairs() -> Iterator[list[Linear]]:
            return (self._linears([f"{name}.{mlp.gate}", f"{name}.{mlp.up}"], [size, size]) for name in names)

        if all(gate.layout == up.layout for gate, up in pairs()):
            gates, ups = [pack(*pair, role=Role.GATE) for pair in pairs()], []
        else:
            gates, ups = ([pack(pair[side], role=Role.GATE) for pair in pairs()] for side in (0, 1))
        return gates, ups, [pack(self._linear(f"{name}.{mlp.down}")) for name in names]

    def _norm(self, name: str) -> Floats:
        self._norms[name] = packed_norm(self._architecture, name, self._tensors[f"{name}.weight"].read())
        return self._norms[name]


def packed_norm(architecture: Architecture, name: str, weight: Array) -> Floats:
    scale = architecture.logit_scale if name == FINAL_NORM else 1
    return (to_float32(weight) + np.float32(architecture.family.norm_offset)) * np.float32(scale)
