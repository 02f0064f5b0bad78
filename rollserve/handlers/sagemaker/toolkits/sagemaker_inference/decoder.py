"""Reads a body into an array. Nothing is unpickled."""

import io
from typing import Any

import numpy as np

from rollserve.bodies import arrays
from rollserve.handlers.sagemaker.codecs import payload_of

from . import content_types, errors


def _json_to_numpy(string_like: str | bytes, dtype: Any = None) -> Any:
    return np.array(payload_of(string_like).json(), dtype)


def _csv_to_numpy(string_like: str | bytes, dtype: Any = None) -> Any:
    return np.genfromtxt(io.StringIO(payload_of(string_like).text()), dtype, delimiter=",")


def _npy_to_numpy(npy_array: bytes) -> Any:
    return arrays.first_array(bytes(npy_array))


def _npz_to_sparse(npz_bytes: bytes) -> Any:
    import scipy.sparse  # type: ignore[import-untyped]

    arrays.read_arrays(bytes(npz_bytes))  # This checks the sizes, which scipy would trust.
    return scipy.sparse.load_npz(io.BytesIO(npz_bytes))


def decode(obj: Any, content_type: str | None) -> Any:
    payload = payload_of(obj, content_type)
    match payload.media_type:
        case content_types.JSON:
            return _json_to_numpy(payload.text(strict=True))
        case content_types.CSV:
            return _csv_to_numpy(payload.text())
        case content_types.NPY:
            return _npy_to_numpy(payload.body)
        case content_types.NPZ:
            return _npz_to_sparse(payload.body)
    raise errors.UnsupportedFormatError(content_type)
