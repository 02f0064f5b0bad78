"""A model's settings."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from rollserve.config import kinds
from rollserve.config.adapters import LIMIT_KEYS, AdapterSettings
from rollserve.config.compat import CONTAINERS, DEFAULT, Container
from rollserve.config.entries import Entry, fold
from rollserve.config.entrypoints import ENTRYPOINTS
from rollserve.config.kinds import BOOLEAN, TEXT, choice, integer, positive
from rollserve.config.media import MediaSettings
from rollserve.config.schema import built_in, resolve, setting
from rollserve.config.specs import without_zoo_urls
from rollserve.config.speculation import SpeculationSettings
from rollserve.config.tabular import TabularSettings
from rollserve.config.tasks import INERT_TASK_KEYS, TaskSettings
from rollserve.config.vendors import INERT_VENDOR_KEYS, VendorSettings
from rollserve.config.vllm_arguments import UNSUPPORTED
from rollserve.host import NEURON_PREFIX
from rollserve.sessions import DEFAULT_EXPIRATION_S

_DJL_NAMES = {djl_name: name for name, entrypoint in ENTRYPOINTS.items() for djl_name in entrypoint.djl_names}
_BY_ROLLING_BATCH = {entrypoint.rolling_batch: name for name, entrypoint in ENTRYPOINTS.items()}


def _entrypoint(text: str) -> str:
    return _DJL_NAMES.get(text.removeprefix("djl_python."), text)


def _only_false(reason: str) -> kinds.Kind[bool]:
    return kinds.Kind(f"false, since {reason}", lambda text: choice("false").parse(text) != "false")


_ENTRYPOINT = kinds.Kind("a built-in name, DJL's name for one, a module, or a .py file or its URL", _entrypoint)
_ROLLING_BATCH = choice(
    "auto", "disable", "vllm", "trtllm", "tnx", aliases=dict.fromkeys(("scheduler", "lmi-dist", "deepspeed"), "auto")
)
_QUANTIZE = kinds.Kind(
    "int8, int4, or another that DJL or the entrypoint has",
    lambda text: {"static_int8": "int8"}.get(text.lower(), text.lower()),
)
_QUANTIZING_FLAGS = {"load_in_4bit": "bitsandbytes4", "load_in_8bit": "bitsandbytes8"}
_FLOAT_NAMES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_DTYPE = choice("auto", "fp32", "fp16", "bf16", "int8", aliases=_FLOAT_NAMES)
_COMPUTE_DTYPE = choice("auto", "fp32", "bf16", aliases={"float32": "fp32", "bfloat16": "bf16"})
_CACHE_DTYPE = kinds.Kind(
    "auto, fp32, fp16, bf16, int8, or one of vLLM's", lambda text: _FLOAT_NAMES.get(text.lower(), text.lower())
)


@dataclass(frozen=True, kw_only=True)
class ModelSettings(AdapterSettings, MediaSettings, SpeculationSettings, TabularSettings, TaskSettings, VendorSettings):
    compat: str = setting("compat", choice(*CONTAINERS), DEFAULT, "The container whose defaults and replies apply")

    # What to load
    model_id: str | None = setting(
        "option.model_id",
        TEXT,
        None,
        "Hub id, folder, GGUF file, archive or `s3://` URL (default: the model's folder)",
        "option.s3url",
    )
    revision: str | None = built_in("option.revision", TEXT, None, "Branch, tag or commit on the Hub")
    trust_remote_code: bool = built_in("option.trust_remote_code", BOOLEAN, False, "Run code that comes with the model")
    entrypoint: str | None = setting("option.entryPoint", _ENTRYPOINT, None, "The handler that workers load")
    handler: str = setting("option.handler", TEXT, "handle", "The function to call in a custom handler")
    chat_template: str | None = built_in(
        "option.chat_template", kinds.FREE_TEXT, None, "A Jinja template, or a file with one, in place of the model's"
    )
    tool_call_parser: str | None = built_in(
        "option.tool_call_parser", kinds.TEXT, None, "The [format of tool calls](chat.md#tools), which then stream"
    )
    reasoning_parser: str | None = built_in(
        "option.reasoning_parser", kinds.TEXT, None, "The [format of reasoning](chat.md#reasoning), to split it off"
    )

    # The engine
    rolling_batch: str = setting("option.rolling_batch", _ROLLING_BATCH, "auto", "Which engine batches generation")
    runner: str = built_in(
        "option.runner", choice("auto", "native", "torch", "fallback"), "auto", "Which runner computes the model"
    )
    dtype: str = built_in(
        "option.dtype", _DTYPE, "auto", "Width of the weights; on a CPU it does not narrow the arithmetic"
    )
    quantize: str | None = built_in(
        "option.quantize",
        _QUANTIZE,
        None,
        "Quantizes a float checkpoint, or names a quantized one; see [the values](weights.md#settings)",
        "option.quantization",
    )
    compute_dtype: str = built_in(
        "option.compute_dtype",
        _COMPUTE_DTYPE,
        "auto",
        "Float arithmetic of the native runner; see [the modes](performance.md#modes)",
    )
    kv_cache_dtype: str = built_in(
        "option.kv_cache_dtype", _CACHE_DTYPE, "auto", "Type of the KV cache; on the native runner, `fp8` means `int8`"
    )
    load_in_8bit: bool = built_in("option.load_in_8bit", BOOLEAN, False, "Means `option.quantize=bitsandbytes8`")
    load_in_4bit: bool = built_in("option.load_in_4bit", BOOLEAN, False, "Means `option.quantize=bitsandbytes4`")
    max_sequences: int = setting(
        "option.max_rolling_batch_size",
        integer(1),
        32,
        "Sequences that one worker runs at once",
        "option.max_num_seqs",
        "option.max_num_sequences",
        "option.max_batch_size",
    )
    max_prefill_tokens: int | None = built_in(
        "option.max_rolling_batch_prefill_tokens",
        integer(1),
        None,
        "Prompt tokens in one step (default: the runner chooses)",
        "option.max_num_tokens",
        "option.max_num_batched_tokens",
    )
    max_model_len: int | None = built_in(
        "option.max_model_len",
        integer(2),
        None,
        "Most tokens of prompt plus output (default: the model's limit)",
        "option.max_seq_len",
        "option.n_positions",
    )
    max_total_tokens: int | None = built_in(
        "option.max_total_tokens", integer(2), None, "Lowers that limit, unless `option.max_model_len` is set"
    )
    kv_cache_mb: float | None = built_in(
        "option.kv_cache_mb", positive(), None, "MB of KV cache for each worker (default: sized from free memory)"
    )
    gpu_memory_utilization: float = built_in(
        "option.gpu_memory_utilization", positive(1), 0.9, "Part of a GPU's memory for weights and KV cache"
    )
    prefix_caching: bool = built_in(
        "option.enable_prefix_caching",
        BOOLEAN,
        True,
        "Compute a shared prefix once",
        "option.enable_block_reuse",
        "option.enable_kv_cache_reuse",
    )

    # Without a rolling batch
    batch_size: int = setting(
        "batch_size",
        integer(1),
        1,
        "Requests in one dynamic batch; a value above 1 turns the rolling batch off",
        "max_dynamic_batch_size",
    )
    max_batch_delay_ms: int = setting("max_batch_delay", integer(0), 100, "Milliseconds to wait for a batch to fill")
    async_mode: bool = setting(
        "option.async_mode",
        BOOLEAN,
        False,
        "Keep the rolling batch, whatever `option.rolling_batch` and `option.enable_streaming` say",
    )

    # Replies
    output_formatter: str | None = built_in(
        "option.output_formatter", choice("json", "jsonlines", "sse"), None, "LMI reply format, overriding `stream`"
    )
    tgi_compat: bool = built_in("option.tgi_compat", BOOLEAN, False, "Reply in TGI's format on the LMI routes")
    enable_streaming: str = built_in(
        "option.enable_streaming",
        choice("false", "true", "huggingface"),
        "false",
        "Use DJL's legacy streaming, which turns the rolling batch off",
    )
    decoding_strategy: str = built_in(
        "option.decoding_strategy", choice("greedy", "sample"), "greedy", "`sample` makes `do_sample` LMI's default"
    )
    served_model_name: str | None = built_in(
        "option.served_model_name", TEXT, None, "The `model` in an OpenAI reply, if the request names none"
    )
    generation_config: str | None = built_in(
        "option.generation_config",
        choice("auto", "vllm"),
        None,
        "`auto` takes defaults from `generation_config.json`, and `vllm` does not (default: by `compat`)",
    )
    override_generation_config: dict[str, Any] | None = built_in(
        "option.override_generation_config", kinds.JSON_OBJECT, None, "Sampling defaults that override that file's"
    )
    bedrock_compat: bool = built_in(
        "option.bedrock_compat",
        _only_false("Bedrock's schema is not supported; call /v1/chat/completions instead"),
        False,
        "Refused if true",
    )

    # Stateful sessions
    stateful_sessions: bool | None = built_in(
        "option.enable_stateful_sessions", BOOLEAN, None, "Open, check and close sessions (default: in async mode)"
    )
    sessions_expiration_s: int = built_in(
        "option.sessions_expiration", integer(1), DEFAULT_EXPIRATION_S, "Seconds from a session's creation to its end"
    )
    sessions_path: str | None = built_in(
        "option.sessions_path", TEXT, None, "Where sessions are kept (default: `/dev/shm/djl_sessions`)"
    )

    # Workers
    min_workers: int = setting("minWorkers", integer(1, 1024), 1, "Fewest workers on each device")
    max_workers: int | None = setting(
        "maxWorkers", integer(1, 1024), None, "Most workers on each device (default: `minWorkers`)"
    )
    max_idle_s: float = setting("max_idle_time", positive(), 60.0, "Seconds until an idle extra worker retires")
    devices: tuple[str, ...] = setting("load_on_devices", kinds.DEVICES, (), "Devices (default: every GPU, or the CPU)")
    tensor_parallel_degree: int = setting(
        "option.tensor_parallel_degree",
        kinds.DEGREE,
        1,
        "GPUs for each worker, or for each of its pipeline stages",
        "option.tensor_parallel_size",
    )
    pipeline_parallel_degree: int = setting(
        "option.pipeline_parallel_degree",
        integer(1),
        1,
        "Pipeline stages in each worker; multiplies the GPUs that it needs",
        "option.pipeline_parallel_size",
    )
    job_queue_size: int = setting(
        "job_queue_size", integer(0), 1000, "Requests or sequences that may wait for a worker"
    )
    retry_threshold: int = setting(
        "retry_threshold", integer(0), 10, "Restarts in a row, at no request's fault, before giving up"
    )
    required_memory_mb: int = setting(
        "required_memory_mb", integer(0), 0, "MB of free memory needed to register the model over HTTP"
    )
    reserved_memory_mb: int = setting(
        "reserved_memory_mb", integer(0), 500, "MB that must be free on top of `required_memory_mb`"
    )
    loading_timeout_s: float = setting(
        "option.model_loading_timeout", positive(), 1200.0, "Seconds that loading may go without progress"
    )
    predict_timeout_s: float = setting(
        "option.predict_timeout", positive(), 240.0, "Seconds a step or call may take before its worker is replaced"
    )
    python_executable: str | None = setting("option.pythonExecutable", TEXT, None, "The interpreter that runs workers")
    env: dict[str, str] | None = setting("option.env", kinds.VARIABLES, None, "Added to each worker's environment")

    @property
    def container(self) -> Container:
        return CONTAINERS[self.compat]

    @property
    def is_async(self) -> bool:
        """Whether DJL would serve a generative model in its async mode."""
        named = self.given.get("rolling_batch")
        return self.async_mode or (self.container.is_async_by_default and not (named and named.value.lower() != "auto"))

    @property
    def has_sessions(self) -> bool:
        return self.is_async if self.stateful_sessions is None else self.stateful_sessions

    @property
    def generation_defaults(self) -> str | None:
        """The library whose rules turn generation_config.json into a request's defaults, if any does."""
        if self.generation_config == "vllm":
            return None
        return self.container.generation_defaults or (self.generation_config and "vllm")

    @property
    def answers_as_vllm(self) -> bool:
        """Whether replies have the shapes of recent DJL's async mode."""
        return self.container.is_async_by_default and self.is_async

    @property
    def allows_rolling_batch(self) -> bool:
        """DJL's async mode asks for option.rolling_batch=disable, and does not read option.enable_streaming."""
        is_disabled = self.rolling_batch == "disable" or self.enable_streaming != "false"
        return self.batch_size == 1 and (self.is_async or not is_disabled)

    @property
    def named_entrypoint(self) -> str | None:
        """The built-in entrypoint that the settings name. As in DJL, option.rolling_batch overrides huggingface."""
        named = self.entrypoint if self.entrypoint in ENTRYPOINTS else None
        return _BY_ROLLING_BATCH.get(self.rolling_batch, named) if named in (None, "huggingface") else named

    @property
    def prefers_vllm(self) -> bool:
        """Whether the settings ask for vLLM as in DJL. Our own engine serves if vLLM is not installed."""
        entry = self.given.get("entrypoint")
        return self.rolling_batch == "vllm" or bool(entry and entry.value.endswith("vllm_async_service"))

    @property
    def asks_for_vllm(self) -> bool:
        return self.prefers_vllm or self.named_entrypoint == "vllm"

    @property
    def unused_notes(self) -> tuple[str, ...]:
        """The plan deals with the keys that vLLM may take, since only a worker can tell whether it does."""
        return () if self.asks_for_vllm else tuple(note for key, note in self.unused.items() if key not in UNSUPPORTED)

    def runs_on_neuron(self, *, has_cores: bool) -> bool:
        """As in DJL, setting a tensor degree on a machine with Neuron cores selects Neuron."""
        if self.named_entrypoint:
            return self.named_entrypoint == "neuronx"
        names_cores = any(name.startswith(NEURON_PREFIX) for name in self.devices)
        return names_cores or (has_cores and not self.devices and "tensor_parallel_degree" in self.given)

    def unread_by(self, entrypoint: str) -> list[Entry]:
        """The given entries that only other built-in entrypoints read."""
        unread = {name for row in ENTRYPOINTS.values() for name in row.settings} - {*ENTRYPOINTS[entrypoint].settings}
        return [entry for name, entry in self.given.items() if name in unread]

    @property
    def quantization_field(self) -> str:
        """Which setting asks for quantization. Two that ask for different kinds are refused."""
        flags = [field for field in _QUANTIZING_FLAGS if getattr(self, field)]
        if not flags:
            return "quantize"
        if len(flags) > 1 or self.quantize not in (None, "bitsandbytes", _QUANTIZING_FLAGS[flags[0]]):
            other = self.given[flags[1] if len(flags) > 1 else "quantize"]
            raise self.refusal(flags[0], f"this contradicts {other.shown} from {other.source}. Remove one of them.")
        return flags[0]

    @property
    def quantization(self) -> str | None:
        """option.quantize, or the value that a flag stands for."""
        by_flag = _QUANTIZING_FLAGS.get(self.quantization_field)
        return by_flag or (None if self.quantize == "none" else self.quantize)

    def require_quantize_in(self, *methods: str) -> None:
        if self.quantization not in (None, *methods):
            field, expected = self.quantization_field, ", ".join([*methods, "none"])
            problem = f"expected one of {expected}."
            raise self.refusal(
                field, problem if field == "quantize" else "this entrypoint has no such format. Remove it."
            )

    @property
    def most_workers(self) -> int:
        return self.max_workers or self.min_workers


