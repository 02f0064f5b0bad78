"""Plans and loads a model on the huggingface entrypoint."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import cast

from safetensors import SafetensorError

from rollserve.config import lmcache
from rollserve.config.model import ModelSettings
from rollserve.config.tasks import ENCODER_FIELDS
from rollserve.engine.build import build_engine
from rollserve.engine.interface import MemoryEstimate
from rollserve.engine.plain_config import PlainConfig
from rollserve.engine.plan import EngineOptions, EnginePlan
from rollserve.engine.precision import Precision
from rollserve.engine.runners.base import UnsupportedModelError
from rollserve.engine.runners.native.encoder import NativeEncoder, Output
from rollserve.engine.sizing import estimate_memory, free_memory
from rollserve.engine.weights.files import explained, unreadable
from rollserve.errors import StartupError
from rollserve.handlers.backend import Backend, BackendPlan, LoadContext, PipelineBackend
from rollserve.handlers.checkpoint.adapted import AdaptedCheckpoint, refusing
from rollserve.handlers.checkpoint.files import Checkpoint
from rollserve.handlers.checkpoint.json_files import read_json
from rollserve.handlers.checkpoint.onnx import choose_onnx_file, refuse_jvm_formats
from rollserve.handlers.checkpoint.tasks import (
    CLASSIFICATION,
    EMBEDDING,
    GENERATION,
    RERANKING,
    TAGGING,
    choose_task,
    outline,
)
from rollserve.handlers.huggingface.adapters import adapter_options, adapter_rules, is_better_unmerged
from rollserve.handlers.huggingface.encoders import native
from rollserve.handlers.huggingface.precision import (
    PRECISION_FIELDS,
    asks_for_bitsandbytes,
    plan_bitsandbytes,
    plan_generation,
    precision_of,
    warn_of,
    warn_of_widening,
)
from rollserve.handlers.huggingface.speculation import plan_speculation
from rollserve.handlers.huggingface.translators import TRANSLATORS, as_jvm_engine

logger = logging.getLogger(__name__)

_GENERATION_FIELDS = (*PRECISION_FIELDS, "speculative_config", "draft_model")


def plan_backend(model: Checkpoint, context: LoadContext) -> BackendPlan:
    settings = context.model.settings
    if context.placement.gpus:
        _check_cuda()
    task, onnx_file = task_of(model, settings), _onnx_file(model, settings)
    if onnx_file:  # DJL too infers the engine from the file.
        context = replace(context, model=context.model.with_settings(engine="OnnxRuntime"))
        settings = context.model.settings
    if model.source.gguf_files and not (task in GENERATION and settings.allows_rolling_batch):
        raise StartupError(
            f"{model.name} is a GGUF file, which serves only text generation in a rolling batch. Remove option.task, "
            "batch_size, option.enable_streaming and option.rolling_batch, or serve the model's original repository."
        )
    if task in GENERATION and settings.allows_rolling_batch and not onnx_file:
        return _plan_generation(task, model, context)
    warn_of(settings, _GENERATION_FIELDS, task)
    is_translated = settings.has_jvm_engine and task not in GENERATION
    if task in (EMBEDDING, RERANKING) or (is_translated and task == CLASSIFICATION):
        plan = _plan_encoder(task, model, onnx_file, context)
    elif onnx_file:
        raise StartupError(
            f"{model.name} is an ONNX model for {task}, and such a file serves only for {EMBEDDING}, {RERANKING} and "
            f"{CLASSIFICATION}. Set option.task to one of those, or serve the original checkpoint."
        )
    else:
        _check_pipeline_settings(task, settings, is_translated=is_translated)
        plan = _plan_task(task, model, context)
    if is_translated:
        return replace(plan, load=lambda: as_jvm_engine(cast(PipelineBackend, plan.load()), settings))
    return plan


def _check_cuda() -> None:
    import torch

    if not torch.cuda.is_available():
        raise StartupError(
            f"This machine has a GPU, but torch {torch.__version__} cannot use it. Install a CUDA build of torch that "
            "fits the driver, or set load_on_devices=-1 to serve on the CPU."
        )


def task_of(model: Checkpoint, settings: ModelSettings) -> str:
    """An ONNX file or sentence-transformers' modules may come with no config.json that transformers can read."""
    if _onnx_file(model, settings):
        return choose_task(model.folder, outline(model.folder), replace(settings, engine="OnnxRuntime"), model.name)
    config = outline(model.folder) if (model.folder / "modules.json").is_file() else model.light_config
    return choose_task(model.folder, config, settings, model.name)


