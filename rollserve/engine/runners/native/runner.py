"""The runner that drives the C network."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollserve.engine.adapters.lora import Lora
from rollserve.engine.interface import WeightsFile
from rollserve.engine.media import step_media
from rollserve.engine.precision import EXACT, Precision
from rollserve.engine.runners.architecture import Architecture, describe
from rollserve.engine.runners.base import AdapterPacking, Runner, UnsupportedModelError
from rollserve.engine.runners.families import Config
from rollserve.engine.runners.memory import reserve
from rollserve.engine.runners.native.adapters import AdapterPacker
from rollserve.engine.runners.native.arithmetic import Arithmetic
from rollserve.engine.runners.native.formats import Type
from rollserve.engine.runners.native.packing import Packer
from rollserve.engine.runners.native.shared_weights import next_region
from rollserve.engine.runners.native.weights import WeightLoader, check_tensors
from rollserve.engine.sequence import BLOCK_SIZE, Chunk
from rollserve.engine.weights.files import Weights
from rollserve.engine.weights.tensor import Array


def check_native(config: Config, weights: Weights) -> Architecture:
    """Raises UnsupportedModelError unless the kernels can compute this checkpoint exactly."""
    architecture = describe(config)
    check_readable(weights)
    if weights.tensors is not None:
        check_tensors(architecture, weights)
    return architecture


def check_readable(weights: Weights) -> None:
    if not importlib.util.find_spec(f"{__package__}._kernels"):
        raise UnsupportedModelError(
            "its kernels were not built; install a C compiler and Python's headers, then reinstall rollserve"
        )
    if weights.is_pickled:
        raise UnsupportedModelError("it reads only safetensors and GGUF files")
    if weights.unknown_layout:
        raise UnsupportedModelError(f"it cannot read the checkpoint: {weights.unknown_layout}")


@contextmanager
def packing(stored: Weights, arithmetic: Arithmetic, num_threads: int, shared: WeightsFile | None) -> Iterator[Packer]:
    key = f"{stored.stamp()} {arithmetic}"
    with next_region(shared or WeightsFile(), key) as region, Packer(arithmetic, num_threads, region) as packer:
        yield packer


class NativeRunner(Runner):
    name = "native"

    def __init__(
        self,
        config: Config,
        stored: Weights,
        *,
        num_threads: int,
        precision: Precision = EXACT,
        instruction_set: str | None = None,
        shared: WeightsFile | None = None,
        report: Callable[[str], None] = lambda _: None,
    ) -> None:
        from rollserve.engine.runners.native import _kernels

        architecture = check_native(config, stored)
        arithmetic = Arithmetic.choose(precision, instruction_set, is_quantized=stored.is_quantized)
        with packing(stored, arithmetic, num_threads, shared) as packer:
            weights = WeightLoader(stored, architecture, packer).load(report)
        self._network = _kernels.Network(architecture, weights, arithmetic, num_threads)
        self._adapter_packer = functools.partial(AdapterPacker, architecture, stored, weights, arithmetic)
        self.description = weights.describe(arithmetic)
        activations = {matrix.activations for layer in weights.layers for matrix in layer.matrices}
        # A step is as short as the threads can run efficiently, because a new request waits for its end.
        speed = 1 if Type.FLOAT32 in activations else 2
        self.default_prefill_tokens = speed * min(144, max(48, 24 * num_threads))
        self.busy_prefill_tokens = speed * 32
        self.vocab_size = architecture.vocab_size
        # Gemma scales only the embeddings of tokens, and the other families whatever the first layer is given.
        self._vector_scale = 1 if config.model_type.startswith("gemma") else architecture.embedding_scale
        self.bytes_per_token = (
            len(weights.layers) * architecture.num_kv_heads * arithmetic.bytes_per_head(architecture.head_dim)
        )
        self._logits = np.empty((0, self.vocab_size), np.float32)

    def allocate(self, num_blocks: int) -> None:
        self._cache = reserve(num_blocks * BLOCK_SIZE * self.bytes_per_token)

    def prepare_for_adapters(self) -> AdapterPacking:
        from rollserve.engine.runners.native import _kernels

        packer = self._adapter_packer()

        def pack(lora: Lora, narrow: Callable[[Array], Array]) -> tuple[object, int]:
            packed = packer.pack(lora, narrow)
            return _kernels.Adapter(self._network, packed), packed.num_bytes

        return AdapterPacking(packer.layers, pack)

    def forward(self, chunks: list[Chunk]) -> NDArray[np.float32]:
        descriptors: list[int] = []
        token_ids: list[int] = []
        block_tables: list[int] = []
        num_logits = 0
        for chunk in chunks:
            descriptors += chunk.start, chunk.end - chunk.start, chunk.num_logits, len(block_tables)
            token_ids += chunk.token_ids
            block_tables += chunk.sequence.block_table
            num_logits += chunk.num_logits
        if num_logits > len(self._logits):
            self._logits = np.empty((num_logits, self.vocab_size), np.float32)
        inputs = np.array(descriptors, np.int32), np.array(token_ids, np.int32), np.array(block_tables, np.int32)
        adapters = tuple(chunk.sequence.adapter.weights if chunk.sequence.adapter else None for chunk in chunks)
        self._network.forward(
            *inputs, self._cache, self._logits, adapters if any(adapters) else (), *self._media(chunks)
        )
        return self._logits[:num_logits]

    def _media(self, chunks: list[Chunk]) -> list[Any]:
        if (media := step_media(chunks)) is None:
            return []
        indices = np.full(sum(chunk.end - chunk.start for chunk in chunks), -1, np.int32)
        indices[media.rows] = np.arange(len(media.rows))
        others = (indices[:0] if each is None else each for each in (media.rotary_positions, media.visible_ends))
        media.vectors[:, 0] *= self._vector_scale
        return [indices, media.vectors, *others, media.vectors.shape[1]]
