"""Which runner serves a model, and with how long a window. The engine and its forecast both go by these rules."""

from collections.abc import Callable
from typing import TypeVar

from transformers import PretrainedConfig

from rollserve.engine.runners import rope
from rollserve.engine.runners.base import UnsupportedModelError
from rollserve.errors import StartupError

T = TypeVar("T")

_WINDOW_NAMES = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_DEFAULT_WINDOW = 2048  # for a model that states none


def choose_runner(
    config: PretrainedConfig,
    window: int,
    *,
    wanted: str,
    int8: bool,
    native: Callable[[], T],
    torch: Callable[[], T],
    fallback: Callable[[], T],
) -> tuple[T, list[str]]:
    """The result of the fastest attempt that raises no UnsupportedModelError, and why each before it did."""
    reasons: list[str] = []
    for name, attempt in (("native", native), ("torch", torch)):
        if wanted in ("auto", name):
            try:
                _check_rope(config, window)
                return attempt(), reasons
            except UnsupportedModelError as reason:
                if wanted == name:
                    raise StartupError(f"option.runner={name} cannot serve this model: {reason}. Use auto.") from reason
                reasons.append(f"not {name}, because {reason}")
        if int8:
            why = reasons[0] if reasons else f"option.runner={wanted}"
            raise StartupError(f"option.quantize=int8 needs the native runner ({why}). Remove option.quantize.")
    return fallback(), reasons


def check_native(config: PretrainedConfig, *, on_gpu: bool, trust_remote_code: bool) -> None:
    if on_gpu:
        raise UnsupportedModelError("it runs on CPU only")
    if trust_remote_code and "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {}):
        raise UnsupportedModelError("the model brings its own code")


def _check_rope(config: PretrainedConfig, window: int) -> None:
    switch = rope.switch_length(config.get_text_config())
    if switch is not None and switch < window:
        raise UnsupportedModelError(
            f"the model's RoPE changes beyond {switch} tokens (option.max_model_len={switch} avoids that)"
        )


def context_window(config: PretrainedConfig, requested: int | None) -> int:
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
