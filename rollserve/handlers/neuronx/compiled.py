"""The interface over both Neuron libraries: a model with a fixed number of KV slots."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

import torch
from transformers import PretrainedConfig

from rollserve.handlers.backend import LoadContext
from rollserve.handlers.checkpoint.files import fingerprint
from rollserve.handlers.vendor.library import Library
from rollserve.sources.cache import cached

REMEDY = (
    "Install neuronx-distributed-inference or transformers-neuronx from AWS's Neuron package index, as the Neuron "
    "SDK's setup guide says, or set option.pythonExecutable to an environment that has one. The packages of those "
    "names on PyPI are empty placeholders; uninstall them first."
)
_COMPILER = Library("neuronx-cc", "neuronxcc", "__version__", REMEDY)


@dataclass(frozen=True)
class Shape:
    """All that is fixed when a model is compiled."""

    num_cores: int
    num_slots: int
    buckets: tuple[int, ...]  # lengths that inputs are padded to, ascending; the last is the context window
    dtype: str
    int8: bool
    fuse_qkv: bool
    group_query_attention: str | None


class Row(NamedTuple):
    """One sequence's input to a decode."""

    slot: int
    token: int
    position: int


class CompiledModel(ABC):
    library: ClassVar[Library]
    takes_lone_token: ClassVar[bool]  # If so, a one-token prompt is decoded at position 0. If not, it is refused.

    @abstractmethod
    def __init__(self, folder: Path, config: PretrainedConfig, shape: Shape, context: LoadContext) -> None: ...

    @classmethod
    @abstractmethod
    def model_types(cls) -> list[str]: ...

    @abstractmethod
    def prefill(self, slot: int, token_ids: list[int]) -> torch.Tensor:
        """Overwrites a slot, and returns the logits after its last token: [vocabulary]."""

    @abstractmethod
    def decode(self, rows: list[Row]) -> torch.Tensor:
        """Returns [rows, vocabulary]. `rows` are in the order of their slots. **Every other slot is corrupted.**"""

    def _artifacts(self, folder: Path, shape: Shape, context: LoadContext, compile_to: Callable[[str], None]) -> str:
        """Returns the cached folder of compiled graphs. One worker compiles while the others wait."""

        def fill(target: Path) -> None:
            context.report("compiling for Neuron, once; this can take many minutes")
            compile_to(str(target))

        flags = os.environ.get("NEURON_CC_FLAGS", "")
        key = f"{self.library.label} {_COMPILER.label} {flags} {shape} {fingerprint(folder)}"
        return str(cached("neuron", key, fill))
