"""What the huggingface entrypoint will do with a checkpoint, and whether that fits, before its weights are fetched.

The estimates leave out activations, so they err towards letting a model try. The engine measures once it has loaded.
"""

import importlib.util
from dataclasses import dataclass
from functools import cached_property

import torch
import transformers

from rollserve import host
from rollserve.engine.build import CPU_MEMORY_FRACTION
from rollserve.engine.choice import check_native, choose_runner, context_window
from rollserve.engine.runners.base import UnsupportedModelError
from rollserve.engine.runners.native.architecture import FAMILIES, describe
from rollserve.engine.sequence import BLOCK_SIZE
from rollserve.errors import OutOfMemoryError, StartupError
from rollserve.handlers.backend import LoadContext
from rollserve.handlers.checkpoint import DTYPES, Checkpoint
from rollserve.handlers.pipelines.tasks import GENERATION
from rollserve.handlers.weights import WeightFiles, Weights

_MB = 1 << 20
_KERNELS = "rollserve.engine.runners.native._kernels"


@dataclass(frozen=True)
class Fit:
    """One worker's memory, in bytes."""

    place: str
    room: int  # for all the workers there
    weights: int
    window: int = 0  # in tokens; this and the rest only with a rolling batch
    window_bytes: int = 0
    num_cached_tokens: int = 0

    @property
    def is_window_cut(self) -> bool:
        return self.num_cached_tokens < self.window


def check_before_download(model: Checkpoint, task: str, context: LoadContext) -> None:
    Forecast(model, task, context).fit()


def device_room(context: LoadContext) -> tuple[str, int]:
    """Where a worker's weights go, and how many bytes it may use there now."""
    gpus, usable = context.placement.gpus, context.model.settings.gpu_memory_utilization
    if not gpus:
        return "memory", host.available_memory()
    spare = (free - total * (1 - usable) for free, total in map(torch.cuda.mem_get_info, range(len(gpus))))
    return f"memory on GPU {', '.join(gpus)}", max(0, int(sum(spare)))


