"""Reads a Hugging Face checkpoint's config and tokenizer, and says what is wrong when that fails."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from jinja2 import TemplateError
from transformers import AutoConfig, AutoTokenizer, PretrainedConfig
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.utils.chat_template_utils import _compile_jinja_template

from rollserve.config.model import ModelConfig
from rollserve.engine.interface import Engine
from rollserve.errors import StartupError
from rollserve.handlers.backend import GenerationBackend, LoadContext
from rollserve.handlers.hub import ModelSource

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}

_IS_TRANSFORMERS_4 = transformers.__version__.startswith("4.")


class Checkpoint:
    """A model's small files, each read when it is first needed. `source` fetches the weights."""

    def __init__(self, context: LoadContext) -> None:
        self._model = context.model
        self.source = ModelSource(context)
        self.name = self.source.name
        self.folder = self.source.fetch_config()

    @cached_property
    def raw_config(self) -> dict[str, Any]:
        """config.json as written, which may be of a type that transformers does not know."""
        return _read_config(self.folder, self.name)

    @property
    def saved_dtype(self) -> str:
        return str(self.raw_config.get("dtype") or self.raw_config.get("torch_dtype") or "float32")

    @cached_property
    def config(self) -> PretrainedConfig:
        return load_config(self.folder, self.name, trust_remote_code=self._model.settings.trust_remote_code)

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.folder, self._model)

    def check_text(self) -> frozenset[int]:
        """Loads the tokenizer and the chat template, and returns the ids that end a text."""
        return eos_token_ids(self.folder, self.config, self.tokenizer)

    def served_by(self, engine: Engine) -> GenerationBackend:
        return GenerationBackend(engine, self.tokenizer, self.check_text(), self.config, self.source.commit)


def _read_config(folder: Path, name: str) -> dict[str, Any]:
    if not (folder / "config.json").is_file():
        raise StartupError(
            f"{name} has no config.json, so it is not a Hugging Face checkpoint. "
            "Set option.model_id (or HF_MODEL_ID) to a Hub id, or to the folder that holds the weights."
        )
    return _read_object(folder / "config.json")


def load_config(folder: Path, name: str, *, trust_remote_code: bool) -> PretrainedConfig:
    raw = _read_config(folder, name)
    model_type = raw.get("model_type")
    has_own_code = "AutoConfig" in (raw.get("auto_map") or {})
    if not (isinstance(model_type, str) and model_type in CONFIG_MAPPING) and not (has_own_code and trust_remote_code):
        remedy = (
            "It comes with code of its own: read that, and set option.trust_remote_code=true."
            if has_own_code
            else "If the model is newer, run `pip install --upgrade transformers`; otherwise check its config.json."
        )
        raise StartupError(
            f"{name} has model_type {model_type!r}, which the installed transformers {transformers.__version__} "
            f"does not know. {remedy}"
        )
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise StartupError(f"transformers rejects {folder / 'config.json'}: {error}") from error
    if _IS_TRANSFORMERS_4:
        _check_rope(config.get_text_config(), name)
    return config


def _check_rope(config: PretrainedConfig, name: str) -> None:
    """transformers 4 does not read the RoPE settings that 5 writes. It would use defaults, and give wrong text."""
    by_layer = getattr(config, "rope_parameters", None) or {}
    written = dict(by_layer.get("full_attention", by_layer))
    older = {key: written.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in written}
    if written.get("rope_type", "default") != "default" and not getattr(config, "rope_scaling", None):
        older["rope_scaling"] = written
    if missing := {key: value for key, value in older.items() if getattr(config, key, None) != value}:
        raise StartupError(
            f"{name} was saved by transformers 5, whose rope_parameters the installed {transformers.__version__} "
            f"ignores. Add {json.dumps(missing)[1:-1]} beside them in its config.json."
        )


def load_tokenizer(folder: Path, model: ModelConfig) -> Any:
    settings = model.settings
    remedy = "Save the model's tokenizer beside its weights, with tokenizer.save_pretrained()."
    try:
        tokenizer = _tokenizer_class(folder).from_pretrained(folder, trust_remote_code=settings.trust_remote_code)
    except Exception as error:
        raise StartupError(f"Cannot load a tokenizer from {folder}: {error} {remedy}") from error
    # Given no files, transformers 5 makes an empty tokenizer instead of failing.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
        raise StartupError(f"{folder} has no tokenizer files. {remedy}")
    if settings.chat_template:
        tokenizer.chat_template = _chat_template(settings.chat_template, model)
    return tokenizer


def _tokenizer_class(folder: Path) -> Any:
    """transformers 4 knows the plain tokenizer that 5 saves, but by another name."""
    file = folder / "tokenizer_config.json"
    if _IS_TRANSFORMERS_4 and file.is_file() and _read_object(file).get("tokenizer_class") == "TokenizersBackend":
        return transformers.PreTrainedTokenizerFast
    return AutoTokenizer


def _chat_template(setting: str, model: ModelConfig) -> str:
    is_inline = "{{" in setting or "{%" in setting
    try:
        template = setting if is_inline else Path(model.folder or ".", setting).read_text("utf-8-sig")
        _compile_jinja_template(template)
    except (OSError, UnicodeDecodeError, TemplateError) as error:
        problem = f"expected a Jinja template or a file with one ({error})."
        raise model.settings.refusal("chat_template", problem) from error
    return template


def eos_token_ids(folder: Path, config: PretrainedConfig, tokenizer: Any) -> frozenset[int]:
    """Every id that any of the checkpoint's files says ends a text. Chat models often name theirs in only one."""
    generation = folder / "generation_config.json"
    sources = (
        _read_object(generation).get("eos_token_id") if generation.is_file() else None,
        getattr(config.get_text_config(decoder=True), "eos_token_id", None),
        tokenizer.eos_token_id,
    )
    return frozenset(i for ids in sources for i in (ids if isinstance(ids, list) else [ids]) if isinstance(i, int))


def _read_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_text("utf-8"))
    except (OSError, ValueError) as error:
        raise StartupError(
            f"Cannot read {path}: {error}. It must be JSON, in UTF-8 with no byte-order mark."
        ) from error
    if not isinstance(value, dict):
        raise StartupError(f"{path} must hold a JSON object.")
    return value
