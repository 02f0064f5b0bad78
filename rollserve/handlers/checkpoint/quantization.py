"""Holds option.quantize against the way in which a checkpoint is quantized."""

from collections.abc import Mapping
from typing import Any

from rollserve.config.model import ModelSettings
from rollserve.config.quantization import MEANINGS, Meaning
from rollserve.engine.precision import QUANTIZED
from rollserve.engine.weights.quantized.methods import method_of


def kinds_of(config: Mapping[str, Any] | None) -> tuple[str, ...]:
    """The names for a checkpoint with this quantization_config, the most exact first."""
    if not config:
        return ()
    method, groups = method_of(config), config.get("config_groups")
    if method == "bitsandbytes":
        return ("bitsandbytes8" if config.get("load_in_8bit") else "bitsandbytes4",)
    formats = [config, *(groups.values() if isinstance(groups, Mapping) else ())]
    has_floats = any(isinstance(each, Mapping) and each.get("format") == "float-quantized" for each in formats)
    return (method, "fp8") if has_floats else (method,)


def describes(settings: ModelSettings, kinds: tuple[str, ...]) -> bool:
    """Whether the setting only says what the checkpoint is."""
    value = settings.quantization or ""
    return bool({*kinds} & {value, *MEANINGS.get(value, Meaning()).describes})


def asked_at_load(settings: ModelSettings, kinds: tuple[str, ...], *, is_quantized: bool, name: str) -> Meaning | None:
    """What another server's value asks to do with a float checkpoint. Refuses one that contradicts the checkpoint."""
    value = settings.quantization
    if value in (None, *QUANTIZED) or describes(settings, kinds):
        return None
    settings.require_quantize_in(*QUANTIZED, *MEANINGS)
    meaning = MEANINGS["bitsandbytes4" if value == "bitsandbytes" and settings.asks_for_vllm else str(value)]
    if is_quantized:
        problem = f"{name} is quantized with {kinds[0]}, and not with {value}. Remove this; it needs no setting."
    elif meaning.nearest is None:
        problem = (
            f"{name} is not quantized, and {value} names a checkpoint that is. Serve such a checkpoint, or set "
            "option.quantize=int8 or int4 to quantize this one."
        )
    else:
        return meaning
    raise settings.refusal(settings.quantization_field, problem)