@dataclass(frozen=True)
class ModelConfig:
    name: str
    version: str | None
    folder: str | None  # where serving.properties and any code are; a model from the Hub has none
    settings: ModelSettings
    generation_defaults: dict[str, Any] = field(default_factory=dict)  # known once a worker has read the checkpoint

    @property
    def label(self) -> str:
        return f"{self.name}:{self.version}" if self.version else self.name

    def with_settings(self, **changes: Any) -> "ModelConfig":
        return replace(self, settings=replace(self.settings, **changes))

    @property
    def sagemaker_script(self) -> Path | None:
        """Where the SageMaker toolkit would find the user's hooks."""
        name = os.environ.get("SAGEMAKER_PROGRAM") or "inference.py"
        places = (Path(self.folder, "code", name), Path(self.folder, name)) if self.folder else ()
        return next((place for place in places if place.is_file()), None)

    @cached_property
    def has_user_code(self) -> bool:
        if self.settings.entrypoint not in (None, "sagemaker"):
            return self.settings.entrypoint not in ENTRYPOINTS
        return bool(self.sagemaker_script or (self.folder and Path(self.folder, "model.py").is_file()))

    @property
    def warnings(self) -> tuple[str, ...]:
        """The model's own code may read keys that rollserve does not use."""
        return self.settings.notes if self.has_user_code else self.settings.warnings


