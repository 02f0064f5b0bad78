"""Gives the tensors of a GGUF file, or of its shards, the names and the order of rows that transformers has."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from rollserve.engine.weights.gguf.architectures import Architecture, Fields, Metadata, architecture_of, config_of
from rollserve.engine.weights.gguf.blocks import BLOCK_TYPES
from rollserve.engine.weights.gguf.header import Entry, Header
from rollserve.engine.weights.tensor import (
    Array,
    Codes,
    LayoutError,
    Plain,
    Quantized,
    RowReader,
    Tensor,
    UnknownLayoutError,
    require_finite,
    to_float32,
)

_FLOATS = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16}
_NAME = re.compile(r"(?:blk\.(\d{1,6})\.)?(\w+)\.(weight|bias)")
_OUTSIDE_LAYERS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_IN_LAYERS = {
    "attn_norm": "input_layernorm",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "qkv")},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    "attn_output": "self_attn.o_proj",
    "post_attention_norm": "post_attention_layernorm",
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    "post_ffw_norm": "post_feedforward_layernorm",
}
_EXPERTS = ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
_ROPE_DIVISORS = ("rope_freqs", "rope_factors_short", "rope_factors_long")


@dataclass(frozen=True)
class GgufModel:
    metadata: Metadata
    config: Fields  # as config.json would have it
    tensors: dict[str, Tensor]


@dataclass(frozen=True)
class _Stored:
    name: str
    path: Path
    entry: Entry
    row_order: Callable[[], Any] = lambda: slice(None)

    def rows(self, dtype: Any) -> Array:
        data: Array = np.asarray(np.memmap(self.path, np.uint8, "c", self.entry.offset, (self.entry.num_bytes,)))
        return np.reshape(data.view(dtype), (*self.entry.shape[:-1], -1))


def read_model(headers: Mapping[Path, Header], *, has_values: bool) -> GgufModel:
    """The first file has the metadata. Without values, the config lacks the scaling of RoPE that tensors hold."""
    metadata = Metadata(next(iter(headers.values())).metadata)
    architecture = architecture_of(metadata)
    stored = {
        name: _Stored(name, path, each) for path, header in headers.items() for name, each in header.entries.items()
    }
    if (expected := metadata.get("split.tensors.count", int, len(stored))) != len(stored):
        raise LayoutError(f"its shards should hold {expected} tensors, and hold {len(stored)}")
    if "token_embd.weight" not in stored or len(stored) < metadata.size(".block_count"):
        raise LayoutError("it lacks token_embd.weight, or most of its layers")
    divisors = {name: _tensor(stored.pop(key)) for name in _ROPE_DIVISORS if (key := f"{name}.weight") in stored}
    config = config_of(metadata, {name: _divisors(tensor, has_values) for name, tensor in divisors.items()})
    tensors = dict(pair for each in stored.values() for pair in _renamed(each, architecture, config))
    config |= {
        "vocab_size": stored["token_embd.weight"].entry.shape[0],
        "tie_word_embeddings": "output.weight" not in stored,
        "dtype": {"F32": "float32", "BF16": "bfloat16"}.get(stored["token_embd.weight"].entry.type.name, "float16"),
    }
    biases = {"attention_bias": "blk.0.attn_output.bias", "mlp_bias": "blk.0.ffn_down.bias"}
    return GgufModel(metadata, config | {field: True for field, name in biases.items() if name in stored}, tensors)


def _divisors(tensor: Tensor, has_values: bool) -> list[float]:
    if len(tensor.shape) != 1 or tensor.shape[0] > 1024:
        raise LayoutError(f"{tensor.name} has the shape {list(tensor.shape)}")
    values = to_float32(tensor.read()) if has_values else np.ones(tensor.shape)
    if not (np.isfinite(values) & (values > 0)).all():
        raise LayoutError(f"{tensor.name} has values that are not finite and positive")
    return list(values.tolist())


def _renamed(stored: _Stored, architecture: Architecture, config: Fields) -> Iterator[tuple[str, Tensor]]:
    index, part, suffix = match.groups() if (match := _NAME.fullmatch(stored.name)) else (None, "", "")
    block, *projections = architecture.experts
    if index and part in _EXPERTS:
        projection = projections[_EXPERTS.index(part)]
        for expert, matrix in enumerate(_experts(stored)):
            yield f"model.layers.{index}.{block}.experts.{expert}.{projection}.{suffix}", _tensor(matrix)
        return
    own = {"ffn_norm": architecture.mlp_norm, "ffn_gate_inp": f"{block}.gate"}
    names = (
        _IN_LAYERS | own | ({"ffn_up": "mlp.gate_up_proj"} if architecture.fused else {}) if index else _OUTSIDE_LAYERS
    )
    if part not in names:
        raise UnknownLayoutError(f"it has a tensor that we do not know, {stored.name}")
    if architecture.interleaves_rotary and part in ("attn_q", "attn_k"):
        stored = replace(stored, row_order=_halves_apart(stored, config["head_dim"]))
    tensor = _tensor(stored)
    if architecture.norm_offset and part.endswith("norm"):
        read = tensor.read
        tensor = Plain(tensor.name, "F32", tensor.shape, lambda: to_float32(read()) - architecture.norm_offset)
    yield (f"model.layers.{index}." if index else "") + f"{names[part]}.{suffix}", tensor


def _experts(stored: _Stored) -> Iterator[_Stored]:
    entry = stored.entry
    if len(entry.shape) != 3 or entry.shape[0] > 4096:
        raise LayoutError(f"{stored.name} has the shape {list(entry.shape)}, and is not a matrix for each expert")
    size = entry.num_bytes // entry.shape[0]
    for offset in range(entry.offset, entry.offset + entry.num_bytes, size):
        yield replace(stored, entry=Entry(entry.type, entry.shape[1:], offset, size))


def _halves_apart(stored: _Stored, head_dim: int) -> Callable[[], Array]:
    """transformers turns each row of a head's first half together with one of its second half."""
    if (num_rows := stored.entry.shape[0]) % head_dim or head_dim % 2:
        raise LayoutError(f"{stored.name} has {num_rows} rows, which are not whole heads of {head_dim}")
    return lambda: np.arange(num_rows).reshape(-1, head_dim // 2, 2).transpose(0, 2, 1).reshape(-1)


def _tensor(stored: _Stored) -> Tensor:
    kind, shape = stored.entry.type, stored.entry.shape
    if kind.name in _FLOATS:
        return Plain(stored.name, kind.name, shape, lambda: stored.rows(_FLOATS[kind.name])[stored.row_order()])
    if len(shape) != 2:
        raise LayoutError(f"{stored.name} is {kind.name} of shape {list(shape)}, and is not a matrix")
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    decode: Callable[[Array], Array | Codes]
    if kind.name in BLOCK_TYPES:
        fields, decode = BLOCK_TYPES[kind.name]
    else:  # The kernels have no such type, so the package widens it.
        fields, decode, block = np.dtype(np.uint8), functools.partial(_widen, stored), 1
        _widen(stored, np.zeros((1, block_bytes), np.uint8))

    def open_rows() -> RowReader:
        blocks, order = stored.rows(fields), np.arange(shape[0])[stored.row_order()]
        return lambda rows: decode(blocks.take(order[rows], axis=0))

    def check() -> None:
        blocks = stored.rows(fields)
        for field in {"d", "dmin", "m"} & set(fields.names or ()):
            require_finite(stored.name, blocks[field])

    return Quantized(stored.name, kind.name, (shape[0], shape[1]), stored.entry.num_bytes, block, open_rows, check)


def _widen(stored: _Stored, blocks: Array) -> Array:
    try:
        with np.errstate(all="ignore"):
            weights: Array = gguf.dequantize(blocks, stored.entry.type)
    except NotImplementedError as error:
        raise UnknownLayoutError(f"{stored.name} is of type {stored.entry.type.name}") from error
    require_finite(stored.name, weights)
    return weights
