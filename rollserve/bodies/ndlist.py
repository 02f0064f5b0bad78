"""NDList, the array format of DJL's Java clients."""

import io
import math
import struct
from typing import Any

import numpy as np

from rollserve.bodies.arrays import check_decoded_size, check_num_arrays, num_places, read_arrays
from rollserve.errors import InvalidRequestError

_MAGIC = "NDAR"
_VERSION = 3
_MAX_DIMENSIONS = 32
_NUMPY_SIGNATURES = (b"PK", b"\x93NUMPY")
_NUMBERS = ("float16", "float32", "float64", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
_DTYPES = {name.upper(): np.dtype(name) for name in _NUMBERS} | {"BOOLEAN": np.dtype(bool), "BOOL": np.dtype(bool)}


def to_nd_list(np_list: Any) -> bytearray:
    items = [np.asarray(item) for item in (np_list if isinstance(np_list, list | tuple) else [np_list])]
    encoded = bytearray(struct.pack(">i", len(items)))
    for array in items:
        name = next((name for name, dtype in _DTYPES.items() if dtype.name == array.dtype.name), None)
        if name is None:
            raise TypeError(f"NDList cannot hold an array of {array.dtype}")
        data = array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
        encoded += _string(_MAGIC) + struct.pack(">ib", _VERSION, 0) + _string("default") + _string(name)
        encoded += struct.pack(f">i{array.ndim}qi", array.ndim, *array.shape, array.ndim) + b"\0?" * array.ndim
        encoded += struct.pack(">ci", b"<", len(data)) + data
    return encoded


def from_nd_list(encoded: bytes | bytearray) -> list[Any]:
    """Also reads .npz and .npy."""
    if encoded.startswith(_NUMPY_SIGNATURES):
        return read_arrays(bytes(encoded))
    reader = _Reader(encoded)
    try:
        check_num_arrays(count := reader.number("I"))
        return [reader.array() for _ in range(count)]
    except (ValueError, KeyError) as error:
        raise InvalidRequestError(f"The body is not a whole NDList, .npy or .npz ({str(error)[:100]}).") from error


def _string(text: str) -> bytes:
    return struct.pack(">h", len(text)) + text.encode()


class _Reader:
    def __init__(self, encoded: bytes | bytearray) -> None:
        self._stream = io.BytesIO(encoded)

    def take(self, size: int) -> bytes:
        if len(data := self._stream.read(size)) != size:
            raise ValueError("it ends too soon")
        return data

    def number(self, code: str) -> int:
        return int(struct.unpack(f">{code}", self.take(struct.calcsize(f">{code}")))[0])

    def string(self) -> str:
        return self.take(self.number("H")).decode()

    def array(self) -> Any:
        if self.string() != _MAGIC or not 1 <= (version := self.number("i")) <= _VERSION:
            raise ValueError("an array does not start as one should")
        if version > 1 and self.number("b"):
            self.string()  # the name
        self.string()  # the sparse format
        dtype = _DTYPES[self.string()]
        if (rank := self.number("I")) > _MAX_DIMENSIONS:
            raise ValueError(f"an array has more than {_MAX_DIMENSIONS} dimensions")
        shape = [self.number("Q") for _ in range(rank)]
        check_decoded_size(num_places(shape) * dtype.itemsize)
        self.take(2 * self.number("I"))  # the layout
        is_little_endian = version > 2 and self.take(1) == b"<"
        data = self.take(self.number("I"))
        if len(data) != math.prod(shape) * dtype.itemsize:
            raise ValueError("an array's size does not fit its shape")
        return np.frombuffer(data, dtype.newbyteorder("<" if is_little_endian else ">")).astype(dtype).reshape(shape)
