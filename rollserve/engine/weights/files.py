"""Which files hold a checkpoint's weights, and which tensors are in them, without reading the weights themselves."""

import errno
import json
import math
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rollserve.config.adapters import WEIGHT_FILES as ADAPTER_FILES
from rollserve.engine.weights import pickled, safetensors
from rollserve.engine.weights.quantized.layer import NotFetchedError
from rollserve.engine.weights.quantized.methods import method_of, read_layers, reader_for, require_unquantized
from rollserve.engine.weights.tensor import LayoutError, Plain, Quantized, Tensor, UnknownLayoutError, width_of
from rollserve.errors import OutOfMemoryError, StartupError

_FILE_NAMES = ("model.safetensors", "pytorch_model.bin")  # in the order that transformers looks for them


@dataclass(frozen=True)
class Weights:
    files: list[str]
    tensors: Mapping[str, Tensor] | None  # None if they cannot be listed without fetching or reading it all
    counts: Mapping[str, int] | None  # of the plain tensors' elements, by dtype; None if not even the sizes are known
    folder: Path = field(default_factory=Path)
    has_values: bool = False  # Otherwise the files have not been fetched yet.
    method: str | None = None  # of quantization, or "gguf"
    unknown_layout: str = ""  # why none of our readers fits, so that `tensors` are as stored
    is_renamed: bool = False  # The files have other names for the tensors, so transformers cannot load the folder.
    spare_biases: frozenset[str] = frozenset()  # AutoGPTQ gives every layer a bias, which is zero if it has none.
    adapter_stamp: str = ""  # of the files of an adapter that is merged into the tensors

    @classmethod
    def from_tensors(cls, files: list[str], tensors: Mapping[str, Tensor], **fields: Any) -> "Weights":
        return cls(files, None, None, **fields).with_tensors(tensors)

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> "Weights":
        counts = Counter({"F32": 0})
        for tensor in tensors.values():
            if isinstance(tensor, Plain):
                counts[tensor.dtype] += math.prod(tensor.shape)
        return replace(self, tensors=tensors, counts=counts)

    @classmethod
    def from_size(cls, files: list[str], num_bytes: int, config: Mapping[str, Any]) -> "Weights":
        """Assumes that every tensor has the dtype that config.json states, unless the checkpoint is quantized."""
        dtype = pickled.DTYPES.get(str(config.get("dtype") or config.get("torch_dtype")), "F32")
        dtype = "U8" if quantization_of(config) else dtype
        return cls(files, None, {dtype: num_bytes // width_of(dtype)} if num_bytes else None)

    @property
    def quantized(self) -> list[Quantized]:
        return [tensor for tensor in (self.tensors or {}).values() if isinstance(tensor, Quantized)]

    @property
    def is_quantized(self) -> bool:
        """If the tensors cannot be read, the config's word counts."""
        return bool(self.quantized or self.unknown_layout or (self.method and self.tensors is None))

    @property
    def is_pickled(self) -> bool:
        return not all(name.endswith((".safetensors", ".gguf")) for name in map(str.lower, self.files))

    def num_bytes(self, float_width: Callable[[int], float] = lambda stored: stored) -> int:
        """`float_width` maps a float's stored width to its width in memory. Other types keep their width."""
        return sum(tensor.num_bytes for tensor in self.quantized) + sum(
            int(count * (float_width(width_of(dtype)) if dtype in pickled.DTYPES.values() else width_of(dtype)))
            for dtype, count in (self.counts or {}).items()
        )

    def stamp(self) -> str:
        """It changes with the files that say what the tensors are."""
        paths = filter(Path.exists, (self.folder / name for name in (*self.files, "config.json")))
        return repr(
            [self.adapter_stamp, *((each.st_ino, each.st_size, each.st_mtime_ns) for each in map(os.stat, paths))]
        )

    def check_scales(self) -> None:
        with explained(self.folder):
            for tensor in self.quantized if self.has_values else ():
                tensor.check()


def quantization_of(config: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """A vision-language model may state it for its text model alone."""
    parts = (config, config.get("text_config"))
    given = (part.get("quantization_config") for part in parts if isinstance(part, Mapping))
    return next((each for each in given if each and isinstance(each, Mapping)), None)


def weight_files(folder: Path, config: Mapping[str, Any], remote: Collection[str] = ()) -> list[str]:
    """`config` is config.json, and `remote` names the files that can still be downloaded into the folder."""
    own_name = config.get("transformers_weights")
    candidates = [own_name] if own_name else [file for name in _FILE_NAMES for file in (name, f"{name}.index.json")]
    if quantization_of(config) and not own_name:  # AutoGPTQ names its one file after its settings.
        others = {
            name for name in (*remote, *(path.name for path in folder.iterdir())) if name.endswith(".safetensors")
        } - set(ADAPTER_FILES)
        candidates += others if len(others) == 1 else ()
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


def read_weights(folder: Path, config: Mapping[str, Any], *, has_values: bool = True) -> Weights:
    """Without values, the files have only their headers and their sizes."""
    files = weight_files(folder, config)
    tensors: dict[str, Plain] = {}
    for name in files:
        try:
            tensors |= _tensors(folder / name)
        except Exception as error:  # A damaged pickle can raise anything.
            raise unreadable(folder, f"{name}: {error}") from error
    weights = Weights.from_tensors(files, tensors, has_values=has_values)
    if weights.is_pickled:  # A pickle names a shared tensor several times, so the files' sizes give the better count.
        sized = Weights.from_size(files, sum((folder / name).stat().st_size for name in files), config)
        weights = replace(sized, tensors=tensors or None, has_values=has_values)
    return with_layers(weights, folder, config)


def with_layers(stored: Weights, folder: Path, config: Mapping[str, Any]) -> Weights:
    """Turns the tensors of each quantized layer into one matrix."""
    quantization = quantization_of(config)
    plain = {name: tensor for name, tensor in (stored.tensors or {}).items() if isinstance(tensor, Plain)}
    stored = replace(stored, folder=folder, method=method_of(quantization) if quantization else None)
    with explained(folder):
        if quantization is None:
            require_unquantized({} if config.get("auto_map") else plain)  # A model's own code may know what to do.
            return stored
        try:
            reader_for(quantization)
            if stored.is_pickled:
                raise UnknownLayoutError("its weights are pickled, and only safetensors are read")
            if stored.tensors is None:
                return stored
            tensors = read_layers(plain, quantization, has_values=stored.has_values)
        except UnknownLayoutError as error:
            return replace(stored, unknown_layout=str(error))
        except NotFetchedError:
            return replace(stored, tensors=None)
        weights = stored.with_tensors(tensors)
        biases = (plain.get(f"{tensor.name}.bias") for tensor in weights.quantized if stored.method == "gptq")
        spare = frozenset(bias.name for bias in biases if bias and not (stored.has_values and bias.read().any()))
        return replace(weights, spare_biases=spare)


@contextmanager
def explained(place: Path | str) -> Iterator[None]:
    try:
        yield
    except UnknownLayoutError as error:
        raise StartupError(
            f"Cannot load {place}: {error}. Serve the model's original repository, or a copy in another format."
        ) from error
    except LayoutError as error:
        raise StartupError(
            f"Cannot load the weights in {place}: {error}. Fetch the files again, or quantize the model again."
        ) from error


def unreadable(folder: Path, problem: object) -> StartupError:
    if isinstance(problem, OSError) and problem.errno == errno.ENOMEM:
        return OutOfMemoryError(f"There is too little memory to load the weights in {folder}. Give the server more.")
    return StartupError(
        f"Cannot load the weights in {folder}: {problem}. If a file is missing or cut short, fetch it again."
    )


def _tensors(path: Path) -> dict[str, Plain]:
    if path.name.endswith(".safetensors"):
        return safetensors.tensors_in(path, safetensors.read_headers(path))
    return pickled.list_tensors(path) if pickled.has_index(path) else {}
