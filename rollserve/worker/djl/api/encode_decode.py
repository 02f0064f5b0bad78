"""Reads and writes bodies by their content type."""

from typing import Any

from rollserve.bodies import payloads
from rollserve.bodies.payloads import CSV, FORM, JSON, TEXT, Payload
from rollserve.worker.djl.api.inputs import Input
from rollserve.worker.djl.api.outputs import Output

_NPZ = "tensor/npz"
_NDLIST = "tensor/ndlist"


def decode(inputs: Input, content_type: str | None, key: str | None = None) -> Any:
    payload = Payload(bytes(inputs.get_as_bytes(key) or b""), content_type)
    media_type = payload.media_type
    if media_type == JSON:
        return payload.json() if content_type or payload.body else {"inputs": ""}
    if media_type == TEXT:
        return {"inputs": [payload.text()]}
    if media_type == CSV:
        return {"inputs": payload.csv_inputs()}
    if media_type.startswith("image/"):
        return {"inputs": inputs.get_as_image(key)}
    if media_type in (_NPZ, _NDLIST, "application/x-npy"):
        return {"inputs": inputs.get_as_numpy(key)}
    return {"inputs": payload.text() if media_type == FORM else inputs.get_as_bytes(key)}


def encode(outputs: Output, prediction: Any, content_type: str | None, key: str | None = None) -> None:
    """`content_type` is usually the request's Accept."""
    default = JSON if not content_type or "*/*" in content_type else _NDLIST
    media_type = payloads.preferred(content_type, (JSON, CSV, _NPZ, _NDLIST), default)
    if media_type == JSON:
        outputs.add_as_json(prediction, key)
    elif media_type == CSV:
        outputs.add(payloads.to_csv(prediction), key)
    elif media_type == _NPZ:
        outputs.add_as_npz(prediction, key)
    else:
        outputs.add_as_numpy(prediction, key)
    outputs.add_property("Content-Type", media_type)
