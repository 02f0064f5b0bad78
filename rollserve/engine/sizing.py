"""The arithmetic of memory. Planning applies it to estimates, and loading applies it again to what it measures."""

import math
from dataclasses import replace

from rollserve import host
from rollserve.engine.interface import MemoryEstimate
from rollserve.engine.plain_config import in_transformers
from rollserve.engine.plan import EngineOptions, EnginePlan
from rollserve.engine.runners.native.arithmetic import Arithmetic
from rollserve.engine.runners.native.linear import fits_kernels
from rollserve.engine.runners.native.shared_weights import packed_bytes
from rollserve.engine.sequence import BLOCK_SIZE
from rollserve.engine.weights.tensor import Quantized
from rollserve.errors import OutOfMemoryError, StartupError

MB = 1 << 20

_CPU_CACHE_FRACTION = 0.6  # of the memory that the weights leave free
_CPU_ADAPTER_FRACTION = 0.25  # likewise
_GPU_ADAPTER_FRACTION = 0.1  # of what the KV cache would get
# With one of these, layers keep keys and values of other sizes than the usual fields of a config imply.
_UNUSUAL_ATTENTION = ("kv_lora_rank", "v_head_dim", "num_kv_shared_layers", "global_head_dim", "cross_attention_layers")


def free_memory(gpus: tuple[str, ...], utilization: float) -> tuple[str, int]:
    """Where a worker's weights go, and how many bytes it may use there now."""
    if not gpus:
        return "memory", host.available_memory()
    return f"memory on GPU {', '.join(gpus)}", max(0, int(sum(spare_on_gpus(len(gpus), utilization))))


def spare_on_gpus(num_gpus: int, utilization: float) -> list[float]:
    import torch

    from rollserve.engine.runners.cuda.device import Gpu

    return [Gpu().memory(torch.device("cuda", index)).spare(utilization) for index in range(num_gpus)]


def cache_bytes(options: EngineOptions, free: int, place: str = "memory") -> int:
    """How much the KV cache gets of the memory that the weights leave free."""
    if not options.kv_cache_mb:
        return int(free * (1 if options.num_gpus else _CPU_CACHE_FRACTION) * options.memory_share)
    if options.kv_cache_mb * MB > free:
        raise OutOfMemoryError(
            f"option.kv_cache_mb={options.kv_cache_mb:g} is more than the {free // MB} MB of {place} that the weights "
            "leave. Lower it, or leave it out."
        )
    return int(options.kv_cache_mb * MB)


def share_with_adapters(options: EngineOptions, cache_bytes: int) -> tuple[int, int]:
    """Returns the bytes for the KV cache and for adapters. On a GPU the cache would otherwise take all that is free."""
    if not options.adapters:
        return cache_bytes, 0
    asked = int((options.adapters.cache_mb or 0) * MB)
    if not options.num_gpus:
        return cache_bytes, asked or int(host.available_memory() * _CPU_ADAPTER_FRACTION * options.memory_share)
    size = asked or int(cache_bytes * _GPU_ADAPTER_FRACTION)
    return cache_bytes if options.kv_cache_mb else max(0, cache_bytes - size), size


def windows_per_sequence(plan: EnginePlan) -> int:
    """An encoder-decoder has one window for its input and one for its output."""
    return 2 if plan.config.is_encoder_decoder else 1


def fit_window(plan: EnginePlan, num_bytes: int, bytes_per_token: int) -> tuple[int, str]:
    """The window that a cache of this size allows, and how to get more if that is less than planned.

    One sequence of full length must fit in the cache, or it could never finish.
    """
    options, num_windows = plan.options, windows_per_sequence(plan)
    capacity = num_bytes // (bytes_per_token * BLOCK_SIZE) * BLOCK_SIZE // num_windows
    if capacity >= plan.window:
        return plan.window, ""
    remedy = "Give the server more memory or fewer workers"
    if options.kv_cache_mb or options.num_gpus:
        remedy = "Raise option.kv_cache_mb" if options.kv_cache_mb else "Raise option.gpu_memory_utilization"
    if options.max_model_len or capacity < BLOCK_SIZE:
        raise (StartupError if options.kv_cache_mb else OutOfMemoryError)(
            f"The KV cache has room for {capacity} tokens, and one sequence of {plan.window} needs "
            f"{plan.window * num_windows * bytes_per_token / MB:.1f} MB. {remedy}, or lower option.max_model_len."
        )
    return capacity, remedy


