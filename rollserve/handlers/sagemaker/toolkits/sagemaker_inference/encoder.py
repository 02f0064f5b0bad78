"""Writes an array as a body."""

import io
import json
from typing import Any

import numpy as np

from rollserve.bodies.arrays import to_npy as _array_to_npy
from rollserve.bodies.payloads import Payload

from . import content_types, errors

SUPPORTED_CONTENT_TYPES = {content_types.JSON, content_types.CSV, content_types.NPY}


def _array_to_json(array_like: Any) -> str:
    refuse = json.JSONEncoder().default
    return json.dumps(array_like, default=lambda value: value.tolist() if hasattr(value, "tolist") else refuse(value))


def _array_to_csv(array_like: Any) -> str:
    np.savetxt(text := io.StringIO(), array_like, "%s", ",")
    return text.getvalue()


def encode(array_like: Any, content_type: str | None) -> str | bytes:
    match Payload(b"", content_type).media_type:
        case content_types.JSON:
            return _array_to_json(array_like)
        case content_types.CSV:
            return _array_to_csv(array_like)
        case content_types.NPY:
            return _array_to_npy(array_like)
    raise errors.UnsupportedFormatError(content_type)
