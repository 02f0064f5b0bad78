"""What vLLM's engine arguments mean where vLLM does not get them. DJL takes each of them as an `option.*` key."""

from typing import NamedTuple

from rollserve.config.entries import fold


class Unsupported(NamedTuple):
    remedy: str
    neutral: tuple[str, ...] = ()  # values that change nothing


_IN_CONFIG = "Make this change in the model's config.json, or install vLLM and set option.entryPoint=vllm."
_BESIDE_WEIGHTS = "Put the tokenizer's files, in transformers' format, beside the weights."
_ON_VLLM = "Install vLLM, and set option.entryPoint=vllm."
_FILE_READERS = (
    *("auto", "hf", "safetensors", "pt", "npcache", "mistral", "fastsafetensors", "instanttensor"),
    *("runai_streamer", "sagemaker_fast_model_loader"),
    "dummy",  # It asks for random weights in order to start sooner, so the real ones serve as well.
)

# These concern what rollserve does itself on every entrypoint, so vLLM never gets them.
OWNED = {
    "option.model": Unsupported("Name the model with option.model_id."),
    "option.tokenizer": Unsupported(_BESIDE_WEIGHTS),
    "option.tokenizer_revision": Unsupported("The tokenizer is that of option.revision."),
    "option.tokenizer_mode": Unsupported(_BESIDE_WEIGHTS, ("auto", "hf", "slow")),
    "option.skip_tokenizer_init": Unsupported("The server always has a tokenizer.", ("false",)),
    "option.tokens_only": Unsupported("The server always has a tokenizer.", ("false",)),
    "option.hf_config_path": Unsupported("Put config.json beside the weights."),
    "option.convert": Unsupported("Choose the task with option.task.", ("auto", "none")),
    "option.pooler_config": Unsupported("Choose the pooling with the key `pooling`."),
    "option.override_pooler_config": Unsupported("Choose the pooling with the key `pooling`."),
    "option.io_processor_plugin": Unsupported("Use input and output formatters."),
    "option.logprobs_mode": Unsupported("Log-probabilities are always the model's own.", ("raw_logprobs",)),
    "option.data_parallel_size": Unsupported("Each group of GPUs gets a worker of its own already.", ("1",)),
    "option.device_ids": Unsupported("Choose the GPUs with load_on_devices."),
    "option.nnodes": Unsupported("Span machines with option.distributed_executor_backend=ray.", ("1",)),
    # vLLM has dropped these two in favour of hf_overrides.
    "option.rope_scaling": Unsupported("Make this change in the model's config.json."),
    "option.rope_theta": Unsupported("Make this change in the model's config.json."),
}
# These change the output, and only vLLM can honour them.
ONLY_ON_VLLM = {
    "option.hf_overrides": Unsupported(_IN_CONFIG, ("{}",)),
    "option.disable_sliding_window": Unsupported(_IN_CONFIG, ("false",)),
    "option.config_format": Unsupported(_ON_VLLM, ("auto", "hf", "mistral")),
    "option.load_format": Unsupported(_ON_VLLM, _FILE_READERS),
    "option.code_revision": Unsupported(_ON_VLLM),
    "option.logits_processors": Unsupported(_ON_VLLM),
    "option.masked_token_ids": Unsupported(_ON_VLLM),
    "option.model_class_overrides": Unsupported(_ON_VLLM),
    "option.model_weights": Unsupported(_ON_VLLM),
    "option.watermark_config": Unsupported(_ON_VLLM),
}
UNSUPPORTED = {fold(key): row for key, row in (OWNED | ONLY_ON_VLLM).items()}

# These change only speed, memory or vLLM's own log.
TUNING = tuple(
    f"option.{name}"
    for name in (
        *("block_size", "num_gpu_blocks_override", "kv_cache_memory_bytes", "calculate_kv_scales"),
        *("swap_space", "cpu_offload_gb", "cpu_offload_gb_per_gpu", "kv_offloading_backend", "preemption_mode"),
        *("prefix_caching_hash_algo", "use_v2_block_manager", "disable_hybrid_kv_cache_manager"),
        *("async_scheduling", "num_scheduler_steps", "scheduling_policy", "scheduler_delay_factor", "stream_interval"),
        *("long_prefill_token_threshold", "max_num_partial_prefills", "max_long_partial_prefills"),
        *("compilation_config", "optimization_level", "performance_mode", "max_seq_len_to_capture"),
        *("cuda_graph_sizes", "cudagraph_capture_sizes", "max_cudagraph_capture_size", "model_impl"),
        *("attention_backend", "attention_config", "moe_backend", "disable_cascade_attn"),
        *("disable_custom_all_reduce", "enable_expert_parallel", "all2all_backend", "enable_eplb"),
        *("download_dir", "max_parallel_loading_workers", "model_loader_extra_config", "safetensors_load_strategy"),
        *("disable_log_stats", "disable_log_requests", "use_tqdm_on_load", "language_model_only", "max_logprobs"),
        *("fully_sharded_loras", "lora_extra_vocab_size", "long_lora_scaling_factors"),
        "seed",  # Every request has a seed of its own.
    )
)