class Forecast:
    """Each property raises StartupError for what it finds cannot work."""

    def __init__(self, model: Checkpoint, task: str, context: LoadContext) -> None:
        self._model, self._config, self._task, self._context = model, model.config, task, context
        self._settings, self._on_gpu = context.model.settings, bool(context.placement.gpus)
        self._is_int8 = "int8" in (self._settings.dtype, self._settings.quantize)
        self._stated_dtype = self._config.dtype if isinstance(self._config.dtype, torch.dtype) else torch.float32
        self.uses_engine = task in GENERATION and self._settings.allows_rolling_batch

    @cached_property
    def files(self) -> WeightFiles:
        return WeightFiles.of(self._model)

    @cached_property
    def weights(self) -> Weights | None:
        return self.files.measure()

    @cached_property
    def runner(self) -> tuple[str, list[str]]:
        """Its name, and why each faster one is passed over. The weights themselves may yet rule one out."""
        if not self.uses_engine:
            from rollserve.handlers.pipelines import backend

            backend.check_model(self._task, self._model)
            return "pipeline", []
        return choose_runner(
            self._config,
            self._window,
            wanted=self._settings.runner,
            int8=self._is_int8,
            native=self._try_native,
            torch=self._try_torch,
            fallback=self._try_fallback,
        )

    def fit(self, num_workers: int = 1, taken_bytes: int = 0) -> Fit | None:
        """For the last of `num_workers` in one place, where other models will have taken some. None if unknown."""
        runner, _ = self.runner
        if self.weights is None:
            return None
        weights = self.weights.num_bytes(self._weight_width)
        place, room = device_room(self._context)
        room = max(0, room - taken_bytes)
        if weights * num_workers > room:
            copies = f" in each of {num_workers} workers" if num_workers > 1 else ""
            raise OutOfMemoryError(
                f"The weights of {self._model.name} need {weights // _MB} MB{copies}, and {room // _MB} MB of {place} "
                f"are free. {self._remedy(num_workers)}"
            )
        if runner == "pipeline":
            return Fit(place, room, weights)
        return self._with_cache(Fit(place, room, weights), room - weights * num_workers)

    def _with_cache(self, fit: Fit, left: int) -> Fit:
        settings, per_token = self._settings, self._bytes_per_token()
        cache = int(left * (1 if self._on_gpu else CPU_MEMORY_FRACTION) * self._context.placement.memory_share)
        if settings.kv_cache_mb and (cache := int(settings.kv_cache_mb * _MB)) > left:
            raise OutOfMemoryError(
                f"option.kv_cache_mb={settings.kv_cache_mb:g} is more than the {left // _MB} MB of {fit.place} that "
                "the weights leave. Lower it, or leave it out."
            )
        if not per_token:
            return fit
        num_windows = 2 if self._config.is_encoder_decoder else 1
        capacity = cache // (per_token * BLOCK_SIZE) * BLOCK_SIZE // num_windows
        fit = Fit(fit.place, fit.room, fit.weights, self._window, self._window * num_windows * per_token, capacity)
        is_exact = self.runner[0] == "fallback" or self._config.model_type in FAMILIES
        if fit.is_window_cut and is_exact and (settings.max_model_len or capacity < BLOCK_SIZE):
            remedy = (
                "Raise option.kv_cache_mb" if settings.kv_cache_mb else "Give the server more memory or fewer workers"
            )
            raise (StartupError if settings.kv_cache_mb else OutOfMemoryError)(
                f"The KV cache has room for {capacity} tokens, and one sequence of {fit.window} needs "
                f"{fit.window_bytes / _MB:.1f} MB. {remedy}, or lower option.max_model_len."
            )
        return fit

    @cached_property
    def _window(self) -> int:
        return context_window(self._config, self._settings.max_model_len)

    @property
    def _has_own_code(self) -> bool:
        return self._settings.trust_remote_code and bool(getattr(self._config, "auto_map", None))

    def _try_native(self) -> str:
        check_native(self._config, on_gpu=self._on_gpu, trust_remote_code=self._settings.trust_remote_code)
        describe(self._config)
        if not importlib.util.find_spec(_KERNELS):
            raise UnsupportedModelError(
                "its kernels were not built; install a C compiler and Python's headers, then reinstall rollserve"
            )
        if not self.files.are_safetensors:
            raise UnsupportedModelError("it reads only safetensors checkpoints")
        return "native"

    def _try_torch(self) -> str:
        kind = self._model_class()
        if self._config.is_encoder_decoder or (kind and not kind.is_backend_compatible()):
            raise UnsupportedModelError("the model takes no attention hook")
        layer_types = getattr(self._config.get_text_config(), "layer_types", None) or ()
        if others := set(layer_types) - {"full_attention", "sliding_attention"}:
            raise UnsupportedModelError(f"it lacks layers of type {min(others)}")
        return "torch"

    def _try_fallback(self) -> str:
        self._model_class()
        return "fallback"

    def _model_class(self) -> "type[transformers.PreTrainedModel] | None":  # quoted, or it would be imported
        """None if the model brings its own."""
        is_seq2seq = self._config.is_encoder_decoder
        classes = (
            transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
            if is_seq2seq
            else transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        )
        if not self._has_own_code and type(self._config) not in classes:
            raise StartupError(
                f"transformers {transformers.__version__} cannot generate text with a model of type "
                f"{self._config.model_type}. Check option.task."
            )
        return None if self._has_own_code else classes[type(self._config)]

    @property
    def _compute_width(self) -> int:
        return DTYPES.get(self._settings.dtype, self._stated_dtype).itemsize if self._on_gpu else 4

    def _weight_width(self, stored: int) -> int:
        if self.runner[0] != "native":
            return self._compute_width
        return 1 if self._is_int8 else min(stored, DTYPES.get(self._settings.dtype, torch.float64).itemsize)

    def _bytes_per_token(self) -> int:
        """Of keys and values; 0 for a config that does not say in the usual words."""
        config = self._config.get_text_config(decoder=True)
        try:
            size = config.hidden_size
            if self.runner[0] != "fallback":
                head_size = getattr(config, "head_dim", None) or size // config.num_attention_heads
                size = head_size * (getattr(config, "num_key_value_heads", None) or config.num_attention_heads)
            return int(2 * config.num_hidden_layers * size * self._compute_width)
        except (AttributeError, TypeError):
            return 0

    def _remedy(self, num_workers: int) -> str:
        ways = ["Use a larger GPU" if self._on_gpu else "Give the server more memory"]
        ways += ["lower minWorkers"] if num_workers > 1 else []
        if self._on_gpu:
            ways += ["raise option.tensor_parallel_degree"]
            ways += ["set option.dtype=bf16"] if self._compute_width > 2 else []
        elif self.runner[0] == "native" and not self._is_int8:
            ways += ["set option.quantize=int8"]
        return f"{', '.join(ways)}, or serve a smaller model."
