"""Reads the tensors that torch.save() wrote. Nothing in the file but tensors is ever built."""

import functools
import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from rollserve.engine.weights.tensor import Array, Plain

DTYPES = {"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16"}


def has_index(path: Path) -> bool:
    """A file in torch's older format has none, and so can only be read whole."""
    return zipfile.is_zipfile(path)


def list_tensors(path: Path) -> dict[str, Plain]:
    """The file is mapped when the first tensor is read."""
    mapped = functools.cache(functools.partial(_load, path, map_location="cpu", mmap=True))
    shapes = _load(path, map_location="meta")
    return {name: _plain(name, each, lambda name=name: mapped()[name]) for name, each in shapes.items()}


def read_tensors(path: Path) -> dict[str, Plain]:
    loaded = _load(path, map_location="cpu")
    return {name: _plain(name, each, lambda each=each: each) for name, each in loaded.items()}


def to_numpy(tensor: Any) -> Array:
    import torch

    tensor = tensor.detach().cpu()
    array: Array = (
        tensor.view(torch.int16).numpy().view(np.uint16) if tensor.dtype == torch.bfloat16 else tensor.numpy()
    )
    return array


def _plain(name: str, outline: Any, get: Any) -> Plain:
    dtype = str(outline.dtype).removeprefix("torch.")
    return Plain(name, DTYPES.get(dtype, dtype), tuple(outline.shape), lambda: to_numpy(get()))


def _load(path: Path, **options: Any) -> dict[str, Any]:
    import torch  # A script's model_fn may need the Hub's files and no torch.

    try:
        loaded = torch.load(path, weights_only=True, **options)
    except pickle.UnpicklingError as error:  # torch's own message advises running the file's code.
        raise ValueError("it is damaged, or holds more than tensors") from error
    return {name: each for name, each in loaded.items() if torch.is_tensor(each)}
