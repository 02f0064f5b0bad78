"""Arrays as .npy or .npz. Nothing is unpickled, and every declared size is checked."""

import io
import math
import zipfile
from collections.abc import Sequence
from typing import IO, Any

import numpy as np

from rollserve import limits
from rollserve.errors import InvalidRequestError

_END_OF_ZIP = b"PK\x05\x06"


def read_arrays(data: bytes) -> list[Any]:
    try:
        return _read_npz(data) if data.startswith(b"PK") else [_read_npy(io.BytesIO(data), len(data))]
    except (InvalidRequestError, MemoryError):
        raise
    except Exception as error:  # numpy evaluates the header, and fails in many ways
        raise InvalidRequestError(
            "The body is not a whole .npy or .npz file of numbers or strings. Object arrays are never unpickled."
        ) from error


def first_array(data: bytes) -> Any:
    if not (arrays := read_arrays(data)):
        raise InvalidRequestError("The .npz file holds no arrays. Send a .npy file.")
    return arrays[0]


def to_npy(value: Any) -> bytes:
    np.save(file := io.BytesIO(), value)
    return file.getvalue()


def as_lists(array: Any) -> Any:
    """The size is limited because lists take up to a hundred times an array's memory."""
    if num_places(array.shape) * max(1, array.itemsize // 8, len(array.dtype)) > limits.MAX_LISTED_ELEMENTS:
        raise InvalidRequestError(
            f"The array has more elements than the limit of {limits.MAX_LISTED_ELEMENTS}. Split the request."
        )
    return array.tolist()


def num_places(shape: Sequence[int]) -> int:
    """Counts an empty axis as 1, since shape (10**12, 0) has no elements but takes forever to loop over."""
    return math.prod(max(1, size) for size in shape)


def check_num_arrays(count: int) -> None:
    if count > limits.MAX_ARRAYS:
        raise InvalidRequestError(f"The body has more arrays than the limit of {limits.MAX_ARRAYS}. Stack them.")


def check_decoded_size(num_bytes: int) -> None:
    if num_bytes > limits.MAX_DECODED_BYTES:
        raise InvalidRequestError(
            f"The request decodes to {num_bytes} bytes, and the limit is {limits.MAX_DECODED_BYTES}. Split it."
        )


def _read_npz(data: bytes) -> list[Any]:
    count_at = data.rindex(_END_OF_ZIP) + 10
    # The member count in the end record is checked first, since zipfile would list every member.
    check_num_arrays(int.from_bytes(data[count_at : count_at + 2], "little"))
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = archive.infolist()
        check_num_arrays(len(members))
        check_decoded_size(sum(member.file_size for member in members))
        # zipfile stops at the declared size only with these methods, and numpy writes no others.
        if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
            raise ValueError("unknown compression")
        return [_read_npy(archive.open(member), member.file_size) for member in members]


def _read_npy(file: IO[bytes], size: int) -> Any:
    major, _ = np.lib.format.read_magic(file)
    read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    shape, _, dtype = read_header(file)
    check_decoded_size(num_places(shape) * max(1, dtype.itemsize))
    if math.prod(shape) * dtype.itemsize > size:
        raise ValueError("it ends too soon")
    file.seek(0)
    return np.lib.format.read_array(file, allow_pickle=False)
