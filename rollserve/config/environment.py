"""Environment variables as entries, grouped by precedence."""

import re
from collections.abc import Iterator, Mapping

from rollserve.config import kinds
from rollserve.config.entries import Entry, clean, fold
from rollserve.config.schema import parse, refusal

# Kubernetes injects these for a Service named, say, "serving" or "serving-gpu".
_SERVICE_LINK = re.compile(r".*_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?)")
_SERVICE_URL = re.compile(r"(tcp|udp|sctp)://")

SAGEMAKER_MODEL = (
    ("SAGEMAKER_NUM_MODEL_WORKERS", "minWorkers"),
    ("SAGEMAKER_NUM_MODEL_WORKERS", "maxWorkers"),
    ("SAGEMAKER_MODEL_SERVER_WORKERS", "minWorkers"),
    ("SAGEMAKER_MODEL_SERVER_WORKERS", "maxWorkers"),
    ("SAGEMAKER_STARTUP_TIMEOUT", "option.model_loading_timeout"),
    ("SAGEMAKER_MODEL_SERVER_TIMEOUT_SECONDS", "option.predict_timeout"),
    ("SAGEMAKER_MODEL_SERVER_TIMEOUT", "option.predict_timeout"),
    ("SAGEMAKER_DEFAULT_INVOCATIONS_ACCEPT", "option.default_accept"),
)
MODEL_FALLBACKS = (
    ("TENSOR_PARALLEL_DEGREE", "option.tensor_parallel_degree"),
    ("PIPELINE_PARALLEL_DEGREE", "option.pipeline_parallel_degree"),
    ("MODEL_LOADING_TIMEOUT", "option.model_loading_timeout"),
    ("PREDICT_TIMEOUT", "option.predict_timeout"),
    ("DJL_ENTRY_POINT", "option.entryPoint"),
    ("PYTHON_EXECUTABLE", "option.pythonExecutable"),
    # TGI's and the Hugging Face toolkit's names
    ("HF_TASK", "option.task"),
    ("HF_MODEL_QUANTIZE", "option.quantize"),
    ("HF_MODEL_TRUST_REMOTE_CODE", "option.trust_remote_code"),
    ("HF_TRUST_REMOTE_CODE", "option.trust_remote_code"),
    ("SM_NUM_GPUS", "option.tensor_parallel_degree"),
    ("MAX_BATCH_SIZE", "option.max_rolling_batch_size"),
    ("MAX_BATCH_PREFILL_TOKENS", "option.max_rolling_batch_prefill_tokens"),
    ("CUDA_MEMORY_FRACTION", "option.gpu_memory_utilization"),
    ("MAX_INPUT_TOKENS", "option.max_input_len"),
    ("MAX_INPUT_LENGTH", "option.max_input_len"),
    ("MAX_TOTAL_TOKENS", "option.max_total_tokens"),
)
# TGI's and TEI's names. A user's own code may give such plain words another meaning, so they apply only without any.
BUILT_IN_FALLBACKS = (
    ("REVISION", "option.revision"),
    ("DTYPE", "option.dtype"),
    ("QUANTIZE", "option.quantize"),
    ("TRUST_REMOTE_CODE", "option.trust_remote_code"),
    ("NUM_SHARD", "option.tensor_parallel_degree"),
    ("LORA_ADAPTERS", "option.lora_adapters"),
    ("POOLING", "pooling"),
    ("DEFAULT_PROMPT", "default_prompt"),
    ("DEFAULT_PROMPT_NAME", "default_prompt_name"),
    ("AUTO_TRUNCATE", "truncation"),
    ("DENSE_PATH", "dense"),
)
_CHANGE_ROPE = "rollserve takes RoPE's scaling from the model. Put it in config.json as rope_scaling, and unset this."
REFUSED = {
    "ROPE_FACTOR": _CHANGE_ROPE,
    "ROPE_SCALING": _CHANGE_ROPE,
    "TOKENIZER_CONFIG_PATH": "the model's own file is used. To change its template, set option.chat_template.",
}


class Environment:
    """Each method yields the highest precedence first. An empty variable counts as unset."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._values = {name: value for name in sorted(environ) if (value := clean(environ[name]))}
        if "DEFAULT_PROMPT" in self._values:  # Its blanks count, as in "query: ".
            self._values["DEFAULT_PROMPT"] = environ["DEFAULT_PROMPT"]

    def entry(self, name: str, key: str | None = None) -> Entry | None:
        return Entry(key or name, self._values[name], name) if name in self._values else None

    def server(self) -> Iterator[Entry]:
        yield from self._renamed(
            ("SAGEMAKER_MAX_REQUEST_SIZE", "max_request_size"), ("SAGEMAKER_MULTI_MODEL", "multi_model")
        )
        if payload := self.entry("SAGEMAKER_MAX_PAYLOAD_IN_MB"):
            megabytes = parse(payload, kinds.integer(0, 1024)) or 1024  # SageMaker's 0 means no limit.
            yield Entry("max_request_size", str(megabytes << 20), payload.source)
        yield from self._prefixed("SERVING_")
        yield from self._renamed(
            ("SAGEMAKER_BATCH_STRATEGY", "batch_strategy"),
            ("MAX_CONCURRENT_REQUESTS", "job_queue_size"),
            ("ALLOW_REQUEST_HANDLER_OVERRIDE", "allow_request_handler_override"),
        )

    def names_of(self, key: str) -> set[str]:
        """The variables that give a server setting, in whatever spelling."""
        return {entry.source for entry in self.server() if fold(entry.key) == fold(key)}

    def model_overrides(self) -> Iterator[Entry]:
        """These override serving.properties."""
        return self._renamed(*SAGEMAKER_MODEL)

    def model_options(self) -> Iterator[Entry]:
        """serving.properties overrides these."""
        for entry in self._prefixed("OPTION_"):
            yield entry if entry.key == "engine" else Entry(f"option.{entry.key}", entry.value, entry.source)
        yield from self._prefixed("ARGS_")
        yield from self._renamed(*MODEL_FALLBACKS)
        if graphs := self.entry("ENABLE_CUDA_GRAPHS"):
            yield Entry("option.enforce_eager", str(not parse(graphs, kinds.BOOLEAN)).lower(), graphs.source)

    def built_in_options(self) -> Iterator[Entry]:
        """These apply only to a model with no code of its own. Raises StartupError for one that cannot apply."""
        for name, problem in REFUSED.items():
            if entry := self.entry(name):
                raise refusal(entry, problem)
        return self._renamed(*BUILT_IN_FALLBACKS)

    def hub_model_options(self) -> Iterator[Entry]:
        """These apply only to the model of HF_MODEL_ID."""
        return self._renamed(("HF_REVISION", "option.revision"), ("HF_MODEL_REVISION", "option.revision"))

    def _renamed(self, *pairs: tuple[str, str]) -> Iterator[Entry]:
        return (entry for name, key in pairs if (entry := self.entry(name, key)))

    def _prefixed(self, prefix: str) -> Iterator[Entry]:
        for name, value in self._values.items():
            is_injected = _SERVICE_LINK.fullmatch(name) or (name.endswith("_PORT") and _SERVICE_URL.match(value))
            if name.startswith(prefix) and not is_injected:
                key = name.removeprefix(prefix)
                yield Entry(key.lower() if key.isupper() else key, value, name)
