"""The toolkit's content types: what its default input_fn reads and its default output_fn writes."""

import io
from typing import Any

from rollserve.bodies import payloads
from rollserve.bodies.payloads import CSV, JSON, TEXT, Payload
from rollserve.errors import InvalidRequestError
from rollserve.handlers.backend import as_bytes

NPY = "application/x-npy"
IMAGE_FORMATS = {f"image/{name}": name for name in ("png", "jpeg", "tiff", "bmp", "gif", "webp")}
IMAGE_FORMATS["image/x-image"] = "png"
WRITABLE = (JSON, CSV, NPY, *IMAGE_FORMATS)


def payload_of(content: str | bytes, content_type: str | None = None) -> Payload:
    """Text has been decoded already, so its type's charset no longer applies."""
    if isinstance(content, str):
        return Payload(content.encode(), Payload(b"", content_type).media_type)
    return Payload(bytes(content), content_type)


def decode(content: str | bytes, content_type: str | None) -> Any:
    payload = payload_of(content, content_type)
    media_type = payload.media_type
    if media_type == JSON:
        return payload.json()
    if media_type in (CSV, TEXT):
        return {"inputs": payload.csv_inputs() if media_type == CSV else payload.text()}
    if media_type.startswith("audio/"):
        return {"inputs": payload.body}

    from rollserve.bodies import arrays, media  # late, since both import numpy

    if media_type.startswith("image/"):
        return {"inputs": media.image(payload.body)}
    if media_type == NPY:
        return arrays.first_array(payload.body)
    raise payload.unsupported(NPY, "image/*", "audio/*")


def encode(content: Any, accept: str | None, *, line_end: str) -> str | bytes:
    media_type = Payload(b"", accept).media_type
    if media_type == JSON:
        return payloads.to_json(content).decode()
    if media_type == CSV:
        rows = content.tolist() if hasattr(content, "tolist") else content
        return payloads.to_csv(rows if isinstance(rows, list) else [rows], line_end).decode()
    if media_type == NPY:
        from rollserve.bodies.arrays import to_npy

        return to_npy(content)
    if media_type in IMAGE_FORMATS:
        content.save(output := io.BytesIO(), IMAGE_FORMATS[media_type])
        return output.getvalue()
    raise InvalidRequestError(f"Accept {media_type[:100]!r} is not supported. Ask for one of: {', '.join(WRITABLE)}.")


def as_line(result: Any) -> bytes:
    """A line of JSON Lines. JSON that was written with indentation means the same without its line breaks."""
    return as_bytes(result).replace(b"\n", b"") + b"\n"
