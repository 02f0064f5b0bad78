"""Images and sound from a request's own bytes. No URL or path is ever opened for a client.

Both can compress a thousandfold, so their headers are checked against the limits before decoding.
"""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from rollserve import limits
from rollserve.bodies.arrays import check_decoded_size
from rollserve.errors import InvalidRequestError

_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF")
_TAKE_AN_IMAGE_WITH_FIELDS = (
    "visual-question-answering",
    "vqa",
    "document-question-answering",
    "zero-shot-object-detection",
)
_IMAGE_FIELDS = ("image", "question", "candidate_labels", "word_boxes")
_BYTES_PER_PIXEL = 4  # Pillow pads RGB
_BYTES_PER_SAMPLE = 4
_BLOCK_SAMPLES = 1 << 20


def prepare(items: list[Any], pipeline: Any) -> list[Any]:
    """Decodes a pipeline's inputs, since transformers would open a string as a URL or a path."""
    task = pipeline.task
    if task.endswith(("audio-classification", "speech-recognition")):
        return _sounds(items, pipeline.feature_extractor.sampling_rate)
    if task in _TAKE_AN_IMAGE_WITH_FIELDS and all(isinstance(item, dict) for item in items):
        return _images_with_fields(items)
    processors = (getattr(pipeline, name, None) for name in ("image_processor", "video_processor", "processor"))
    has_processor = any(processor is not None for processor in processors) and not task.startswith("text")
    if has_processor or task in _TAKE_AN_IMAGE_WITH_FIELDS:
        return _images(items)
    if any(isinstance(item, bytes) for item in items):
        raise InvalidRequestError(f"This model does {task}, which takes text. Send JSON or plain text.")
    return items


def _images(items: list[Any]) -> list[Any]:
    """An input_fn may have decoded an image already."""
    if all(isinstance(item, np.ndarray) for item in items):
        return items
    pictures = [item if hasattr(item, "getpixel") else open_image(_bytes(item)) for item in items]
    check_images(pictures)
    return [item if item is picture else _pixels(picture) for item, picture in zip(items, pictures, strict=True)]


def _images_with_fields(items: list[dict[str, Any]]) -> list[dict[str, Any]]:
    if any(item.keys() - _IMAGE_FIELDS for item in items):
        raise InvalidRequestError(f"An input may have only these fields: {', '.join(_IMAGE_FIELDS)}.")
    pictures = iter(_images([item["image"] for item in items if item.get("image") is not None]))
    return [item if item.get("image") is None else item | {"image": next(pictures)} for item in items]


def _sounds(items: list[Any], sampling_rate: int) -> list[Any]:
    """An input_fn may have decoded a sound already, to its samples or to a dict that has them."""
    values = (item.get("raw", item.get("array")) if isinstance(item, dict) else item for item in items)
    if all(isinstance(value, np.ndarray) for value in values):
        return items
    files = list(map(_bytes, items))
    check_sounds(files, sampling_rate)
    return [sound(file, sampling_rate) for file in files]


def check_images(pictures: list[Any]) -> None:
    """They need not have been decoded."""
    check_decoded_size(sum(picture.width * picture.height for picture in pictures) * _BYTES_PER_PIXEL)
    if any(max(picture.size) > limits.MAX_IMAGE_ASPECT * min(picture.size) for picture in pictures):
        raise InvalidRequestError(
            f"An image's sides differ by more than the limit of {limits.MAX_IMAGE_ASPECT} times. Crop it."
        )


def check_sounds(files: list[bytes], sampling_rate: int, longest_s: float | None = None) -> None:
    durations = list(map(_duration_s, files))
    check_decoded_size(round(sum(durations) * sampling_rate) * _BYTES_PER_SAMPLE)
    if longest_s and max(durations) > longest_s:
        raise InvalidRequestError(f"A sound is longer than the {longest_s} seconds that this model hears. Split it.")


