"""Plans and loads a model on the vllm entrypoint."""

import dataclasses
import logging
import os
from typing import Any

from rollserve.config.model import ModelSettings
from rollserve.handlers.backend import BackendPlan, GenerationBackend, LoadContext
from rollserve.handlers.checkpoint.files import Checkpoint
from rollserve.handlers.vendor.library import Library, extra_remedy
from rollserve.handlers.vendor.model import check_decoder, dtype_name, limits_for, vendor_plan
from rollserve.handlers.vllm.engine import VllmEngine

logger = logging.getLogger(__name__)

_VLLM = Library("vllm", "vllm", "LLMEngine", extra_remedy("vllm"))
_SAMPLING = dataclasses.replace(_VLLM, module="vllm.sampling_params", probe="RequestOutputKind")
_ERRORS = dataclasses.replace(_VLLM, module="vllm.exceptions", probe="VLLMValidationError")
_METHODS = dataclasses.replace(_VLLM, module="vllm.model_executor.layers.quantization", probe="QUANTIZATION_METHODS")
_RAY = Library("ray", "ray", "init", "Install it on every machine of the cluster, with `pip install ray`.")


def plan_backend(model: Checkpoint, context: LoadContext) -> BackendPlan:
    settings, placement = context.model.settings, context.placement
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    # A forked core would hold our socket open, and the front-end would not see this worker end.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    _VLLM.load()
    if settings.quantize:
        settings.require_quantize_in(*_METHODS.load().QUANTIZATION_METHODS)
    tensor_degree, pipeline_degree = _degrees(settings, len(placement.gpus))
    check_decoder(model, settings, "vllm")
    limits = limits_for(model.config, settings)
    keywords: dict[str, Any] = {
        "skip_tokenizer_init": True,
        "generation_config": "vllm",  # Requests are complete, so the checkpoint's defaults are ignored.
        "disable_log_stats": True,
        "trust_remote_code": settings.trust_remote_code,
        "dtype": dtype_name(settings),
        "quantization": None if settings.quantize == "none" else settings.quantize,
        "tensor_parallel_size": tensor_degree,
        "pipeline_parallel_size": pipeline_degree,
        "distributed_executor_backend": settings.executor,
        "enforce_eager": settings.enforce_eager,
        "max_model_len": limits.max_total_tokens,
        "max_num_seqs": settings.max_sequences,
        "max_num_batched_tokens": settings.max_prefill_tokens,
        "enable_prefix_caching": settings.prefix_caching,
        "gpu_memory_utilization": settings.gpu_memory_utilization * placement.memory_share,
        "kv_cache_memory_bytes": int(settings.kv_cache_mb * 2**20) if settings.kv_cache_mb else None,
    }

    def load() -> GenerationBackend:
        source = {"model": model.name, "revision": model.source.commit}
        if not (settings.executor == "ray" and model.source.commit):  # Ray's other machines do not have our cache.
            source = {"model": str(model.source.fetch_weights())}
        context.report("starting vLLM")
        vllm = _VLLM.load()
        engine = vllm.LLMEngine.from_engine_args(vllm.EngineArgs(**keywords, **source))
        logger.info("%s, on %d x %d devices", _VLLM.label, tensor_degree, pipeline_degree)
        return model.served_by(VllmEngine(engine, limits, _SAMPLING.load(), _ERRORS.load().VLLMValidationError))

    return vendor_plan(model, load)


def _degrees(settings: ModelSettings, num_gpus: int) -> tuple[int, int]:
    stages = settings.pipeline_parallel_degree
    if settings.executor != "ray":
        return (num_gpus // stages, stages) if num_gpus else (1, 1)
    _RAY.load()
    if not (settings.tensor_parallel_degree or num_gpus):
        problem = "max means this machine's GPUs, and it has none. Give a number."
        raise settings.refusal("tensor_parallel_degree", problem)
    return settings.tensor_parallel_degree or num_gpus, stages
