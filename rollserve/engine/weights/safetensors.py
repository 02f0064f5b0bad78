"""Reads the tensors of a safetensors file as numpy arrays."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors import safe_open

from rollserve.engine.weights.tensor import Array, LayoutError, Plain

Headers = Mapping[str, tuple[str, tuple[int, ...]]]  # each tensor's dtype and shape

# numpy lacks the narrow floats, and so does safetensors' reader for it. Here they come as their bits.
_DTYPES = {
    "F64": "f8",
    "F32": "f4",
    "F16": "f2",
    "BF16": "u2",
    "F8_E4M3": "u1",
    "F8_E8M0": "u1",
    "I64": "i8",
    "I32": "i4",
    "I16": "i2",
    "I8": "i1",
    "U8": "u1",
    "BOOL": "?",
}
_LENGTH_BYTES = 8


def read_headers(path: Path) -> Headers:
    with safe_open(path, "np") as file:  # This also checks the file's size against its header.
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        return {name: (part.get_dtype(), tuple(part.get_shape())) for name, part in slices.items()}


def tensors_in(path: Path, headers: Headers) -> dict[str, Plain]:
    """The file need not exist until a tensor is read."""
    offsets = functools.cache(functools.partial(_read_offsets, path))

    def read(name: str) -> Array:
        dtype, shape = headers[name]
        if dtype not in _DTYPES:
            raise LayoutError(f"{name} is of type {dtype}, which cannot be read")
        # A private mapping is writable, which torch requires of an array that it shares.
        return np.asarray(np.memmap(str(path), _DTYPES[dtype], "c", offsets()[name], shape))

    return {name: Plain(name, *header, functools.partial(read, name)) for name, header in headers.items()}


def _read_offsets(path: Path) -> dict[str, int]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        entries = json.loads(file.read(length))
    entries.pop("__metadata__", None)
    return {name: _LENGTH_BYTES + length + entry["data_offsets"][0] for name, entry in entries.items()}
