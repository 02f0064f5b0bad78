"""Which settings of a checkpoint's generation_config.json become the defaults of a request."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from rollserve import unsupported
from rollserve.config.model import ModelSettings
from rollserve.errors import StartupError

_Fraction = Annotated[float, Meta(ge=0, le=1)]
_Count = Annotated[int, Meta(ge=0)]


class _Shared(msgspec.Struct):
    """What both libraries read."""

    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    top_p: _Fraction | None = None
    min_p: _Fraction | None = None
    repetition_penalty: Annotated[float, Meta(gt=0)] | None = None
    max_new_tokens: Annotated[int, Meta(ge=1)] | None = None


class _Vllm(_Shared):
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] | None = None
    skip_special_tokens: bool | None = None


class _Transformers(_Shared):
    do_sample: bool | None = None
    typical_p: _Fraction | None = None
    no_repeat_ngram_size: _Count | None = None
    num_return_sequences: _Count | None = None
    max_length: _Count | None = None
    min_length: _Count | None = None
    min_new_tokens: _Count | None = None
    stop_strings: str | list[str] | None = None


@dataclass(frozen=True)
class GenerationDefaults:
    values: dict[str, Any]  # by their names in the file
    unsupported: tuple[str, ...] = ()  # settings that the old container applied, and that a rolling batch cannot
    unused: tuple[str, ...] = ()  # settings that the old container did not apply either


def generation_defaults(config: Mapping[str, Any], settings: ModelSettings, source: str) -> GenerationDefaults:
    """`config` is the content of the file, and `source` names it."""
    library = settings.generation_defaults
    shape = _Transformers if library == "transformers" else _Vllm
    values = _read(config, shape, source) if library else {}
    values |= _read(settings.override_generation_config or {}, shape, "option.override_generation_config")
    beyond = [
        name
        for name, neutrals in unsupported.TRANSFORMERS.items()
        if not unsupported.is_neutral(config.get(name), neutrals)
    ]
    if library == "transformers":
        return GenerationDefaults(values, unsupported=tuple(beyond))
    known = (name for name in _Transformers.__struct_fields__ if config.get(name) and name not in values)
    unused = (name for name in (*known, *beyond) if name != "forced_bos_token_id")  # The fallback runner applies that.
    return GenerationDefaults(values, unused=tuple(unused))


def _read(config: Mapping[str, Any], shape: type[_Shared], source: str) -> dict[str, Any]:
    try:
        values = msgspec.structs.asdict(msgspec.convert(config, shape, strict=False))
    except msgspec.ValidationError as error:
        raise StartupError(f"{source} has a bad value: {error}. Correct it.") from error
    return {name: value for name, value in values.items() if value is not None}
