"""A request, as a handler sees it."""

import csv
import io
import json
import re
from typing import Any

from rollserve.bodies.payloads import Payload, check_json_size
from rollserve.charsets import to_text
from rollserve.errors import RequestError
from rollserve.worker.djl.api.pair_list import PairList

_BATCH_KEY = re.compile(r"batch_(\d{3,})[._](.*)", re.DOTALL)


def batch_prefix(index: int) -> str:
    return f"batch_{index:03d}."


class Input:
    def __init__(self) -> None:
        self.function_name: str | None = None
        self.properties: dict[str, Any] = {}
        self.content = PairList()

    def __repr__(self) -> str:
        return f"Input(properties={list(self.properties)}, content={self.content.keys})"

    def __str__(self) -> str:
        items = (f"{key}: {self._shown(key)}" for key in self.content.keys)
        return "\n".join([f"properties: {self.properties}", *items])

    def get_function_name(self) -> str | None:
        return self.function_name

    def get_properties(self) -> dict[str, Any]:
        return self.properties

    def get_property(self, key: str) -> Any:
        return next((value for name, value in self.properties.items() if name.lower() == key.lower()), None)

    def get_content(self) -> PairList:
        return self.content

    def contains_key(self, key: str) -> bool:
        return self.content.get(key) is not None

    def is_empty(self) -> bool:
        return self.content.is_empty()

    def is_batch(self) -> bool:
        return self.get_property("batch_size") is not None

    def get_batch_size(self) -> int:
        return int(self.get_property("batch_size") or 1)

    def get_batches(self) -> list["Input"]:
        if not self.is_batch():
            return [self]
        parts = {index: Input() for index in range(self.get_batch_size())}
        for key, value in self.properties.items():
            if (match := _BATCH_KEY.fullmatch(key)) and (part := parts.get(int(match[1]))):
                part.properties[match[2]] = value
        for key, value in zip(self.content.keys, self.content.values, strict=True):
            if (match := _BATCH_KEY.fullmatch(str(key))) and (part := parts.get(int(match[1]))):
                part.content.add(match[2], value)
        return list(parts.values())

    def get_as_bytes(self, key: str | None = None) -> Any:
        """The key defaults to `data`, and then to the first item."""
        if self.is_empty():
            return None
        value = self.content.get(key or "data")
        if value is None and key:
            raise KeyError(f"the request has no item {key!r}; it has {self.content.keys}")
        return self.content.value_at(0) if value is None else value

    def get_as_string(self, key: str | None = None) -> str:
        return self._text(self.get_as_bytes(key), strict=False)

    def get_as_json(self, key: str | None = None) -> Any:
        data = self.get_as_bytes(key)
        text = data if isinstance(data, str) else self._text(data, strict=True)
        check_json_size(text, "The body")
        return json.loads(text)

    def get_as_csv(self, key: str | None = None) -> list[dict[str, str]]:
        return list(csv.DictReader(io.StringIO(self.get_as_string(key), newline="")))

    def get_as_image(self, key: str | None = None) -> Any:
        from rollserve.bodies.media import open_image

        return open_image(self.get_as_bytes(key), formats=None)

    def get_as_numpy(self, key: str | None = None) -> list[Any]:
        from rollserve.bodies.ndlist import from_nd_list

        return from_nd_list(self.get_as_bytes(key))

    get_as_npz = get_as_numpy

    def get_data(self, key: str | None = None) -> Any:
        content_type = (self.get_property("Content-Type") or "").lower()
        if content_type.startswith(("tensor/ndlist", "tensor/npz")):
            return self.get_as_numpy(key)
        if content_type.startswith("application/json") and Payload(b"", content_type).media_type == "application/json":
            return self.get_as_json(key)
        if content_type.startswith("text/"):
            return self.get_as_string(key)
        return self.get_as_image(key) if content_type.startswith("image/") else self.get_as_bytes(key)

    def _shown(self, key: str | None) -> Any:
        """Logging a request must not fail, even if its body is malformed."""
        try:
            return self.get_data(key)
        except (ValueError, LookupError, RequestError):
            return self.get_as_bytes(key)

    def _text(self, data: bytes, *, strict: bool) -> str:
        """Handlers catch UnicodeDecodeError, so it is not turned into an error of ours."""
        charset = Payload(b"", self.get_property("Content-Type")).charset
        return to_text(bytes(data), charset, strict=strict or bool(charset))
