"""The huggingface entrypoint: text generation on our own engine."""

import logging

import torch
import transformers
from safetensors import SafetensorError
from transformers import PretrainedConfig

from rollserve.config.model import ModelSettings
from rollserve.engine.build import EngineOptions, build_engine
from rollserve.errors import StartupError
from rollserve.handlers import checkpoint
from rollserve.handlers.backend import Backend, LoadContext
from rollserve.handlers.sources import ModelSource

logger = logging.getLogger(__name__)

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_TASKS = ("text-generation", "text2text-generation", "conversational")
_GENERATIVE = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "MTModel")


def load_backend(context: LoadContext) -> Backend:
    transformers.logging.disable_progress_bar()
    settings = context.model.settings
    _check_settings(settings)
    options = _engine_options(context)
    source = ModelSource(context)
    folder = source.fetch_config()
    config = checkpoint.load_config(folder, source.name, trust_remote_code=settings.trust_remote_code)
    _check_generative(config, source.name, settings)
    tokenizer = checkpoint.load_tokenizer(folder, context.model)
    folder = source.fetch_weights()
    try:
        engine = build_engine(folder, config, options, context.report)
    except (OSError, SafetensorError) as error:
        raise StartupError(
            f"Cannot load the weights of {source.name}: {error}. If a file is missing or cut short, fetch it again."
        ) from error
    return Backend(engine, tokenizer, checkpoint.eos_token_ids(folder, config, tokenizer))


def _check_settings(settings: ModelSettings) -> None:
    if settings.rolling_batch == "disable":
        raise settings.refusal("rolling_batch", "generation is served only in a rolling batch. Set this to auto.")
    if settings.batch_size > 1:
        raise settings.refusal(
            "batch_size",
            "dynamic batching is not supported. Remove this; option.max_rolling_batch_size sets the batch.",
        )
    if settings.rolling_batch == "vllm":
        logger.warning("option.rolling_batch=vllm: serving on rollserve's own engine, not on vLLM")
    if settings.task not in (None, *_TASKS):
        raise settings.refusal("task", f"only these tasks are supported: {', '.join(_TASKS)}.")
    if (settings.quantize or "none").lower() not in ("none", "int8"):
        raise settings.refusal(
            "quantize", "the huggingface entrypoint supports int8, on CPU. Use that, or remove this."
        )


def _check_generative(config: PretrainedConfig, name: str, settings: ModelSettings) -> None:
    if settings.task or not config.architectures or any(kind.endswith(_GENERATIVE) for kind in config.architectures):
        return
    raise StartupError(
        f"{name} is a {config.architectures[0]}, and rollserve serves only models that generate text. "
        "If this one does, set option.task=text-generation."
    )


def _engine_options(context: LoadContext) -> EngineOptions:
    settings, placement = context.model.settings, context.placement
    if placement.gpus and not torch.cuda.is_available():
        raise StartupError(
            f"This machine has a GPU, but torch {torch.__version__} cannot use it. Install a CUDA build of torch that "
            "fits the driver, or set load_on_devices=-1 to serve on the CPU."
        )
    return EngineOptions(
        runner=settings.runner,
        dtype=_DTYPES.get(settings.dtype),
        int8="int8" in (settings.dtype, (settings.quantize or "").lower()),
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