# Model keys that config.properties and SERVING_* variables may set for every model.
SERVER_WIDE_KEYS = (
    "compat",
    "minWorkers",
    "maxWorkers",
    "retry_threshold",
    "job_queue_size",
    "batch_size",
    "max_batch_delay",
    "max_idle_time",
    "load_on_devices",
    "reserved_memory_mb",
)

_INERT = (
    "option.device_map",
    "option.enable_auto_tool_choice",
    "option.enable_reasoning",
    "option.enable_venv",
    "option.low_cpu_mem_usage",
    "option.max_new_tokens",
    "option.mpi_mode",
    "option.paged_attention",
    "option.parallel_loading",
    "option.sessions_s3url",
    *INERT_TASK_KEYS,
    *INERT_VENDOR_KEYS,
)


def resolve_model(entries: Iterable[Entry]) -> ModelSettings:
    entries = list(without_zoo_urls(entries))
    settings = resolve(ModelSettings, entries, inert=_INERT)
    if not settings.has_adapters:
        settings = resolve(ModelSettings, entries, inert=(*_INERT, *LIMIT_KEYS))
        for key in settings.unused.keys() & map(fold, LIMIT_KEYS):
            settings.unused[key] += " without option.enable_lora=true"
    if settings.max_workers is not None and settings.max_workers < settings.min_workers:
        raise settings.refusal("max_workers", f"expected at least minWorkers, which is {settings.min_workers}.")
    return settings
