"""The default input_fn and output_fn, for a script's own hooks to call."""

from typing import Any

from sagemaker_inference.errors import UnsupportedFormatError  # type: ignore[import-not-found]

from rollserve.bodies.payloads import Payload
from rollserve.errors import UnsupportedMediaTypeError
from rollserve.handlers.sagemaker import codecs

from .content_types import CSV, JSON, PNG, X_AUDIO, X_IMAGE


def decode(content: str | bytes, content_type: str | None = JSON) -> Any:
    try:
        return codecs.decode(content, content_type)
    except UnsupportedMediaTypeError as error:
        raise UnsupportedFormatError(content_type) from error


def encode(content: Any, accept_type: str | None = JSON, *, content_type: str | None = None) -> str | bytes:
    """`content_type` is another name for `accept_type`."""
    accept_type = content_type or accept_type
    if Payload(b"", accept_type).media_type not in codecs.WRITABLE:
        raise UnsupportedFormatError(accept_type)
    return codecs.encode(content, accept_type, line_end="\r\n")


def decode_json(content: str | bytes) -> Any:
    return decode(content, JSON)


def decode_csv(string_like: str | bytes) -> Any:
    return decode(string_like, CSV)


def decode_image(bpayload: bytes) -> Any:
    return decode(bpayload, X_IMAGE)


def decode_audio(bpayload: bytes) -> Any:
    return decode(bpayload, X_AUDIO)


def encode_json(content: Any, accept_type: str | None = None) -> str | bytes:
    return encode(content, JSON)


def encode_csv(content: Any, accept_type: str | None = None) -> str | bytes:
    return encode(content, CSV)


def encode_image(image: Any, accept_type: str = PNG) -> str | bytes:
    return encode(image, accept_type)