def estimate_memory(plan: EnginePlan, place: str, free: int, num_workers: int) -> MemoryEstimate:
    """For the last of `num_workers` in one place. Activations are left out, so a model that may fit gets to try."""
    options = plan.options
    size, is_shared = _weight_bytes(plan), plan.runner == "native" and host.CAN_SHARE_WEIGHTS
    if is_shared and options.shared_weights:  # Another worker may have packed them.
        free += min(size, packed_bytes(options.shared_weights))
    estimate = MemoryEstimate(place, free, size, is_shared=is_shared)
    if (needed := estimate.weights_of(num_workers)) > free:
        copies = f" in each of {num_workers} workers" if needed > size else ""
        raise OutOfMemoryError(
            f"On the {plan.runner} runner the weights need {size // MB} MB{copies}, and {free // MB} MB of {place} are "
            f"free. {_remedies(plan, has_copies=needed > size)}, or serve a smaller model."
        )
    if not plan.window:
        return estimate
    cache, per_token = cache_bytes(options, free - needed, place), _bytes_per_token(plan)
    if not per_token:
        return estimate
    window, remedy = fit_window(plan, cache, per_token)
    window_bytes = plan.window * windows_per_sequence(plan) * per_token
    return replace(estimate, window=plan.window, window_bytes=window_bytes, fitted_window=window, remedy=remedy)


def _compute_width(plan: EnginePlan) -> int:
    asked, saved = plan.options.precision.weights, str(plan.config.dtype)
    is_narrow = asked in ("fp16", "bf16") or (asked != "fp32" and saved.endswith("float16"))
    return 2 if plan.options.num_gpus and is_narrow else 4


def widened(plan: EnginePlan) -> list[Quantized]:
    """The quantized tensors that the plan's runner holds as floats."""
    if plan.runner == "native":
        return [tensor for tensor in plan.weights.quantized if not fits_kernels(tensor)]
    if not plan.weights.quantized:
        return []
    from rollserve.engine.runners.widening import is_read_by_us

    is_ours = is_read_by_us(in_transformers(plan.config), plan.weights, on_gpu=plan.options.num_gpus > 0)
    return plan.weights.quantized if is_ours else []


def widened_bytes(plan: EnginePlan, tensors: list[Quantized]) -> int:
    width = _arithmetic(plan).weight_bytes(4) if plan.runner == "native" else _compute_width(plan)
    return int(width * sum(math.prod(tensor.shape) for tensor in tensors))


def _weight_bytes(plan: EnginePlan) -> int:
    width = plan.options.bitsandbytes_bits / 8 or _compute_width(plan)
    size = plan.weights.num_bytes(_arithmetic(plan).weight_bytes if plan.runner == "native" else lambda _: width)
    tensors = widened(plan)
    return size + widened_bytes(plan, tensors) - sum(tensor.num_bytes for tensor in tensors)


def _arithmetic(plan: EnginePlan) -> Arithmetic:
    return Arithmetic.choose(plan.options.precision, is_quantized=plan.weights.is_quantized)


def _bytes_per_token(plan: EnginePlan) -> int:
    """The size of one token's keys and values, or 0 if only loading the model can tell."""
    config = plan.config.get_text_config(decoder=True)
    try:
        if plan.runner == "fallback":
            return int(2 * config.num_hidden_layers * config.hidden_size * _compute_width(plan))
        if any(getattr(config, name, None) for name in _UNUSUAL_ATTENTION):
            return 0
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        per_head = 2 * head_size * _compute_width(plan)
        if plan.runner == "native":
            per_head = _arithmetic(plan).bytes_per_head(head_size)
        num_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        return int(config.num_hidden_layers * num_heads * per_head)
    except (AttributeError, TypeError):
        return 0


def _remedies(plan: EnginePlan, *, has_copies: bool) -> str:
    on_gpu, precision = plan.options.num_gpus > 0, plan.options.precision
    can_quantize = plan.runner == "native" and not plan.weights.is_quantized
    applies = {
        "Use a larger GPU" if on_gpu else "Give the server more memory": True,
        "lower minWorkers": has_copies,
        "raise option.tensor_parallel_degree": on_gpu,
        "set option.dtype=bf16": on_gpu and _compute_width(plan) > 2,
        "set option.quantize=int8": can_quantize and not precision.quantizes,
        "set option.quantize=int4": can_quantize and precision.weights == "int8",
    }
    return ", ".join(remedy for remedy, does_apply in applies.items() if does_apply)
