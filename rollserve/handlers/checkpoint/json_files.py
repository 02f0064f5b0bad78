"""Reads a model's small JSON files."""

import json
from pathlib import Path
from typing import TypeVar

import msgspec

from rollserve.charsets import to_text
from rollserve.errors import StartupError

T = TypeVar("T")


def read_json(path: Path, kind: type[T]) -> T:
    """An empty dict or list if there is no such file."""
    try:
        return msgspec.convert(json.loads(to_text(path.read_bytes(), strict=True)), kind) if path.is_file() else kind()
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise StartupError(f"Cannot read {path}: {error}. Correct its JSON, or copy the file again.") from error
