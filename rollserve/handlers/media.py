"""Images, sound and arrays from a request's own bytes. Nothing is ever fetched, opened or unpickled for a client."""

import base64
import io
from typing import Any

import numpy as np

from rollserve.errors import InvalidRequestError


def prepare(item: Any, pipeline: Any) -> Any:
    """One input as a pipeline takes it. Given a string, transformers would read it as a URL or a file's path."""
    task = pipeline.task
    if task.endswith(("audio-classification", "speech-recognition")):
        return audio(_bytes(item), pipeline.feature_extractor.sampling_rate)
    sees = any(
        getattr(pipeline, name, None) is not None for name in ("image_processor", "video_processor", "processor")
    )
    if sees and not task.startswith("text"):
        return item if hasattr(item, "getpixel") else image(_bytes(item))
    if isinstance(item, bytes):
        raise InvalidRequestError(f"This model does {task}, which takes text. Send JSON or plain text.")
    return item


def image(data: bytes) -> Any:
    from PIL import Image, ImageOps

    try:
        picture = Image.open(io.BytesIO(data), formats=("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF"))
        return ImageOps.exif_transpose(picture).convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InvalidRequestError(
            "The image cannot be read. Send a whole JPEG, PNG, WebP, BMP, GIF or TIFF."
        ) from error


def audio(data: bytes, sampling_rate: int) -> Any:
    """Mono samples at the given rate."""
    import soundfile
    import soxr

    try:
        samples, rate = soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)
    except soundfile.SoundFileError as error:
        raise InvalidRequestError("The sound cannot be read. Send a whole WAV, FLAC, MP3 or Ogg file.") from error
    mono = samples.mean(axis=1)
    return mono if rate == sampling_rate else soxr.resample(mono, rate, sampling_rate)


def arrays(data: bytes) -> list[Any]:
    """Of a .npy or .npz file."""
    try:
        loaded = np.load(io.BytesIO(data), allow_pickle=False)
        return [loaded] if isinstance(loaded, np.ndarray) else [loaded[name] for name in loaded.files]
    except Exception as error:
        raise InvalidRequestError(
            "The body is not a whole .npy or .npz file of numbers or strings. Object arrays are never unpickled."
        ) from error


def _bytes(item: Any) -> bytes:
    if isinstance(item, bytes | bytearray):
        return bytes(item)
    try:
        return base64.b64decode("".join(item.rpartition(";base64,")[2].split()), validate=True)
    except (ValueError, AttributeError) as error:
        raise InvalidRequestError(
            "Send the file itself as the body, or as base64 in inputs. URLs and paths are not opened."
        ) from error
