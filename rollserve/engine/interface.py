"""The interface between the worker and every engine."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

from rollserve.config.adapters import Adapter
from rollserve.sampling import Sampling


@dataclass(frozen=True)
class Limits:
    vocab_size: int
    max_prompt_tokens: int
    max_new_tokens: int
    max_total_tokens: int
    continues_prompt: bool = True  # false for an encoder-decoder, whose output is a separate text
    can_resume: bool = False  # The engine treats Sampling.num_resumed tokens as its own output.


@dataclass(frozen=True)
class MemoryEstimate:
    """The memory that one worker will need. Sizes are in bytes, and windows are in tokens."""

    place: str
    free: int  # shared by all the workers in `place`
    weights: int
    window: int = 0  # 0 if there is no KV cache, or if its size cannot be foreseen
    window_bytes: int = 0
    fitted_window: int = 0  # how much of the window the KV cache has room for
    remedy: str = ""  # how to fit the whole window
    is_shared: bool = False  # whether all workers use one copy of the weights

    def weights_of(self, num_workers: int) -> int:
        return self.weights if self.is_shared else self.weights * num_workers


@dataclass
class WeightsFile:
    """The file in memory through which a model's workers share packed weights."""

    descriptor: int | None = None
    offset: int = 0  # where the next network that this worker loads begins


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
    is_invalid: bool = False  # whether the error is the request's fault
    # With the first token only:
    num_cached_tokens: int = 0
    prompt_scores: Sequence[Score] = ()  # from the prompt's second token on, if they were asked for


class Constraint(Protocol):
    """Limits which tokens a sequence may have next."""

    def is_ready(self) -> bool:
        """Returns False if allowed() would have to wait for another thread."""

    def allowed(self) -> Any:
        """A boolean array over the vocabulary. Raises InvalidRequestError if the constraint cannot be followed."""

    def advance(self, token: int) -> None: ...


@dataclass(frozen=True, eq=False)
class LoadedAdapter:
    id: int  # No other weights ever have it.
    weights: Any  # in the engine's own form
    num_bytes: int
    is_for_text_only: bool = False  # It changes an encoder of images or sounds too, which no engine applies.


class AdapterLimits(NamedTuple):
    max_in_batch: float = math.inf
    max_resident: float = math.inf
    max_bytes: float = math.inf


class AdapterLoader(Protocol):
    """Any thread may call check() and load(), but only the engine's calls the others. All raise AdapterError."""

    limits: AdapterLimits

    def check(self, adapter: Adapter) -> None: ...

    def load(self, adapter: Adapter) -> LoadedAdapter: ...

    def install(self, loaded: LoadedAdapter) -> None:
        """Comes before the first request with the adapter."""

    def remove(self, loaded: LoadedAdapter) -> None:
        """Comes after the last one."""


@dataclass(frozen=True)
class Request:
    rid: int
    prompt_ids: list[int]
    sampling: Sampling
    constraint: Constraint | None = None
    adapter: LoadedAdapter | None = None
    cache_salt: str = ""  # Only requests with the same salt share a prefix.
    media: Any = None  # from the back-end's MediaReader


class Engine(Protocol):
    """Only one thread calls an engine. Each request gets exactly one finishing delta, unless it is aborted."""

    @property
    def limits(self) -> Limits: ...

    def add(self, request: Request) -> None:
        """Takes a request that fits `limits`. Raises InvalidRequestError for an unsupported parameter."""

    def abort(self, rid: int) -> None:
        """Drops a request, which gets no more deltas. Its id may be used again. An unknown id is ignored."""

    def step(self) -> list[Delta]:
        """Advances the live requests, of which there is at least one. An exception here ends the worker."""

    def close(self) -> None: ...


class Usage(NamedTuple):
    num_running: int
    kv_fraction: float  # the share that running sequences hold
    # Since start-up:
    num_preemptions: int
    num_drafted: int
    num_accepted: int


@runtime_checkable
class Metered(Protocol):
    """An engine that can also say how full it is."""

    def usage(self) -> Usage: ...


def flat_token_ids(tokens: Any) -> list[int]:
    """Converts a library's scalar, list or array, which may have batch and beam axes, to plain ints."""
    if hasattr(tokens, "tolist"):
        tokens = tokens.tolist()
    if not isinstance(tokens, list | tuple):
        return [operator.index(tokens)]
    if tokens and isinstance(tokens[0], list | tuple):
        return flat_token_ids(tokens[0])
    return [operator.index(token) for token in tokens]
