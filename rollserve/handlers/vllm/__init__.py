"""The vllm entrypoint: vLLM's engine, on this machine's GPUs or on a Ray cluster's."""

import dataclasses
import logging
import os
from typing import Any

from rollserve.config.model import ModelSettings
from rollserve.handlers.backend import GenerationBackend, LoadContext
from rollserve.handlers.checkpoint import Checkpoint
from rollserve.handlers.vendor.library import Library, extra_remedy
from rollserve.handlers.vendor.model import check_decoder, dtype_name, limits_for
from rollserve.handlers.vllm.engine import VllmEngine

logger = logging.getLogger(__name__)

_VLLM = Library("vllm", "vllm", "LLMEngine", extra_remedy("vllm"))
_SAMPLING = dataclasses.replace(_VLLM, module="vllm.sampling_params", probe="RequestOutputKind")
_ERRORS = dataclasses.replace(_VLLM, module="vllm.exceptions", probe="VLLMValidationError")
_METHODS = dataclasses.replace(_VLLM, module="vllm.model_executor.layers.quantization", probe="QUANTIZATION_METHODS")
_RAY = Library("ray", "ray", "init", "Install it on every machine of the cluster, with `pip install ray`.")


def preflight(context: LoadContext) -> None:
    """Raises StartupError for whatever can be known without the weights."""
    _plan(context)


def load_backend(context: LoadContext) -> GenerationBackend:
    model, keywords = _plan(context)
    vllm, settings = _VLLM.load(), context.model.settings
    if settings.executor == "ray" and model.source.commit:  # the other machines do not have this one's cache
        keywords |= {"model": model.name, "revision": model.source.commit}
    else:
        keywords["model"] = str(model.source.fetch_weights())
    context.report("starting vLLM")
    engine = vllm.LLMEngine.from_engine_args(vllm.EngineArgs(**keywords))
    logger.info(
        "%s, on %d x %d devices", _VLLM.label, keywords["tensor_parallel_size"], keywords["pipeline_parallel_size"]
    )
    limits = limits_for(model.config, settings)
    return model.served_by(VllmEngine(engine, limits, _SAMPLING.load(), _ERRORS.load().VLLMValidationError))


def _plan(context: LoadContext) -> tuple[Checkpoint, dict[str, Any]]:
    """The model, and the keywords for EngineArgs."""
    settings, placement = context.model.settings, context.placement
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    # A forked core would hold our socket open, and the front-end would not see this worker end.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    _VLLM.load()
    if settings.quantize:
        settings.require_quantize_in(*_METHODS.load().QUANTIZATION_METHODS)
    tensor_degree, pipeline_degree = _degrees(settings, len(placement.gpus))
    model = Checkpoint(context)
    check_decoder(model, settings, "vllm")
    return model, {
        "skip_tokenizer_init": True,
        "generation_config": "vllm",  # none of the checkpoint's defaults: each request says all that it wants
        "disable_log_stats": True,
        "trust_remote_code": settings.trust_remote_code,
        "dtype": dtype_name(settings),
        "quantization": None if settings.quantize == "none" else settings.quantize,
        "tensor_parallel_size": tensor_degree,
        "pipeline_parallel_size": pipeline_degree,
        "distributed_executor_backend": settings.executor,
        "enforce_eager": settings.enforce_eager,
        "max_model_len": limits_for(model.config, settings).max_total_tokens,
        "max_num_seqs": settings.max_sequences,
        "max_num_batched_tokens": settings.max_prefill_tokens,
        "enable_prefix_caching": settings.prefix_caching,
        "gpu_memory_utilization": settings.gpu_memory_utilization * placement.memory_share,
        "kv_cache_memory_bytes": int(settings.kv_cache_mb * 2**20) if settings.kv_cache_mb else None,
    }


def _degrees(settings: ModelSettings, num_gpus: int) -> tuple[int, int]:
    stages = settings.pipeline_parallel_degree
    if settings.executor != "ray":
        return (num_gpus // stages, stages) if num_gpus else (1, 1)
    _RAY.load()
    if not (settings.tensor_parallel_degree or num_gpus):
        raise settings.refusal(
            "tensor_parallel_degree", "max means this machine's GPUs, and it has none. Give a number."
        )
    return settings.tensor_parallel_degree or num_gpus, stages
