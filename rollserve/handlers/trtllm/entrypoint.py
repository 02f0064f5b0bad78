"""Plans and loads a model on the trtllm entrypoint."""

import dataclasses
import logging
from typing import Any

from rollserve.config.model import ModelSettings
from rollserve.errors import StartupError
from rollserve.handlers.backend import BackendPlan, GenerationBackend, LoadContext
from rollserve.handlers.checkpoint.files import Checkpoint
from rollserve.handlers.checkpoint.quantization import describes
from rollserve.handlers.trtllm.adapters import TrtllmAdapters, adapter_rules, config_keywords
from rollserve.handlers.trtllm.engine import TrtllmEngine
from rollserve.handlers.trtllm.prebuilt import Prebuilt
from rollserve.handlers.vendor.library import Library, extra_remedy
from rollserve.handlers.vendor.model import check_decoder, dtype_name, limits_for, vendor_plan

logger = logging.getLogger(__name__)

_REMEDY = (
    "It needs Python 3.12, an NVIDIA driver, CUDA 13 and OpenMPI, as in NVIDIA's TensorRT-LLM image. "
    f"{extra_remedy('trtllm')}"
)
_TRTLLM = Library("tensorrt-llm", "tensorrt_llm", "LLM", _REMEDY)
_FOR_ENGINES = dataclasses.replace(_TRTLLM, module="tensorrt_llm._tensorrt_engine")
_CONFIGS = dataclasses.replace(_TRTLLM, module="tensorrt_llm.llmapi", probe="KvCacheConfig")
_ERRORS = dataclasses.replace(_TRTLLM, module="tensorrt_llm.executor.utils", probe="RequestError")
_LORA_CONFIGS = dataclasses.replace(_TRTLLM, module="tensorrt_llm.lora_helper", probe="LoraConfig")
_LORA_REQUESTS = dataclasses.replace(_TRTLLM, module="tensorrt_llm.executor.request", probe="LoRARequest")
_DEFAULT_STEP_TOKENS = 8192


def plan_backend(model: Checkpoint, context: LoadContext) -> BackendPlan:
    settings, num_gpus = context.model.settings, len(context.placement.gpus)
    _TRTLLM.load()
    if not num_gpus:
        raise StartupError(
            "The trtllm entrypoint needs an NVIDIA GPU, and this worker has none. Check nvidia-smi, "
            "CUDA_VISIBLE_DEVICES and load_on_devices; or use option.entryPoint=huggingface."
        )
    if settings.quantization and not describes(settings, model.quantization_kinds):
        raise settings.refusal(
            settings.quantization_field,
            "TensorRT-LLM takes the quantization from the checkpoint. Serve one that is quantized already, as by "
            "NVIDIA's Model Optimizer, and remove this.",
        )
    keywords: dict[str, Any] = {
        "skip_tokenizer_init": True,
        "trust_remote_code": settings.trust_remote_code,
        "tensor_parallel_size": num_gpus // settings.pipeline_parallel_degree,
        "pipeline_parallel_size": settings.pipeline_parallel_degree,
        "max_batch_size": settings.max_sequences,
        "max_num_tokens": settings.max_prefill_tokens or _DEFAULT_STEP_TOKENS,
        "enable_chunked_prefill": settings.chunked_prefill,
        **_cache_keywords(settings, context.placement.memory_share),
    }
    if prebuilt := Prebuilt.of(model, _TRTLLM.load().__version__):
        _FOR_ENGINES.load()
        model.folder, model.raw_config, model.config = prebuilt.tokenizer_folder, prebuilt.raw_config, prebuilt.config
        keywords |= prebuilt.fit(keywords, num_gpus) | {"gather_generation_logits": True}  # Logprobs need this.
    else:
        # The default sampler accepts the penalties and the seed, and ignores them.
        keywords |= {"dtype": dtype_name(settings), "sampler_type": "TRTLLMSampler"}
    check_decoder(model, settings, "trtllm")
    rules = None
    if settings.has_adapters:
        if prebuilt:
            raise settings.refusal(
                settings.adapters_field, "a prebuilt engine takes no adapters. Serve its checkpoint."
            )
        rules = adapter_rules(model, settings)
        keywords["lora_config"] = _LORA_CONFIGS.load().LoraConfig(**config_keywords(settings))

    limits = limits_for(model.config, settings)
    if not keywords["enable_chunked_prefill"]:  # A prompt must then fit one step.
        most = min(limits.max_prompt_tokens, keywords["max_num_tokens"])
        limits = dataclasses.replace(limits, max_prompt_tokens=min(most, prebuilt.max_input_len) if prebuilt else most)
    keywords["max_seq_len"] = limits.max_total_tokens

    def load() -> GenerationBackend:
        folder = prebuilt.folder if prebuilt else model.fetch_folder()
        context.report("starting TensorRT-LLM")
        llm = (_FOR_ENGINES if prebuilt else _TRTLLM).load().LLM(str(folder), **keywords)
        logger.info("%s, on %s", _TRTLLM.label, "a prebuilt engine" if prebuilt else "its PyTorch back-end")
        engine = TrtllmEngine(
            llm,
            limits,
            sampling_params=_TRTLLM.load().SamplingParams,
            request_error=_ERRORS.load().RequestError,
            is_prebuilt=bool(prebuilt),
            stall_timeout_s=settings.predict_timeout_s,
        )
        context.health_checks.append(engine.check_health)
        adapters = TrtllmAdapters(_LORA_REQUESTS.load().LoRARequest, rules, settings) if rules else None
        return model.served_by(engine, adapters)

    return vendor_plan(model, load, rules)


def _cache_keywords(settings: ModelSettings, memory_share: float) -> dict[str, Any]:
    configs = _CONFIGS.load()
    keywords = {
        "kv_cache_config": configs.KvCacheConfig(
            free_gpu_memory_fraction=settings.kv_free_fraction * memory_share,
            enable_block_reuse=settings.prefix_caching,
            **({"tokens_per_block": settings.tokens_per_block} if settings.tokens_per_block else {}),
        )
    }
    if settings.scheduler_policy:
        policy = configs.CapacitySchedulerPolicy[settings.scheduler_policy.upper()]
        keywords["scheduler_config"] = configs.SchedulerConfig(capacity_scheduler_policy=policy)
    return keywords
