"""Loads a transformers model whole, refusing one that would be partly random."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, PretrainedConfig, PreTrainedModel

from rollserve.errors import StartupError


def load_pretrained(
    folder: Path,
    config: PretrainedConfig,
    *,
    num_gpus: int,
    dtype: torch.dtype | None,
    trust_remote_code: bool,
    auto_class: Any = None,
    optional: tuple[str, ...] = (),
) -> PreTrainedModel:
    """On CPU the model is always float32: most processors only emulate narrower arithmetic, and slowly.

    `auto_class` is by default the one that generates. Weights with one of `optional` in their name may be missing.
    """
    options: dict[str, Any] = {"dtype": (dtype or "auto") if num_gpus else torch.float32}
    if num_gpus > 1:
        options["device_map"] = "auto"
    if getattr(config, "attn_logit_softcapping", None):  # transformers' default attention leaves the cap out
        options["attn_implementation"] = "eager"
    auto_class = auto_class or (AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM)
    model, outcome = auto_class.from_pretrained(
        folder,
        config=config,
        trust_remote_code=trust_remote_code,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # reported below
        **options,
    )
    if misfits := sorted(key if isinstance(key, str) else key[0] for key in outcome["mismatched_keys"]):
        raise StartupError(
            f"The weights in {folder} do not fit its config.json: {misfits[0]} has another shape. "
            "Check that the two belong together."
        )
    if missing := sorted(key for key in outcome["missing_keys"] if not any(part in key for part in optional)):
        raise StartupError(
            f"The checkpoint in {folder} lacks {len(missing)} of the weights that {type(model).__name__} needs, such "
            f"as {missing[0]}, so its output would be random. Check option.task, and that config.json fits the weights."
        )
    return (model.to("cuda") if num_gpus == 1 else model).eval()


def describe(model: PreTrainedModel) -> str:
    return f"{str(model.dtype).removeprefix('torch.')} on {model.device.type}"