def _onnx_file(model: Checkpoint, settings: ModelSettings) -> str | None:
    files = model.source.sizes(model.folder)
    if (file := choose_onnx_file(files, model.folder.name, settings)) is None:
        refuse_jvm_formats(files, model.name)
    return file


def _check_pipeline_settings(task: str, settings: ModelSettings, *, is_translated: bool) -> None:
    """DJL's Python engine does not read the translators' arguments either, so there they only draw a warning."""
    if is_translated:
        if task not in TRANSLATORS:
            raise settings.refusal("engine", f"{task} is served only in the Python engine's shapes. Set engine=Python.")
        settings.refuse_unsupported_arguments()
    for field in filter(settings.changes, ENCODER_FIELDS):
        if is_translated:
            raise settings.refusal(field, f"this is not supported for {task}. Remove it.")
        warn_of(settings, [field], task)


def _plan_generation(task: str, model: Checkpoint, context: LoadContext) -> BackendPlan:
    if context.model.settings.prefers_vllm:
        logger.warning("the settings ask for vLLM, which is not installed; serving on rollserve's own engine")
    _check_pipeline_settings(task, context.model.settings, is_translated=False)
    model.check_text()
    context.notes.begin("weights")
    model.check_quantization()
    options, weights, own_adapter = _engine_options(context), model, None
    if isinstance(model, AdaptedCheckpoint) and is_better_unmerged(model, options):
        weights, own_adapter = model.base, model.lora
    engine = replace(plan_generation(weights, options, context), own_adapter=own_adapter)
    if engine.reasons:
        model.require_transformers(f"the {engine.runner} runner serves")
    context.notes.begin("weights")
    are_shapes_checked = engine.weights.tensors is not None if engine.runner == "native" else weights.check_tensors()
    memory = _estimate(engine, context)
    load_tower = None
    if kind := model.media_kind(context.model.settings):
        from rollserve.handlers.huggingface.media import plan_tower  # A text model is spared this slow import.

        load_tower, memory = plan_tower(model, kind, engine, context, partial(_estimate, engine)) or (None, memory)
    speculation = plan_speculation(model, engine, memory, context)

    def load() -> Backend:
        fetched = weights.fetched(engine)
        tower = load_tower() if load_tower else None  # The KV cache is sized from the memory that this leaves.
        built = build_engine(fetched, context.report, speculation)
        return replace(model.served_by(built, built.adapters), media=tower if built.runner.paged else None)

    return BackendPlan(
        load=lambda: _load(model, load),
        task=task if engine.config.is_encoder_decoder else "text-generation",
        tokenizer=model.light_tokenizer,
        runner=engine.runner,
        reasons=engine.reasons,
        are_shapes_checked=are_shapes_checked,
        memory=memory,
        open_adapter=adapter_rules(weights, engine).open if options.adapters else None,
    )


def _plan_task(task: str, model: Checkpoint, context: LoadContext) -> BackendPlan:
    model.check_quantization()
    if task not in (CLASSIFICATION, TAGGING):
        native.passed_over(f"a pipeline serves {task}", model, context)
        return _plan_pipeline(task, model, context)
    try:
        return _plan_classifier(task, model, context)
    except UnsupportedModelError as reason:
        why = native.passed_over(str(reason), model, context)
    return replace(_plan_pipeline(task, model, context), reasons=(why,))


