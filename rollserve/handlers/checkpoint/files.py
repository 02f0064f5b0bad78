"""Reads a checkpoint's config and tokenizer, and checks that they and the weights belong together."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from rollserve.charsets import to_text
from rollserve.config.model import ModelConfig, ModelSettings
from rollserve.engine.adapters.layers import BaseLayers
from rollserve.engine.interface import AdapterLoader, Engine
from rollserve.engine.plain_config import in_transformers, read_config
from rollserve.engine.plan import EnginePlan
from rollserve.engine.runners.families import Config
from rollserve.engine.runners.native.encoder import shape_of
from rollserve.engine.weights import safetensors, vision
from rollserve.engine.weights.files import Weights, quantization_of, read_weights, weight_files, with_layers
from rollserve.engine.weights.quantized.methods import GPU_LAYOUTS, method_of
from rollserve.errors import NeedsTransformersError, StartupError
from rollserve.handlers.backend import GenerationBackend, LoadContext
from rollserve.handlers.checkpoint.generation import GenerationDefaults, generation_defaults
from rollserve.handlers.checkpoint.hub import ModelSource
from rollserve.handlers.checkpoint.json_files import read_json
from rollserve.handlers.checkpoint.quantization import kinds_of
from rollserve.handlers.checkpoint.tokenizer.loading import load_tokenizer

logger = logging.getLogger(__name__)

T = TypeVar("T")

_QUANTIZATION_FILES = ("quantize_config.json", "quant_config.json")  # of older AutoGPTQ and AutoAWQ
_MEDIA_KINDS = {"vision_config": "image", "audio_config": "audio"}


class Checkpoint:
    """A model's small files, each read when it is first needed. `source` fetches the weights.

    `config` and `tokenizer` are transformers' own, and take seconds to import. `light_config` and `light_tokenizer` are
    ours where they can be.
    """

    READ_AGAIN: tuple[str, ...] = ("weights", "decoder")  # once the weights have been fetched

    def __init__(self, context: LoadContext, source: ModelSource, folder: Path) -> None:
        self._model, self._on_gpu = context.model, bool(context.placement.gpus)
        self.source, self.folder, self.name = source, folder, source.name
        self.adapter_refusal: StartupError | None = None  # why only transformers can apply the folder's adapter
        self.needs_transformers = context.needs_transformers  # the reason, once there is one

    @property
    def hub_commit(self) -> str | None:
        """Set if another machine can fetch the very same model by its name."""
        return self.source.commit

    @cached_property
    def raw_config(self) -> dict[str, Any]:
        """config.json as written, which may be of a type that transformers does not know."""
        if not (self.folder / "config.json").is_file():
            raise StartupError(
                f"{self.name} has no config.json, so it is not a Hugging Face checkpoint. "
                "Set option.model_id (or HF_MODEL_ID) to a Hub id, or to the folder that holds the weights."
            )
        raw = read_json(self.folder / "config.json", dict)
        beside = (read_json(self.folder / name, dict) for name in _QUANTIZATION_FILES)
        if not quantization_of(raw) and (quantization := next((e for e in beside if method_of(e) != "none"), None)):
            raw["quantization_config"] = quantization
        return raw

    @property
    def saved_dtype(self) -> str:
        return str(self.raw_config.get("dtype") or self.raw_config.get("torch_dtype") or "float32")

    @cached_property
    def config(self) -> Config:
        from rollserve.handlers.checkpoint import library

        return library.load_config(
            self.folder, self.raw_config, trust_remote_code=self._model.settings.trust_remote_code
        )

    @cached_property
    def light_config(self) -> Config:
        return self._ours_or(self._plain_config, lambda: self.config)

    @cached_property
    def tokenizer(self) -> Any:
        return self._with_template(self._library_tokenizer())

    @cached_property
    def light_tokenizer(self) -> Any:
        return self._ours_or(lambda: self._with_template(self._plain_tokenizer()), lambda: self.tokenizer)

    def require_transformers(self, reason: str) -> None:
        self.needs_transformers = self.needs_transformers or reason

    def _ours_or(self, ours: Callable[[], T], theirs: Callable[[], T]) -> T:
        try:
            if not self.needs_transformers:
                return ours()
        except NeedsTransformersError as reason:
            self.require_transformers(str(reason))
        return theirs()

    def _plain_config(self) -> Config:
        if not (self.source.gguf_files or (self.folder / "config.json").is_file()):
            raise NeedsTransformersError("it has no config.json")
        if self._model.settings.trust_remote_code and self.raw_config.get("auto_map"):
            raise NeedsTransformersError("the model brings its own code")
        return read_config(self.raw_config, lambda: self.config, shape_of)

    def _plain_tokenizer(self) -> Any:
        return self._with_processors_template(load_tokenizer(self.folder, self._plain_config()))

    def _library_tokenizer(self) -> Any:
        from rollserve.handlers.checkpoint import library

        is_trusted = self._model.settings.trust_remote_code
        return self._with_processors_template(library.load_tokenizer(self.folder, trust_remote_code=is_trusted))

    def _with_processors_template(self, tokenizer: Any) -> Any:
        if not tokenizer.chat_template:  # An older vision-language model has only its processor's.
            tokenizer.chat_template = read_json(self.folder / "chat_template.json", dict).get("chat_template")
        return tokenizer

    def _with_template(self, tokenizer: Any) -> Any:
        if template := self._model.settings.chat_template:
            tokenizer.chat_template = _chat_template(template, self._model)
        return tokenizer

    @cached_property
    def weights(self) -> Weights:
        folder, config, sizes = self.folder, self.raw_config, self.source.hub_sizes
        files = weight_files(folder, config, sizes)
        if not sizes or all((folder / name).exists() for name in files):
            return read_weights(folder, config, has_values=self.source.has_values(folder, files))
        stored = Weights.from_size(files, sum(sizes.get(name) or 0 for name in files), config)
        if not stored.is_pickled and (headers := self.source.fetch_headers(files)):
            parts = (safetensors.tensors_in(folder / file, headers[file]) for file in files)
            stored = stored.with_tensors({name: tensor for part in parts for name, tensor in part.items()})
        return with_layers(stored, folder, config)

    @cached_property
    def decoder(self) -> tuple[Config, Weights]:
        """What generates text. In a vision-language checkpoint, that is the text model alone."""
        if not vision.has_text_model(self.light_config.model_type, self.weights):
            return self.light_config, self.weights
        import transformers

        # On a GPU, a library can keep a quantized model packed only if transformers loads all of it.
        if self._on_gpu and self.weights.method and type(self.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return self.config, self.weights
        model_type, fields, weights = vision.text_model(self.config, self.weights)
        return transformers.AutoConfig.for_model(model_type, **fields), weights

    def media_kind(self, settings: ModelSettings) -> str | None:
        """What the model takes beside text, unless the settings allow none of it."""
        kind = next((kind for field, kind in _MEDIA_KINDS.items() if getattr(self.light_config, field, None)), None)
        return kind if kind and settings.media_limit(kind) and not self.source.gguf_files else None

    def fetch_weights(self) -> Weights:
        """Downloads the weights unless they are there, and then checks what their headers could not tell."""
        if not self.weights.has_values:
            self.source.fetch_weights()
            for name in self.READ_AGAIN:
                vars(self).pop(name, None)
            self.check_quantization()
        return self.weights

    def fetch_folder(self) -> Path:
        """The whole checkpoint, for a library that reads the files itself."""
        return self.source.fetch_weights()

    def fetched(self, plan: EnginePlan) -> EnginePlan:
        """The plan for `decoder`, with weights that can be read."""
        self.fetch_weights()
        return replace(plan, config=self.decoder[0], weights=self.decoder[1])

    @property
    def quantization_kinds(self) -> tuple[str, ...]:
        return kinds_of(quantization_of(self.raw_config))

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        """Every id that any of the checkpoint's files says ends a text. Chat models often name theirs in only one."""
        sources = (
            read_json(self.folder / "generation_config.json", dict).get("eos_token_id"),
            getattr(self.light_config.get_text_config(decoder=True), "eos_token_id", None),
            self.light_tokenizer.eos_token_id,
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
        if self.adapter_refusal:
            raise self.adapter_refusal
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
        config = self.light_config
        parts = (config, config.get_text_config(decoder=True), getattr(config, "encoder", None))
        sizes = (getattr(part, name, None) or 0 for part in parts for name in ("vocab_size", "src_vocab_size"))
        tokenizer, size = self.light_tokenizer, max(sizes)
        if size and len(tokenizer) > size:
            # Added tokens without an embedding are common, and fail only the requests that use them.
            largest = max(set(tokenizer.get_vocab().values()) - tokenizer.added_tokens_decoder.keys())
            if largest >= size:
                raise StartupError(
                    f"The tokenizer of {self.name} has token ids up to {largest}, and the model has only {size} "
                    "embeddings (vocab_size). Check that the two belong together."
                )

    def check_quantization(self) -> None:
        """Refuses a layout that neither we nor transformers can read, and scales that are not finite."""
        if not (kinds := self.quantization_kinds):
            return
        if kinds[0] in GPU_LAYOUTS:
            raise StartupError(
                f"{self.name} is quantized in the {kinds[0]} layout, which rollserve's own engine does not read. Serve "
                "the model's GPTQ or AWQ checkpoint instead."
            )
        # transformers would skip a method that it does not know, and read the quantized numbers as plain weights.
        if unknown := self.weights.unknown_layout:
            from rollserve.engine.runners.widening import library_problem

            if problem := library_problem(self.config):
                raise StartupError(
                    f"{self.name} is quantized in a way that cannot be loaded here (quantization_config): {unknown}, "
                    f"and transformers says: {problem}. Serve a copy in another format, or use option.entryPoint=vllm."
                )
        self.weights.check_scales()

    def check_tensors(self, auto_class: Any = None, optional: tuple[str, ...] = ()) -> bool:
        """Refuses what transformers' loader would refuse. Returns False if only the real load can tell.

        Without `auto_class`, this is about the decoder.
        """
        from rollserve.engine.runners import pretrained

        config, weights = (
            (self.config, self.weights) if auto_class else (in_transformers(self.decoder[0]), self.decoder[1])
        )
        if self._model.settings.trust_remote_code and getattr(self.config, "auto_map", None):
            return False
        try:
            return pretrained.check_tensors(config, weights, auto_class, optional)
        except StartupError:
            raise
        except Exception as error:
            raise StartupError(
                f"transformers cannot build {self.name}: {type(error).__name__}: {str(error).rstrip('.')}. "
                "Check its config.json and generation_config.json, which must be UTF-8 without a byte-order mark."
            ) from error

    def served_by(self, engine: Engine, adapters: AdapterLoader | None = None) -> GenerationBackend:
        defaults, commit = self.generation.values, self.source.commit
        return GenerationBackend(
            engine,
            self.light_tokenizer,
            self.eos_token_ids,
            lambda: (self.tokenizer, self.config),
            commit,
            defaults,
            adapters,
        )

    def decoder_layers(self) -> BaseLayers:
        return self._outline(in_transformers(self.decoder[0]))

    def _outline(self, config: Config, auto_class: Any = None) -> BaseLayers:
        import transformers

        from rollserve.engine.adapters.modules import layers_of
        from rollserve.engine.runners import pretrained

        trusted = self.folder if self._model.settings.trust_remote_code else None
        named = getattr(transformers, (config.architectures or [""])[0], None)
        try:
            has_own_code = trusted and getattr(config, "auto_map", None)
            return layers_of(
                pretrained.without_weights(config, auto_class or (None if has_own_code else named), trusted)
            )
        except Exception as error:
            raise StartupError(
                f"transformers cannot build {self.name}, so no adapter can be checked against it: {error}"
            ) from error


def fingerprint(folder: Path) -> str:
    """Makes a cache key that changes with the checkpoint, without reading the weights."""
    suffixes = (".safetensors", ".bin", ".json")
    files = sorted(file for file in folder.iterdir() if file.suffix in suffixes and file.is_file())
    return repr([(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files])


def _chat_template(setting: str, model: ModelConfig) -> str:
    from jinja2 import TemplateError

    from rollserve.handlers.checkpoint.tokenizer.templates import compile_template

    is_inline = "{{" in setting or "{%" in setting
    try:
        template = setting if is_inline else to_text(Path(model.folder or ".", setting).read_bytes())
        compile_template(template)
    except (OSError, TemplateError) as error:
        problem = f"expected a Jinja template or a file with one ({error})."
        raise model.settings.refusal("chat_template", problem) from error
    return template
