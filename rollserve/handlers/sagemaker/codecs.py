"""The toolkit's content types: what its default input_fn reads and its default output_fn writes."""

import io
import sys
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from rollserve.bodies import payloads
from rollserve.bodies.payloads import CSV, JSON, TEXT, Payload
from rollserve.errors import InvalidRequestError

NPY = "application/x-npy"
IMAGE_FORMATS = {f"image/{name}": name for name in ("png", "jpeg", "tiff", "bmp", "gif", "webp")}
WRITABLE = (JSON, CSV, NPY, *IMAGE_FORMATS)

_TOOLKIT = "sagemaker_huggingface_inference_toolkit"


def decode(content: str | bytes, content_type: str | None = JSON) -> Any:
    if isinstance(content, str):
        content, content_type = content.encode(), Payload(b"", content_type).media_type
    payload = Payload(bytes(content), content_type)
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


def encode(content: Any, content_type: str | None = JSON) -> str | bytes:
    media_type, output = Payload(b"", content_type).media_type, io.BytesIO()
    if media_type == JSON:
        return payloads.to_json(content).decode()
    if media_type == CSV:
        rows = content.tolist() if hasattr(content, "tolist") else content
        return payloads.to_csv(rows if isinstance(rows, list) else [rows]).decode()
    if media_type == NPY:
        import numpy as np

        np.save(output, np.asarray(content), allow_pickle=False)
    elif media_type in IMAGE_FORMATS:
        content.save(output, IMAGE_FORMATS[media_type])
    else:
        offers = ", ".join(WRITABLE)
        raise InvalidRequestError(f"Accept {media_type[:100]!r} is not supported. Ask for one of: {offers}.")
    return output.getvalue()


def offer_as_toolkit() -> None:
    """Scripts import these two modules from the toolkit, which their old container had and ours does not."""
    if _TOOLKIT in sys.modules or find_spec(_TOOLKIT):
        return
    package = sys.modules[_TOOLKIT] = ModuleType(_TOOLKIT)
    types = {"JSON": JSON, "CSV": CSV, "NPY": NPY, "OCTET_STREAM": "application/octet-stream", "ANY": "*/*"}
    contents: dict[str, dict[str, object]] = {
        "decoder_encoder": {"decode": decode, "encode": encode, "decode_json": decode, "encode_json": encode},
        "content_types": {**types, "UTF8_TYPES": [JSON, CSV]},
    }
    for name, members in contents.items():
        module = sys.modules[f"{_TOOLKIT}.{name}"] = ModuleType(f"{_TOOLKIT}.{name}")
        vars(module).update(members)
        setattr(package, name, module)
