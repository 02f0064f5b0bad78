"""A PEFT adapter's folder, as what it changes in each layer. Only the header of its weights is read."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from rollserve.config.adapters import CONFIG_FILE, WEIGHT_FILES, files_of
from rollserve.engine.adapters.config import LoraConfig, read_config
from rollserve.engine.weights import pickled, safetensors
from rollserve.engine.weights.tensor import FLOAT_TYPES, Plain
from rollserve.errors import AdapterError

_FIELDS = {  # by the end of a tensor's name; the first that matches counts
    "lora_A.weight": "a",
    "lora_B.weight": "b",
    "lora_embedding_A": "a",
    "lora_embedding_B": "b",
    "lora_B.bias": "lora_bias",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
    "base_layer.weight": "weight",
    "base_layer.bias": "bias",
    "weight": "weight",
    "bias": "bias",
}
_TOWERS = re.compile(r"(^|\.)(vision_tower|vision_model|visual|audio_tower|multi_modal_projector|connector)\.")
_TENSOR = re.compile(rf"(?:base_model\.model\.)?(.+?)\.({'|'.join(map(re.escape, _FIELDS))})")
_SAVE_AGAIN = "Save the adapter again, or copy its files again."


@dataclass(frozen=True, kw_only=True)
class Change:
    """The tensors for one layer. An embedding's inputs are its tokens."""

    a: Plain | None = None  # [rank, inputs]
    b: Plain | None = None  # [outputs, rank]
    scale: float = 1.0
    lora_bias: Plain | None = None
    magnitude: Plain | None = None  # DoRA's
    weight: Plain | None = None  # This and `bias` replace the layer's own.
    bias: Plain | None = None

    @property
    def tensors(self) -> list[Plain]:
        return [each for each in vars(self).values() if isinstance(each, Plain)]

    @property
    def rank(self) -> int:
        return self.a.shape[0] if self.a else 0

    @property
    def is_for_embedding(self) -> bool:
        return bool(self.a and self.a.name.endswith("lora_embedding_A"))

    @property
    def overwrites_base(self) -> bool:
        """PEFT loads such a weight into the base's own tensor, which a tied layer shares. Any other goes in a copy."""
        return bool(self.weight and self.weight.name.endswith(".base_layer.weight"))


@dataclass(frozen=True)
class Lora:
    config: LoraConfig
    changes: dict[str, Change]  # by the name of the layer
    is_for_text_only: bool = False  # Before it was fitted to a base, it had changes to a tower.

    @property
    def tower_changes(self) -> dict[str, Change]:
        """Those of an encoder of images or sounds, which text never passes through."""
        return {name: change for name, change in self.changes.items() if _TOWERS.search(name)}

    @property
    def rank(self) -> int:
        return max(change.rank for change in self.changes.values())


def read_lora(folder: Path) -> Lora:
    config, by_layer = read_config(folder), defaultdict[str, dict[str, Plain]](dict)
    for name, tensor in _tensors(folder).items():
        if not (match := _TENSOR.fullmatch(name)) or "lora_" in match[1]:
            raise AdapterError(f"It has the tensor {name}, which is no part of LoRA as PEFT saves it. {_SAVE_AGAIN}")
        if tensor.dtype not in FLOAT_TYPES:
            raise AdapterError(f"{name} is of type {tensor.dtype}. Save the adapter in float32, float16 or bfloat16.")
        by_layer[match[1]][_FIELDS[match[2]]] = tensor
    if not by_layer:
        raise AdapterError(f"It has no tensors, as when a sharded model is saved without gathering it. {_SAVE_AGAIN}")
    return Lora(config, {layer: _change(layer, parts, config) for layer, parts in by_layer.items()})


def _tensors(folder: Path) -> dict[str, Plain]:
    if (path := files_of(folder)[-1]).name == CONFIG_FILE:
        raise AdapterError(f"There is no {' or '.join(WEIGHT_FILES)}. {_SAVE_AGAIN}")
    try:
        if path.suffix == ".safetensors":
            return safetensors.tensors_in(path, safetensors.read_headers(path))
        return pickled.read_tensors(path)
    except Exception as error:  # A damaged pickle can raise anything.
        raise AdapterError(f"Cannot read {path.name}: {str(error).rstrip('.')}. {_SAVE_AGAIN}") from error


def _change(layer: str, parts: dict[str, Plain], config: LoraConfig) -> Change:
    """The config and the tensors must agree, since PEFT would follow the one and leave the other unused."""
    change = Change(**parts, scale=config.scale_of(layer))
    if not parts.keys() - {"weight", "bias"}:
        return change
    if not (change.a and change.b):
        raise AdapterError(f"{layer} lacks its lora_{'B' if change.a else 'A'}. {_SAVE_AGAIN}")
    rank = config.rank_of(layer)
    if change.a.shape[:-1] != (rank,) or change.b.shape[1:] != (rank,):
        raise AdapterError(
            f"{layer} has matrices of shapes {change.a.shape} and {change.b.shape}, and r or rank_pattern gives it the "
            f"rank {rank}. Check that {CONFIG_FILE} and the weights belong together."
        )
    for field, tensor in (("use_dora", change.magnitude), ("lora_bias", change.lora_bias)):
        if getattr(config, field) != bool(tensor):
            raise AdapterError(
                f"{field} is {str(not tensor).lower()}, and {layer} has {'a' if tensor else 'no'} tensor for that. "
                f"Check that {CONFIG_FILE} and the weights belong together."
            )
    return change
