"""A LoRA adapter as a model of its own: its base's checkpoint, with the adapter merged into the weights."""

import copy
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from rollserve.config.adapters import stamp_of
from rollserve.engine.adapters.layers import BaseLayers
from rollserve.engine.adapters.lora import Lora
from rollserve.engine.adapters.merging import merge, unties
from rollserve.engine.plain_config import PlainConfig
from rollserve.engine.runners.families import Config
from rollserve.engine.weights.files import Weights
from rollserve.errors import AdapterError, NeedsTransformersError, StartupError
from rollserve.handlers.backend import LoadContext
from rollserve.handlers.checkpoint.files import Checkpoint, fingerprint
from rollserve.handlers.checkpoint.json_files import read_json
from rollserve.handlers.checkpoint.tokenizer.loading import load_tokenizer
from rollserve.sources.cache import cached

_AUTO_CLASSES = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
}
_CLASSIFIER = re.compile(r"(.*\.)?(score|classifier|(classifier|classification_head)\.out_proj)")
_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|embed_in|wte|word_embeddings|shared)")
_COPIED_FILES = ("generation_config.json", "preprocessor_config.json", "processor_config.json")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")


@contextmanager
def refusing(name: str) -> Iterator[None]:
    try:
        yield
    except AdapterError as error:
        raise StartupError(f"The adapter {name} cannot be served. {error}") from error


class AdaptedCheckpoint(Checkpoint):
    def __init__(self, context: LoadContext, own: Checkpoint, base: Checkpoint, lora: Lora) -> None:
        """`own` is the adapter's folder, which may have a tokenizer, labels, or sentence-transformers' modules."""
        primary = own if (own.folder / "modules.json").is_file() else base
        super().__init__(context, primary.source, primary.folder)
        self.name, self.base, self.lora = own.name, base, lora
        self._own, self._report = own, context.report

    @property
    def hub_commit(self) -> None:
        return None

    @cached_property
    def raw_config(self) -> dict[str, Any]:
        return self.base.raw_config | {"architectures": self.light_config.architectures}

    @cached_property
    def config(self) -> Config:
        config = copy.deepcopy(self._config_with_ties)
        if self._may_untie and unties(self._layers, self._fitted):
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        return config

    @cached_property
    def weights(self) -> Weights:
        weights = self.base.weights
        if weights.unknown_layout or (weights.tensors is None and weights.has_values):
            problem = weights.unknown_layout or "its weights are in torch's older format"
            raise StartupError(f"{self.name} cannot be merged into {self.base.name}: {problem}. Merge it with PEFT.")
        with refusing(self.name):
            return replace(merge(weights, self._layers, self._fitted), adapter_stamp=self._stamp)

    def fetch_weights(self) -> Weights:
        if not self.base.weights.has_values:
            self.base.fetch_weights()
            for name in self.READ_AGAIN:
                vars(self).pop(name, None)
        return self.weights

    def check_quantization(self) -> None:
        self.base.check_quantization()

    def fetch_folder(self) -> Path:
        """Another library reads the files itself, so the merged checkpoint is written to the cache."""
        if self.base.quantization_kinds:
            raise StartupError(
                f"{self.name} cannot be merged into the quantized weights of {self.base.name} for this entrypoint. "
                "Serve the base with option.enable_lora=true, and register the adapter."
            )
        weights = self.fetch_weights()
        return cached("merged", self._stamp, lambda folder: self._write(weights, folder))

    @property
    def _stamp(self) -> str:
        return f"{fingerprint(self.base.folder)} {self._own.folder.resolve()} {stamp_of(self._own.folder)}"

    def _write(self, weights: Weights, folder: Path) -> None:
        import torch
        from safetensors.torch import save_file

        from rollserve.engine.runners.widening import to_torch

        self._report(f"merging {self.name} into its base, once")
        for file in self.base.folder.iterdir():
            if file.suffix == ".py" or file.name in _COPIED_FILES:
                shutil.copyfile(file, folder / file.name)
        self.config.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        dtype, tensors = getattr(torch, self.base.saved_dtype), {}
        with refusing(self.name):
            for name, tensor in (weights.tensors or {}).items():
                values = to_torch(tensor.read())
                tensors[name] = values.to(dtype if values.is_floating_point() else values.dtype, copy=True)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    def _plain_config(self) -> Config:
        if self._may_untie or self.lora.config.task_type in _AUTO_CLASSES:
            raise NeedsTransformersError("the adapter changes the model's embedding or its head")
        return self.base._plain_config()

    def _plain_tokenizer(self) -> Any:
        folder = (
            self._tokenizers_owner.folder
        )  # Without a config beside it, a tokenizer gets the class that it declares.
        config = self.light_config if (folder / "config.json").is_file() else PlainConfig(model_type="")
        return self._with_processors_template(load_tokenizer(folder, config))

    def _library_tokenizer(self) -> Any:
        return self._tokenizers_owner._library_tokenizer()

    @property
    def _tokenizers_owner(self) -> Checkpoint:
        return self._own if any((self._own.folder / name).is_file() for name in _TOKENIZER_FILES) else self.base

    @property
    def _may_untie(self) -> bool:
        """This spares most adapters the building of the model."""
        return any(not re.search(r"\.\d+\.", name) for name in self.lora.changes)

    @cached_property
    def _config_with_ties(self) -> Config:
        """The base's config, with the adapter's vocabulary and its head."""
        from rollserve.engine.runners import pretrained

        config = copy.deepcopy(self.base.config)
        if size := self._num_saved_rows(_EMBEDDING):
            config.get_text_config().vocab_size = size
        if auto_class := self._head_class:
            config.architectures = [type(pretrained.without_weights(config, auto_class)).__name__]
            config.num_labels = self._num_saved_rows(_CLASSIFIER) or config.num_labels
            if (
                len(labels := read_json(self._own.folder / "config.json", dict).get("id2label") or {})
                == config.num_labels
            ):
                config.id2label = {int(index): label for index, label in labels.items()}
                config.label2id = {label: index for index, label in config.id2label.items()}
        return config

    @property
    def _head_class(self) -> Any:
        import transformers

        name = _AUTO_CLASSES.get(self.lora.config.task_type or "")
        return name and getattr(transformers, name)

    def _num_saved_rows(self, layers: re.Pattern[str]) -> int | None:
        saved = (change.weight for name, change in self.lora.changes.items() if layers.fullmatch(name))
        return next((weight.shape[0] for weight in saved if weight and weight.shape), None)

    @cached_property
    def _layers(self) -> BaseLayers:
        self.require_transformers("the adapter is merged into the weights")
        return self._outline(self._config_with_ties, self._head_class)

    @cached_property
    def _fitted(self) -> Lora:
        with refusing(self.name):
            return self._layers.fit(self.lora)


def base_context(context: LoadContext, own: Checkpoint, lora: Lora) -> LoadContext:
    if not (location := lora.config.base_model_name_or_path):
        raise StartupError(f"The adapter {own.name} names no base. Set base_model_name_or_path in its config.")
    location = context.locate(str(own.folder / location) if (own.folder / location).exists() else location)
    return replace(context, model=context.model.with_settings(model_id=location, revision=lora.config.revision))
