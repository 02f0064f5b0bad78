"""Computes the hidden states of whole texts, or a classifier's scores. The texts of a step lie end to end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollserve.engine import vectors
from rollserve.engine.interface import WeightsFile
from rollserve.engine.precision import Precision
from rollserve.engine.runners.architecture import Architecture, NetworkShape, describe, refuse_any
from rollserve.engine.runners.encoder_families import ENCODER_FAMILIES, Head
from rollserve.engine.runners.families import Config
from rollserve.engine.runners.memory import reserve
from rollserve.engine.runners.native.arithmetic import Arithmetic
from rollserve.engine.runners.native.encoder_weights import POSITIONS, TOKEN_TYPES, EncoderWeights, describe_encoder
from rollserve.engine.runners.native.packing import Packer
from rollserve.engine.runners.native.runner import check_readable, packing
from rollserve.engine.runners.native.weights import EMBEDDING, HEAD, PackedWeights, WeightLoader, check_tensors
from rollserve.engine.sequence import BLOCK_SIZE, blocks_for
from rollserve.engine.weights.files import Weights
from rollserve.engine.weights.tensor import Array, Floats, to_float32
from rollserve.errors import InvalidRequestError

_STEP_TOKENS_PER_THREAD = 96  # More are no faster, and a new request waits for the step's end.
_MAX_STEP_TOKENS = 1024
_NONE = np.empty(0, np.int32)


class Output(Enum):
    STATES = auto()  # [token, size]
    FIRST_STATE = auto()  # [1, size]
    LAST_STATE = auto()
    TEXT_SCORES = auto()  # [label]
    TOKEN_SCORES = auto()  # [token, label]


class Tokens(NamedTuple):
    ids: list[int]
    type_ids: list[int]


class _Tables(NamedTuple):
    words: Array
    positions: Floats | None = None
    token_types: Floats | None = None
    position_pad_id: int | None = None


def shape_of(config: Config) -> NetworkShape:
    if config.model_type in ENCODER_FAMILIES:
        return describe_encoder(config)
    return replace(describe(config, generates=False), logit_scale=1, tied=True)


@dataclass(frozen=True)
class NativeEncoderPlan:
    """Making one raises UnsupportedModelError unless the kernels can compute the checkpoint exactly."""

    config: Config
    stored: Weights
    output: Output

    def __post_init__(self) -> None:
        shape = shape_of(self.config)
        check_readable(self.stored)
        is_classifier = self.output in (Output.TEXT_SCORES, Output.TOKEN_SCORES)
        if isinstance(shape, Architecture):
            refuse_any({"classifiers in this family": is_classifier})
        elif head := self.head:
            refuse_any({f"the activation {head.activation}": head.activation not in vectors.ACTIVATIONS})
        if self.stored.tensors is None:
            return
        if isinstance(shape, Architecture):
            check_tensors(shape, self._decoder_weights())
        else:
            EncoderWeights(self.config, self.stored.tensors, self.head)

    @property
    def head(self) -> Head | None:
        if self.output not in (Output.TEXT_SCORES, Output.TOKEN_SCORES):
            return None
        family = ENCODER_FAMILIES[self.config.model_type]
        return (family.text_head if self.output == Output.TEXT_SCORES else family.token_head)(self.config)

    def pack(self, packer: Packer, report: Callable[[str], None]) -> tuple[PackedWeights, _Tables, vectors.Function]:
        """The function is the head."""
        shape = shape_of(self.config)
        if isinstance(shape, Architecture):
            stored = self._decoder_weights()
            tables = _Tables(packer.table((stored.tensors or {})[f"{EMBEDDING}.weight"]))
            return WeightLoader(stored, shape, packer).load_layers(report), tables, lambda states: states
        family = ENCODER_FAMILIES[self.config.model_type]
        weights = EncoderWeights(self.config, self.stored.tensors or {}, self.head)
        tables = _Tables(
            packer.table(weights.tensors[f"{family.words}.weight"]),
            None if family.is_modern else weights.floats(f"{POSITIONS}.weight"),
            weights.floats(f"{TOKEN_TYPES}.weight") if family.has_token_types else None,
            family.position_pad_id(self.config),
        )
        return weights.pack(shape, packer, report), tables, partial(_apply, self._head_layers(weights, shape.epsilon))

    def _head_layers(self, weights: EncoderWeights, epsilon: float) -> list[vectors.Function]:
        def linear(name: str, has_bias: bool = True) -> vectors.Function:
            bias = weights.floats(f"{name}.bias") if has_bias else None
            return partial(vectors.linear, weight=weights.floats(f"{name}.weight"), bias=bias)

        if (head := self.head) is None:
            return []
        layers: list[vectors.Function] = [lambda states: states.mean(0)] if self.output == Output.TEXT_SCORES else []
        if head.dense:
            layers += linear(head.dense, head.has_dense_bias), vectors.ACTIVATIONS[head.activation]
        if head.norm:
            gains, biases = weights.norm(head.norm)
            layers.append(partial(vectors.layer_norm, gains=gains, biases=biases, epsilon=epsilon))
        return [*layers, linear(head.classifier)]

    def _decoder_weights(self) -> Weights:
        """A decoder that embeds may be saved with its head, or as the body alone."""
        tensors = (self.stored.tensors or {}).items()
        return self.stored.with_tensors(
            {f"model.{name.removeprefix('model.')}": each for name, each in tensors if not name.startswith(f"{HEAD}.")}
        )


class NativeEncoder:
    def __init__(
        self,
        plan: NativeEncoderPlan,
        *,
        num_threads: int,
        width: str = "auto",
        instruction_set: str | None = None,
        shared: WeightsFile | None = None,
        report: Callable[[str], None] = lambda _: None,
    ) -> None:
        """`width` is that of the weights. Attention is always in float32."""
        from rollserve.engine.runners.native import _kernels

        self.config, self._shape = plan.config, shape_of(plan.config)
        precision = Precision(weights=width, compute="fp32", cache="fp32")
        arithmetic = Arithmetic.choose(precision, instruction_set, is_quantized=plan.stored.is_quantized)
        with packing(plan.stored, arithmetic, num_threads, shared) as packer:
            weights, self._tables, self._head = plan.pack(packer, report)
        self._network = _kernels.Network(self._shape, weights, arithmetic, num_threads)
        self._block_bytes = BLOCK_SIZE * self._shape.num_kv_heads * arithmetic.bytes_per_head(self._shape.head_dim)
        self._cache = np.empty(0, np.uint8)
        # The last layer computes only the states that are wanted. The kernels can keep an encoder's first or a
        # decoder's last.
        one_state = Output.FIRST_STATE if self._shape.is_bidirectional else Output.LAST_STATE
        self._keeps_one = plan.output == one_state or (
            plan.output == Output.TEXT_SCORES and not (plan.head and plan.head.takes_mean)
        )
        self.description = weights.describe(arithmetic).replace(" float32 KV cache,", "")
        self.step_tokens = min(_STEP_TOKENS_PER_THREAD * num_threads, _MAX_STEP_TOKENS)

    @property
    def max_length(self) -> int | None:
        """The most tokens of a text, if the model has a table of positions."""
        positions, pad_id = self._tables.positions, self._tables.position_pad_id
        return None if positions is None else len(positions) - (0 if pad_id is None else pad_id + 1)

    def check(self, text: Tokens) -> None:
        """Refuses a text that the model has no embeddings for. Only checked texts may be computed."""
        words, _, token_types, _ = self._tables
        if not text.ids:
            raise InvalidRequestError("An input is empty, so this model has no token to score. Leave it out.")
        if self.max_length is not None and len(text.ids) > self.max_length:
            raise InvalidRequestError(
                f"An input has {len(text.ids)} tokens, and this model takes at most {self.max_length}. Shorten it."
            )
        for kind, ids, table in (("id", text.ids, words), ("type", text.type_ids, token_types)):
            if table is not None and not 0 <= min(ids) <= max(ids) < len(table):
                unknown = min(ids) if min(ids) < 0 else max(ids)
                raise InvalidRequestError(
                    f"An input has the token {kind} {unknown}, and this model has embeddings for only {len(table)}. "
                    "Check that its tokenizer belongs to it."
                )

    def __call__(self, texts: Sequence[Tokens]) -> list[Floats]:
        lengths = [len(text.ids) for text in texts]
        num_kept = [1] * len(texts) if self._keeps_one else lengths
        *first_blocks, num_blocks = accumulate(map(blocks_for, lengths), initial=0)
        chunks = np.array([(0, *each) for each in zip(lengths, num_kept, first_blocks, strict=True)], np.int32)
        if len(self._cache) < num_blocks * self._block_bytes:
            self._cache = reserve(num_blocks * self._block_bytes, huge_pages=False)
        ids = np.fromiter(chain.from_iterable(text.ids for text in texts), np.int32)
        states, counting = (
            np.empty((sum(num_kept), self._shape.hidden_size), np.float32),
            np.arange(len(ids), dtype=np.int32),
        )
        inputs = counting, self._embed(texts, ids), _NONE, _NONE, 1
        self._network.forward(chunks, ids, counting[:num_blocks], self._cache, states, (), *inputs)
        return [
            self._head(states[end - count : end]) for count, end in zip(num_kept, accumulate(num_kept), strict=True)
        ]

    def _embed(self, texts: Sequence[Tokens], ids: NDArray[np.int32]) -> Floats:
        words, positions, token_types, pad_id = self._tables
        rows, start = to_float32(words.take(ids, 0)), 0
        for text in texts:
            own = rows[start : (start := start + len(text.ids))]
            if token_types is not None:
                own += token_types[text.type_ids if any(text.type_ids) else 0]
            if positions is not None:
                own += positions[_positions(text.ids, pad_id)]
        return rows if self._shape.embedding_scale == 1 else rows * np.float32(self._shape.embedding_scale)


def _positions(ids: list[int], pad_id: int | None) -> slice | NDArray[np.intp]:
    first = 0 if pad_id is None else pad_id + 1
    if pad_id not in ids:
        return slice(first, first + len(ids))
    is_counted = np.not_equal(ids, first - 1)
    positions: NDArray[np.intp] = is_counted.cumsum() * is_counted + first - 1
    return positions


def _apply(layers: list[vectors.Function], values: Floats) -> Floats:
    for layer in layers:
        values = layer(values)
    return values
