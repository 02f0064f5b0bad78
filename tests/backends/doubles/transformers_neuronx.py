"""A double of transformers-neuronx 0.13."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

import torch

from tests.backends.device import Llama


@dataclass(kw_only=True)
class ContinuousBatchingConfig:
    batch_size_for_shared_caches: int


@dataclass
class QuantizationConfig:
    quant_dtype: str = "s8"
    dequant_dtype: str = "f16"


@dataclass(kw_only=True)
class NeuronConfig:
    continuous_batching: ContinuousBatchingConfig | None = None
    quant: QuantizationConfig | None = None
    fuse_qkv: bool = False
    group_query_attention: str | None = None


@dataclass
class NeuronAutoModelForCausalLM:
    path: str
    neuron_config: NeuronConfig
    batch_size: int = 1
    tp_degree: int = 2
    amp: str = "f32"
    n_positions: int | list = 2048
    context_length_estimate: list | None = None

    instances = []
    has_compiled = False
    _artifacts = None

    @classmethod
    def from_pretrained(cls, path, **keywords):
        cls.instances.append(cls(path, **keywords))
        return cls.instances[-1]

    def __post_init__(self):
        self._window = max(self.n_positions) if isinstance(self.n_positions, list) else self.n_positions
        self._longest_prompt = max(self.context_length_estimate or [self._window // 2])  # Trap
        assert self.amp in ("f32", "f16", "bf16")
        assert self.batch_size == self.neuron_config.continuous_batching.batch_size_for_shared_caches
        assert self._longest_prompt <= self._window
        self._graph = hashlib.sha256(repr(self).encode()).hexdigest() + ".neff"

    def load(self, directory):
        self._artifacts = Path(directory)

    def to_neuron(self):
        if self._artifacts:
            (self._artifacts / self._graph).read_bytes()
        self.has_compiled = not self._artifacts
        self._model = Llama(self.path)
        self._slots = [self._model.new_slot(self._window) for _ in range(self.batch_size)]
        print("Neuron cores:", os.environ.get("NEURON_RT_VISIBLE_CORES"))

    def save(self, directory):
        assert self.has_compiled
        Path(directory, self._graph).touch()

    def __call__(self, input_ids, *, cache_ids, start_ids):
        assert input_ids.dtype == cache_ids.dtype
        assert input_ids.shape == cache_ids.shape
        rows = list(zip(start_ids.tolist(), input_ids.tolist(), cache_ids[:, 0].tolist(), strict=True))
        if input_ids.shape[1] > 1:
            assert input_ids.shape[1] <= self._longest_prompt, "no context bucket fits"
            assert all(start == 0 for _, _, start in rows)
        else:  # Trap: a length of 1 always means a decode
            if cache_ids.max() >= self._window:
                raise StopIteration
            for slot in set(range(self.batch_size)) - set(start_ids.tolist()):  # Trap
                self._model.forward(self._slots[slot], [0], 0)
        return torch.stack([self._model.forward(self._slots[slot], ids, start)[-1] for slot, ids, start in rows])