def image(data: bytes) -> Any:
    """Decodes an image to upright RGB."""
    return _pixels(open_image(data))


def image_on_white(data: bytes) -> Any:
    """Decodes an image as a viewer shows it. A diagram's transparent background is often stored as black."""
    from PIL import Image

    picture = open_image(data)
    if not picture.has_transparency_data:
        return _pixels(picture)
    picture = _pixels(picture, "RGBA")
    white = Image.new("RGB", picture.size, "white")
    white.paste(picture, mask=picture)
    return white


def open_image(data: bytes, formats: tuple[str, ...] | None = _IMAGE_FORMATS) -> Any:
    """Reads only the header. `formats=None` allows any that Pillow knows."""
    from PIL import Image

    with _image_errors():
        picture = Image.open(io.BytesIO(data), formats=formats)
    if picture.width * picture.height > limits.MAX_IMAGE_PIXELS:
        raise _too_many_pixels()
    return picture


def _pixels(picture: Any, mode: str = "RGB") -> Any:
    from PIL import Image, ImageOps

    with _image_errors():
        picture = ImageOps.exif_transpose(picture)
        if picture.mode.startswith("I;16"):  # Pillow would clip these values to 8 bits, and leave the image white.
            picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        return picture.convert(mode)


@contextmanager
def _image_errors() -> Iterator[None]:
    from PIL import Image

    try:
        yield
    except Image.DecompressionBombError as error:
        raise _too_many_pixels() from error
    except (OSError, ValueError, SyntaxError) as error:
        raise InvalidRequestError(
            "The image cannot be read. Send a whole JPEG, PNG, WebP, BMP, GIF or TIFF."
        ) from error


def _too_many_pixels() -> InvalidRequestError:
    return InvalidRequestError(f"The image has more pixels than the limit of {limits.MAX_IMAGE_PIXELS}. Scale it down.")


def _duration_s(data: bytes) -> float:
    with _open_sound(data) as file:
        return float(file.frames / file.samplerate)


def sound(data: bytes, sampling_rate: int) -> Any:
    """Mixes to mono and resamples block by block, so that only the result is ever whole in memory."""
    import soxr

    with _open_sound(data) as file:
        resampler = soxr.ResampleStream(file.samplerate, sampling_rate, 1)
        size, blocks, is_last = _BLOCK_SAMPLES // file.channels, [], False
        while not is_last:
            mono = file.read(size, dtype="float32", always_2d=True).mean(axis=1)
            is_last = len(mono) < size
            blocks.append(mono if file.samplerate == sampling_rate else resampler.resample_chunk(mono, last=is_last))
    return np.concatenate(blocks)


@contextmanager
def _open_sound(data: bytes) -> Iterator[Any]:
    import soundfile

    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            if not file.frames:
                raise InvalidRequestError("The sound has no samples. Send a longer one.")
            if file.frames > limits.MAX_AUDIO_SECONDS * file.samplerate:
                raise InvalidRequestError(
                    f"The sound is longer than the limit of {limits.MAX_AUDIO_SECONDS} seconds, "
                    "or its header does not say how long it is. Split it, or save it again."
                )
            if file.frames * file.channels > limits.MAX_AUDIO_SAMPLES:
                raise InvalidRequestError(
                    f"The sound has more samples than the limit of {limits.MAX_AUDIO_SAMPLES}. Send mono at 16 kHz."
                )
            yield file
    except soundfile.SoundFileError as error:
        raise InvalidRequestError("The sound cannot be read. Send a whole WAV, FLAC, MP3 or Ogg file.") from error


def _bytes(item: Any) -> bytes:
    if isinstance(item, bytes | bytearray):
        return bytes(item)
    try:
        return base64.b64decode("".join(item.rpartition(";base64,")[2].split()), validate=True)
    except (ValueError, AttributeError) as error:
        raise InvalidRequestError(
            "Send the file itself as the body, or as base64 in inputs. URLs and paths are not opened."
        ) from error
