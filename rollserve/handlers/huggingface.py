"""The huggingface entrypoint: generation on our own engine, and every other task on transformers' pipelines."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers
from safetensors import SafetensorError
from transformers import PretrainedConfig

from rollserve.engine.build import EngineOptions, build_engine
from rollserve.errors import StartupError
from rollserve.handlers import checkpoint
from rollserve.handlers.backend import GenerationBackend, LoadContext, PipelineBackend
from rollserve.handlers.hub import ModelSource
from rollserve.handlers.pipelines.tasks import GENERATION, choose_task

logger = logging.getLogger(__name__)


def load_backend(context: LoadContext) -> GenerationBackend | PipelineBackend:
    transformers.logging.disable_progress_bar()
    settings = context.model.settings
    if context.placement.gpus and not torch.cuda.is_available():
        raise StartupError(
            f"This machine has a GPU, but torch {torch.__version__} cannot use it. Install a CUDA build of torch that "
            "fits the driver, or set load_on_devices=-1 to serve on the CPU."
        )
    source = ModelSource(context)
    folder = source.fetch_config()
    config = checkpoint.load_config(folder, source.name, trust_remote_code=settings.trust_remote_code)
    task = choose_task(folder, config, settings, source.name)
    if task in GENERATION and settings.allows_rolling_batch:
        return _load_engine(folder, config, source, context)

    from rollserve.handlers.pipelines import backend  # late: it costs seconds that the native runner does not need

    backend.check_task(task, context)
    with _weights_explained(source.name):
        loaded = backend.load_pipeline(task, source.fetch_weights(), config, context)
    logger.info("%s, in dynamic batches of up to %d", task, settings.batch_size)
    return loaded


def _load_engine(
    folder: Path, config: PretrainedConfig, source: ModelSource, context: LoadContext
) -> GenerationBackend:
    settings, placement = context.model.settings, context.placement
    if settings.rolling_batch == "vllm":
        logger.warning("option.rolling_batch=vllm: serving on rollserve's own engine, not on vLLM")
    tokenizer = checkpoint.load_tokenizer(folder, context.model)
    options = EngineOptions(
        runner=settings.runner,
        dtype=checkpoint.DTYPES.get(settings.dtype),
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
    with _weights_explained(source.name):
        engine = build_engine(source.fetch_weights(), config, options, context.report)
    return GenerationBackend(
        engine, tokenizer, checkpoint.eos_token_ids(folder, config, tokenizer), config, source.commit
    )


@contextmanager
def _weights_explained(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise StartupError(
            f"Cannot load the weights of {name}: {error}. If a file is missing or cut short, fetch it again."
        ) from error
