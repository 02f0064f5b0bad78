from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.backends.device import Llama


@dataclass(kw_only=True)
class NeuronConfig:
    """Stricter than the real one, which only warns of a keyword that it does not know."""

    tp_degree: int = 1
    batch_size: int = 1
    ctx_batch_size: int | None = None  # unset, batch_size
    is_continuous_batching: bool = False
    seq_len: int = 128
    max_context_length: int | None = None
    torch_dtype: torch.dtype = torch.bfloat16
    enable_bucketing: bool = False
    context_encoding_buckets: list | None = None
    token_generation_buckets: list | None = None
    fused_qkv: bool = False


class InferenceConfig:
    def __init__(self, neuron_config, load_config):
        self.neuron_config = neuron_config
        load_config(self)


class NeuronLlamaForCausalLM:
    instances = []

    def __init__(self, path, config):
        self._path, self.config, self.neuron_config = path, config, config.neuron_config
        self.has_compiled = False
        self.instances.append(self)

    @classmethod
    def get_neuron_config_cls(cls):
        return NeuronConfig

    @classmethod
    def get_config_cls(cls):
        return InferenceConfig

    def compile(self, directory):
        Path(directory, "model.pt").write_text(repr(self.neuron_config))
        self.has_compiled = True

    def load(self, directory):
        assert Path(directory, "model.pt").read_text() == repr(self.neuron_config)
        assert self.neuron_config.is_continuous_batching
        self._model = Llama(self._path)
        self._slots = [self._model.new_slot(self.neuron_config.seq_len) for _ in range(self.neuron_config.batch_size)]

    def __call__(self, input_ids, *, seq_ids, position_ids, attention_mask=None, sampling_params=None):
        config, slots = self.neuron_config, seq_ids.tolist()
        is_prefill = bool((position_ids == 0).any())  # Trap: for every row
        if sampling_params is None:  # Trap: the default has a row for each slot, whatever the call has
            sampling_params = torch.ones(config.batch_size, 3)
        assert (sampling_params.shape, sampling_params.dtype) == ((len(slots), 3), torch.float32)
        if is_prefill:
            if input_ids.shape[1] == 1:  # Trap: padding is at position 1, and the logits are the highest position's
                input_ids = torch.nn.functional.pad(input_ids, (0, 1), value=self.config.pad_token_id)
            assert attention_mask is not None
            assert self.config.pad_token_id is not None
            if input_ids.shape[1] > (config.max_context_length or config.seq_len):
                raise ValueError("Inputs supplied are longer than max_context_length")
        starts = [0] * len(slots) if is_prefill else position_ids[:, 0].tolist()
        size = (config.ctx_batch_size or config.batch_size) if is_prefill else config.batch_size
        assert len(slots) <= size
        if len(slots) == size and not is_prefill:  # Trap: a full batch is not reordered
            slots = sorted(slots)
        for slot in [slot for slot in range(config.batch_size) if slot not in slots][: size - len(slots)]:
            self._model.forward(self._slots[slot], input_ids[0].tolist(), starts[0])  # Trap: copies of row 0
        rows = zip(slots, input_ids.tolist(), starts, strict=True)
        logits = [self._model.forward(self._slots[slot], ids, start)[-1:] for slot, ids, start in rows]
        return SimpleNamespace(logits=torch.stack(logits))
