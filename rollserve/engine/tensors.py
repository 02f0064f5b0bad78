"""Reads a safetensors checkpoint's tensors as numpy arrays."""

import functools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollserve.engine.weights import TensorHeader

# numpy has no bfloat16, and so neither has safetensors' reader for it. Here such a tensor comes as its bits.
_DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16}
_LENGTH_BYTES = 8


class Tensors(Mapping[str, NDArray[Any]]):
    """Each tensor is mapped anew when it is asked for, so its pages do not pile up beside the packed weights."""

    def __init__(self, folder: Path, headers: Mapping[str, TensorHeader]) -> None:
        """`headers` come from read_weights(), which has checked the files."""
        self._folder, self._headers = folder, headers
        self._offsets = functools.cache(_read_offsets)

    def __getitem__(self, name: str) -> NDArray[Any]:
        header = self._headers[name]
        path = self._folder / header.file
        return np.asarray(np.memmap(path, _DTYPES[header.dtype], "r", self._offsets(path)[name], header.shape))

    def __iter__(self) -> Iterator[str]:
        return iter(self._headers)

    def __len__(self) -> int:
        return len(self._headers)


def _read_offsets(path: Path) -> dict[str, int]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        entries = json.loads(file.read(length))
    entries.pop("__metadata__", None)
    return {name: _LENGTH_BYTES + length + entry["data_offsets"][0] for name, entry in entries.items()}
