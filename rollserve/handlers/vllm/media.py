"""Hands a prompt's images or sounds to vLLM, which encodes them itself."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from rollserve.config.model import ModelSettings
from rollserve.handlers.backend import MediaItem, MediaPrompt
from rollserve.handlers.checkpoint.files import Checkpoint
from rollserve.handlers.checkpoint.processor import Processor


class VllmMedia(NamedTuple):
    token_ids: list[int]  # with one placeholder for each item, which vLLM expands
    num_expanded: int
    data: dict[str, list[Any]]


class VllmMediaReader:
    def __init__(self, model: Checkpoint, kind: str, settings: ModelSettings) -> None:
        self._processor, self._tokenizer = Processor(model, kind, settings), model.tokenizer
        self.kind, self.placeholder = kind, self._processor.placeholder
        self.engine_keywords = {
            "limit_mm_per_prompt": {"image": 0, "audio": 0, "video": 0, kind: settings.media_limit(kind)},
            "mm_processor_kwargs": settings.processor_options,
            "skip_tokenizer_init": False,  # vLLM's own processor needs the tokenizer.
            "language_model_only": False,
        }

    def read(self, files: list[bytes]) -> Iterator[MediaItem]:
        """Each is processed here too, so that the prompt's length is checked and reported."""
        self._processor.check(files)
        for item in map(self._processor.decode, files):
            content = item if self.kind == "image" else (item, self._processor.sampling_rate)
            yield MediaItem(self._processor.process(item).text, content)

    def encode(self, prompt: MediaPrompt, pause: Callable[[], None]) -> VllmMedia:
        token_ids = self._tokenizer.encode(prompt.text, add_special_tokens=False)
        return VllmMedia(token_ids, len(prompt.token_ids), {self.kind: [item.content for item in prompt.items]})
