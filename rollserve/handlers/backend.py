"""What an entrypoint is given, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rollserve.config.model import ModelConfig
from rollserve.engine.interface import Engine
from rollserve.protocol import Placement


@dataclass(frozen=True)
class LoadContext:
    model: ModelConfig
    placement: Placement
    report: Callable[[str], None]  # shows progress in the log and in /ping, and restarts the loading timeout


@dataclass(frozen=True)
class Backend:
    engine: Engine
    tokenizer: Any  # a transformers tokenizer
    eos_token_ids: frozenset[int]
