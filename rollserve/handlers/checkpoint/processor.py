"""A checkpoint's processor, which prepares an image or a sound for its encoder and gives it its tokens."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import transformers
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

from rollserve.bodies import media
from rollserve.config.model import ModelSettings
from rollserve.errors import InvalidRequestError, StartupError
from rollserve.handlers.checkpoint.files import Checkpoint

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Processed(NamedTuple):
    text: str  # It takes the place of the item's placeholder in a prompt.
    inputs: Any  # the model's, for a prompt that has only this item


class Processor:
    """It takes one item at a time, so that a prompt which is too long is refused before all of its items are read."""

    def __init__(self, model: Checkpoint, kind: str, settings: ModelSettings) -> None:
        self.kind = kind
        self._options = settings.processor_options or {}
        self._library = processor_class(model.config).from_pretrained(
            model.folder, trust_remote_code=settings.trust_remote_code
        )
        self._tokenizer = self._library.tokenizer = _RecordingTokenizer(self._library.tokenizer)
        placeholder = getattr(self._library, f"{kind}_token")
        self.placeholder = str(getattr(placeholder, "content", placeholder))
        message = {"role": "user", "content": [{"type": kind, kind: ""}]}
        lone_prompt = str(model.tokenizer.apply_chat_template([message], tokenize=False))
        if lone_prompt.count(self.placeholder) != 1:
            raise StartupError(f"the chat template does not write one {self.placeholder}. Set option.chat_template.")
        self._before, self._after = lone_prompt.split(self.placeholder)

    @property
    def sampling_rate(self) -> int:
        return int(self._library.feature_extractor.sampling_rate)

    def check(self, files: list[bytes]) -> None:
        """Reads only their headers."""
        if self.kind == "image":
            media.check_images(list(map(media.open_image, files)))
        else:
            longest_s = getattr(self._library.feature_extractor, "chunk_length", None)
            media.check_sounds(files, self.sampling_rate, longest_s)

    def decode(self, file: bytes) -> Any:
        return media.image_on_white(file) if self.kind == "image" else media.sound(file, self.sampling_rate)

    def process(self, item: Any) -> Processed:
        given = {"images": [[item]]} if self.kind == "image" else {"audio": [item], "sampling_rate": self.sampling_rate}
        text = self._before + self.placeholder + self._after
        try:
            inputs = self._library(text=[text], **given, **self._options, add_special_tokens=False, return_tensors="pt")
        except ValueError as error:
            raise InvalidRequestError(
                f"The model's processor rejects the {self.kind}: {str(error)[:300].rstrip('.')}. Send another size."
            ) from error
        return Processed(self._tokenizer.last_text.removeprefix(self._before).removesuffix(self._after), inputs)


class _RecordingTokenizer:
    """A processor returns only ids. Its text is needed, since an item's first and last tokens may merge with others."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.last_text = ""

    def __call__(self, text: list[str], **options: Any) -> Any:
        (self.last_text,) = text
        return self._tokenizer(text, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)


def or_text_alone(kind: str, load: Callable[[], T]) -> T | None:
    try:
        return load()
    except Exception as error:  # A checkpoint may lack any of the files, and a processor may need another library.
        cause = " ".join(str(error).split())
        logger.warning("serving text alone, since the model's %s encoder cannot be used: %s", kind, cause)
        return None


def processor_class(config: Any) -> Any:
    """The model's own, but without its part for video, which needs torchvision.

    SmolVLM's cannot do without that part, and treats images as that of Idefics3 does.
    """
    processor = PROCESSOR_MAPPING[transformers.Idefics3Config if config.model_type == "smolvlm" else type(config)]
    is_older = transformers.__version__.startswith("4.")
    names = [name for name in (processor.attributes if is_older else processor.get_attributes()) if "video" not in name]
    changed = {"attributes": names} if is_older else {"get_attributes": classmethod(lambda _: names)}
    return type(processor.__name__, (processor,), changed)
