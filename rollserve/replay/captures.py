"""Reads SageMaker Data Capture's JSON Lines, or plain request bodies, one line at a time."""

import base64
import codecs
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec

from rollserve.bodies.payloads import JSON, Payload
from rollserve.errors import StartupError
from rollserve.sources import s3


@dataclass(frozen=True)
class Exchange:
    name: str  # its eventId, or else its file and line
    request: Payload
    reply: Payload | None = None
    custom_attributes: str = ""


@dataclass(frozen=True)
class Damaged:
    place: str
    problem: str


class _Body(msgspec.Struct, rename="camel"):
    data: Any
    encoding: Literal["BASE64", "CSV", "JSON"]
    observed_content_type: str | None = None

    def payload(self) -> Payload:
        if not isinstance(self.data, str):
            body = msgspec.json.encode(self.data)
        else:
            body = base64.b64decode(self.data, validate=True) if self.encoding == "BASE64" else self.data.encode()
        return Payload(body, self.observed_content_type or {"JSON": JSON, "CSV": "text/csv"}.get(self.encoding))


class _Bodies(msgspec.Struct, rename="camel"):
    endpoint_input: _Body
    endpoint_output: _Body | None = None


class _Metadata(msgspec.Struct, rename="camel"):
    event_id: str = ""
    custom_attributes: list[str] | str | None = None


class _Event(msgspec.Struct, rename="camel"):
    capture_data: _Bodies
    event_metadata: _Metadata = msgspec.field(default_factory=_Metadata)


def read_captures(locations: list[str], *, needs_replies: bool) -> Iterator[Exchange | Damaged]:
    """Every location is listed before the first line is read, so that a wrong one stops the replay at once."""
    files = [file for location in locations for file in _files(location)]
    for name, lines in files:
        for number, line in enumerate(lines, 1):
            if text := line.removeprefix(codecs.BOM_UTF8).strip():
                yield _read_line(text, f"{name}:{number}", needs_replies)


def _files(location: str) -> list[tuple[str, Iterable[bytes]]]:
    if location.startswith("s3://"):
        bucket = s3.Location(location)
        if location.endswith((".jsonl", ".json")):
            return [(location, bucket.read_lines(bucket.as_object()))]
        return [(f"{location.rstrip('/')}/{item.name}", bucket.read_lines(item)) for item in bucket.as_prefix()]
    if (path := Path(location)).is_dir():
        files = sorted(each for each in path.rglob("*") if each.is_file() and not each.name.startswith("."))
        return [(str(file), _lines(file)) for file in files]
    if not path.exists():
        raise StartupError(f"There is no file or folder {location}. Name a capture, a folder of them, or an s3:// URL.")
    return [(location, _lines(path))]


def _lines(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            yield from file
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from error


def _read_line(line: bytes, place: str, needs_reply: bool) -> Exchange | Damaged:
    try:
        record = msgspec.json.decode(line)
    except (ValueError, RecursionError) as error:
        return Damaged(place, f"it is not one JSON value in UTF-8 ({error})")
    if isinstance(record, dict) and "captureData" in record:
        try:
            exchange = _exchange(msgspec.convert(record, _Event), place)
        except ValueError as error:
            return Damaged(place, f"it is not as Data Capture writes it ({error})")
    else:
        exchange = Exchange(place, Payload(line, JSON))
    if needs_reply and exchange.reply is None:
        return Damaged(place, "it has no captured reply, so it needs --against")
    return exchange


def _exchange(event: _Event, place: str) -> Exchange:
    bodies, attributes = event.capture_data, event.event_metadata.custom_attributes or ""
    return Exchange(
        event.event_metadata.event_id or place,
        bodies.endpoint_input.payload(),
        bodies.endpoint_output.payload() if bodies.endpoint_output else None,
        attributes if isinstance(attributes, str) else ",".join(attributes),
    )
