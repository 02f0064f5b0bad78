"""Plans and loads a model on the openvino entrypoint."""

import logging
import os
from typing import Any

from rollserve.config.model import ModelSettings
from rollserve.engine.interface import Limits
from rollserve.handlers.backend import BackendPlan, GenerationBackend, LoadContext
from rollserve.handlers.checkpoint.files import Checkpoint
from rollserve.handlers.openvino import export
from rollserve.handlers.openvino.engine import OpenVinoEngine
from rollserve.handlers.vendor.library import Library, extra_remedy
from rollserve.handlers.vendor.model import check_decoder, limits_for, vendor_plan

logger = logging.getLogger(__name__)

_GENAI = Library("openvino-genai", "openvino_genai", "ContinuousBatchingPipeline", extra_remedy("openvino"))
_RUNTIME = Library("openvino", "openvino", "Core", extra_remedy("openvino"))
_MB_PER_GB = 1024
# By default the CPU plug-in narrows arithmetic, activations and the KV cache, and the text changes.
_FULL_PRECISION = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}


def plan_backend(model: Checkpoint, context: LoadContext) -> BackendPlan:
    settings = context.model.settings
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")  # The import would otherwise report to Intel.
    _GENAI.load()
    _check_settings(settings)
    check_decoder(model, settings, "openvino")
    limits = limits_for(model.config, settings)
    export.check(model, settings)
    return vendor_plan(model, lambda: _load(model, limits, context))


def _load(model: Checkpoint, limits: Limits, context: LoadContext) -> GenerationBackend:
    settings, genai = context.model.settings, _GENAI.load()
    folder = model.folder if export.is_exported(model.folder) else export.exported(model, context)

    scheduler = genai.SchedulerConfig()
    scheduler.max_num_seqs = settings.max_sequences
    step_tokens = settings.max_prefill_tokens or scheduler.max_num_batched_tokens
    scheduler.max_num_batched_tokens = max(step_tokens, settings.max_sequences)
    scheduler.cache_size = int(settings.kv_cache_mb or 0) // _MB_PER_GB  # 0 grows on demand
    scheduler.enable_prefix_caching = settings.prefix_caching

    device, properties = settings.openvino_device.upper(), dict[str, Any]()
    if device == "CPU":
        properties["INFERENCE_NUM_THREADS"] = context.placement.num_threads
        properties["ENABLE_CPU_PINNING"] = False  # With pinning, every worker would use the same first cores.
        if not export.is_quantized(folder):
            properties |= _FULL_PRECISION
    context.report(f"compiling the model for {device}")
    pipeline = genai.ContinuousBatchingPipeline(str(folder), scheduler, device, properties)
    logger.info("%s on %s, from %s", _GENAI.label, device, folder)
    return model.served_by(OpenVinoEngine(genai, _RUNTIME.load(), pipeline, limits))


def _check_settings(settings: ModelSettings) -> None:
    settings.require_quantize_in("int8", "int4")
    if (settings.kv_cache_mb or 0) % _MB_PER_GB:
        problem = "OpenVINO sizes its cache in whole GB. Give a multiple of 1024, or leave it out."
        raise settings.refusal("kv_cache_mb", problem)
    devices = _RUNTIME.load().Core().available_devices
    if not any(settings.openvino_device.upper() in (name, name.partition(".")[0]) for name in devices):
        raise settings.refusal("openvino_device", f"expected one that OpenVINO finds here: {', '.join(devices)}.")
