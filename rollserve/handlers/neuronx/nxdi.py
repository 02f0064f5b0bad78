"""NxD Inference, the successor of transformers-neuronx."""

from dataclasses import replace
from pathlib import Path

import torch
from transformers import PretrainedConfig

from rollserve.engine.runners.pretrained import DTYPES
from rollserve.handlers.backend import LoadContext
from rollserve.handlers.neuronx.compiled import REMEDY, CompiledModel, Row, Shape
from rollserve.handlers.vendor.library import Library

_PACKAGE = "neuronx_distributed_inference"
_TAKE_IMAGES = ("llama4", "mllama", "pixtral", "qwen2_vl", "qwen3_vl")  # These need more than token ids.


class NxdiModel(CompiledModel):
    library = Library("neuronx-distributed-inference", f"{_PACKAGE}.utils.constants", "MODEL_TYPES", REMEDY)
    # NxD pads a prompt's positions with 1, and takes the logits at the highest, which would then be padding. A decode
    # is no way around that, since a row at position 0 makes NxD treat the whole call as a prefill.
    takes_lone_token = False

    def __init__(self, folder: Path, config: PretrainedConfig, shape: Shape, context: LoadContext) -> None:
        adapter = replace(self.library, module=f"{_PACKAGE}.utils.hf_adapter", probe="load_pretrained_config")
        model_class = self.library.load().MODEL_TYPES[config.model_type]["causal-lm"]
        neuron_config = model_class.get_neuron_config_cls()(
            tp_degree=shape.num_cores,
            batch_size=shape.num_slots,
            ctx_batch_size=1,  # NxD would pad a larger prefill with copies, which overwrite other slots.
            is_continuous_batching=True,
            seq_len=shape.buckets[-1],
            max_context_length=shape.buckets[-1],
            torch_dtype=DTYPES[shape.dtype],
            enable_bucketing=True,
            context_encoding_buckets=list(shape.buckets),
            token_generation_buckets=list(shape.buckets),
            fused_qkv=shape.fuse_qkv,
        )
        load_config = adapter.load().load_pretrained_config(str(folder))
        model_config = model_class.get_config_cls()(neuron_config, load_config=load_config)
        # NxD pads prompts, and many models have no pad token.
        model_config.pad_token_id = getattr(config, "pad_token_id", None) or 0
        self._model = model_class(str(folder), model_config)
        artifacts = self._artifacts(folder, shape, context, self._model.compile)
        context.report("loading the compiled model")
        self._model.load(artifacts)

    @classmethod
    def model_types(cls) -> list[str]:
        classes = cls.library.load().MODEL_TYPES
        return sorted(name for name, tasks in classes.items() if "causal-lm" in tasks and name not in _TAKE_IMAGES)

    def prefill(self, slot: int, token_ids: list[int]) -> torch.Tensor:
        ids, positions = torch.tensor([token_ids]), torch.arange(len(token_ids))[None]
        return self._call(ids, positions, [slot], attention_mask=torch.ones_like(ids))[0]

    def decode(self, rows: list[Row]) -> torch.Tensor:
        ids, positions = torch.tensor([[row.token] for row in rows]), torch.tensor([[row.position] for row in rows])
        return self._call(ids, positions, [row.slot for row in rows])

    def _call(self, ids: torch.Tensor, positions: torch.Tensor, slots: list[int], **mask: torch.Tensor) -> torch.Tensor:
        # The device does not sample, but its graph takes top-k, top-p and temperature for each row of the call.
        inputs = {"seq_ids": torch.tensor(slots), "position_ids": positions, "sampling_params": torch.ones(len(ids), 3)}
        logits: torch.Tensor = self._model(ids, **inputs, **mask).logits
        return logits[:, -1]
