"""Turns a model's settings into vLLM's engine arguments."""

import argparse
import contextlib
import dataclasses
import json
from typing import Any

from rollserve.config.entries import Entry, fold
from rollserve.config.kinds import BOOLEAN
from rollserve.config.model import ModelSettings
from rollserve.config.quantization import MEANINGS
from rollserve.config.schema import parse, refusal
from rollserve.config.vllm_arguments import OWNED
from rollserve.handlers.backend import LoadContext
from rollserve.handlers.vendor.arguments import check_unused
from rollserve.handlers.vendor.library import Library, extra_remedy
from rollserve.handlers.vendor.model import DTYPE_NAMES, dtype_name

VLLM = Library("vllm", "vllm", "LLMEngine", extra_remedy("vllm"))
_METHODS = dataclasses.replace(VLLM, module="vllm.model_executor.layers.quantization", probe="QUANTIZATION_METHODS")
_PLUGINS = dataclasses.replace(VLLM, module="vllm.plugins", probe="load_general_plugins")
_RAY = Library("ray", "ray", "init", "Install it on every machine of the cluster, with `pip install ray`.")

_FIXED = {
    "skip_tokenizer_init": True,
    "language_model_only": True,  # A vision tower's processor would need the tokenizer.
    "generation_config": "vllm",  # Requests arrive with every default filled in.
}
_FOR_TEXT = ("reasoning_parser_plugin", "reasoning_config")  # vLLM sees only token ids.
_WITHHELD = {*_FIXED, *_FOR_TEXT, *(key.removeprefix("option.") for key in OWNED)}
_DJL_NAMES = {"cpu_offload_gb_per_gpu": "cpu_offload_gb"}
_LMCACHE = json.dumps({"kv_connector": "LMCacheConnectorV1", "kv_role": "kv_both"})


def engine_keywords(context: LoadContext) -> dict[str, Any]:
    """Returns the keywords of EngineArgs, except for the model and its context window."""
    settings, placement = context.model.settings, context.placement
    tensor_degree, pipeline_degree = _degrees(settings, len(placement.gpus))
    return {
        **_FIXED,
        "disable_log_stats": True,
        "trust_remote_code": settings.trust_remote_code,
        "dtype": dtype_name(settings),
        "quantization": _quantization(settings),
        "tensor_parallel_size": tensor_degree,
        "pipeline_parallel_size": pipeline_degree,
        "distributed_executor_backend": settings.executor,
        "enforce_eager": settings.enforce_eager,
        "max_num_seqs": settings.max_sequences,
        "max_num_batched_tokens": settings.max_prefill_tokens,
        "enable_chunked_prefill": settings.chunked_prefill if "chunked_prefill" in settings.given else None,
        "enable_prefix_caching": settings.prefix_caching,
        "gpu_memory_utilization": settings.gpu_memory_utilization * placement.memory_share,
        "kv_cache_memory_bytes": int(settings.kv_cache_mb * 2**20) if settings.kv_cache_mb else None,
        "kv_offloading_size": settings.kv_offloading_size,
        "speculative_config": _speculative_config(context),
        **_forwarded(context),
    }


def _quantization(settings: ModelSettings) -> str | None:
    """vLLM has one name for both of bitsandbytes' widths."""
    if (value := settings.quantization) is None:
        return None
    _PLUGINS.load().load_general_plugins()  # They add methods.
    methods = _METHODS.load().QUANTIZATION_METHODS
    if not (value.startswith("bitsandbytes") and value in MEANINGS):
        settings.require_quantize_in(*methods)
        return value
    if "bitsandbytes" not in methods:
        problem = f"{VLLM.label} has bitsandbytes only as a plug-in. Run `pip install vllm-bnb-plugin`."
        raise settings.refusal(settings.quantization_field, problem)
    return "bitsandbytes"


def _speculative_config(context: LoadContext) -> dict[str, Any] | None:
    """vLLM cannot find a draft in the model's folder or on S3 by itself."""
    config = context.model.settings.speculation_for_vllm()
    if config and isinstance(draft := config.get("model"), str):
        return config | {"model": context.locate(draft)}
    return config


def _degrees(settings: ModelSettings, num_gpus: int) -> tuple[int, int]:
    stages = settings.pipeline_parallel_degree
    if settings.executor != "ray":
        return (num_gpus // stages, stages) if num_gpus else (1, 1)
    _RAY.load()
    if not (settings.tensor_parallel_degree or num_gpus):
        problem = "max means this machine's GPUs, and it has none. Give a number."
        raise settings.refusal("tensor_parallel_degree", problem)
    return settings.tensor_parallel_degree or num_gpus, stages


def _forwarded(context: LoadContext) -> dict[str, Any]:
    """Reads the `option.*` keys that vLLM knows, as its command line would."""
    settings = context.model.settings
    parser = VLLM.load().EngineArgs.add_cli_args(argparse.ArgumentParser(exit_on_error=False))
    names = {field.name for field in dataclasses.fields(VLLM.load().EngineArgs)} - _WITHHELD
    flags = {action.dest: action for action in parser._actions if action.dest in names}
    by_key = {fold(f"option.{name}"): flags[_DJL_NAMES.get(name, name)] for name in (*flags, *_DJL_NAMES)}
    given = {entry: by_key[fold(entry.key)] for entry in settings.extra if entry.value and fold(entry.key) in by_key}
    check_unused(context.model, given)
    if entry := settings.given.get("kv_cache_dtype"):
        name = DTYPE_NAMES.get(settings.kv_cache_dtype, settings.kv_cache_dtype)
        given[dataclasses.replace(entry, value=name)] = flags["kv_cache_dtype"]
    if settings.lmcache_auto_config:
        given[dataclasses.replace(settings.given["lmcache_auto_config"], value=_LMCACHE)] = flags["kv_transfer_config"]
    elif settings.kv_transfer_config:
        given[settings.given["kv_transfer_config"]] = flags["kv_transfer_config"]
    return {flag.dest: _value(parser, flag, entry) for entry, flag in given.items()}


def _value(parser: argparse.ArgumentParser, flag: argparse.Action, entry: Entry) -> Any:
    if flag.nargs == 0:
        return parse(entry, BOOLEAN)
    name = flag.option_strings[0]
    words = [name, *_items(entry.value)] if flag.nargs in ("+", "*") else [f"{name}={entry.value}"]
    try:
        return getattr(parser.parse_known_args(words)[0], flag.dest)
    except (argparse.ArgumentError, ValueError) as error:
        # vLLM's message may quote the value.
        reason = str(error) if entry.is_public else f"see {name} in `vllm serve --help=all`"
        raise refusal(entry, f"vLLM does not accept this ({reason}).") from None


def _items(text: str) -> list[str]:
    """Reads a JSON list, or words that commas or blanks separate."""
    with contextlib.suppress(ValueError):
        if isinstance(items := json.loads(text), list):
            return [item if isinstance(item, str) else json.dumps(item) for item in items]
    return text.replace(",", " ").split()
