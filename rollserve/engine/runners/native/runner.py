"""The runner that drives the C decoder."""

import importlib.util
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PretrainedConfig

from rollserve.engine.runners.base import Runner, UnsupportedModelError
from rollserve.engine.runners.memory import reserve
from rollserve.engine.runners.native.architecture import Architecture, describe
from rollserve.engine.runners.native.packing import FORMATS
from rollserve.engine.runners.native.weights import WeightLoader, check_tensors
from rollserve.engine.sequence import BLOCK_SIZE, Chunk
from rollserve.engine.weights import Weights, read_weights


def check_native(config: PretrainedConfig, weights: Weights) -> Architecture:
    """Raises UnsupportedModelError unless the kernels can compute this checkpoint exactly."""
    architecture = describe(config)
    if not importlib.util.find_spec(f"{__package__}._kernels"):
        raise UnsupportedModelError(
            "its kernels were not built; install a C compiler and Python's headers, then reinstall rollserve"
        )
    if not all(name.endswith(".safetensors") for name in weights.files):
        raise UnsupportedModelError("it reads only safetensors checkpoints")
    if weights.tensors is not None:
        check_tensors(architecture, weights.tensors)
    return architecture


class NativeRunner(Runner):
    name = "native"
    busy_prefill_tokens = 32

    def __init__(
        self,
        folder: Path,
        config: PretrainedConfig,
        *,
        num_threads: int,
        narrow_to: torch.dtype | None = None,
        instruction_set: str | None = None,
        report: Callable[[str], None] = lambda _: None,
    ) -> None:
        from rollserve.engine.runners.native import _kernels

        stored = read_weights(folder, vars(config))
        architecture = check_native(config, stored)
        weights = WeightLoader(folder, stored, architecture, narrow_to).load(report)
        instruction_set = instruction_set or _kernels.instruction_sets()[0]
        self._decoder = _kernels.Decoder(
            vocab_size=architecture.vocab_size,
            hidden_size=architecture.hidden_size,
            intermediate_size=architecture.intermediate_size,
            num_heads=architecture.num_heads,
            num_kv_heads=architecture.num_kv_heads,
            head_dim=architecture.head_dim,
            num_frequencies=len(architecture.frequencies),
            epsilon=architecture.epsilon,
            embedding_scale=architecture.hidden_size**0.5 if architecture.family.scaled_embedding else 1.0,
            rotary_scale=architecture.rotary_scale,
            gelu=architecture.gelu,
            frequencies=architecture.frequencies.numpy(),
            embedding=weights.embedding,
            layers=weights.layers,
            final_norm=weights.final_norm,
            head=weights.head,
            instruction_set=instruction_set,
            num_threads=num_threads,
        )
        weight_format = str(FORMATS[weights.head.format]).removeprefix("torch.")
        self.description = f"{weight_format} weights, {instruction_set} kernels"
        # A step is as short as the threads can run efficiently, because a new request waits for its end.
        self.default_prefill_tokens = min(144, max(48, 24 * num_threads))
        self.vocab_size = architecture.vocab_size
        self.bytes_per_token = len(weights.layers) * architecture.num_kv_heads * architecture.head_dim * 2 * 4
        self._logits = np.empty((0, self.vocab_size), np.float32)

    def allocate(self, num_blocks: int) -> None:
        self._cache = reserve(num_blocks * BLOCK_SIZE * self.bytes_per_token).numpy()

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
        self._decoder.forward(*inputs, self._cache, self._logits)
        return self._logits[:num_logits]
