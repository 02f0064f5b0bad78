"""The layers of a base model that an adapter may change, and whether an adapter fits them."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import TypeVar

from rollserve.engine.adapters.lora import Change, Lora
from rollserve.errors import AdapterError

T = TypeVar("T")

_WRAPPERS = ("model", "language_model", "text_model")  # These come and go with the class that holds the layers.
_BLOCK = re.compile(r"\.(\d+)\.")


class Kind(Enum):
    LINEAR = auto()
    EMBEDDING = auto()
    OTHER = auto()  # such as a norm; its weights can only be replaced


@dataclass(frozen=True)
class Layer:
    kind: Kind
    shape: tuple[int, ...]  # of the weight, as it is stored
    has_bias: bool = False
    is_transposed: bool = False  # GPT-2's linear layers and all embeddings are [inputs, outputs].

    @property
    def outputs_and_inputs(self) -> tuple[int, ...]:
        return self.shape[::-1] if self.is_transposed else self.shape


@dataclass(frozen=True)
class BaseLayers:
    layers: Mapping[str, Layer]
    embedding: str = ""
    head: str = ""
    is_tied: bool = False
    prefix: str = ""  # transformers' base_model_prefix

    def finder(self, named: Mapping[str, T]) -> Callable[[str], T | None]:
        """Looks a name up regardless of its wrappers. transformers 5 has dropped one from inside a vision tower."""
        leading = "|".join(map(re.escape, (*_WRAPPERS, self.prefix)))
        wrappers = re.compile(rf"^(({leading})\.)*|(?<=vision_tower\.)vision_model\.")
        bare = {wrappers.sub("", name): value for name, value in named.items()}
        return lambda name: named.get(name) or bare.get(wrappers.sub("", name))

    def fit(self, lora: Lora) -> Lora:
        """Returns the adapter with the base's own names for the layers. Raises AdapterError if it does not fit."""
        find, changes = self.finder({name: name for name in self.layers}), {}
        in_tower, made_for = lora.tower_changes, lora.config.base_model_name_or_path
        remedy = f"It was made for {made_for}; serve it on that base." if made_for else "Serve it on its own base."
        for given, change in lora.changes.items():
            if name := find(given):
                self._check(name, change, remedy)
                changes[name] = change
            elif given not in in_tower:
                raise AdapterError(f"It changes {given}, and this model has no such layer that can change. {remedy}")
        if not changes:
            raise AdapterError(f"It changes no layer of the text model. {remedy}")
        adapted = [name for name, change in changes.items() if change.a]
        own, wanted = _num_blocks(adapted), _num_blocks(self._like(adapted))
        if lora.config.reaches_every_block and own < wanted:
            raise AdapterError(f"It has weights for {own} blocks, and this model has {wanted}. {remedy}")
        return replace(lora, changes=changes | self._through_ties(changes), is_for_text_only=bool(in_tower))

    def _check(self, name: str, change: Change, remedy: str) -> None:
        layer = self.layers[name]
        if change.a and layer.kind != (Kind.EMBEDDING if change.is_for_embedding else Kind.LINEAR):
            raise AdapterError(f"It has {change.a.name}, and only linear layers and embeddings take LoRA. Merge it.")
        if change.bias and not layer.has_bias:
            raise AdapterError(f"It has {change.bias.name}, and that layer has no bias here. {remedy}")
        saved = change.weight.shape if change.weight else layer.shape
        if name in (self.embedding, self.head) and saved != layer.shape and saved[1:] == layer.shape[1:]:
            raise AdapterError(
                f"It has a vocabulary of {saved[0]} tokens, and this model one of {layer.shape[0]}, so the two cannot "
                "share a batch. Serve the adapter as a model of its own, by naming it in option.model_id."
            )
        outputs, inputs = layer.outputs_and_inputs[:1], layer.outputs_and_inputs[1:]
        expected = (change.a, (change.rank, *inputs)), (change.b, (*outputs, change.rank)), (change.weight, layer.shape)
        vectors = ((tensor, outputs) for tensor in (change.lora_bias, change.magnitude, change.bias))
        for tensor, shape in (*expected, *vectors):
            if tensor and tensor.shape != shape:
                raise AdapterError(
                    f"{tensor.name} has the shape {tensor.shape}, and this model needs {shape}. {remedy}"
                )

    def _like(self, names: Iterable[str]) -> list[str]:
        """The layers that differ from one of these only in their block."""
        kinds = {_BLOCK.sub(".", name, 1) for name in names}
        return [name for name in self.layers if _BLOCK.sub(".", name, 1) in kinds]

    def _through_ties(self, changes: dict[str, Change]) -> dict[str, Change]:
        for name, twin in ((self.embedding, self.head), (self.head, self.embedding)) if self.is_tied else ():
            own, other = changes.get(name, Change()), changes.get(twin, Change())
            if own.overwrites_base and not other.weight:
                return {twin: replace(other, weight=own.weight)}
        return {}


def _num_blocks(names: Iterable[str]) -> int:
    return max((int(match[1]) + 1 for match in map(_BLOCK.search, names) if match), default=0)
