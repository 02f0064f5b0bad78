"""Hands LoRA adapters to TensorRT-LLM, which loads each one at its first request and evicts them by itself."""

from collections.abc import Callable
from typing import Any

from rollserve.config.adapters import Adapter
from rollserve.config.model import ModelSettings
from rollserve.engine.adapters.loader import AdapterRules, LoraLoader
from rollserve.engine.adapters.lora import Lora
from rollserve.engine.adapters.update import check_values
from rollserve.handlers.checkpoint.files import Checkpoint
from rollserve.handlers.vendor.adapters import Slots, vendor_rules

_MODULES = {  # the library's name for each of transformers'
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_dense",
    "gate_proj": "mlp_h_to_4h",
    "up_proj": "mlp_gate",
    "down_proj": "mlp_4h_to_h",
}


def config_keywords(settings: ModelSettings) -> dict[str, Any]:
    """Of its LoraConfig. The layers must be named before any adapter is known."""
    return {**Slots.of(settings)._asdict(), "lora_target_modules": list(_MODULES.values())}


def adapter_rules(model: Checkpoint, settings: ModelSettings) -> AdapterRules:
    def lacking(lora: Lora) -> dict[str, object]:
        layers = {f"the layer {name}": name.rpartition(".")[2] not in _MODULES for name in lora.changes}
        return {"rank_pattern": lora.config.rank_pattern, "alpha_pattern": lora.config.alpha_pattern, **layers}

    return vendor_rules(model, Slots.of(settings), "trtllm", lacking)


class TrtllmAdapters(LoraLoader):
    def __init__(self, make_request: Callable[..., Any], rules: AdapterRules, settings: ModelSettings) -> None:
        super().__init__(rules, Slots.of(settings).limits)
        self._make_request = make_request

    def _pack(self, adapter: Adapter, lora: Lora) -> tuple[Any, int]:
        check_values(lora)
        return self._make_request(adapter.name, adapter.id, adapter.folder), 0
