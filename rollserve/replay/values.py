"""Turns a body into a value that can be compared. A stream becomes what its events add up to."""

import csv
import functools
import io
import json
from typing import Any

from rollserve.bodies import arrays
from rollserve.bodies.payloads import CSV, Payload
from rollserve.errors import RequestError

# Each event of a stream has a further piece of these fields.
_PIECES = frozenset(
    ("text", "content", "reasoning", "reasoning_content", "thinking", "arguments", "partial_json", "delta")
)
_EVENT_FIELDS = frozenset(("token", "outputs", "choices"))


def value_of(payload: Payload) -> Any:
    """A body in no known format is its bytes."""
    try:
        if payload.media_type == "application/x-npy":
            return arrays.as_lists(arrays.first_array(payload.body))
        text = payload.text(strict=True)
        if payload.media_type == CSV:
            return [list(map(_cell, row)) for row in csv.reader(io.StringIO(text, newline="")) if row]
        return _from_text(text, is_lines=payload.media_type == "application/jsonlines")
    except (RequestError, csv.Error, RecursionError):
        return payload.body


def _cell(text: str) -> float | str:
    try:
        return int(text) if text.strip().lstrip("-").isdecimal() else float(text)
    except ValueError:
        return text


def _from_text(text: str, *, is_lines: bool) -> Any:
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    try:
        if lines and lines[0].startswith(("data:", "event:")):
            data = (line.removeprefix("data:").strip() for line in lines if line.startswith("data:"))
            return functools.reduce(_add, (json.loads(each) for each in data if each != "[DONE]"), None)
        values = _json_values(text, lines)
    except ValueError:
        return text
    is_stream = all(isinstance(value, dict) for value in values) and _EVENT_FIELDS & values[0].keys()
    if is_stream and (is_lines or len(values) > 1):
        return functools.reduce(_add, values, None)
    return values[0] if len(values) == 1 else values


def _json_values(text: str, lines: list[str]) -> list[Any]:
    try:
        return [json.loads(text)]
    except ValueError:
        if not lines:
            raise
        return list(map(json.loads, lines))


def _add(total: Any, event: Any, name: str = "") -> Any:
    """Pieces of text are joined, items with the same index are merged, and any other field keeps its last value."""
    match total, event:
        case _, None:
            return total
        case _, {"text": str(text)} if name == "token":  # The rest of a token depends on where the stream was cut.
            return {"text": (total or {}).get("text", "") + text}
        case dict() | None, dict():
            earlier = total or {}
            return earlier | {key: _add(earlier.get(key), value, key) for key, value in event.items()}
        case str(), str() if name in _PIECES:
            return total + event
        case list(), list() if name == "outputs":
            return [_add(*pair, "text") for pair in zip(total, event, strict=False)]
        case list() | None, list() if all(map(_has_index, [*(total or ()), *event])):
            items = {item["index"]: item for item in total or ()}
            items |= {item["index"]: _add(items.get(item["index"]), item) for item in event}
            return [items[index] for index in sorted(items)]
        case list(), list() if name != "output":  # Log-probabilities come in pieces, but a Responses output is whole.
            return total + event
    return event


def _has_index(item: Any) -> bool:
    return isinstance(item, dict) and isinstance(item.get("index"), int)
