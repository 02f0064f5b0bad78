"""A GGUF file as a checkpoint. The config, the tokenizer and the chat template all come from the file."""

import copy
from functools import cached_property
from typing import Any

from rollserve.engine.runners.families import Config
from rollserve.engine.weights.files import Weights, explained, unreadable
from rollserve.engine.weights.gguf.header import Header, read_header
from rollserve.engine.weights.gguf.model import GgufModel, read_model
from rollserve.engine.weights.tensor import LayoutError
from rollserve.handlers.checkpoint.files import Checkpoint
from rollserve.handlers.checkpoint.generation import GenerationDefaults, generation_defaults
from rollserve.handlers.checkpoint.gguf_tokenizer import build_tokenizer, end_token_ids
from rollserve.handlers.checkpoint.tokenizer.loading import require_transformers_5


class GgufCheckpoint(Checkpoint):
    READ_AGAIN = (
        *Checkpoint.READ_AGAIN,
        "_contents",
        "raw_config",
        "config",
        "light_config",
    )  # RoPE's scaling may be a tensor.

    @cached_property
    def _contents(self) -> GgufModel:
        headers = {self.folder / name: self._header(name) for name in self.source.gguf_files}
        with explained(self.name):
            return read_model(headers, has_values=self._has_values)

    @property
    def _has_values(self) -> bool:
        return self.source.has_values(self.folder, self.source.gguf_files)

    def _header(self, name: str) -> Header:
        try:
            with explained(self.name), self.source.start_of(self.folder, name) as path:
                return read_header(path)
        except OSError as error:
            raise unreadable(self.folder, error) from error

    @cached_property
    def raw_config(self) -> dict[str, Any]:
        return self._contents.config

    @cached_property
    def config(self) -> Config:
        from transformers import AutoConfig

        fields = copy.deepcopy(self.raw_config)
        with explained(self.name):
            try:
                return AutoConfig.for_model(**fields)
            except Exception as error:
                raise LayoutError(f"transformers rejects the sizes in its header ({error})") from error

    @cached_property
    def weights(self) -> Weights:
        fields = {"folder": self.folder, "has_values": self._has_values, "method": "gguf", "is_renamed": True}
        return Weights.from_tensors(self.source.gguf_files, self._contents.tensors, **fields)

    @property
    def quantization_kinds(self) -> tuple[str, ...]:
        return ("gguf",)

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        with explained(self.name):
            return end_token_ids(self._contents.metadata, self.light_tokenizer)

    @cached_property
    def generation(self) -> GenerationDefaults:
        return generation_defaults({}, self._model.settings, self.name)

    def _plain_tokenizer(self) -> Any:
        require_transformers_5()
        with explained(self.name):
            return build_tokenizer(self._contents.metadata)

    def _library_tokenizer(self) -> Any:
        from transformers import PreTrainedTokenizerFast

        with explained(self.name):
            plain = build_tokenizer(self._contents.metadata)
        return PreTrainedTokenizerFast(
            tokenizer_object=plain.backend_tokenizer, chat_template=plain.chat_template, **plain.special_tokens_map
        )
