"""The containers that rollserve replaces. The same files get different defaults and replies from each."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Container:
    # Unless the settings name a rolling batch, a generative model answers as vLLM's own server does.
    is_async_by_default: bool = False
    # A model with no script answers with whatever transformers' pipeline returns, and every failure is a 400.
    answers_as_pipelines: bool = False
    # The library whose rules turn generation_config.json into a request's defaults.
    generation_defaults: Literal["vllm", "transformers"] | None = None
    # One worker takes every GPU, unless a tensor parallel degree is set.
    uses_every_gpu: bool = False


DEFAULT = "djl-0.29"
CONTAINERS = {
    DEFAULT: Container(),
    "djl-0.36": Container(is_async_by_default=True, generation_defaults="vllm", uses_every_gpu=True),
    "hf-toolkit": Container(answers_as_pipelines=True, generation_defaults="transformers"),
}
