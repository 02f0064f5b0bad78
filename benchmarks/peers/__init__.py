"""The servers that rollserve is compared with."""

import sys
from collections.abc import Callable
from pathlib import Path


def converted(model: str, name: str, convert: Callable[[Path], object]) -> Path:
    """A model in a peer's format. It is kept in the environment, and so goes when the peers are installed anew."""
    path = Path(sys.prefix, "converted", Path(model).name, name)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        convert(partial := path.with_suffix(".partial"))
        partial.rename(path)
    return path
