"""Carries out an engine's plan: loads the runner, and sizes the KV cache from the memory that is then free."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from rollserve import host
from rollserve.engine import sizing
from rollserve.engine.blocks import BlockPool
from rollserve.engine.interface import Limits
from rollserve.engine.overlapped import OverlappedEngine
from rollserve.engine.plain_config import in_transformers
from rollserve.engine.plan import EngineOptions, EnginePlan, SpeculationPlan, require_paged
from rollserve.engine.rolling import RollingBatchEngine
from rollserve.engine.runner_adapters import RunnerAdapters, load_own_adapter
from rollserve.engine.runners.base import DeviceRunner, Runner
from rollserve.engine.runners.native.runner import NativeRunner
from rollserve.engine.scheduler import Scheduler
from rollserve.engine.sequence import BLOCK_SIZE, blocks_for
from rollserve.engine.speculation.draft_model import ModelDrafter
from rollserve.engine.speculation.drafter import Drafter
from rollserve.engine.speculation.ngrams import NgramDrafter
from rollserve.engine.speculation.speculator import Speculator
from rollserve.engine.weights.files import explained
from rollserve.errors import StartupError

logger = logging.getLogger(__name__)

_UNMEASURED_GPU_FRACTION = 0.8  # of the spare memory, for a runner that does not measure its activations
_IDLE_WINDOWS = 2  # how much finished requests' prefixes may add to memory, unless the cache's size was given


def build_engine(
    plan: EnginePlan,
    report: Callable[[str], None] = lambda _: None,
    speculation: SpeculationPlan | None = None,
) -> RollingBatchEngine:
    options, num_windows = plan.options, sizing.windows_per_sequence(plan)
    runner = _load_runner(plan, report)
    drafter = _load_drafter(speculation, plan, runner, report) if speculation else None
    runners = [runner, drafter.runner] if isinstance(drafter, ModelDrafter) else [runner]

    packing = runner.prepare_for_adapters() if options.adapters or plan.own_adapter else None
    own_adapter = load_own_adapter(packing, plan.own_adapter, options) if packing and plan.own_adapter else None

    cache_bytes, adapter_bytes = sizing.share_with_adapters(options, _cache_bytes(runner, options))
    bytes_per_token = sum(each.bytes_per_token for each in runners)
    block_bytes = bytes_per_token * BLOCK_SIZE
    window, remedy = sizing.fit_window(plan, cache_bytes, bytes_per_token)
    if remedy:
        logger.warning("The KV cache is small, so the context window is cut to %d tokens. %s.", window, remedy)
    num_blocks, blocks_per_sequence = cache_bytes // block_bytes, blocks_for(window * num_windows)
    max_idle_blocks = num_blocks
    if not (options.kv_cache_mb or options.num_gpus):
        asked = int(min(options.prefix_cache_mb * sizing.MB, cache_bytes)) // block_bytes
        max_idle_blocks = max(asked, _IDLE_WINDOWS * blocks_per_sequence)
    num_blocks = min(num_blocks, options.max_sequences * blocks_per_sequence + max_idle_blocks)
    for each in runners:
        each.allocate(num_blocks)
    num_tokens, megabytes = num_blocks * BLOCK_SIZE, num_blocks * block_bytes // sizing.MB
    logger.info("context window of %d tokens; KV cache of up to %d tokens (%d MB)", window, num_tokens, megabytes)

    blocks = BlockPool(num_blocks, max_idle_blocks, share_prefixes=runner.paged and options.prefix_caching)
    speculator = Speculator(drafter, blocks, speculation.length) if drafter and speculation else None
    scheduler = Scheduler(
        blocks,
        max_sequences=options.max_sequences,
        max_prefill_tokens=options.max_prefill_tokens or runner.default_prefill_tokens,
        busy_prefill_tokens=None if options.max_prefill_tokens else runner.busy_prefill_tokens,
        split_prompts=runner.paged,
        on_release=[runner.release, speculator.release] if speculator else [runner.release],
    )
    limits = Limits(
        vocab_size=runner.vocab_size,
        max_prompt_tokens=window if plan.config.is_encoder_decoder else window - 1,
        max_new_tokens=window - 1,
        max_total_tokens=window * num_windows,
        continues_prompt=not plan.config.is_encoder_decoder,
    )
    engine = (
        OverlappedEngine(runner, scheduler, limits)
        if isinstance(runner, DeviceRunner) and runner.can_draw
        else RollingBatchEngine(runner, scheduler, limits, speculator)
    )
    engine.own_adapter = own_adapter
    if packing and options.adapters:
        engine.adapters = RunnerAdapters(packing, options, adapter_bytes)
        logger.info("up to %d MB of adapters stay in memory", adapter_bytes // sizing.MB)
    return engine


def _load_drafter(
    speculation: SpeculationPlan, plan: EnginePlan, runner: Runner, report: Callable[[str], None]
) -> Drafter | None:
    """The model serves without a draft that cannot be loaded, whatever the reason."""
    draft = speculation.draft
    try:
        require_paged(runner.name, "The model")
        if draft is None:
            return NgramDrafter(speculation.ngram_sizes)
        draft_plan = draft.fetch()
        draft_runner = _load_runner(draft_plan, report, role="the draft's ")
        require_paged(draft_runner.name, "The draft model")
        window_bytes = blocks_for(plan.window) * BLOCK_SIZE * (runner.bytes_per_token + draft_runner.bytes_per_token)
        if window_bytes > _cache_bytes(runner, plan.options):
            raise StartupError("The KV cache has no room for the draft model. Lower option.max_model_len.")
    except Exception as error:
        logger.warning("Serving without speculation. %s", error)
        return None
    return ModelDrafter(draft_runner, cost=draft.cost, window=draft_plan.window, vocab_size=runner.vocab_size)


def _load_runner(plan: EnginePlan, report: Callable[[str], None], role: str = "") -> Runner:
    """The planned runner, or a slower one if the weights' values or a trial run rule it out."""
    config, weights, options = plan.config, plan.weights, plan.options

    @functools.cache
    def model() -> Any:
        import torch

        from rollserve.engine.runners import pretrained

        torch.set_num_threads(options.num_threads)
        # cuDNN's attention builds a plan for each new shape, and the number of keys grows at every step.
        torch.backends.cuda.enable_cudnn_sdp(False)
        report("loading weights")
        return pretrained.load_pretrained(
            in_transformers(config),
            weights,
            num_gpus=options.num_gpus,
            dtype=options.precision.weights,
            trust_remote_code=options.trust_remote_code,
            bitsandbytes_bits=options.bitsandbytes_bits,
        )

    def load(plan: EnginePlan) -> Runner:
        if plan.runner == "native":
            threads, precision, shared = options.num_threads, options.precision, options.shared_weights
            return NativeRunner(config, weights, num_threads=threads, precision=precision, shared=shared, report=report)
        # These import transformers' model code, which costs seconds that the native runner is spared.
        from rollserve.engine.runners.cuda.device import Gpu
        from rollserve.engine.runners.cuda.runner import CudaRunner
        from rollserve.engine.runners.fallback import FallbackRunner
        from rollserve.engine.runners.hooked import TorchRunner

        loaded = model()
        if plan.runner == "fallback":
            return FallbackRunner(loaded)
        if not options.num_gpus:
            return TorchRunner(loaded, plan.window)
        report("compiling kernels")
        return CudaRunner(loaded, plan.window, Gpu(), options.max_sequences, options.max_prefill_tokens)

    with explained(weights.folder):
        plan, runner = plan.try_runners(load)
    why = "; ".join(plan.reasons) or (
        f"it knows the {config.model_type} family" if options.runner == "auto" else "as option.runner asks"
    )
    logger.info("%s%s runner (%s, %d threads): %s", role, runner.name, runner.description, options.num_threads, why)
    return runner


def _cache_bytes(runner: Runner, options: EngineOptions) -> int:
    if not options.num_gpus:
        return sizing.cache_bytes(options, host.available_memory())
    if options.kv_cache_mb:
        return int(options.kv_cache_mb * sizing.MB)
    if isinstance(runner, DeviceRunner):
        return runner.room_for_cache(options.gpu_memory_utilization, options.memory_share)
    spare = min(sizing.spare_on_gpus(options.num_gpus, options.gpu_memory_utilization)) * options.num_gpus
    return sizing.cache_bytes(options, max(0, int(spare * _UNMEASURED_GPU_FRACTION)))
