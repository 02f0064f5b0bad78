"""Plans and loads a model on the huggingface entrypoint."""

import logging
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from safetensors import SafetensorError

from rollserve.engine.build import build_engine
from rollserve.engine.interface import MemoryEstimate
from rollserve.engine.plan import EngineOptions, EnginePlan, plan_engine
from rollserve.engine.sizing import estimate_memory, free_memory
from rollserve.engine.weights import unreadable
from rollserve.errors import StartupError
from rollserve.handlers.backend import Backend, BackendPlan, LoadContext
from rollserve.handlers.checkpoint.files import DTYPES, Checkpoint
from rollserve.handlers.checkpoint.tasks import GENERATION, choose_task

logger = logging.getLogger(__name__)


def plan_backend(model: Checkpoint, context: LoadContext) -> BackendPlan:
    settings = context.model.settings
    transformers.logging.disable_progress_bar()
    if context.placement.gpus and not torch.cuda.is_available():
        raise StartupError(
            f"This machine has a GPU, but torch {torch.__version__} cannot use it. Install a CUDA build of torch that "
            "fits the driver, or set load_on_devices=-1 to serve on the CPU."
        )
    settings.require_quantize_in("int8")
    task = choose_task(model.folder, model.config, settings, model.name)
    model.check_quantization()
    is_rolling = task in GENERATION and settings.allows_rolling_batch
    return (_plan_generation if is_rolling else _plan_pipeline)(task, model, context)


def _plan_generation(task: str, model: Checkpoint, context: LoadContext) -> BackendPlan:
    if context.model.settings.prefers_vllm:
        logger.warning("the settings ask for vLLM, which is not installed; serving on rollserve's own engine")
    model.check_text()
    context.notes.begin("weights")
    weights = model.weights
    context.notes.begin("runner")
    engine = plan_engine(model.config, weights, _engine_options(context))
    context.notes.begin("weights")
    are_shapes_checked = weights.tensors is not None if engine.runner == "native" else model.check_tensors()
    return BackendPlan(
        load=lambda: _load(model, lambda folder: model.served_by(build_engine(folder, engine, context.report))),
        task=task,
        tokenizer=model.tokenizer,
        runner=engine.runner,
        reasons=engine.reasons,
        are_shapes_checked=are_shapes_checked,
        memory=_estimate(engine, model, context),
    )


def _plan_pipeline(task: str, model: Checkpoint, context: LoadContext) -> BackendPlan:
    from rollserve.handlers.huggingface.pipelines import plan_pipeline  # The native runner is spared this slow import.

    pipeline = plan_pipeline(task, model, context)
    context.notes.begin("weights")
    without_cache = EnginePlan(model.config, _engine_options(context), window=0, runner="pipeline")
    return BackendPlan(
        load=lambda: _load(model, pipeline.load),
        task=task,
        runner=without_cache.runner,
        are_shapes_checked=model.check_tensors(pipeline.auto_class, pipeline.optional_weights),
        memory=_estimate(without_cache, model, context),
    )


def _estimate(engine: EnginePlan, model: Checkpoint, context: LoadContext) -> MemoryEstimate | None:
    context.notes.begin("memory")
    place, free = free_memory(context.placement.gpus, engine.options.gpu_memory_utilization)
    free = max(0, free - context.reserved_bytes)
    return estimate_memory(engine, model.weights, place, free, context.num_workers) if model.weights.counts else None


def _engine_options(context: LoadContext) -> EngineOptions:
    settings, placement = context.model.settings, context.placement
    return EngineOptions(
        runner=settings.runner,
        dtype=DTYPES.get(settings.dtype),
        int8="int8" in (settings.dtype, settings.quantize),
        trust_remote_code=settings.trust_remote_code,
        max_sequences=settings.max_sequences,
        max_prefill_tokens=settings.max_prefill_tokens,
        max_model_len=settings.max_model_len,
        kv_cache_mb=settings.kv_cache_mb,
        prefix_caching=settings.prefix_caching,
        num_threads=placement.num_threads,
        num_gpus=len(placement.gpus),
        gpu_memory_utilization=settings.gpu_memory_utilization,
        memory_share=placement.memory_share,
    )


def _load(model: Checkpoint, load: Callable[[Path], Backend]) -> Backend:
    try:
        return load(model.source.fetch_weights())
    except (OSError, SafetensorError) as error:
        raise unreadable(model.folder, error) from error
