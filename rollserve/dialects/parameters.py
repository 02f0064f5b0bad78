"""The generation parameters that all dialects share, and the validation of request objects."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from rollserve import limits
from rollserve.bodies.fields import check_num_fields, convert, warn_unknown
from rollserve.dialects.fan_out import FanOut, check_num_sequences
from rollserve.dialects.formats import Formats
from rollserve.errors import InvalidRequestError
from rollserve.protocol import AS_MANY_AS_FIT, Chat, Generation
from rollserve.sampling import UNTIL_THE_WINDOW_IS_FULL, Sampling
from rollserve.unsupported import UNSUPPORTED, Neutrals, is_neutral

S = TypeVar("S", bound=msgspec.Struct)

_INT_MAX = 2**31 - 1
_SEEDS = 2**64

Count = Annotated[int, Meta(ge=1, le=_INT_MAX)]
NonNegative = Annotated[int, Meta(ge=0, le=_INT_MAX)]
NumCandidates = Annotated[int, Meta(ge=1, le=limits.MAX_CANDIDATES)]
NumTop = Annotated[int, Meta(ge=0, le=limits.MAX_TOP_LOGPROBS)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
TokenIds = Annotated[list[NonNegative], Meta(max_length=limits.MAX_TOKEN_IDS)]
_Bias = Annotated[float, Meta(ge=-100, le=100)]
_Stop = Annotated[str, Meta(max_length=limits.MAX_STOP_LENGTH)]
Stops = _Stop | Annotated[list[_Stop], Meta(max_length=limits.MAX_STOPS)]

_Name = Annotated[str, Meta(max_length=limits.MAX_NAME_LENGTH)]
AdapterNames = _Name | list[_Name | None]

_ALIASES = {"truncate_prompt_tokens": "truncate"}
_HARMLESS = ("guided_decoding_backend", "spaces_between_special_tokens")


class Parameters(Formats, kw_only=True):
    temperature: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    top_p: Fraction | None = None
    top_k: Annotated[int, Meta(ge=-1, le=_INT_MAX)] | None = None  # -1 and 0 both mean all
    min_p: Fraction | None = None
    typical_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    seed: int | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=1e6)] = 1.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    no_repeat_ngram_size: Annotated[int, Meta(ge=0, le=limits.MAX_NGRAM_SIZE)] = 0
    logit_bias: Annotated[dict[NonNegative, _Bias], Meta(max_length=limits.MAX_TOKEN_IDS)] = {}
    min_tokens: NonNegative = 0
    stop: Stops = []
    stop_token_ids: TokenIds = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    add_special_tokens: bool | None = None
    truncate: Annotated[int, Meta(ge=AS_MANY_AS_FIT, le=_INT_MAX)] | None = None
    truncation_side: Literal["left", "right"] = "left"
    adapters: AdapterNames = ""  # DJL's field: one for all the prompts, or one for each
    adapter_id: _Name = ""  # TGI's
    cache_salt: _Name = ""

    @property
    def named_model(self) -> str:
        return ""

    def check_ends_freely(self, what: str) -> None:
        """Output that is held to a grammar must end where the grammar does, or it would not be valid."""
        for name in ("stop", "stop_token_ids", "ignore_eos", "min_tokens", "no_repeat_ngram_size"):
            if getattr(self, name):
                raise InvalidRequestError(
                    f"{name} cannot be combined with {what}, which decides the end. Leave it out."
                )

    def generations(
        self,
        prompts: Sequence[str | list[int] | Chat],
        count: int,
        *,
        max_new_tokens: int | None,
        do_sample: bool = True,
        logprobs: bool = False,
        prompt_logprobs: bool = False,
        num_top_logprobs: int = 0,
    ) -> list[Generation]:
        """Makes `count` candidates per prompt, with consecutive seeds. `max_new_tokens=None` fills the window."""
        check_num_sequences(len(prompts) * count)
        if self.truncate == 0:
            raise InvalidRequestError("truncate is 0, which would leave no prompt. Raise it, or leave it out.")
        if grammar := self.chosen_grammar():
            self.check_ends_freely("a format")
        for chat in (prompt for prompt in prompts if isinstance(prompt, Chat)):
            self._check_chat(chat)
        seeds = [secrets.randbelow(_SEEDS) if self.seed is None else self.seed for _ in prompts]
        stop = tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))
        sampling = Sampling(
            max_new_tokens=UNTIL_THE_WINDOW_IS_FULL if max_new_tokens is None else max_new_tokens,
            min_new_tokens=self.min_tokens,
            stop_token_ids=frozenset(self.stop_token_ids),
            temperature=(1.0 if self.temperature is None else self.temperature) if do_sample else 0.0,
            top_k=max(0, self.top_k or 0),
            top_p=1.0 if self.top_p is None else self.top_p,
            min_p=self.min_p or 0.0,
            typical_p=self.typical_p or 1.0,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            no_repeat_ngram_size=self.no_repeat_ngram_size,
            logit_bias=self.logit_bias,
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
            num_top_logprobs=num_top_logprobs,
        )
        generations = [
            Generation(
                prompt=prompt,
                sampling=msgspec.structs.replace(sampling, seed=(seed + index) % _SEEDS),
                stop=stop,
                include_stop=self.include_stop_str_in_output,
                ignore_eos=self.ignore_eos,
                skip_special_tokens=self.skip_special_tokens,
                add_special_tokens=self.add_special_tokens,
                truncate=self.truncate,
                truncation_side=self.truncation_side,
                echo=prompt_logprobs,
                grammar=grammar,
                adapter=adapter,
                model=self.named_model,
                cache_salt=self.cache_salt,
            )
            for prompt, seed, adapter in zip(prompts, seeds, self._adapter_names(len(prompts)), strict=True)
            for index in range(count)
        ]
        FanOut().add(generations)
        return generations

    def _check_chat(self, chat: Chat) -> None:
        if chat.is_call_forced:
            self.check_ends_freely("a forced tool call")
        if chat.media and self.truncate:
            raise InvalidRequestError("A prompt with images or sound cannot be truncated. Leave that parameter out.")

    def _adapter_names(self, num_prompts: int) -> list[str]:
        names = [name or "" for name in self.adapters] if isinstance(self.adapters, list) else [self.adapters]
        if self.adapter_id and any(name not in ("", self.adapter_id) for name in names):
            raise InvalidRequestError("adapters and adapter_id name different adapters. Send only one of them.")
        if self.adapter_id or len(names) <= 1:
            return [self.adapter_id or "".join(names)] * num_prompts
        if len(names) != num_prompts:
            raise InvalidRequestError(f"adapters has {len(names)} names for {num_prompts} inputs. Give one for each.")
        return names


class TextParameters(Parameters):
    """The parameters that LMI and TGI share."""

    do_sample: bool | None = None
    return_full_text: bool = False
    decoder_input_details: bool = False
    top_n_tokens: NumTop = 0
    best_of: NumCandidates = 1

    @property
    def implies_sampling(self) -> bool:
        values = (self.temperature, self.top_p, self.top_k, self.min_p, self.typical_p)
        return any(value is not None for value in values)


def with_choices(parameters: dict[str, Any], body: Mapping[str, Any]) -> dict[str, Any]:
    """Adds the parameters that stand beside `inputs`."""
    return parameters | {name: body[name] for name in ("adapters", "cache_salt") if body.get(name)}


def read(
    given: Mapping[str, Any],
    shape: type[S],
    *,
    path: str = "",
    aliases: Mapping[str, str] = {},
    unsupported: Neutrals = UNSUPPORTED,
    harmless: tuple[str, ...] = (),
    defaults: Mapping[str, Any] = {},
    remedy: str = "Leave it out.",
) -> S:
    """Validates an object, in which null means absent. An unknown name is logged and skipped."""
    check_num_fields(given, path)
    fields: dict[str, Any] = {}
    spellings: dict[str, str] = {}
    for name, value in given.items():
        field = aliases.get(name) or _ALIASES.get(name, name)
        if value is None or name in harmless or name in _HARMLESS:
            continue
        if field in shape.__struct_fields__:
            if field in fields and fields[field] != value:
                raise InvalidRequestError(f"{path}{spellings[field]} and {path}{name} mean the same. Send only one.")
            fields[field], spellings[field] = value, name
        elif name not in unsupported:
            warn_unknown(path, name, shape.__struct_fields__)
        elif not is_neutral(value, unsupported[name]):
            raise InvalidRequestError(f"{path}{name} is not supported, and would change the output. {remedy}")
    return convert(
        {aliases.get(name, name): value for name, value in defaults.items()} | fields,
        shape,
        path=path,
        spellings=spellings,
    )
