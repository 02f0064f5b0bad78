"""The containers that rollserve replaces. The same files get different defaults and replies from each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from rollserve.config.entries import Entry, fold


@dataclass(frozen=True, kw_only=True)
class Container:
    # Unless the settings name a rolling batch, a generative model answers as vLLM's own server does.
    is_async_by_default: bool = False
    # In a rolling batch too, a chat runs to its end and streams as OpenAI's does.
    has_vllm_chat: bool = False
    # A model with no script answers with whatever transformers' pipeline returns, and every failure is a 400.
    answers_as_pipelines: bool = False
    # The library whose rules turn generation_config.json into a request's defaults.
    generation_defaults: Literal["vllm", "transformers"] | None = None
    # One worker takes every GPU, unless a tensor parallel degree is set.
    uses_every_gpu: bool = False


DEFAULT = "djl-0.29"
CONTAINERS = {
    DEFAULT: Container(),
    "djl-0.36": Container(
        is_async_by_default=True, has_vllm_chat=True, generation_defaults="vllm", uses_every_gpu=True
    ),
    "hf-toolkit": Container(answers_as_pipelines=True, generation_defaults="transformers"),
}

_RECENT_KEYS = (
    "option.async_mode",
    "option.enable_stateful_sessions",
    "option.lmcache_config_file",
    "option.lmcache_auto_config",
)


def suggestion(entries: Sequence[Entry], *, has_user_code: bool) -> list[str]:
    """A note for a deployment that names no container and looks like another's than the default."""
    given = [entry for entry in entries if entry.value.lower() not in ("", "false")]
    if any(fold(entry.key) == "compat" for entry in given):
        return []
    if sign := next(filter(_is_recent, given), None):
        return [f"{sign.source} is written for a recent DJL. For its defaults and replies, set SERVING_COMPAT=djl-0.36"]
    options = {entry.source for entry in given if entry.key.startswith("option.") and entry.key != "option.model_id"}
    if (
        "HF_TASK" in options
        and all(source.startswith(("HF_", "SAGEMAKER_")) for source in options)
        and not has_user_code
    ):
        return [
            "HF_TASK is set, and none of DJL's options. Replies have DJL's shapes; for those of the SageMaker Hugging "
            "Face toolkit, set SERVING_COMPAT=hf-toolkit"
        ]
    return []


def _is_recent(entry: Entry) -> bool:
    return fold(entry.key) in map(fold, _RECENT_KEYS) or entry.value.endswith("_async_service")
