"""The settings for speculative decoding, which DJL has in three spellings."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, TypeVar

import msgspec

from rollserve.config import kinds
from rollserve.config.kinds import TEXT, integer
from rollserve.config.schema import Settings, built_in, parse
from rollserve.errors import StartupError

T = TypeVar("T")

NGRAM, DRAFT_MODEL = "ngram", "draft_model"

_NGRAM_MODELS = ("[ngram]", "ngram")
_DEFAULT_LENGTH = _DEFAULT_NGRAM_SIZE = 5

_Count = Annotated[int, msgspec.Meta(ge=1)]


class Speculation(msgspec.Struct, frozen=True):
    """The fields of vLLM's speculative_config that our own engine reads. The others change only vLLM's speed."""

    method: str | None = None
    model: str | None = None
    revision: str | None = None
    num_speculative_tokens: _Count | None = None
    prompt_lookup_min: _Count | None = None
    prompt_lookup_max: _Count | None = None

    @property
    def implied_method(self) -> str:
        return self.method or (NGRAM if self.model in (None, *_NGRAM_MODELS) else DRAFT_MODEL)

    @property
    def length(self) -> int:
        return self.num_speculative_tokens or _DEFAULT_LENGTH

    @property
    def ngram_sizes(self) -> range:
        """As in vLLM, one bound alone sets both."""
        least = self.prompt_lookup_min or self.prompt_lookup_max or _DEFAULT_NGRAM_SIZE
        return range(least, (self.prompt_lookup_max or least) + 1)


def _unparsed(name: str, kind: kinds.Kind[Any], meaning: str, *aliases: str) -> str | None:
    """These values are parsed only when a model is planned, since a bad one need not keep it from serving."""
    return built_in(name, replace(kind, parse=str, is_free_text=True), None, meaning, *aliases)


@dataclass(frozen=True, kw_only=True)
class SpeculationSettings(Settings):
    speculative_config: str | None = _unparsed(
        "option.speculative_config",
        kinds.JSON_OBJECT,
        "[Speculative decoding](performance.md#speculative-decoding), in vLLM's fields; they override the keys below",
    )
    draft_model: str | None = _unparsed(
        "option.speculative_draft_model",
        TEXT,
        "The model that drafts tokens, given like `option.model_id`; or `[ngram]` to draft from the text so far",
        "option.speculative_model",
    )
    draft_length: str | None = _unparsed(
        "option.speculative_length",
        integer(0),
        "Most tokens to draft in one step; 0 turns speculation off (default: 5)",
        "option.num_speculative_tokens",
    )
    ngram_min: str | None = _unparsed(
        "option.ngram_prompt_lookup_min", integer(1), "Fewest tokens that an n-gram must match (default: the most)"
    )
    ngram_max: str | None = _unparsed(
        "option.ngram_prompt_lookup_max", integer(1), "Most tokens to match (default: the fewest, or 5)"
    )

    @property
    def speculation_field(self) -> str:
        """The field that turns speculation on."""
        return "speculative_config" if self.speculative_config else "draft_model"

    def speculation_for_vllm(self) -> dict[str, Any] | None:
        """All these settings as one speculative_config, or None if they do not ask for speculation."""
        if not (self.speculative_config or self.draft_model):
            return None
        config, length = self._parsed("speculative_config", kinds.JSON_OBJECT), self._parsed("draft_length", integer(0))
        if length == 0 or not (config or self.draft_model):
            return None
        flat = {
            "model": self._parsed("draft_model", TEXT),
            "num_speculative_tokens": length or (self.draft_model and _DEFAULT_LENGTH),
            "prompt_lookup_min": self._parsed("ngram_min", integer(1)),
            "prompt_lookup_max": self._parsed("ngram_max", integer(1)),
        }
        return {name: value for name, value in flat.items() if value} | (config or {})

    def speculation(self) -> Speculation | None:
        if (fields := self.speculation_for_vllm()) is None:
            return None
        try:
            speculation = msgspec.convert(fields, Speculation)
        except msgspec.ValidationError as error:
            raise StartupError(f"{error}. Correct that field.") from None
        if not speculation.ngram_sizes:
            raise StartupError("The least size of an n-gram is above the greatest. Lower prompt_lookup_min.")
        return speculation

    def _parsed(self, field: str, kind: kinds.Kind[T]) -> T | None:
        return parse(self.given[field], kind) if field in self.given else None
