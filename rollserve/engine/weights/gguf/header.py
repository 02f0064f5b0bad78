"""Reads a GGUF file's header with the gguf package, in time and memory that the header's real size bounds."""

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType

from rollserve import limits
from rollserve.engine.weights.tensor import LayoutError

_LENGTH = struct.Struct("<Q")
_MAX_RANK = 4


class Entry(NamedTuple):
    """Where a tensor lies."""

    type: GGMLQuantizationType
    shape: tuple[int, ...]  # outermost first
    offset: int
    num_bytes: int


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    entries: dict[str, Entry]


def read_header(path: Path) -> Header:
    try:
        reader = _Reader(path)
        return Header({key: _value(field) for key, field in reader.fields.items()}, reader.entries)
    except (ValueError, LookupError) as error:
        raise LayoutError(f"{path.name} is not a valid GGUF file ({error})") from error


def _value(field: Any) -> Any:
    return field.parts[-1].tolist() if field.types[0] == GGUFValueType.ARRAY else field.contents()


class _Reader(GGUFReader):
    """GGUFReader believes every count, and makes arrays for each of a vocabulary's tokens, which takes many seconds."""

    def _require(self, offset: int, num_bytes: int) -> None:
        if offset + num_bytes > min(len(self.data), limits.MAX_GGUF_HEADER_BYTES):
            most = "the file" if len(self.data) < limits.MAX_GGUF_HEADER_BYTES else "any real header"
            raise ValueError(f"its header claims {offset + num_bytes} bytes, which is more than {most} has")

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        self._require(offset, int(count) * np.dtype(dtype).itemsize)
        if self.byte_order != "I":
            raise ValueError("it is big-endian")
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _build_fields(self, offs: int, count: int) -> int:
        return super()._build_fields(offs, _bounded(count, "keys"))

    def _build_tensor_info(self, offs: int, count: int) -> Any:
        return super()._build_tensor_info(offs, _bounded(count, "tensors"))

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, start = GGUFValueType(self._get(orig_offs, np.uint32)[0]), orig_offs + 12
        count = _bounded(self._get(orig_offs + 4, np.uint64)[0], "items", limits.MAX_GGUF_ITEMS)
        if kind == GGUFValueType.STRING:
            items, end = self._strings(start, count)
        else:
            items = self._get(start, self.gguf_scalar_to_np[kind], count)
            end = start + items.nbytes
        return end - orig_offs, [items], [0], [GGUFValueType.ARRAY, kind]

    def _strings(self, offset: int, count: int) -> tuple[Any, int]:
        data, items = self.data.data[: limits.MAX_GGUF_HEADER_BYTES], np.empty(count, object)
        for index in range(count):
            start = offset + _LENGTH.size
            offset = start + (_LENGTH.unpack_from(data, offset)[0] if start <= len(data) else 0)
            if offset > len(data):
                self._require(offset, 0)
            items[index] = str(data[start:offset], "utf-8", "replace")
        return items, offset

    def _build_tensors(self, start_offs: int, fields: list[Any]) -> None:
        self.entries: dict[str, Entry] = {}
        for field in fields:
            *_, sizes, raw_type, offset = field.parts
            if field.name in self.entries or not 0 < len(sizes) <= _MAX_RANK or not sizes.all():
                raise ValueError(f"{field.name} is listed twice, or has no proper shape")
            if raw_type[0] not in GGML_QUANT_SIZES:
                raise ValueError(f"{field.name} is of type {raw_type[0]}, which the gguf package does not know")
            kind, shape = GGMLQuantizationType(raw_type[0]), tuple(sizes[::-1].tolist())
            block, block_bytes = GGML_QUANT_SIZES[kind]
            entry = Entry(kind, shape, int(start_offs) + int(offset[0]), math.prod(shape) // block * block_bytes)
            if shape[-1] % block or entry.offset + entry.num_bytes > len(self.data):
                raise ValueError(f"{field.name} ends after the file does, or in the middle of a block")
            self.entries[field.name] = entry


def _bounded(count: int, what: str, most: int = limits.MAX_GGUF_ENTRIES) -> int:
    if count > most:
        raise ValueError(f"its header claims {count} {what}, and the limit is {most}")
    return int(count)
