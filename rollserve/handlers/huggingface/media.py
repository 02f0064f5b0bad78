"""Decides whether our engine serves a checkpoint's images or sounds, or its text alone."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from rollserve.engine.interface import MemoryEstimate
from rollserve.engine.plan import EnginePlan
from rollserve.engine.runners.pretrained import DTYPES
from rollserve.errors import StartupError
from rollserve.handlers.backend import LoadContext, MediaReader
from rollserve.handlers.checkpoint.adapted import AdaptedCheckpoint
from rollserve.handlers.checkpoint.files import Checkpoint
from rollserve.handlers.checkpoint.processor import Processor, or_text_alone
from rollserve.handlers.huggingface.towers import TOWERS, Tower

Estimate = Callable[[LoadContext], MemoryEstimate | None]


class TowerPlan(NamedTuple):
    load: Callable[[], MediaReader | None]
    memory: MemoryEstimate | None  # of the decoder and the tower together


def plan_tower(
    model: Checkpoint, kind: str, engine: EnginePlan, context: LoadContext, estimate: Estimate
) -> TowerPlan | None:
    """Returns None, after a warning, if the model can serve only text."""
    context.notes.begin("media")
    return or_text_alone(kind, lambda: _plan(model, kind, engine, context, estimate))


def _plan(model: Checkpoint, kind: str, engine: EnginePlan, context: LoadContext, estimate: Estimate) -> TowerPlan:
    settings, options = context.model.settings, engine.options
    if model.config.model_type not in TOWERS:
        raise StartupError(f"our engine runs only those of {', '.join(TOWERS)}. Set option.entryPoint=vllm.")
    base, changes = (model.base, model.lora.tower_changes) if isinstance(model, AdaptedCheckpoint) else (model, {})
    if engine.config.model_type == model.config.model_type or engine.runner == "fallback":
        raise StartupError("our engine cannot run this checkpoint's decoder on its own. Set option.entryPoint=vllm.")
    processor = Processor(model, kind, settings)
    width = (lambda stored: stored) if options.num_gpus else (lambda _: torch.float32.itemsize)
    size = max(0, base.weights.num_bytes(width) - base.decoder[1].num_bytes(width))
    memory = estimate(replace(context, reserved_bytes=context.reserved_bytes + size * context.num_workers))
    context.notes.begin("media")
    context.notes.ok(f"a chat may have up to {settings.media_limit(kind)} {kind} files")

    def load() -> MediaReader:
        context.report(f"loading the {kind} encoder")
        place = ("cuda", DTYPES.get(options.precision.weights, "auto")) if options.num_gpus else ("cpu", torch.float32)
        return Tower(base, processor, changes, *place)

    if memory:
        memory = replace(memory, weights=memory.weights + size, free=memory.free + size * context.num_workers)
    return TowerPlan(lambda: or_text_alone(kind, load), memory)
