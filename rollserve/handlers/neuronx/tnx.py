"""transformers-neuronx, the older of the two libraries."""

from pathlib import Path

import torch
from transformers import PretrainedConfig

from rollserve.handlers.backend import LoadContext
from rollserve.handlers.neuronx.compiled import REMEDY, CompiledModel, Row, Shape
from rollserve.handlers.vendor.library import Library

_AMP = {"fp32": "f32", "fp16": "f16", "bf16": "bf16"}


class TnxModel(CompiledModel):
    library = Library("transformers-neuronx", "transformers_neuronx", "NeuronAutoModelForCausalLM", REMEDY)
    takes_lone_token = True  # The library treats any input of length 1 as a decode.

    def __init__(self, folder: Path, config: PretrainedConfig, shape: Shape, context: LoadContext) -> None:
        tnx, amp = self.library.load(), _AMP[shape.dtype]
        neuron_config = tnx.NeuronConfig(
            continuous_batching=tnx.ContinuousBatchingConfig(batch_size_for_shared_caches=shape.num_slots),
            quant=tnx.QuantizationConfig(quant_dtype="s8", dequant_dtype=amp) if shape.int8 else None,
            fuse_qkv=shape.fuse_qkv,
            group_query_attention=shape.group_query_attention,
        )
        self._model = model = tnx.NeuronAutoModelForCausalLM.from_pretrained(
            str(folder),
            neuron_config=neuron_config,
            batch_size=shape.num_slots,
            tp_degree=shape.num_cores,
            amp=amp,
            n_positions=list(shape.buckets),
            context_length_estimate=list(shape.buckets),  # The default limits prompts to half the window.
        )
        is_on_device = False

        def compile_to(target: str) -> None:
            nonlocal is_on_device
            model.to_neuron()
            model.save(target)
            is_on_device = True

        artifacts = self._artifacts(folder, shape, context, compile_to)
        if not is_on_device:
            context.report("loading the compiled model")
            model.load(artifacts)
            model.to_neuron()

    @classmethod
    def model_types(cls) -> list[str]:
        """The library's GPT-2, GPT-J, GPT-NeoX, OPT and BLOOM cannot batch continuously."""
        return ["code_llama", "llama", "mistral", "mixtral"]

    def prefill(self, slot: int, token_ids: list[int]) -> torch.Tensor:
        return self._call([token_ids], [list(range(len(token_ids)))], [slot])[0]

    def decode(self, rows: list[Row]) -> torch.Tensor:
        return self._call([[row.token] for row in rows], [[row.position] for row in rows], [row.slot for row in rows])

    def _call(self, token_ids: list[list[int]], positions: list[list[int]], slots: list[int]) -> torch.Tensor:
        ids = torch.tensor(token_ids)
        logits: torch.Tensor = self._model(ids, cache_ids=torch.tensor(positions), start_ids=torch.tensor(slots))
        return logits
