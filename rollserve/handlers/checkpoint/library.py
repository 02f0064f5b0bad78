"""Has transformers read a checkpoint's config and tokenizer, and says what is wrong when that fails."""

import json
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, AutoTokenizer, PretrainedConfig
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from rollserve.errors import StartupError
from rollserve.handlers.checkpoint.json_files import read_json

_IS_TRANSFORMERS_4 = transformers.__version__.startswith("4.")

transformers.logging.disable_progress_bar()


def load_config(folder: Path, raw: dict[str, Any], *, trust_remote_code: bool) -> PretrainedConfig:
    model_type = raw.get("model_type")
    has_own_code = "AutoConfig" in (raw.get("auto_map") or {})
    if not (isinstance(model_type, str) and model_type in CONFIG_MAPPING) and not (has_own_code and trust_remote_code):
        remedy = (
            "It comes with code of its own: read that, and set option.trust_remote_code=true."
            if has_own_code
            else "If the model is newer, run `pip install --upgrade transformers`; otherwise check its config.json."
        )
        raise StartupError(
            f"The model has model_type {model_type!r}, which the installed transformers {transformers.__version__} "
            f"does not know. {remedy}"
        )
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        remedy = "Save it as UTF-8 without a byte-order mark." if isinstance(error, OSError) else "Correct it."
        raise StartupError(f"transformers rejects {folder / 'config.json'}: {error} {remedy}") from error
    if _IS_TRANSFORMERS_4:
        _check_rope(config.get_text_config())
    return config


def _check_rope(config: PretrainedConfig) -> None:
    """transformers 4 does not read the RoPE settings that 5 writes. It would use defaults, and give wrong text."""
    by_layer = getattr(config, "rope_parameters", None) or {}
    written = dict(by_layer.get("full_attention", by_layer))
    older = {key: written.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in written}
    if written.get("rope_type", "default") != "default" and not getattr(config, "rope_scaling", None):
        older["rope_scaling"] = written
    if missing := {key: value for key, value in older.items() if getattr(config, key, None) != value}:
        raise StartupError(
            f"The model was saved by transformers 5, whose rope_parameters the installed {transformers.__version__} "
            f"ignores. Add {json.dumps(missing)[1:-1]} beside them in its config.json."
        )


def load_tokenizer(folder: Path, *, trust_remote_code: bool) -> Any:
    remedy = "Save the model's tokenizer beside its weights, with tokenizer.save_pretrained()."
    try:
        tokenizer = _tokenizer_class(folder).from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise StartupError(f"Cannot load a tokenizer from {folder}: {error} {remedy}") from error
    # Given no files, transformers 5 makes an empty tokenizer instead of failing.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
        raise StartupError(f"{folder} has no tokenizer files. {remedy}")
    return tokenizer


def _tokenizer_class(folder: Path) -> Any:
    """transformers 4 knows the plain tokenizer that 5 saves, but by another name."""
    name = read_json(folder / "tokenizer_config.json", dict).get("tokenizer_class")
    if _IS_TRANSFORMERS_4 and name == "TokenizersBackend":
        return transformers.PreTrainedTokenizerFast
    return AutoTokenizer
