"""Plans and loads a model on the vllm entrypoint."""

import dataclasses
import logging
import os
from typing import Any

from rollserve.errors import StartupError
from rollserve.handlers.backend import BackendPlan, GenerationBackend, LoadContext
from rollserve.handlers.checkpoint.files import Checkpoint
from rollserve.handlers.checkpoint.processor import or_text_alone
from rollserve.handlers.vendor.model import check_decoder, limits_for, stored_bytes, vendor_plan
from rollserve.handlers.vllm.adapters import VllmAdapters, adapter_keywords, adapter_rules
from rollserve.handlers.vllm.arguments import VLLM, engine_keywords
from rollserve.handlers.vllm.engine import VllmEngine
from rollserve.handlers.vllm.lmcache import lmcache_variables
from rollserve.handlers.vllm.media import VllmMediaReader

logger = logging.getLogger(__name__)

_SAMPLING = dataclasses.replace(VLLM, module="vllm.sampling_params", probe="RequestOutputKind")
_ERRORS = dataclasses.replace(VLLM, module="vllm.exceptions", probe="VLLMValidationError")


def plan_backend(model: Checkpoint, context: LoadContext) -> BackendPlan:
    settings = context.model.settings
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    # A forked core would hold our socket open, and the front-end would not see this worker end.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    vllm = VLLM.load()
    check_decoder(model, settings, "vllm")
    keywords = engine_keywords(context) | (adapter_keywords(settings) if settings.has_adapters else {})
    kind = model.media_kind(settings)
    media = or_text_alone(kind, lambda: VllmMediaReader(model, kind, settings)) if kind else None
    keywords |= media.engine_keywords if media else {}
    rules = adapter_rules(model, settings) if settings.has_adapters else None
    os.environ.update(lmcache_variables(context, stored_bytes(model)))
    limits = limits_for(_overridden_config(model, keywords) if keywords.get("hf_overrides") else model.config, settings)

    def load() -> GenerationBackend:
        source = {"model": model.name, "revision": model.hub_commit}
        if not (settings.executor == "ray" and model.hub_commit):  # Ray's other machines do not have our cache.
            source = {"model": str(model.fetch_folder())}
        context.report("starting vLLM")
        arguments = vllm.EngineArgs(**keywords, **source, max_model_len=limits.max_total_tokens)
        library = vllm.LLMEngine.from_engine_args(arguments)
        engine = VllmEngine(library, limits, _SAMPLING.load(), _ERRORS.load().VLLMValidationError)
        context.health_checks.append(engine.check_health)
        degrees = arguments.tensor_parallel_size, arguments.pipeline_parallel_size
        logger.info("%s, on %d x %d devices", VLLM.label, *degrees)
        adapters = VllmAdapters(library, rules, settings) if rules else None
        return dataclasses.replace(model.served_by(engine, adapters), media=media)

    return vendor_plan(model, load, rules)


def _overridden_config(model: Checkpoint, keywords: dict[str, Any]) -> Any:
    """option.hf_overrides may change the context window. vLLM takes seconds to apply it."""
    try:
        return VLLM.load().EngineArgs(**keywords, model=str(model.folder)).create_model_config().hf_config
    except ValueError as error:
        raise StartupError(f"vLLM does not accept {model.name} with option.hf_overrides: {error}") from error
