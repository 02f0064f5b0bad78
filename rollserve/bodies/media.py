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
_BYTES_PER_PIXEL = 4  # Pillow pads RGB
_BYTES_PER_SAMPLE = 4
_BLOCK_SAMPLES = 1 << 20


def prepare(items: list[Any], pipeline: Any) -> list[Any]:
    """Decodes a pipeline's inputs, since transformers would open a string as a URL or a path."""
    task = pipeline.task
    if task.endswith(("audio-classification", "speech-recognition")):
        files, rate = list(map(_bytes, items)), pipeline.feature_extractor.sampling_rate
        check_decoded_size(round(sum(map(_duration_s, files)) * rate) * _BYTES_PER_SAMPLE)
        return [_samples(file, rate) for file in files]
    processors = (getattr(pipeline, name, None) for name in ("image_processor", "video_processor", "processor"))
    if any(processor is not None for processor in processors) and not task.startswith("text"):
        pictures = [item if hasattr(item, "getpixel") else open_image(_bytes(item)) for item in items]
        check_decoded_size(sum(picture.width * picture.height for picture in pictures) * _BYTES_PER_PIXEL)
        if any(max(picture.size) > limits.MAX_IMAGE_ASPECT * min(picture.size) for picture in pictures):
            raise InvalidRequestError(
                f"An image's sides differ by more than the limit of {limits.MAX_IMAGE_ASPECT} times. Crop it."
            )
        return [item if item is picture else _pixels(picture) for item, picture in zip(items, pictures, strict=True)]
    if any(isinstance(item, bytes) for item in items):
        raise InvalidRequestError(f"This model does {task}, which takes text. Send JSON or plain text.")
    return items


def image(data: bytes) -> Any:
    """Decodes an image to upright RGB."""
    return _pixels(open_image(data))


def open_image(data: bytes, formats: tuple[str, ...] | None = _IMAGE_FORMATS) -> Any:
    """Reads only the header. `formats=None` allows any that Pillow knows."""
    from PIL import Image

    with _image_errors():
        picture = Image.open(io.BytesIO(data), formats=formats)
    if picture.width * picture.height > limits.MAX_IMAGE_PIXELS:
        raise _too_many_pixels()
    return picture


def _pixels(picture: Any) -> Any:
    from PIL import ImageOps

    with _image_errors():
        return ImageOps.exif_transpose(picture).convert("RGB")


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
    with _open_sound(data) as sound:
        return float(sound.frames / sound.samplerate)


def _samples(data: bytes, sampling_rate: int) -> Any:
    """Mixes to mono and resamples block by block, so that only the result is ever whole in memory."""
    import soxr

    with _open_sound(data) as sound:
        resampler = soxr.ResampleStream(sound.samplerate, sampling_rate, 1)
        size, blocks, is_last = _BLOCK_SAMPLES // sound.channels, [], False
        while not is_last:
            mono = sound.read(size, dtype="float32", always_2d=True).mean(axis=1)
            is_last = len(mono) < size
            blocks.append(mono if sound.samplerate == sampling_rate else resampler.resample_chunk(mono, last=is_last))
    return np.concatenate(blocks)


@contextmanager
def _open_sound(data: bytes) -> Iterator[Any]:
    import soundfile

    try:
        with soundfile.SoundFile(io.BytesIO(data)) as sound:
            if sound.frames > limits.MAX_AUDIO_SECONDS * sound.samplerate:
                raise InvalidRequestError(
                    f"The sound is longer than the limit of {limits.MAX_AUDIO_SECONDS} seconds, "
                    "or its header does not say how long it is. Split it, or save it again."
                )
            if sound.frames * sound.channels > limits.MAX_AUDIO_SAMPLES:
                raise InvalidRequestError(
                    f"The sound has more samples than the limit of {limits.MAX_AUDIO_SAMPLES}. Send mono at 16 kHz."
                )
            yield sound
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
