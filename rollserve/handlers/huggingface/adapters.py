"""Plans LoRA adapters on our own engine."""

import contextlib

from rollserve.config.model import ModelSettings
from rollserve.engine.adapters.loader import AdapterRules
from rollserve.engine.plan import AdapterOptions, EngineOptions, EnginePlan
from rollserve.engine.runners.architecture import describe
from rollserve.engine.runners.base import UnsupportedModelError
from rollserve.engine.runners.native.adapters import native_layers
from rollserve.engine.runners.native.runner import check_native
from rollserve.errors import AdapterError
from rollserve.handlers.checkpoint.adapted import AdaptedCheckpoint
from rollserve.handlers.checkpoint.files import Checkpoint


def adapter_options(settings: ModelSettings) -> AdapterOptions | None:
    if not settings.has_adapters:
        return None
    return AdapterOptions(
        max_rank=settings.max_lora_rank,
        max_in_batch=settings.max_loras,
        max_resident=settings.max_cpu_loras,
        cache_mb=settings.lora_cache_mb,
    )


def adapter_rules(model: Checkpoint, engine: EnginePlan) -> AdapterRules:
    layers = native_layers(describe(engine.config)) if engine.runner == "native" else model.decoder_layers()
    return AdapterRules(layers, engine.options.adapters.max_rank if engine.options.adapters else None)


def is_better_unmerged(model: AdaptedCheckpoint, options: EngineOptions) -> bool:
    """Merged weights are exact only in float32, which is far wider than most checkpoints. The native runner gets the
    same output from the weights as they are stored, with the adapter beside them."""
    narrows_weights = options.precision.weights != "auto" or options.precision.is_narrow
    if options.adapters or options.num_gpus or options.runner not in ("auto", "native"):
        return False
    if narrows_weights and not model.base.weights.is_quantized:
        return False
    with contextlib.suppress(UnsupportedModelError, AdapterError):
        return bool(native_layers(check_native(*model.base.decoder)).fit(model.lora))
    return False
