"""Chooses a token from a row of logits."""

import math
import struct
from array import array
from collections.abc import Iterable, Sequence
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollserve.engine.interface import Constraint, Score
from rollserve.errors import GenerationError
from rollserve.sampling import Sampling

Floats = NDArray[np.float32]
Ids = NDArray[np.intp]

GREEDY_BELOW = 1e-5  # A lower temperature is greedy in effect, and would overflow.
FLOAT_MAX = float(np.finfo(np.float32).max)
_SEGMENT = 256
_SAMPLE_SHARE = 16  # Top-k first looks at one logit in so many.
_FIRST_FLOOR = 32  # Top-p first tries a floor this many times as high as a safe one.


class Edit(NamedTuple):
    ids: Ids
    amounts: Floats | float  # for each id, or for all


class Adjustments(NamedTuple):
    """Changes to some of a row's logits, in the order in which they apply."""

    biases: Edit | None  # are added
    repetition: Edit | None  # divides a positive logit, and multiplies a negative one
    penalties: Edit | None  # are added
    bans: Edit | None  # replace

    def apply(self, logits: Floats) -> Floats:
        logits = logits.copy()
        if self.biases:
            logits[self.biases.ids] += self.biases.amounts
        if self.repetition:
            seen, penalty = self.repetition
            values = logits[seen].astype(np.float64)
            with np.errstate(over="ignore"):
                logits[seen] = np.where(values < 0, values * penalty, values / penalty).clip(-FLOAT_MAX, FLOAT_MAX)
        if self.penalties:
            logits[self.penalties.ids] += self.penalties.amounts
        if self.bans:
            logits[self.bans.ids] = self.bans.amounts
        return logits


class Draw(NamedTuple):
    """All that a device needs, besides a row of logits, to choose a token."""

    temperature: float = 0.0  # 0 for greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    fraction: float = 0.0  # how far through the candidates' total weight the token lies, in the order of their ids
    adjustments: Adjustments | None = None
    allowed: NDArray[np.bool_] | None = None
    wants_logprob: bool = False
    num_top_logprobs: int = 0


class Drawn(NamedTuple):
    token: int
    best_logit: float  # The token is valid only if this is finite.
    score: Score | None  # if it was wanted


class Sampler:
    """Samples for one request. Filters apply in transformers' order: temperature, top-k, top-p, min-p, typical-p."""

    def __init__(self, sampling: Sampling, context_ids: Sequence[int], constraint: Constraint | None = None) -> None:
        """`context_ids` are the tokens that count as repeated from the start."""
        self._sampling = sampling
        self._constraint = constraint
        self._seen = set(context_ids) if sampling.repetition_penalty != 1 else set()
        self._history = array("i", context_ids if sampling.no_repeat_ngram_size else ())
        self._counts: dict[int, int] = {}  # generated token -> count
        self._num_generated = 0
        self._is_greedy = sampling.temperature < GREEDY_BELOW or sampling.top_k == 1

    def sample(self, logits: Floats, position: int) -> int:
        """Chooses the token at `position` of the whole sequence. Leaves `logits` as they are."""
        sampling = self._sampling
        if adjustments := self._adjustments():
            logits = adjustments.apply(logits)
        if self._constraint:
            allowed = self._constraint.allowed()
            logits = np.where(allowed, logits[: len(allowed)], np.float32(-np.inf))
        token = int(logits.argmax())
        require_finite(logits[token])
        if not self._is_greedy:
            token = self._draw(logits, float(logits[token]), uniform(sampling.seed, position))
        self.accept(token)
        return token

    def as_draw(self, position: int) -> Draw | None:
        """Describes the choice so that a device can make it. Returns None if only `sample` can."""
        sampling = self._sampling
        if sampling.typical_p < 1:
            return None
        allowed = self._constraint.allowed() if self._constraint else None
        rest = self._adjustments(), allowed, sampling.logprobs, sampling.num_top_logprobs
        if self._is_greedy:
            return Draw(0.0, 0, 1.0, 0.0, 0.0, *rest)
        temperature, fraction = min(sampling.temperature, FLOAT_MAX), uniform(sampling.seed, position)
        return Draw(temperature, sampling.top_k, sampling.top_p, sampling.min_p, fraction, *rest)

    def accept(self, token: int) -> None:
        """Records the request's next token."""
        if self._constraint:
            self._constraint.advance(token)
        self._seen.add(token)
        self._history.append(token)
        self._counts[token] = self._counts.get(token, 0) + 1
        self._num_generated += 1

    def _adjustments(self) -> Adjustments | None:
        sampling = self._sampling
        biases = repetition = penalties = bans = None
        if sampling.logit_bias:
            biases = Edit(_ids(sampling.logit_bias), np.array(list(sampling.logit_bias.values()), np.float32))
        if sampling.repetition_penalty != 1:
            repetition = Edit(_ids(self._seen), sampling.repetition_penalty)
        if sampling.presence_penalty or sampling.frequency_penalty:
            counts = np.array(list(self._counts.values()), np.float32)
            penalties = Edit(_ids(self._counts), -(sampling.presence_penalty + sampling.frequency_penalty * counts))
        banned = [_repeating(self._history, sampling.no_repeat_ngram_size)] if sampling.no_repeat_ngram_size else []
        if self._num_generated < sampling.min_new_tokens:
            banned.append(_ids(sampling.stop_token_ids))
        if banned:
            bans = Edit(np.concatenate(banned), -math.inf)
        return Adjustments(biases, repetition, penalties, bans) if biases or repetition or penalties or bans else None

    def _draw(self, logits: Floats, best: float, fraction: float) -> int:
        """Candidates stay in the order of their ids, so that a rounding error in the logits rarely changes the draw."""
        sampling = self._sampling
        candidates = None
        if 0 < sampling.top_k < len(logits):
            candidates = _top_k(logits, sampling.top_k)
            logits = logits[candidates]
        weights = _relative_weights(logits, best, min(sampling.temperature, FLOAT_MAX))
        if sampling.top_p < 1 or sampling.min_p > 0:
            kept = _nucleus(weights, sampling.top_p, sampling.min_p)
            candidates, weights = kept if candidates is None else candidates[kept], weights[kept]
        if sampling.typical_p < 1:
            weights = _keep_typical(weights, sampling.typical_p)
        index = _pick(weights, fraction)
        return index if candidates is None else int(candidates[index])