def _plan_classifier(task: str, model: Checkpoint, context: LoadContext) -> BackendPlan:
    from rollserve.handlers.huggingface.encoders.classifiers import PIPELINES
    from rollserve.handlers.huggingface.encoders.plan import backend_of

    source = native.plan_native(model, Output.TEXT_SCORES if task == CLASSIFICATION else Output.TOKEN_SCORES, context)
    model.check_tokenizer()
    if model.needs_transformers:
        raise UnsupportedModelError(model.needs_transformers)
    if asks_for_bitsandbytes(model, context):
        raise UnsupportedModelError("the settings ask for bitsandbytes")

    def serve(encoder: NativeEncoder) -> Backend:
        return backend_of(task, PIPELINES[task](encoder, model.light_tokenizer), "native", context)

    return BackendPlan(
        load=lambda: _load(model, lambda: source.load(serve, lambda: _plan_pipeline(task, model, context).load())),
        task=task,
        runner="native",
        are_shapes_checked=source.are_shapes_checked,
        memory=_estimate(
            EnginePlan(model.light_config, model.weights, _encoder_options(context), 0, "native"), context
        ),
    )


def _plan_pipeline(task: str, model: Checkpoint, context: LoadContext) -> BackendPlan:
    from rollserve.handlers.huggingface.pipelines import plan_pipeline  # The native runner is spared this slow import.

    bits = plan_bitsandbytes(model, context, is_pipeline=True)
    pipeline = plan_pipeline(task, model, context)
    context.notes.begin("weights")
    options = replace(_engine_options(context), bitsandbytes_bits=bits)
    without_cache = EnginePlan(model.config, model.weights, options, window=0, runner="pipeline")
    return BackendPlan(
        load=lambda: _load(model, lambda: pipeline.load(model.fetch_weights(), bits)),
        task=task,
        runner=without_cache.runner,
        are_shapes_checked=model.check_tensors(pipeline.auto_class, pipeline.optional_weights),
        memory=_estimate(without_cache, context),
    )


def _plan_encoder(task: str, model: Checkpoint, onnx_file: str | None, context: LoadContext) -> BackendPlan:
    from rollserve.handlers.huggingface.encoders.plan import plan_encoder

    plan_bitsandbytes(model, context, is_pipeline=False)
    encoder, raw = plan_encoder(task, model, onnx_file, context), read_json(model.folder / "config.json", dict)
    config = PlainConfig(dtype=raw.get("dtype") or raw.get("torch_dtype"))
    config = model.light_config if encoder.computer.weights.method else config
    without_cache = EnginePlan(
        config, encoder.computer.weights, _encoder_options(context), window=0, runner=encoder.computer.runner
    )
    return BackendPlan(
        load=lambda: _load(model, encoder.load),
        model_type=raw.get("model_type") or task,
        task=task,
        runner=without_cache.runner,
        reasons=encoder.computer.reasons,
        are_shapes_checked=encoder.computer.are_shapes_checked,
        memory=_estimate(without_cache, context),
    )


def _estimate(engine: EnginePlan, context: LoadContext) -> MemoryEstimate | None:
    context.notes.begin("memory")
    place, free = free_memory(context.placement.gpus, engine.options.gpu_memory_utilization)
    free = max(0, free - context.reserved_bytes)
    warn_of_widening(engine)
    return estimate_memory(engine, place, free, context.num_workers) if engine.weights.counts else None


def _encoder_options(context: LoadContext) -> EngineOptions:
    options = _engine_options(context)
    return options if options.num_gpus else replace(options, precision=Precision(weights=native.native_width(context)))


def _engine_options(context: LoadContext) -> EngineOptions:
    settings, placement = context.model.settings, context.placement
    return EngineOptions(
        runner=settings.runner,
        precision=precision_of(settings),
        trust_remote_code=settings.trust_remote_code,
        max_sequences=settings.max_sequences,
        max_prefill_tokens=settings.max_prefill_tokens,
        max_model_len=settings.max_model_len,
        kv_cache_mb=settings.kv_cache_mb,
        prefix_caching=settings.prefix_caching,
        prefix_cache_mb=lmcache.prefix_cache_mb(context.model, on_gpu=bool(placement.gpus)),
        adapters=adapter_options(settings),
        num_threads=placement.num_threads,
        num_gpus=len(placement.gpus),
        gpu_memory_utilization=settings.gpu_memory_utilization,
        memory_share=placement.memory_share,
        shared_weights=context.shared_weights,
    )


def _load(model: Checkpoint, load: Callable[[], Backend]) -> Backend:
    try:
        with explained(model.name), refusing(model.name):
            return load()
    except (OSError, SafetensorError) as error:
        raise unreadable(model.folder, error) from error
