"""Decides which runner computes a model and how long its context window is, before any weight is read."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from rollserve.engine.adapters.lora import Lora
from rollserve.engine.interface import WeightsFile
from rollserve.engine.plain_config import in_transformers
from rollserve.engine.precision import EXACT, Precision
from rollserve.engine.runners import rope
from rollserve.engine.runners.base import UnsupportedModelError
from rollserve.engine.runners.families import Config
from rollserve.engine.runners.native.runner import check_native
from rollserve.engine.weights.files import Weights
from rollserve.errors import StartupError

T = TypeVar("T")

_RUNNERS = ("native", "torch", "fallback")  # fastest first
_WINDOW_NAMES = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_DEFAULT_WINDOW = 2048  # for a model that states none


@dataclass(frozen=True, kw_only=True)
class AdapterOptions:
    max_rank: int | None = None
    max_in_batch: int | None = None
    max_resident: int | None = None
    cache_mb: float | None = None


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    runner: str = "auto"
    precision: Precision = EXACT
    bitsandbytes_bits: int = 0  # if that library is to quantize the weights for transformers
    trust_remote_code: bool = False
    max_sequences: int = 32
    max_prefill_tokens: int | None = None
    max_model_len: int | None = None
    kv_cache_mb: float | None = None
    prefix_caching: bool = True
    prefix_cache_mb: float = 0  # raises what finished requests' prefixes may take on a CPU, within the KV cache
    adapters: AdapterOptions | None = None  # if requests may have them
    num_threads: int = 1
    num_gpus: int = 0
    gpu_memory_utilization: float = 0.9
    memory_share: float = 1.0  # this engine's part of the free memory, where workers share a device
    shared_weights: WeightsFile | None = None


@dataclass(frozen=True)
class EnginePlan:
    config: Config
    weights: Weights
    options: EngineOptions
    window: int
    runner: str
    reasons: tuple[str, ...] = ()  # why each faster runner was passed over
    own_adapter: Lora | None = None  # It applies to every request.

    def try_runners(self, attempt: Callable[["EnginePlan"], T]) -> tuple["EnginePlan", T]:
        """Starts with this plan's runner, and takes the next one for as long as `attempt` finds it unsupported."""
        try:
            return self, attempt(self)
        except UnsupportedModelError as reason:
            return self._demoted(reason).try_runners(attempt)

    def _demoted(self, reason: UnsupportedModelError) -> "EnginePlan":
        why = f"not {self.runner}, because {reason}"
        if self.options.runner != "auto":
            raise StartupError(f"option.runner={self.runner} cannot serve this model: {reason}. Use auto.") from reason
        if self.options.precision.quantizes:
            raise quantize_refusal(self.options, why) from reason
        return replace(self, runner=_RUNNERS[_RUNNERS.index(self.runner) + 1], reasons=(*self.reasons, why))


@dataclass(frozen=True)
class DraftPlan:
    fetch: Callable[[], EnginePlan]  # makes sure of the weights
    cost: float  # the size of its weights over that of the model's


@dataclass(frozen=True)
class SpeculationPlan:
    length: int  # the most draft tokens for one sequence in one step
    ngram_sizes: range = range(0)
    draft: DraftPlan | None = None  # Without it, n-grams draft.


def plan_engine(config: Config, weights: Weights, options: EngineOptions) -> EnginePlan:
    runner = _RUNNERS[0] if options.runner == "auto" else options.runner
    if options.precision.quantizes and runner != "native":
        raise quantize_refusal(options, f"option.runner={runner}")
    fastest = EnginePlan(config, weights, options, context_window(config, options.max_model_len), runner)
    return fastest.try_runners(_check_runner)[0]


def require_paged(runner: str, subject: str) -> None:
    """Speculation needs a KV cache from which a rejected draft can be taken back."""
    if runner == "fallback":
        raise StartupError(f"{subject} needs the fallback runner, which cannot take a draft back.")


def context_window(config: Config, requested: int | None) -> int:
    text_config = config.get_text_config()
    stated = next((size for name in _WINDOW_NAMES if (size := getattr(text_config, name, None) or 0) > 0), None)
    rotary = rope.rope_parameters(text_config)
    if stated and rotary["rope_type"] == "yarn" and rotary.get("factor"):
        stated = max(stated, int(rotary["factor"] * rotary.get("original_max_position_embeddings", stated)))
    if requested and stated and requested > stated:
        raise StartupError(
            f"option.max_model_len={requested} is more than the {stated} positions that this model has. "
            "Lower it, or leave it out."
        )
    return int(requested or stated or _DEFAULT_WINDOW)


def _check_runner(plan: EnginePlan) -> None:
    config, options = plan.config, plan.options
    switch = rope.switch_length(config.get_text_config())
    if plan.runner != "fallback" and switch is not None and switch < plan.window:
        raise UnsupportedModelError(
            f"the model's RoPE changes beyond {switch} tokens (option.max_model_len={switch} avoids that)"
        )
    own_classes = (getattr(config, "auto_map", None) or {}) if options.trust_remote_code else {}
    if plan.runner == "native":
        if options.num_gpus:
            raise UnsupportedModelError("it runs on CPU only")
        if "AutoModelForCausalLM" in own_classes:
            raise UnsupportedModelError("the model brings its own code")
        check_native(config, plan.weights)
        return
    config = in_transformers(config)
    model_class = None if own_classes else _model_class(config)
    if plan.runner == "torch":
        from rollserve.engine.runners.hooked import check_hookable  # The native runner is spared this slow import.

        check_hookable(config, model_class)


def _model_class(config: Config) -> Any:
    import transformers

    classes = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if config.is_encoder_decoder:
        classes = transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    if type(config) in classes:
        return classes[type(config)]
    if hasattr(config, "vision_config"):
        raise StartupError(
            f"This is a vision model, of type {config.model_type}, and rollserve's own engine cannot run it. To serve "
            "its text, set option.entryPoint=vllm. To give it images, call it from a model.py or an inference.py."
        )
    raise StartupError(
        f"transformers {transformers.__version__} cannot generate text with a model of type {config.model_type}. "
        "Check option.task."
    )


def quantize_refusal(options: EngineOptions, why: str) -> StartupError:
    width = options.precision.weights
    return StartupError(f"option.quantize={width} needs the native runner ({why}). Remove option.quantize.")
