"""Describes an encoder for the kernels, and reads its tensors into their layouts."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from rollserve.engine.runners import rope
from rollserve.engine.runners.architecture import (
    ACTIVATIONS,
    LAYER_TYPES,
    UNLIMITED,
    LayerShape,
    NetworkShape,
    refuse_any,
)
from rollserve.engine.runners.encoder_families import ENCODER_FAMILIES, Head
from rollserve.engine.runners.families import Config
from rollserve.engine.runners.native.arithmetic import Role
from rollserve.engine.runners.native.formats import STRIP
from rollserve.engine.runners.native.linear import open_linear, open_linears
from rollserve.engine.runners.native.packing import Packer
from rollserve.engine.runners.native.weights import Layer, PackedWeights, Shapes, check_shapes, linear_shapes
from rollserve.engine.weights.tensor import Floats, Tensor, to_float32

POSITIONS = "embeddings.position_embeddings"
TOKEN_TYPES = "embeddings.token_type_embeddings"

_FINAL_NORM = "final_norm"
_OLDER_NAMES = {"gamma": "weight", "beta": "bias"}  # of a layer norm's tensors
_NUM_BUCKETS = 32
_FARTHEST_BUCKET = 128  # tokens


def describe_encoder(config: Config) -> NetworkShape:
    """Raises UnsupportedModelError for anything that the kernels would not compute as transformers does."""
    c, is_modern = config, ENCODER_FAMILIES[config.model_type].is_modern
    head_dim = c.hidden_size // c.num_attention_heads
    lacking = {
        f"the activation {c.hidden_act}": c.hidden_act not in ACTIVATIONS,
        f"a head size of {head_dim}": head_dim % 16 or head_dim > 256,
        "relative positions in this family": not is_modern
        and getattr(c, "position_embedding_type", "absolute") != "absolute",
        **{name: getattr(c, name, None) for name in ("is_decoder", "is_causal", "output_hidden_states")},
    }
    refuse_any(lacking)
    layers, frequencies = [LayerShape(UNLIMITED, -1, False)] * c.num_hidden_layers, np.empty((0, 0), np.float32)
    if is_modern:
        refuse_any({"scaled RoPE in this family": any(_is_scaled(c, each) for each in LAYER_TYPES)})
        windows = UNLIMITED, c.local_attention // 2 + 1
        layers = [LayerShape(windows[kind], kind, False) for kind in map(LAYER_TYPES.index, c.layer_types)]
        frequencies = np.stack([rope.frequencies(c, head_dim, each)[0] for each in LAYER_TYPES])
    return NetworkShape(
        layers=tuple(layers),
        vocab_size=c.vocab_size,
        hidden_size=c.hidden_size,
        intermediate_size=c.intermediate_size,
        num_heads=c.num_attention_heads,
        num_kv_heads=c.num_attention_heads,
        head_dim=head_dim,
        epsilon=c.layer_norm_eps,
        activation=ACTIVATIONS[c.hidden_act],
        frequencies=frequencies,
        rotary_scales=np.ones(len(frequencies), np.float32),
        attention_scale=head_dim**-0.5,
        is_gated=is_modern,
        is_bidirectional=True,
        has_layer_norms=True,
        norms_in_place=not is_modern,
    )


def _is_scaled(config: Config, layer_type: str) -> bool:
    return bool(rope.rope_parameters(config, layer_type)["rope_type"] != "default")


class EncoderWeights:
    """An encoder's tensors, under the names that they have in a checkpoint without a head."""

    def __init__(self, config: Config, stored: Mapping[str, Tensor], head: Head | None) -> None:
        """Raises UnsupportedModelError unless the checkpoint holds just the layers that the config describes."""
        self._config, self._family = config, ENCODER_FAMILIES[config.model_type]
        self.tensors = {self._own_name(name): tensor for name, tensor in stored.items()}
        layers = f"{self._family.names.layers}."
        check_shapes(self.tensors, self._shapes(head), lambda name: not name.startswith(layers))

    def pack(self, shape: NetworkShape, packer: Packer, report: Callable[[str], None]) -> PackedWeights:
        """A norm that follows a branch is applied, in place, as the norm before the next one."""
        family, names, count = self._family, self._family.names, len(shape.layers)
        prefixes = [f"{names.layers}.{index}" for index in range(count)]
        if family.is_modern:
            first_norms = [None, *(f"{prefix}.{names.attention_norm}" for prefix in prefixes[1:]), _FINAL_NORM]
        else:
            first_norms = [None, *(f"{prefix}.{names.mlp_norm}" for prefix in prefixes)]
        layers = []
        for index, prefix in enumerate(prefixes):
            report(f"loading layer {index + 1} of {count}")
            layers.append(self._layer(prefix, shape.layers[index], first_norms[index], packer))
        return PackedWeights(
            layers=layers,
            embedding_norm=self.norm(family.embedding_norm),
            final_norm=self.norm(str(first_norms[-1])),
            position_bias=self._position_bias(family.relative_bias) if family.relative_bias else None,
        )

    def norm(self, name: str) -> Floats:
        """The gains, and then the biases."""
        gains = self.floats(f"{name}.weight")
        return np.stack([gains, self.floats(f"{name}.bias") if self._has_bias("norm_bias") else 0 * gains])

    def floats(self, name: str) -> Floats:
        return to_float32(self.tensors[name].read())

    def _layer(self, prefix: str, shape: LayerShape, first_norm: str | None, packer: Packer) -> Layer:
        c, names, tensors, is_modern = self._config, self._family.names, self.tensors, self._family.is_modern
        qkv = open_linears(tensors, [f"{prefix}.{name}" for name in names.qkv], [c.hidden_size] * 3)
        query, key, value = map(packer.pack, qkv)
        output, up = packer.pack(open_linear(tensors, f"{prefix}.{names.attention_output}")), f"{prefix}.{names.up}"
        if is_modern:
            gate = packer.pack(*open_linears(tensors, [up, up], [c.intermediate_size] * 2), role=Role.GATE)
        else:
            gate = packer.pack(open_linear(tensors, up))
        return Layer(
            window=shape.window,
            rotary=shape.rotary,
            attention_norm=self.norm(first_norm) if first_norm else None,
            mlp_norm=self.norm(f"{prefix}.{names.mlp_norm if is_modern else names.attention_norm}"),
            query=query,
            key=key,
            value=value,
            attention_output=output,
            gates=[gate],
            ups=[],
            downs=[packer.pack(open_linear(tensors, f"{prefix}.{names.down}"))],
        )

    def _position_bias(self, name: str) -> Floats:
        """Each direction has half of the buckets. Half of those hold one distance each, and the rest ever more."""
        reach, num_exact = self._config.max_position_embeddings + STRIP, _NUM_BUCKETS // 4
        distances = np.arange(-reach, reach + 1)
        octaves = np.log2(np.maximum(abs(distances), num_exact) / num_exact) / math.log2(_FARTHEST_BUCKET / num_exact)
        far = np.minimum(num_exact + (octaves * num_exact).astype(int), 2 * num_exact - 1)
        buckets = np.where(abs(distances) < num_exact, abs(distances), far) + 2 * num_exact * (distances > 0)
        return np.ascontiguousarray(self.floats(f"{name}.weight")[buckets].T)

    def _own_name(self, name: str) -> str:
        module, _, kind = name.removeprefix(f"{self._family.prefix}.").rpartition(".")
        return f"{module}.{_OLDER_NAMES.get(kind, kind)}"

    def _has_bias(self, field: str) -> bool:
        return bool(not self._family.is_modern or getattr(self._config, field))

    def _norm_shapes(self, name: str) -> Shapes:
        kinds = ("weight", "bias") if self._has_bias("norm_bias") else ("weight",)
        return ((f"{name}.{kind}", (self._config.hidden_size,)) for kind in kinds)

    def _shapes(self, head: Head | None) -> Shapes:
        c, family, hidden = self._config, self._family, self._config.hidden_size
        yield f"{family.words}.weight", (c.vocab_size, hidden)
        yield from self._norm_shapes(family.embedding_norm)
        if family.is_modern:
            yield from self._norm_shapes(_FINAL_NORM)
        else:
            yield f"{POSITIONS}.weight", (c.max_position_embeddings, hidden)
        if family.has_token_types:
            yield f"{TOKEN_TYPES}.weight", (c.type_vocab_size, hidden)
        if family.relative_bias:
            yield f"{family.relative_bias}.weight", (_NUM_BUCKETS, c.num_attention_heads)
        for index in range(c.num_hidden_layers):
            yield from ((f"{family.names.layers}.{index}.{name}", shape) for name, shape in self._layer_shapes(index))
        if head:
            yield from linear_shapes(head.dense, hidden, hidden, head.has_dense_bias) if head.dense else ()
            yield from self._norm_shapes(head.norm) if head.norm else ()
            yield from linear_shapes(head.classifier, c.num_labels, hidden, True)

    def _layer_shapes(self, index: int) -> Shapes:
        names, is_modern = self._family.names, self._family.is_modern
        hidden, inner = self._config.hidden_size, self._config.intermediate_size
        for name in dict.fromkeys(names.qkv):
            yield from linear_shapes(name, names.qkv.count(name) * hidden, hidden, self._has_bias("attention_bias"))
        yield from linear_shapes(names.attention_output, hidden, hidden, self._has_bias("attention_bias"))
        yield from self._norm_shapes(names.attention_norm) if index or not is_modern else ()
        yield from linear_shapes(names.up, 2 * inner if is_modern else inner, hidden, self._has_bias("mlp_bias"))
        yield from linear_shapes(names.down, hidden, inner, self._has_bias("mlp_bias"))
        yield from self._norm_shapes(names.mlp_norm)
