"""The generation parameters that all dialects share, and the validation of request objects."""

import difflib
import logging
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from rollserve import limits
from rollserve.dialects.fan_out import FanOut, check_num_sequences
from rollserve.dialects.formats import Formats
from rollserve.errors import InvalidRequestError
from rollserve.protocol import Chat, Generation
from rollserve.sampling import UNTIL_THE_WINDOW_IS_FULL, Sampling

logger = logging.getLogger(__name__)

T = TypeVar("T")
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

# Other servers' parameters that we cannot honour, each with the values that leave the output unchanged.
UNSUPPORTED: Mapping[str, tuple[object, ...]] = {
    **dict.fromkeys(("adapter_id", "adapters", "guided_grammar", "max_time", "use_beam_search", "watermark"), ()),
    **dict.fromkeys(("allowed_token_ids", "force_words_ids", "forced_bos_token_id", "forced_eos_token_id"), ()),
    **dict.fromkeys(("bad_sequences", "bad_words", "bad_words_ids", "sequence_bias"), ()),
    **dict.fromkeys(("begin_suppress_tokens", "suppress_tokens"), ()),
    **dict.fromkeys(("diversity_penalty", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"), (0,)),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("length_penalty", "num_beam_groups", "num_beams"), (1,)),
}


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
    logit_bias: Annotated[dict[NonNegative, _Bias], Meta(max_length=limits.MAX_TOKEN_IDS)] = {}
    min_tokens: NonNegative = 0
    stop: Stops = []
    stop_token_ids: TokenIds = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    truncate: Count | None = None

    def check_ends_freely(self, what: str) -> None:
        """Output that is held to a grammar must end where the grammar does, or it would not be valid."""
        for name in ("stop", "stop_token_ids", "ignore_eos", "min_tokens"):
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
        if grammar := self.chosen_grammar():
            self.check_ends_freely("a format")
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
                truncate=self.truncate,
                echo=prompt_logprobs,
                grammar=grammar,
            )
            for prompt, seed in zip(prompts, seeds, strict=True)
            for index in range(count)
        ]
        FanOut().add(generations)
        return generations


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


def read(
    given: Mapping[str, Any],
    shape: type[S],
    *,
    path: str = "",
    aliases: Mapping[str, str] = {},
    unsupported: Mapping[str, tuple[object, ...]] = UNSUPPORTED,
    harmless: tuple[str, ...] = (),
) -> S:
    """Validates an object, in which null means absent. An unknown name is logged and skipped."""
    if len(given) > limits.MAX_FIELDS:
        raise InvalidRequestError(
            f"{path.rstrip('.') or 'The body'} has {len(given)} fields, and the limit is {limits.MAX_FIELDS}. "
            "Leave out the unknown ones."
        )
    fields: dict[str, Any] = {}
    spellings: dict[str, str] = {}
    for name, value in given.items():
        field = aliases.get(name, name)
        if value is None or name in harmless:
            continue
        if field in shape.__struct_fields__:
            if field in fields and fields[field] != value:
                raise InvalidRequestError(f"{path}{spellings[field]} and {path}{name} mean the same. Send only one.")
            fields[field], spellings[field] = value, name
        elif name not in unsupported:
            _warn_unknown(path, name, shape)
        elif value is not False and value not in ("", [], {}, *unsupported[name]):
            raise InvalidRequestError(f"{path}{name} is not supported, and would change the output. Leave it out.")
    return convert(fields, shape, path=path, spellings=spellings)


def convert(value: Any, shape: type[T], *, path: str, spellings: Mapping[str, str] = {}) -> T:
    """Converts leniently, so "true" is a boolean and 50.0 an integer."""
    try:
        return msgspec.convert(value, shape, strict=False)
    except msgspec.ValidationError as error:
        problem, _, where = str(error).replace("`", "").partition(" - at ")
        where = where.removeprefix("key in ").removeprefix("$")
        where = re.sub(r"^\.(\w+)", lambda field: spellings.get(field[1], field[1]), where)
        problem = problem.replace(" | null", "")
        raise InvalidRequestError(f"{path + where or 'The body'}: {problem[0].lower()}{problem[1:]}.") from error


_MAX_WARNINGS = 100
_warned: set[str] = set()


def _warn_unknown(path: str, name: str, shape: type[msgspec.Struct]) -> None:
    name = name[:64]
    if path + name not in _warned and len(_warned) < _MAX_WARNINGS:
        _warned.add(path + name)
        nearest = difflib.get_close_matches(name, shape.__struct_fields__, n=1)
        hint = f"; did the client mean {path}{nearest[0]}?" if nearest else ""
        logger.warning("a request has the unknown field %r, which is ignored%s", path + name, hint)
