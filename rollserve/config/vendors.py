"""The settings that come from vendors' engines."""

from dataclasses import dataclass, replace
from typing import Any

from rollserve.config import kinds, vllm_arguments
from rollserve.config.kinds import BOOLEAN, TEXT, choice, integer, positive
from rollserve.config.schema import Settings, built_in

_LENGTHS = kinds.Kind(
    "a list such as 256,1024",
    lambda text: tuple(sorted({integer(2).parse(part.strip()) for part in text.strip("[]").split(",")})),
)


@dataclass(frozen=True, kw_only=True)
class VendorSettings(Settings):
    max_input_len: int | None = built_in("option.max_input_len", integer(1), None, "Most prompt tokens")
    max_output_len: int | None = built_in("option.max_output_len", integer(1), None, "Most output tokens")
    max_beam_width: int = built_in(
        "option.max_beam_width", kinds.Kind("1", integer(1, 1).parse), 1, "Beam search is not supported"
    )
    chunked_prefill: bool = built_in(
        "option.enable_chunked_prefill",
        BOOLEAN,
        True,
        "trtllm, vllm: split long prompts",
        "option.enable_chunked_context",
    )
    kv_free_fraction: float = built_in(
        "option.kv_cache_free_gpu_mem_fraction",
        positive(1),
        0.9,
        "trtllm: part of the free memory for the KV cache",
        "option.free_gpu_memory_fraction",
    )
    tokens_per_block: int | None = built_in("option.tokens_per_block", integer(1), None, "trtllm: size of a KV block")
    scheduler_policy: str | None = built_in(
        "option.batch_scheduler_policy",
        choice("max_utilization", "guaranteed_no_evict"),
        None,
        "trtllm: whether a running request may be paused",
    )
    model_loader: str = built_in(
        "option.model_loader",
        choice("auto", "nxdi", "tnx", aliases={"vllm": "auto"}),
        "auto",
        "neuronx: library to use",
    )
    buckets: tuple[int, ...] = built_in(
        "option.context_length_estimate", _LENGTHS, (), "neuronx: lengths to compile for (default: powers of two)"
    )
    compiled_graph_path: str | None = built_in(
        "option.compiled_graph_path", TEXT, None, "neuronx: the compiler's cache, a folder or `s3://` URL"
    )
    optimize_level: int | None = built_in(
        "option.neuron_optimize_level", integer(1, 3), None, "neuronx: the compiler's `-O` level"
    )
    mixed_accumulation: bool = built_in(
        "option.enable_mixed_precision_accumulation", BOOLEAN, False, "neuronx: pass the compiler flag of this name"
    )
    saturate_infinity: bool = built_in(
        "option.enable_saturate_infinity", BOOLEAN, False, "neuronx: pass the compiler flag of this name"
    )
    fuse_qkv: bool = built_in("option.fuse_qkv", BOOLEAN, False, "neuronx: fuse the Q, K and V projections")
    group_query_attention: str | None = built_in(
        "option.group_query_attention",
        choice("shard-over-heads", "shard-over-batch", "replicated-heads", "all-gather-heads"),
        None,
        "neuronx, with transformers-neuronx: how KV heads are spread over cores",
    )
    openvino_device: str = built_in("option.openvino_device", TEXT, "CPU", "openvino: `CPU`, `GPU` or `GPU.1`")
    executor: str | None = built_in(
        "option.distributed_executor_backend", choice("mp", "ray"), None, "vllm: `ray` spans a cluster's machines"
    )
    enforce_eager: bool = built_in("option.enforce_eager", BOOLEAN, False, "vllm: turn CUDA graphs off")
    kv_transfer_config: dict[str, Any] | None = built_in(
        "option.kv_transfer_config",
        replace(kinds.JSON_OBJECT, is_secret=True),
        None,
        "vLLM's KV connector; `LMCacheConnectorV1` turns on [LMCache](backends.md#lmcache)",
    )
    lmcache_config_file: str | None = built_in(
        "option.lmcache_config_file", TEXT, None, "LMCache's YAML file, relative to the model's folder"
    )
    lmcache_auto_config: bool = built_in(
        "option.lmcache_auto_config", BOOLEAN, False, "Turn on LMCache, and size it from what is free"
    )
    kv_offloading_size: float | None = built_in(
        "option.kv_offloading_size", positive(), None, "GiB of the host's memory for finished requests' prefixes"
    )


INERT_VENDOR_KEYS = (
    # DJL's own scheduler's
    "option.disable_flash_attn",
    "option.max_sparsity",
    "option.max_splits",
    # TensorRT-LLM's
    "option.backend",
    "option.enable_trt_overlap",
    "option.multi_block_mode",
    "option.use_custom_all_reduce",
    "option.use_fused_mlp",
    # Neuron's
    "option.load_split_model",
    "option.rolling_batch_strategy",
    "option.save_mp_checkpoint_path",
    "option.unroll",
    # vLLM's. Those that would change the output are refused when a model is planned.
    *vllm_arguments.TUNING,
    *vllm_arguments.OWNED,
    *vllm_arguments.ONLY_ON_VLLM,
)
