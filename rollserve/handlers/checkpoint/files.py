"""Reads a Hugging Face checkpoint's config and tokenizer, and says what is wrong when that fails."""

import copy
import json
import logging
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import transformers
from jinja2 import TemplateError
from transformers import AutoConfig, AutoTokenizer, PretrainedConfig
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.utils.chat_template_utils import _compile_jinja_template

from rollserve.charsets import to_text
from rollserve.config.model import ModelConfig
from rollserve.engine.interface import Engine
from rollserve.engine.runners import pretrained
from rollserve.engine.weights import Weights, read_weights, weight_files
from rollserve.errors import StartupError
from rollserve.handlers.backend import GenerationBackend, LoadContext
from rollserve.handlers.checkpoint.generation import GenerationDefaults, generation_defaults
from rollserve.handlers.checkpoint.hub import ModelSource

logger = logging.getLogger(__name__)

T = TypeVar("T")

_ADAPTER = "adapter_config.json"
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
        has_config = (self.folder / "config.json").is_file()
        if (self.folder / _ADAPTER).is_file() and not (has_config and find_spec("peft")):
            raise self._adapter_refusal()  # With peft, transformers applies it to a pipeline's model.
        suffixes = {Path(name).suffix for name in self.source.hub_sizes or self.folder.iterdir()}
        if ".gguf" in suffixes and not suffixes & {".safetensors", ".bin"}:
            raise StartupError(
                f"{self.name} holds a GGUF file, and those are not supported. Serve the model's original repository, "
                "with option.quantize=int8 for speed on a CPU."
            )
        if not has_config:
            raise StartupError(
                f"{self.name} has no config.json, so it is not a Hugging Face checkpoint. "
                "Set option.model_id (or HF_MODEL_ID) to a Hub id, or to the folder that holds the weights."
            )
        return read_json(self.folder / "config.json", dict)

    @property
    def saved_dtype(self) -> str:
        return str(self.raw_config.get("dtype") or self.raw_config.get("torch_dtype") or "float32")

    @cached_property
    def config(self) -> PretrainedConfig:
        return _load_config(self.folder, self.raw_config, trust_remote_code=self._model.settings.trust_remote_code)

    @cached_property
    def tokenizer(self) -> Any:
        return _load_tokenizer(self.folder, self._model)

    @cached_property
    def weights(self) -> Weights:
        if not self.source.hub_sizes:
            return read_weights(self.folder, self.raw_config)
        files = weight_files(self.folder, self.raw_config, self.source.hub_sizes)
        if all((self.folder / name).exists() for name in files):
            return read_weights(self.folder, self.raw_config)
        if files[0].endswith(".safetensors") and (tensors := self.source.fetch_headers(files)):
            return Weights.from_tensors(files, tensors)
        return Weights.from_size(files, sum(self.source.hub_sizes.get(name) or 0 for name in files), self.raw_config)

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        """Every id that any of the checkpoint's files says ends a text. Chat models often name theirs in only one."""
        sources = (
            read_json(self.folder / "generation_config.json", dict).get("eos_token_id"),
            getattr(self.config.get_text_config(decoder=True), "eos_token_id", None),
            self.tokenizer.eos_token_id,
        )
        return frozenset(i for ids in sources for i in (ids if isinstance(ids, list) else [ids]) if isinstance(i, int))

    @cached_property
    def generation(self) -> GenerationDefaults:
        """As in transformers, a checkpoint with no generation_config.json has those settings in its config.json."""
        path = self.folder / "generation_config.json"
        path = path if path.is_file() else self.folder / "config.json"
        return generation_defaults(read_json(path, dict), self._model.settings, str(path))

    def check_text(self) -> None:
        """Loads all that generation needs besides the weights."""
        _ = self.eos_token_ids
        if (self.folder / _ADAPTER).is_file():
            raise self._adapter_refusal()
        if self.generation.unsupported:
            raise StartupError(
                f"The generation config of {self.name} sets {', '.join(self.generation.unsupported)}, which a rolling "
                "batch cannot honour. Set option.rolling_batch=disable, or option.generation_config=vllm to do without."
            )
        if self.generation.unused:
            logger.info(
                "the checkpoint's %s do not apply under compat=%s; a request may set its own",
                ", ".join(self.generation.unused),
                self._model.settings.compat,
            )
        self.check_tokenizer()

    def check_tokenizer(self) -> None:
        """Checks that the tokenizer belongs to the model. An encoder may have a vocabulary of its own."""
        parts = (self.config, self.config.get_text_config(decoder=True), getattr(self.config, "encoder", None))
        sizes = (getattr(part, name, None) or 0 for part in parts for name in ("vocab_size", "src_vocab_size"))
        tokenizer, size = self.tokenizer, max(sizes)
        if size and len(tokenizer) > size:
            # Added tokens without an embedding are common, and fail only the requests that use them.
            largest = max(set(tokenizer.get_vocab().values()) - tokenizer.added_tokens_decoder.keys())
            if largest >= size:
                raise StartupError(
                    f"The tokenizer of {self.name} has token ids up to {largest}, and the model has only {size} "
                    "embeddings (vocab_size). Check that the two belong together."
                )

    def check_quantization(self) -> None:
        """transformers would skip a method that it does not know, and read the quantized numbers as plain weights."""
        configs = (self.config, self.config.get_text_config(decoder=True))
        if given := next(filter(None, (getattr(config, "quantization_config", None) for config in configs)), None):
            from transformers.quantizers import AutoHfQuantizer

            try:
                quantizer = AutoHfQuantizer.from_config(copy.deepcopy(given), pre_quantized=True)
                quantizer.validate_environment(device_map=None, weights_only=True)
            except Exception as error:
                raise StartupError(
                    f"{self.name} is quantized in a way that cannot be loaded here (quantization_config): "
                    f"{str(error).rstrip('.')}. Serve the unquantized model, or use option.entryPoint=vllm."
                ) from error

    def check_tensors(self, auto_class: Any = None, optional: tuple[str, ...] = ()) -> bool:
        """Refuses what transformers' loader would refuse. Returns False if only the real load can tell."""
        weights = self.weights
        if self._model.settings.trust_remote_code and getattr(self.config, "auto_map", None):
            return False
        try:
            return pretrained.check_tensors(self.folder, self.config, weights, auto_class, optional)
        except StartupError:
            raise
        except Exception as error:
            raise StartupError(
                f"transformers cannot build {self.name}: {type(error).__name__}: {str(error).rstrip('.')}. "
                "Check its config.json and generation_config.json, which must be UTF-8 without a byte-order mark."
            ) from error

    def served_by(self, engine: Engine) -> GenerationBackend:
        return GenerationBackend(
            engine, self.tokenizer, self.eos_token_ids, self.config, self.source.commit, self.generation.values
        )

    def _adapter_refusal(self) -> StartupError:
        base = read_json(self.folder / _ADAPTER, dict).get("base_model_name_or_path") or "its base model"
        return StartupError(
            f"{self.name} holds a LoRA adapter ({_ADAPTER}), and adapters are not supported. Merge it into {base} with "
            "peft's merge_and_unload(), and serve the folder that save_pretrained() then writes."
        )


def read_json(path: Path, kind: type[T]) -> T:
    """An empty dict or list if there is no such file."""
    try:
        return msgspec.convert(json.loads(to_text(path.read_bytes(), strict=True)), kind) if path.is_file() else kind()
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise StartupError(f"Cannot read {path}: {error}. Correct its JSON, or copy the file again.") from error


def _load_config(folder: Path, raw: dict[str, Any], *, trust_remote_code: bool) -> PretrainedConfig:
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


def _load_tokenizer(folder: Path, model: ModelConfig) -> Any:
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
    name = read_json(folder / "tokenizer_config.json", dict).get("tokenizer_class")
    if _IS_TRANSFORMERS_4 and name == "TokenizersBackend":
        return transformers.PreTrainedTokenizerFast
    return AutoTokenizer


def _chat_template(setting: str, model: ModelConfig) -> str:
    is_inline = "{{" in setting or "{%" in setting
    try:
        template = setting if is_inline else to_text(Path(model.folder or ".", setting).read_bytes())
        _compile_jinja_template(template)
    except (OSError, TemplateError) as error:
        problem = f"expected a Jinja template or a file with one ({error})."
        raise model.settings.refusal("chat_template", problem) from error
    return template
