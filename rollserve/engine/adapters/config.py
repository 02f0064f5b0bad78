"""Reads adapter_config.json, and refuses what would be computed differently from PEFT."""

import json
import logging
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from rollserve.charsets import to_text
from rollserve.config.adapters import CONFIG_FILE
from rollserve.errors import AdapterError

logger = logging.getLogger(__name__)

T = TypeVar("T")

_Rank = Annotated[int, msgspec.Meta(ge=1)]

_MERGE_IT = "Merge the adapter into its base with PEFT's merge_and_unload(), and serve the result as a model."
_UNSUPPORTED = (
    *("alora_invocation_tokens", "context_length", "layer_replication", "target_parameters"),
    "trainable_token_indices",
)
# These concern training, or only decide which tensors there are. The config of a start that changes the base, such as
# LoftQ's, stays behind when PEFT converts the adapter to a plain one.
_HARMLESS = (
    *("auto_mapping", "bias", "fan_in_fan_out", "inference_mode", "layers_pattern", "lora_dropout", "megatron_core"),
    *("peft_version", "qalora_group_size", "runtime_config", "velora_config", "monteclora_config", "megatron_config"),
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
)
_STARTS_THAT_KEEP_THE_BASE = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")


class LoraConfig(msgspec.Struct, frozen=True):
    peft_type: str
    base_model_name_or_path: str | None = None
    revision: str | None = None
    task_type: str | None = None
    r: _Rank = 8
    lora_alpha: float = 8
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False
    use_dora: bool = False
    lora_bias: bool = False
    init_lora_weights: bool | str | None = True
    ensure_weight_tying: bool = False
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    modules_to_save: list[str] | None = None

    def rank_of(self, layer: str) -> int:
        return _by_pattern(self.rank_pattern, layer, self.r)

    def scale_of(self, layer: str) -> float:
        rank = self.rank_of(layer)
        return _by_pattern(self.alpha_pattern, layer, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    @property
    def reaches_every_block(self) -> bool:
        """Whether each of the base's blocks must have got tensors."""
        if self.layers_to_transform is not None or self.exclude_modules or not isinstance(self.target_modules, list):
            return False
        return not any(re.search(r"(^|\.)\d+(\.|$)", name) for name in self.target_modules)


def read_config(folder: Path) -> LoraConfig:
    try:
        raw = msgspec.convert(json.loads(to_text((folder / CONFIG_FILE).read_bytes(), strict=True)), dict[str, Any])
        config = msgspec.convert(raw, LoraConfig)
        alphas = config.lora_alpha, *(config.alpha_pattern or {}).values()
        if not all(map(math.isfinite, alphas)):
            raise ValueError("lora_alpha or alpha_pattern is not finite")
        for key in (*(config.rank_pattern or ()), *(config.alpha_pattern or ())):
            _pattern(key)
    except (FileNotFoundError, NotADirectoryError):
        raise AdapterError(f"There is no {CONFIG_FILE}. Name the folder that PEFT's save_pretrained() wrote.") from None
    except (OSError, ValueError, RecursionError, re.error, msgspec.ValidationError) as error:
        raise AdapterError(f"Cannot read {CONFIG_FILE}: {error}. Correct it, or copy the file again.") from error
    _check_features(raw, config)
    return config


def _check_features(raw: dict[str, Any], config: LoraConfig) -> None:
    if config.peft_type.upper() != "LORA":
        raise AdapterError(f"Its peft_type is {config.peft_type!r}, and only LORA is supported. {_MERGE_IT}")
    if str(config.init_lora_weights).lower() not in _STARTS_THAT_KEEP_THE_BASE:
        raise AdapterError(
            f"Its init_lora_weights is {config.init_lora_weights}, which changes the base's weights. Save it as a "
            "plain adapter, with PEFT's path_initial_model_for_weight_conversion, or merge it into its base."
        )
    for name in (name for name, value in raw.items() if value and name not in (*config.__struct_fields__, *_HARMLESS)):
        if name in _UNSUPPORTED or name.startswith("use_") or name.endswith("_config"):  # PEFT names its variants so.
            raise AdapterError(f"Its {CONFIG_FILE} sets {name}, which is not supported. {_MERGE_IT}")
        logger.warning("%s has the unknown field %r, which is ignored", CONFIG_FILE, name)


def _pattern(key: str) -> re.Pattern[str]:
    return re.compile(rf"(.*\.)?({key})")


def _by_pattern(patterns: Mapping[str, T] | None, layer: str, default: T) -> T:
    return next((value for key, value in (patterns or {}).items() if _pattern(key).fullmatch(layer)), default)
