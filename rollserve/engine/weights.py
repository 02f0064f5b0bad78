"""Which files hold a checkpoint's weights, and which tensors are in them, without reading the numbers."""

import errno
import json
import math
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open

from rollserve.errors import OutOfMemoryError, StartupError

_FILE_NAMES = ("model.safetensors", "pytorch_model.bin")  # in the order that transformers looks for them
_FLOATS = {"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16"}


class TensorHeader(NamedTuple):
    file: str
    dtype: str  # as the file's format names it
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Weights:
    files: list[str]
    tensors: Mapping[str, TensorHeader] | None  # None if they cannot be listed without fetching or reading it all
    counts: Mapping[str, int] | None  # of elements, by dtype; None if not even the files' sizes are known

    @classmethod
    def from_tensors(cls, files: list[str], tensors: Mapping[str, TensorHeader]) -> "Weights":
        counts: Counter[str] = Counter()
        for tensor in tensors.values():
            counts[tensor.dtype] += math.prod(tensor.shape)
        return cls(files, tensors, counts)

    @classmethod
    def from_size(cls, files: list[str], num_bytes: int, config: Mapping[str, Any]) -> "Weights":
        """Assumes that every tensor has the dtype that config.json states."""
        dtype = _FLOATS.get(str(config.get("dtype") or config.get("torch_dtype")), "F32")
        return cls(files, None, {dtype: num_bytes // _width(dtype)} if num_bytes else None)

    def num_bytes(self, float_width: Callable[[int], float] = lambda stored: stored) -> int:
        """`float_width` maps a float's stored width to its width in memory. Other types keep their width."""
        return sum(
            int(count * (float_width(_width(dtype)) if dtype in _FLOATS.values() else _width(dtype)))
            for dtype, count in (self.counts or {}).items()
        )


def weight_files(folder: Path, config: Mapping[str, Any], remote: Collection[str] = ()) -> list[str]:
    """`config` is config.json, and `remote` names the files that can still be downloaded into the folder."""
    own_name = config.get("transformers_weights")
    candidates = [own_name] if own_name else [file for name in _FILE_NAMES for file in (name, f"{name}.index.json")]
    found = next((name for name in candidates if name in remote or (folder / name).exists()), None)
    if found is None:
        raise unreadable(folder, f"it has no {own_name or ' or '.join(_FILE_NAMES)}, whole or in shards")
    if not found.endswith(".index.json"):
        return [found]
    try:
        shards = sorted(set(json.loads((folder / found).read_text("utf-8"))["weight_map"].values()))
        missing = [name for name in shards if name not in remote and not (folder / name).exists()]
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise unreadable(folder, f"{found} has no readable weight_map") from error
    if missing:
        raise unreadable(folder, f"{found} lists {missing[0]}, which is not there")
    return shards


def read_weights(folder: Path, config: Mapping[str, Any]) -> Weights:
    files = weight_files(folder, config)
    tensors: dict[str, TensorHeader] = {}
    for name in files:
        try:
            tensors |= _headers(folder, name)
        except Exception as error:  # A damaged pickle can raise anything.
            raise unreadable(folder, f"{name}: {error}") from error
    if all(name.endswith(".safetensors") for name in files):
        return Weights.from_tensors(files, tensors)
    # A pickle names a shared tensor several times, so the files' sizes give the better count.
    sized = Weights.from_size(files, sum((folder / name).stat().st_size for name in files), config)
    return replace(sized, tensors=tensors or None)


def unreadable(folder: Path, problem: object) -> StartupError:
    if isinstance(problem, OSError) and problem.errno == errno.ENOMEM:
        return OutOfMemoryError(f"There is too little memory to load the weights in {folder}. Give the server more.")
    return StartupError(
        f"Cannot load the weights in {folder}: {problem}. If a file is missing or cut short, fetch it again."
    )


def _headers(folder: Path, name: str) -> dict[str, TensorHeader]:
    if name.endswith(".safetensors"):
        with safe_open(folder / name, "np") as file:  # This also checks the file's size against its header.
            slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
            return {key: TensorHeader(name, part.get_dtype(), tuple(part.get_shape())) for key, part in slices.items()}
    if not zipfile.is_zipfile(folder / name):  # torch's older format has no index, so it can only be read whole.
        return {}
    import torch  # A script's model_fn may need the Hub's files and no torch.

    pickled = torch.load(folder / name, map_location="meta", weights_only=True)
    return {
        key: TensorHeader(name, str(each.dtype), tuple(each.shape))
        for key, each in pickled.items()
        if torch.is_tensor(each)
    }


def _width(dtype: str) -> int:
    bits = re.search(r"\d+", dtype)
    return max(1, int(bits[0]) // 8) if bits else 1
