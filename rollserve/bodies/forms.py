"""Reads the fields of a form, multipart or not."""

import base64
import quopri
import re
from collections.abc import Callable
from urllib.parse import parse_qsl

from python_multipart import MultipartParser
from python_multipart.multipart import parse_options_header

from rollserve import limits
from rollserve.bodies.payloads import FORM, Payload
from rollserve.errors import InvalidRequestError

_TRANSFER_ENCODINGS: dict[bytes, Callable[[bytearray], bytes]] = {
    b"base64": base64.b64decode,
    b"quoted-printable": quopri.decodestring,
}


def read_fields(payload: Payload) -> list[tuple[str, bytes]]:
    """Returns no fields for a body that is not a form."""
    if payload.media_type == FORM and re.match(rb"[^\s=\[]+=", payload.body):
        _check_num_fields(payload.body.count(b"&") + 1)
        pairs = parse_qsl(payload.body.decode("latin-1"), keep_blank_values=True, encoding="latin-1")
        return [(key.encode("latin-1").decode(errors="replace"), value.encode("latin-1")) for key, value in pairs]
    if payload.media_type != "multipart/form-data":
        return []
    try:
        return _Parts().read(payload)
    except ValueError as error:
        raise InvalidRequestError(f"The multipart form cannot be read: {str(error)[:200]}. Send all of it.") from error


class _Parts:
    def __init__(self) -> None:
        self._fields: list[tuple[str, bytes]] = []
        self._headers: dict[bytes, bytes] = {}
        self._name, self._value, self._data = bytearray(), bytearray(), bytearray()
        self._is_closed = False

    def read(self, payload: Payload) -> list[tuple[str, bytes]]:
        if not (boundary := parse_options_header(payload.content_type)[1].get(b"boundary")):
            raise ValueError("its Content-Type names no boundary")
        parser = MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: self._name.extend(data[start:end]),
                "on_header_value": lambda data, start, end: self._value.extend(data[start:end]),
                "on_header_end": self._end_header,
                "on_part_data": lambda data, start, end: self._data.extend(data[start:end]),
                "on_part_end": self._end_part,
                "on_end": self._end,
            },
        )
        parser.write(payload.body)
        if not self._is_closed:
            raise ValueError("it has no closing boundary")
        return self._fields

    def _end_header(self) -> None:
        self._headers[bytes(self._name).lower()] = bytes(self._value)
        self._name, self._value = bytearray(), bytearray()

    def _end_part(self) -> None:
        if (name := parse_options_header(self._headers.get(b"content-disposition"))[1].get(b"name")) is None:
            raise ValueError(f"part {len(self._fields) + 1} has no name in its Content-Disposition")
        decode = _TRANSFER_ENCODINGS.get(self._headers.get(b"content-transfer-encoding", b"").lower(), bytes)
        self._fields.append((name.decode(), decode(self._data)))
        _check_num_fields(len(self._fields))
        self._headers, self._data = {}, bytearray()

    def _end(self) -> None:
        self._is_closed = True


def _check_num_fields(count: int) -> None:
    if count > limits.MAX_FORM_FIELDS:
        raise InvalidRequestError(f"The form has more fields than the limit of {limits.MAX_FORM_FIELDS}. Split it.")
