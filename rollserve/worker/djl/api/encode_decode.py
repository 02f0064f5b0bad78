"""Reads and writes bodies by their content type."""

import csv
import io
from typing import Any

from rollserve.bodies import payloads
from rollserve.bodies.payloads import CSV, FORM, JSON, TEXT, Payload
from rollserve.errors import InvalidRequestError
from rollserve.worker.djl.api.inputs import Input
from rollserve.worker.djl.api.outputs import Output

_NPZ = "tensor/npz"
_NDLIST = "tensor/ndlist"


def decode(inputs: Input, content_type: str | None, key: str | None = None, require_csv_headers: bool = True) -> Any:
    payload = Payload(bytes(inputs.get_as_bytes(key) or b""), content_type)
    media_type = payload.media_type
    if media_type == JSON:
        return payload.json() if content_type or payload.body else {"inputs": ""}
    if media_type == TEXT:
        return {"inputs": [payload.text()]}
    if media_type == CSV:
        return _read_csv(payload, has_header=require_csv_headers)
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


def decode_csv(inputs: Input, require_headers: bool = True) -> Any:
    """Without a header, the CSV is numbers, and becomes an array."""
    return _read_csv(Payload(inputs.get_as_string().encode()), has_header=require_headers)


def encode_csv(content: Any) -> str:
    return payloads.to_csv(list(content), "\r\n").decode()


def _read_csv(payload: Payload, *, has_header: bool) -> Any:
    if has_header:
        return {"inputs": payload.csv_inputs()}
    import numpy as np

    return np.squeeze(csv_numbers(payload.text()))  # As in DJL, a lone row or column has one dimension.


def csv_numbers(text: str) -> list[list[float]]:
    """numpy's readers would skip a row that starts with a spreadsheet's #N/A, and so shift every later prediction."""
    delimiter = next((mark for mark in ";,\t" if mark in text), ",")
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows: list[list[float]] = []
    for cells in reader:
        if not any(map(str.strip, cells)):
            continue
        where = f"Line {reader.line_num} of the CSV"
        try:
            rows.append(list(map(float, cells)))
        except ValueError as error:
            raise InvalidRequestError(
                f"{where}: {str(error)[:100]}. Send only numbers such as 1200.5, with no header, and nan for a gap."
            ) from error
        if len(cells) != len(rows[0]):
            raise InvalidRequestError(f"{where} has {len(cells)} fields, and the first row has {len(rows[0])}.")
    if not rows:
        raise InvalidRequestError("The CSV has no rows.")
    return rows
