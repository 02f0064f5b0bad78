"""The one interface that every back-end's engine offers to the worker."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

from rollserve.sampling import Sampling


@dataclass(frozen=True)
class Limits:
    vocab_size: int
    max_prompt_tokens: int
    max_new_tokens: int
    max_total_tokens: int
    continues_prompt: bool = True  # false for an encoder-decoder, whose output is a text of its own
    can_resume: bool = False  # it honours Sampling.num_resumed, and goes on as if it had made those tokens itself


@dataclass(frozen=True)
class MemoryEstimate:
    """What one worker will need. Sizes are in bytes, and windows are in tokens."""

    place: str
    free: int  # for all the workers there
    weights: int
    window: int = 0  # 0 if there is no KV cache, or if its size cannot be foreseen
    window_bytes: int = 0
    fitted_window: int = 0  # how much of the window the KV cache has room for
    remedy: str = ""  # how to make room for all of it


class Score(NamedTuple):
    """A token's log-probability, and the likeliest tokens in its place as (id, log-probability), best first."""

    logprob: float
    top: Sequence[tuple[int, float]] = ()


@dataclass(slots=True)
class Delta:
    """What one step added to one request."""

    rid: int
    token_ids: Sequence[int] = ()
    scores: Sequence[Score] = ()  # one for each token, if they were asked for
    finish: Literal["eos", "length", "error"] | None = None  # with "eos", the stop token is the last of `token_ids`
    error: str = ""
    # With the first token only:
    num_cached_tokens: int = 0
    prompt_scores: Sequence[Score] = ()  # from the prompt's second token on, if they were asked for


class Constraint(Protocol):
    """Limits which tokens a sequence may have next."""

    def allowed(self) -> Any:
        """A boolean array over the vocabulary. Raises GenerationError if it cannot go on."""

    def advance(self, token: int) -> None: ...


class Engine(Protocol):
    """Called from one thread. Each request gets exactly one finishing delta, unless it is aborted."""

    @property
    def limits(self) -> Limits: ...

    def add(self, rid: int, prompt_ids: list[int], sampling: Sampling, constraint: Constraint | None = None) -> None:
        """Takes a request that fits `limits`. Raises InvalidRequestError for a parameter that it would ignore."""

    def abort(self, rid: int) -> None:
        """Drops a request and silences it. Unknown ids are fine."""

    def step(self) -> list[Delta]:
        """Advances the live requests, of which there is at least one. An exception here ends the worker."""

    def close(self) -> None: ...


class Usage(NamedTuple):
    num_running: int
    kv_fraction: float  # of the cache that running sequences hold
    num_preemptions: int  # so far


@runtime_checkable
class Metered(Protocol):
    """An engine that can also say how full it is."""

    def usage(self) -> Usage: ...


def flat_token_ids(tokens: Any) -> list[int]:
    """Plain ints from what libraries hand back: a scalar, a list or an array, perhaps under batch and beam axes."""
    if hasattr(tokens, "tolist"):
        tokens = tokens.tolist()
    if not isinstance(tokens, list | tuple):
        return [operator.index(tokens)]
    if tokens and isinstance(tokens[0], list | tuple):
        return flat_token_ids(tokens[0])
    return [operator.index(token) for token in tokens]
