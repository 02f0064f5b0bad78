"""The huggingface entrypoint: generation on our own engine, and every other task on transformers' pipelines."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import transformers
from safetensors import SafetensorError

from rollserve.engine.build import EngineOptions, build_engine
from rollserve.errors import StartupError
from rollserve.handlers.backend import GenerationBackend, LoadContext, PipelineBackend
from rollserve.handlers.checkpoint import DTYPES, Checkpoint
from rollserve.handlers.forecast import check_before_download
from rollserve.handlers.pipelines.tasks import GENERATION, choose_task

logger = logging.getLogger(__name__)


def preflight(context: LoadContext) -> None:
    """Raises StartupError for whatever can be known without the weights."""
    _plan(context)


def load_backend(context: LoadContext) -> GenerationBackend | PipelineBackend:
    transformers.logging.disable_progress_bar()
    model, task = _plan(context)
    check_before_download(model, task, context)
    if _uses_engine(task, context):
        return _load_engine(model, context)

    from rollserve.handlers.pipelines import backend

    with _weights_explained(model.name):
        loaded = backend.load_pipeline(task, model.source.fetch_weights(), model.config, context)
    logger.info("%s, in dynamic batches of up to %d", task, context.model.settings.batch_size)
    return loaded


def _plan(context: LoadContext) -> tuple[Checkpoint, str]:
    if context.placement.gpus and not torch.cuda.is_available():
        raise StartupError(
            f"This machine has a GPU, but torch {torch.__version__} cannot use it. Install a CUDA build of torch that "
            "fits the driver, or set load_on_devices=-1 to serve on the CPU."
        )
    context.model.settings.require_quantize_in("int8")
    model = Checkpoint(context)
    task = choose_task(model.folder, model.config, context.model.settings, model.name)
    if _uses_engine(task, context):
        model.check_text()
    else:
        from rollserve.handlers.pipelines import backend  # late: it costs seconds that the native runner does not need

        backend.check_task(task, context)
    return model, task


def _uses_engine(task: str, context: LoadContext) -> bool:
    return task in GENERATION and context.model.settings.allows_rolling_batch


def _load_engine(model: Checkpoint, context: LoadContext) -> GenerationBackend:
    settings, placement = context.model.settings, context.placement
    if settings.prefers_vllm:
        logger.warning("the settings ask for vLLM, which is not installed; serving on rollserve's own engine")
    options = EngineOptions(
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
    with _weights_explained(model.name):
        return model.served_by(build_engine(model.source.fetch_weights(), model.config, options, context.report))


@contextmanager
def _weights_explained(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise StartupError(
            f"Cannot load the weights of {name}: {error}. If a file is missing or cut short, fetch it again."
        ) from error
