"""How much a checkpoint's weights are, without reading them: from headers, file sizes, or what the Hub says."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass

from safetensors import SafetensorError, safe_open

from rollserve.errors import StartupError
from rollserve.handlers.checkpoint import Checkpoint
from rollserve.handlers.hub import ModelSource

_NAMES = ("model.safetensors", "pytorch_model.bin")  # in the order that transformers looks, each whole or in shards
_FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


@dataclass(frozen=True)
class Weights:
    counts: dict[str, int]  # of elements, by safetensors' name for their type

    def num_bytes(self, float_width: Callable[[int], int] = lambda stored: stored) -> int:
        """`float_width` says how wide a number of each stored width becomes. Quantized ones stay as they are."""
        return sum(
            count * (float_width(_width(kind)) if kind in _FLOATS else _width(kind))
            for kind, count in self.counts.items()
        )


@dataclass(frozen=True)
class WeightFiles:
    model: Checkpoint
    names: list[str]

    @classmethod
    def of(cls, model: Checkpoint) -> "WeightFiles":
        source, folder, own_name = model.source, model.folder, model.raw_config.get("transformers_weights")
        present: Collection[str] = source.hub_sizes or {path.name for path in folder.iterdir() if path.exists()}
        candidates = [own_name] if own_name else [file for name in _NAMES for file in (name, f"{name}.index.json")]
        found = next((name for name in candidates if name in present), None)
        if found is None:
            raise _unreadable(source, f"it has no {own_name or ' or '.join(_NAMES)}, whole or in shards")
        if not found.endswith(".index.json"):
            return cls(model, [found])
        try:
            shards = sorted(set(json.loads((folder / found).read_bytes())["weight_map"].values()))
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise _unreadable(source, f"{found} has no readable weight_map") from error
        if missing := [name for name in shards if name not in present and not (folder / name).exists()]:
            raise _unreadable(source, f"{found} lists {missing[0]}, which is not there")
        return cls(model, shards)

    @property
    def are_safetensors(self) -> bool:
        return all(name.endswith(".safetensors") for name in self.names)

    def measure(self) -> Weights | None:
        """None if the Hub does not say. Where headers are out of reach, the type is the one that config.json states."""
        source, folder, config = self.model.source, self.model.folder, self.model.raw_config
        stated_dtype = config.get("dtype") or config.get("torch_dtype")
        if self.are_safetensors and source.hub_counts:
            return Weights(source.hub_counts)
        if self.are_safetensors and not source.hub_sizes:
            return Weights(self._count_in_headers())
        sizes = [source.hub_sizes.get(n) if source.hub_sizes else (folder / n).stat().st_size for n in self.names]
        kind = next((kind for kind, name in _FLOATS.items() if name == stated_dtype), "F32")
        return None if None in sizes else Weights({kind: sum(filter(None, sizes)) // _width(kind)})

    def _count_in_headers(self) -> dict[str, int]:
        counts: Counter[str] = Counter()
        for name in self.names:
            try:
                with safe_open(
                    self.model.folder / name, "np"
                ) as file:  # which also holds the header to the file's size
                    for tensor in map(file.get_slice, file.keys()):
                        counts[tensor.get_dtype()] += math.prod(tensor.get_shape())
            except (OSError, SafetensorError) as error:
                raise _unreadable(self.model.source, f"{name}: {error}") from error
        return counts


def _width(kind: str) -> int:
    bits = re.search(r"\d+", kind)
    return max(1, int(bits[0]) // 8) if bits else 1


def _unreadable(source: ModelSource, problem: str) -> StartupError:
    return StartupError(
        f"Cannot load the weights of {source.name}: {problem}. If a file is missing or cut short, fetch it again."
    )
