"""The built-in entrypoints: what selects each one, and which settings only it reads."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Entrypoint:
    djl_names: tuple[str, ...] = ()  # DJL's values of option.entryPoint, without their "djl_python." prefix
    rolling_batch: str | None = None  # the value of option.rolling_batch that selects it
    model_files: tuple[str, ...] = ()  # patterns of files among the weights, any of which selects it
    settings: tuple[str, ...] = ()  # fields of ModelSettings; a field that no row lists is read by every entrypoint


_LMCACHE = ("kv_transfer_config", "lmcache_config_file", "lmcache_auto_config", "kv_offloading_size")
_SPECULATION = ("speculative_config", "draft_model", "draft_length", "ngram_min", "ngram_max")
_SHARED_WITH_VLLM = (
    *("gpu_memory_utilization", "kv_cache_mb", "kv_cache_dtype", "prefix_caching", "lora_dtype"),
    *_LMCACHE,
    *_SPECULATION,
)
_OUR_ENGINE = ("runner", "compute_dtype", "lora_cache_mb", *_SHARED_WITH_VLLM)

ENTRYPOINTS = {
    "huggingface": Entrypoint(
        djl_names=("huggingface", "deepspeed", "fastertransformer", "lmi_vllm.vllm_async_service"), settings=_OUR_ENGINE
    ),
    "trtllm": Entrypoint(
        djl_names=("tensorrt_llm", "tensorrt_llm_python", "lmi_trtllm.trtllm_async_service"),
        rolling_batch="trtllm",
        model_files=("rank0.engine", "1/*.engine", "*/1/*.engine"),
        settings=(
            *("prefix_caching", "chunked_prefill"),
            *("kv_free_fraction", "tokens_per_block", "scheduler_policy"),
        ),
    ),
    "neuronx": Entrypoint(
        djl_names=("transformers-neuronx", "transformers_neuronx"),
        rolling_batch="tnx",
        settings=(
            *("model_loader", "buckets", "compiled_graph_path", "optimize_level"),
            *("mixed_accumulation", "saturate_infinity", "fuse_qkv", "group_query_attention"),
        ),
    ),
    "openvino": Entrypoint(
        model_files=("openvino_model.xml",), settings=("kv_cache_mb", "prefix_caching", "openvino_device")
    ),
    "vllm": Entrypoint(settings=("executor", "enforce_eager", "chunked_prefill", *_SHARED_WITH_VLLM)),
    "onnx": Entrypoint(),
    "sagemaker": Entrypoint(djl_names=("sagemaker",), settings=_OUR_ENGINE),
}
