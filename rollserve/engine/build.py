"""Puts an engine together for a checkpoint: makes the runner, and sizes the KV cache."""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import PretrainedConfig

from rollserve import host
from rollserve.engine.blocks import BlockPool
from rollserve.engine.choice import check_native, choose_runner, context_window
from rollserve.engine.interface import Limits
from rollserve.engine.rolling import RollingBatchEngine
from rollserve.engine.runners.base import DeviceRunner, Runner
from rollserve.engine.runners.cuda.device import Gpu
from rollserve.engine.runners.native.runner import NativeRunner
from rollserve.engine.scheduler import Scheduler
from rollserve.engine.sequence import BLOCK_SIZE, blocks_for
from rollserve.errors import StartupError

logger = logging.getLogger(__name__)

_MB = 1 << 20
CPU_MEMORY_FRACTION = 0.6  # of what is free once the weights are loaded
_UNMEASURED_GPU_FRACTION = 0.8  # of what is spare, for a runner that does not measure its activations
_IDLE_WINDOWS = 2  # how much finished requests' prefixes may add to memory, unless the cache's size was given


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    runner: str = "auto"
    dtype: torch.dtype | None = None
    int8: bool = False
    trust_remote_code: bool = False
    max_sequences: int = 32
    max_prefill_tokens: int | None = None
    max_model_len: int | None = None
    kv_cache_mb: float | None = None
    prefix_caching: bool = True
    num_threads: int = 1
    num_gpus: int = 0
    gpu_memory_utilization: float = 0.9
    memory_share: float = 1.0  # the part of the free memory that is this engine's, where workers share it


def build_engine(
    folder: Path, config: PretrainedConfig, options: EngineOptions, report: Callable[[str], None] = lambda _: None
) -> RollingBatchEngine:
    torch.set_num_threads(options.num_threads)
    window = context_window(config, options.max_model_len)
    runner = _make_runner(folder, config, options, window, report)

    windows_per_sequence = 2 if config.is_encoder_decoder else 1  # the input and the output have one each
    num_blocks = _kv_bytes(runner, options) // (runner.bytes_per_token * BLOCK_SIZE)
    window = _fit_window(window, num_blocks * BLOCK_SIZE // windows_per_sequence, runner, options)
    blocks_per_sequence = blocks_for(window * windows_per_sequence)
    max_idle_blocks = num_blocks if options.kv_cache_mb or options.num_gpus else _IDLE_WINDOWS * blocks_per_sequence
    num_blocks = min(num_blocks, options.max_sequences * blocks_per_sequence + max_idle_blocks)
    runner.allocate(num_blocks)
    logger.info(
        "context window of %d tokens; KV cache of up to %d tokens (%d MB)",
        window,
        num_blocks * BLOCK_SIZE,
        num_blocks * BLOCK_SIZE * runner.bytes_per_token // _MB,
    )

    scheduler = Scheduler(
        BlockPool(num_blocks, max_idle_blocks, share_prefixes=runner.paged and options.prefix_caching),
        max_sequences=options.max_sequences,
        max_prefill_tokens=options.max_prefill_tokens or runner.default_prefill_tokens,
        busy_prefill_tokens=None if options.max_prefill_tokens else runner.busy_prefill_tokens,
        split_prompts=runner.paged,
        on_release=runner.release,
    )
    limits = Limits(
        vocab_size=runner.vocab_size,
        max_prompt_tokens=window if config.is_encoder_decoder else window - 1,
        max_new_tokens=window - 1,
        max_total_tokens=window * windows_per_sequence,
        continues_prompt=not config.is_encoder_decoder,
    )
    return RollingBatchEngine(runner, scheduler, limits)


def _make_runner(
    folder: Path, config: PretrainedConfig, options: EngineOptions, window: int, report: Callable[[str], None]
) -> Runner:
    def native() -> Runner:
        check_native(config, on_gpu=bool(options.num_gpus), trust_remote_code=options.trust_remote_code)
        narrow_to = torch.int8 if options.int8 else options.dtype
        return NativeRunner(folder, config, num_threads=options.num_threads, narrow_to=narrow_to, report=report)

    # The rest is imported late: transformers' model classes cost seconds and memory that the above does not need.
    @functools.cache
    def model() -> Any:
        from rollserve.engine.runners.pretrained import load_pretrained

        report("loading weights")
        return load_pretrained(
            folder, config, num_gpus=options.num_gpus, dtype=options.dtype, trust_remote_code=options.trust_remote_code
        )

    def hooked() -> Runner:
        from rollserve.engine.runners.cuda.runner import CudaRunner
        from rollserve.engine.runners.hooked import TorchRunner

        loaded = model()
        if not options.num_gpus:
            return TorchRunner(loaded, window)
        report("compiling kernels")
        return CudaRunner(loaded, window, Gpu(), options.max_sequences, options.max_prefill_tokens)

    def fallback() -> Runner:
        from rollserve.engine.runners.fallback import FallbackRunner

        return FallbackRunner(model())

    runner, reasons = choose_runner(
        config, window, wanted=options.runner, int8=options.int8, native=native, torch=hooked, fallback=fallback
    )
    why = "; ".join(reasons) or (
        f"it knows the {config.model_type} family" if options.runner == "auto" else "as option.runner asks"
    )
    logger.info("%s runner (%s, %d threads): %s", runner.name, runner.description, options.num_threads, why)
    return runner


def _kv_bytes(runner: Runner, options: EngineOptions) -> int:
    if options.kv_cache_mb:
        if not options.num_gpus and options.kv_cache_mb * _MB > (available := host.available_memory()):
            raise StartupError(
                f"option.kv_cache_mb={options.kv_cache_mb:g} is more than the {available // _MB} MB of memory that "
                "are left. Lower it, or leave it out."
            )
        return int(options.kv_cache_mb * _MB)
    if not options.num_gpus:
        return int(host.available_memory() * CPU_MEMORY_FRACTION * options.memory_share)
    if isinstance(runner, DeviceRunner):
        return runner.room_for_cache(options.gpu_memory_utilization, options.memory_share)
    gpus = [torch.device("cuda", index) for index in range(options.num_gpus)]
    spare = min(Gpu().memory(device).spare(options.gpu_memory_utilization) for device in gpus)
    return max(0, int(spare * options.num_gpus * options.memory_share * _UNMEASURED_GPU_FRACTION))


def _fit_window(window: int, capacity: int, runner: Runner, options: EngineOptions) -> int:
    """One sequence of full length must fit the cache, or it could never finish."""
    if capacity >= window:
        return window
    problem = (
        f"The KV cache has room for {capacity} tokens, and one sequence of {window} needs "
        f"{window * runner.bytes_per_token / _MB:.1f} MB"
    )
    if options.kv_cache_mb:
        remedy = "Raise option.kv_cache_mb"
    elif options.num_gpus:
        remedy = "Raise option.gpu_memory_utilization"
    else:
        remedy = "Give the server more memory or fewer workers"
    if options.max_model_len or capacity < BLOCK_SIZE:
        raise StartupError(f"{problem}. {remedy}, or lower option.max_model_len.")
    logger.warning("%s, so the context window is cut to %d. %s to have all of it.", problem, capacity, remedy)
    return capacity