def uniform(seed: int, position: int) -> float:
    """The result, in [0, 1), depends only on the arguments, so a sequence can resume in any process."""
    digest = blake2b(struct.pack("<QQ", seed, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


def require_finite(best_logit: float) -> None:
    if not math.isfinite(best_logit):
        raise GenerationError(
            f"No token could be chosen: the best logit is {best_logit}. "
            "The model's weights may be damaged, or its numbers overflow in this option.dtype."
        )


def score(logits: Floats, token: int, num_top: int) -> Score:
    best = float(logits.max())
    log_total = best + math.log(_relative_weights(logits, best).sum())
    logprob = float(logits[token]) - log_total
    if not num_top:
        return Score(logprob)
    top = np.argpartition(logits, -min(num_top, len(logits)))[-num_top:]
    top = top[np.lexsort((top, -logits[top]))]
    return Score(logprob, [(int(i), float(logits[i]) - log_total) for i in top])


def _ids(tokens: Iterable[int]) -> Ids:
    return np.fromiter(tokens, np.intp)


def _repeating(history: "array[int]", size: int) -> Ids:
    """The tokens that would complete an n-gram of this size for the second time."""
    tokens = np.array(history, np.intp)
    ends = np.arange(size - 1, len(tokens))
    for back in range(1, min(size, len(tokens))):
        ends = ends[tokens[ends - back] == tokens[-back]]
    return tokens[ends]


def _relative_weights(logits: Floats, best: float, temperature: float = 1.0) -> Floats:
    """Probabilities up to a factor: the best token weighs 1."""
    with np.errstate(over="ignore"):
        weights = logits - np.float32(best)
        if temperature != 1:
            weights /= np.float32(temperature)
    np.exp(weights, out=weights)
    return weights


def _top_k(logits: Floats, count: int) -> Ids:
    """Ties are all kept. The top of a sample bounds that of the whole from below, so few logits need ordering."""
    sample = logits[: max(count, len(logits) // _SAMPLE_SHARE)]
    likely = np.flatnonzero(logits >= np.partition(sample, -count)[-count])
    return likely[np.flatnonzero(logits[likely] >= np.partition(logits[likely], -count)[-count])]


def _nucleus(weights: Floats, top_p: float, min_p: float) -> Ids:
    """The smallest set of tokens that holds `top_p` of the total weight, with any that tie and none below `min_p`."""
    if top_p >= 1:
        return np.flatnonzero(weights >= min_p)
    total = float(weights.sum())
    # Lighter tokens than this cannot add up to what is left out. A far higher floor is usually enough, and sorts less.
    negligible = (1 - top_p) * total / len(weights)
    for floor in (negligible * _FIRST_FLOOR, negligible):
        heavy = np.flatnonzero(weights >= min(floor, 1))
        ordered = np.sort(weights[heavy])[::-1]
        last = int(np.cumsum(ordered, dtype=np.float64).searchsorted(top_p * total))
        if last < len(ordered):
            break
    return heavy[weights[heavy] >= max(min_p, float(ordered[min(last, len(ordered) - 1)]))]


def _keep_typical(weights: Floats, mass: float) -> Floats:
    """Zeroes all but the tokens whose surprise is nearest the average, as many as make up `mass`."""
    probabilities = weights / weights.sum()
    surprise = -np.log(np.maximum(probabilities, 1e-37))
    distance = np.abs(surprise - probabilities @ surprise)
    order = distance.argsort()
    last = min(int(np.cumsum(probabilities[order], dtype=np.float64).searchsorted(mass)), len(order) - 1)
    return np.where(distance <= distance[order[last]], weights, np.float32(0))


def _pick(weights: Floats, fraction: float) -> int:
    """Finds the index at `fraction` of the total weight, by segment first, as a full running sum is slow."""
    segment, fraction = _locate(np.add.reduceat(weights, np.arange(0, len(weights), _SEGMENT)), fraction)
    start = segment * _SEGMENT
    return start + _locate(weights[start : start + _SEGMENT], fraction)[0]


def _locate(weights: Floats, fraction: float) -> tuple[int, float]:
    """Returns the index at `fraction` of the total weight, and how far through that index's own weight it lies."""
    ends = np.cumsum(weights, dtype=np.float64)
    target = min(fraction * ends[-1], np.nextafter(ends[-1], 0))
    index = int(ends.searchsorted(target, side="right"))
    return index, max(0.0, 1 - float(ends[index] - target) / float(weights[index]))
