"""A handler's response."""

import io
import json
import struct
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

from rollserve.bodies.payloads import JSON, to_json
from rollserve.worker.djl.api.pair_list import PairList


def _outputs_line(item: Any) -> bytes:
    return to_json({"outputs": item}, separators=(", ", ": ")) + b"\n"


class Output:
    def __init__(self, code: int = 200, message: str = "OK") -> None:
        self.code = code
        self.message = message
        self.properties: dict[str, Any] = {}
        self.content = PairList()
        self.stream_content: Iterable[Any] | None = None
        self.stream_output_formatter: Callable[[Any], Any] | None = None
        self.finalize_function: Callable[..., object] | None = None
        self.finalize_args: tuple[Any, ...] = ()

    def __repr__(self) -> str:
        return f"Output(code={self.code}, properties={self.properties}, content={self.content.values})"

    def __str__(self) -> str:
        content = {
            key: f"type: {type(value)}" for key, value in zip(self.content.keys, self.content.values, strict=True)
        }
        fields = {"code": self.code, "message": self.message, "properties": self.properties, "content": content}
        return json.dumps(fields, indent=2, default=str)

    def set_code(self, code: int) -> Self:
        self.code = code
        return self

    def set_message(self, message: str) -> Self:
        self.message = message
        return self

    def add_property(self, key: str, val: Any) -> Self:
        self.properties[key] = val
        return self

    def get_property(self, key: str) -> Any:
        """The exact spelling comes first, and then any other case."""
        others = (value for name, value in self.properties.items() if str(name).lower() == str(key).lower())
        return self.properties.get(key, next(others, None))

    def get_properties(self) -> dict[str, Any]:
        return self.properties

    def error(self, error: Any, code: int = 424, message: str = "invoke handler failure") -> Self:
        self.code, self.message = code, message
        text = str(error) if isinstance(error, BaseException) else error
        return self.add_property("Content-Type", JSON).add_as_json({"code": code, "message": message, "error": text})

    def add(self, value: Any, key: str | None = None, batch_index: int | None = None) -> Self:
        if not isinstance(value, str | bytes | bytearray):
            return self.add_as_json(value, key, batch_index)
        key = None if key is None else str(key)
        if batch_index is not None:
            key = f"batch_{batch_index}.{key or ''}"
        self.content.add(key, bytearray(value.encode() if isinstance(value, str) else value))
        return self

    def add_as_json(self, val: Any, key: str | None = None, batch_index: int | None = None) -> Self:
        return self.add(self._encode_json(val), key, batch_index)

    def add_as_numpy(self, np_list: Any, key: str | None = None, batch_index: int | None = None) -> Self:
        from rollserve.bodies.ndlist import to_nd_list

        return self.add(to_nd_list(np_list), key, batch_index)

    def add_as_npz(self, np_list: Any, key: str | None = None, batch_index: int | None = None) -> Self:
        import numpy as np

        np.savez(file := io.BytesIO(), *(np_list if isinstance(np_list, list | tuple) else [np_list]))
        return self.add(file.getvalue(), key, batch_index)

    def add_stream_content(
        self, stream_content: Iterable[Any], output_formatter: Callable[[Any], Any] | None = _outputs_line
    ) -> Self:
        """Each item becomes one chunk. With no formatter, items must be text or bytes."""
        self.stream_content, self.stream_output_formatter = stream_content, output_formatter
        return self

    def finalize(self, finalize_function: Callable[..., object], *args: Any) -> Self:
        self.finalize_function, self.finalize_args = finalize_function, args
        return self

    def execute_finalize(self) -> object:
        return self.finalize_function(*self.finalize_args) if self.finalize_function else None

    @property
    def finalizer(self) -> Callable[[], object] | None:
        return self.execute_finalize if self.finalize_function else None

    @finalizer.setter
    def finalizer(self, function: Callable[[], object] | None) -> None:
        self.finalize_function, self.finalize_args = function, ()

    @staticmethod
    def _encode_json(val: Any) -> bytearray:
        """Tests of handlers call this by DJL's name, to build a request's body."""
        return bytearray(to_json(val, indent=2))

    @staticmethod
    def binary_encode(data: Mapping[str, Any]) -> bytearray:
        """Encodes one request's step in a rolling batch."""
        encoded = bytearray(struct.pack(">h", len(data)))
        for text in (str(part).encode() for pair in data.items() for part in pair):
            encoded += struct.pack(">i", len(text)) + text
        return encoded


def binary_decode(encoded: bytes | bytearray) -> dict[str, str]:
    """Undoes Output.binary_encode(), or raises ValueError."""
    texts, at = [], 2
    try:
        for _ in range(2 * struct.unpack_from(">h", encoded)[0]):
            (size,) = struct.unpack_from(">I", encoded, at)
            texts.append(encoded[at + 4 : at + 4 + size].decode())
            at += 4 + size
    except struct.error:
        at = -1
    if at != len(encoded):
        raise ValueError("not made by Output.binary_encode()")
    return dict(zip(texts[::2], texts[1::2], strict=True))
