"""Turns the settings about width and quantization into an engine's precision, and says what comes of them."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from importlib.util import find_spec

from rollserve.config.model import ModelSettings
from rollserve.config.quantization import Meaning
from rollserve.engine import sizing
from rollserve.engine.plan import EngineOptions, EnginePlan, plan_engine
from rollserve.engine.precision import QUANTIZED, Precision
from rollserve.engine.runners.native.arithmetic import Arithmetic
from rollserve.engine.weights.tensor import Quantized
from rollserve.handlers.backend import LoadContext
from rollserve.handlers.checkpoint.files import Checkpoint
from rollserve.handlers.checkpoint.quantization import asked_at_load

logger = logging.getLogger(__name__)

PRECISION_FIELDS = ("compute_dtype", "kv_cache_dtype")

_NARROW_CACHES = ("int8", "fp8", "int4", "nvfp4", "turboquant")


def precision_of(settings: ModelSettings) -> Precision:
    return Precision(
        weights=weight_width(settings),
        compute=settings.compute_dtype,
        cache=_cache_type(settings),
        adapters=settings.lora_dtype,
    )


def weight_width(settings: ModelSettings) -> str:
    return settings.quantize if settings.quantize in QUANTIZED else settings.dtype


def plan_generation(model: Checkpoint, options: EngineOptions, context: LoadContext) -> EnginePlan:
    """Another server's way of quantizing a float checkpoint becomes our nearest, where the native runner serves."""
    settings, (config, weights) = context.model.settings, model.decoder
    asked = _asked(model, settings)
    context.notes.begin("runner")
    plan = plan_engine(config, weights, options)
    if asked and asked.nearest and plan.runner == "native":
        plan = replace(plan, options=replace(options, precision=replace(options.precision, weights=asked.nearest)))
        context.notes.ok(
            f"{_setting(settings)}: the weights are quantized to {asked.nearest}, which is our nearest format"
        )
    elif asked:
        plan = replace(plan, options=replace(options, bitsandbytes_bits=_without_native(asked, context, plan.runner)))
    if plan.runner != "native":
        warn_of(settings, PRECISION_FIELDS, f"the {plan.runner} runner")
    elif settings.compute_dtype == "bf16" and not Arithmetic.choose(Precision(compute="bf16")).has_bfloat16:
        logger.warning("option.compute_dtype=bf16: this processor has no bf16 instructions, so it computes in fp32")
    return plan


def asks_for_bitsandbytes(model: Checkpoint, context: LoadContext) -> bool:
    """Any other server's way of quantizing gets a warning here."""
    asked = _asked(model, context.model.settings)
    if asked and asked.bitsandbytes_bits and find_spec("bitsandbytes"):
        return True
    if asked:
        _without_native(asked, context, "native")
    return False


def plan_bitsandbytes(model: Checkpoint, context: LoadContext, *, is_pipeline: bool) -> int:
    """For a model without a rolling batch, the bits to which bitsandbytes quantizes it, or 0."""
    if not (asked := _asked(model, context.model.settings)):
        return 0
    return _without_native(asked if is_pipeline else Meaning(), context, "pipeline")


def warn_of_widening(plan: EnginePlan) -> None:
    if not (tensors := sizing.widened(plan)):
        return
    kinds = ", ".join(sorted({tensor.dtype for tensor in tensors}))
    stored, size = sum(tensor.num_bytes for tensor in tensors), sizing.widened_bytes(plan, tensors)
    logger.warning(
        "The %s runner has no kernel for this %s, so %d quantized tensors are widened from %.0f MB to %.0f MB. %s",
        *(plan.runner, kinds, len(tensors), stored / sizing.MB, size / sizing.MB, _how_to_stay_packed(plan, tensors)),
    )


def _how_to_stay_packed(plan: EnginePlan, tensors: list[Quantized]) -> str:
    if plan.runner == "native":
        return f"The first is {tensors[0].name}. Serve a copy in another type, or with larger groups, to avoid that."
    if plan.weights.method == "gguf":
        return "Only the native runner keeps them packed, on a CPU."
    from rollserve.engine.runners.widening import packing_library

    library = packing_library(plan.weights, on_gpu=plan.options.num_gpus > 0)
    return f"Install {library} to keep them packed." if library else "option.entryPoint=vllm can keep them packed."


def warn_of(settings: ModelSettings, fields: Iterable[str], where: str) -> None:
    for entry in (settings.given[field] for field in fields if settings.changes(field)):
        logger.warning("%s: %s has no effect on %s", entry.source, entry.shown, where)


def _asked(model: Checkpoint, settings: ModelSettings) -> Meaning | None:
    if settings.quantization is None:
        return None
    kinds = model.quantization_kinds
    return asked_at_load(settings, kinds, is_quantized=bool(kinds) and model.weights.is_quantized, name=model.name)


def _without_native(asked: Meaning, context: LoadContext, runner: str) -> int:
    """Quantizing only saves memory and time, so a model that nothing here can quantize still serves."""
    setting = _setting(context.model.settings)
    if asked.bitsandbytes_bits and find_spec("bitsandbytes"):
        context.notes.ok(f"{setting}: bitsandbytes quantizes the weights to {asked.bitsandbytes_bits} bits")
        return asked.bitsandbytes_bits
    remedy = " Install bitsandbytes to have them quantized." if asked.bitsandbytes_bits else ""
    logger.warning("%s: the %s runner has no such format, so the weights stay floats.%s", setting, runner, remedy)
    return 0


def _setting(settings: ModelSettings) -> str:
    entry = settings.given[settings.quantization_field]
    return f"{entry.source}: {entry.shown}"


def _cache_type(settings: ModelSettings) -> str:
    """int8 is our nearest to each of vLLM's narrow types."""
    name = settings.kv_cache_dtype
    if name.startswith(_NARROW_CACHES):
        return "int8"
    if name not in ("auto", "fp32", "fp16", "bf16"):
        raise settings.refusal("kv_cache_dtype", "expected one of auto, fp32, fp16, bf16, int8, fp8.")
    return name
