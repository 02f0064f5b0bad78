"""Hands LoRA adapters to vLLM."""

import dataclasses
from typing import Any

from rollserve.config.adapters import Adapter
from rollserve.config.model import ModelSettings
from rollserve.engine.adapters.loader import AdapterRules, LoraLoader
from rollserve.engine.adapters.lora import Lora
from rollserve.engine.adapters.update import check_values
from rollserve.engine.interface import LoadedAdapter
from rollserve.errors import AdapterError
from rollserve.handlers.checkpoint.files import Checkpoint
from rollserve.handlers.vendor.adapters import Slots, vendor_rules
from rollserve.handlers.vendor.model import DTYPE_NAMES
from rollserve.handlers.vllm.arguments import VLLM

_REQUESTS = dataclasses.replace(VLLM, module="vllm.lora.request", probe="LoRARequest")
_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)


def adapter_keywords(settings: ModelSettings) -> dict[str, Any]:
    slots = Slots.of(settings)
    if slots.max_lora_rank > _RANKS[-1]:
        raise settings.refusal("max_lora_rank", f"vLLM takes at most {_RANKS[-1]}.")
    if settings.lora_dtype == "fp32":
        raise settings.refusal("lora_dtype", "vLLM takes auto, float16 or bfloat16.")
    rank = next(rank for rank in _RANKS if rank >= slots.max_lora_rank)
    return {
        **slots._asdict(),
        "enable_lora": True,
        "max_lora_rank": rank,
        "lora_dtype": DTYPE_NAMES[settings.lora_dtype],
    }


def adapter_rules(model: Checkpoint, settings: ModelSettings) -> AdapterRules:
    """vLLM would leave out the embeddings that PEFT saves beside their LoRA."""

    def lacking(lora: Lora) -> dict[str, object]:
        return {
            "an embedding or the output layer": any(
                change.overwrites_base or change.is_for_embedding or name == "lm_head"
                for name, change in lora.changes.items()
            )
        }

    return vendor_rules(model, Slots.of(settings), "vllm", lacking)


class VllmAdapters(LoraLoader):
    """We never install more than vLLM has room for, so it evicts none by itself and pins need not reach it."""

    def __init__(self, engine: Any, rules: AdapterRules, settings: ModelSettings) -> None:
        super().__init__(rules, Slots.of(settings).limits)
        self._engine = engine

    def install(self, loaded: LoadedAdapter) -> None:
        """If vLLM first met a bad adapter in a request, its core would end."""
        try:
            self._engine.add_lora(loaded.weights)
        except Exception as error:
            raise AdapterError(f"vLLM refuses it: {error}") from error

    def remove(self, loaded: LoadedAdapter) -> None:
        self._engine.remove_lora(loaded.id)

    def _pack(self, adapter: Adapter, lora: Lora) -> tuple[Any, int]:
        """vLLM's prefix cache tells adapters apart by name, so each version gets its own."""
        check_values(lora)
        return _REQUESTS.load().LoRARequest(f"{adapter.name}#{adapter.id}", adapter.id, adapter.folder), 0
