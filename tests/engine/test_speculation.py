"""Speculative decoding changes no output, and drafts only while that pays."""

import random

import numpy as np
import pytest
from msgspec.structs import replace

from rollserve.engine.interface import Request
from rollserve.engine.plan import DraftPlan, SpeculationPlan
from rollserve.engine.precision import Precision
from rollserve.engine.sequence import Sequence
from rollserve.engine.speculation.ngrams import NgramDrafter
from rollserve.errors import InvalidRequestError
from rollserve.sampling import Sampling
from tests.support import models
from tests.support.engines import engine_for, plan_for, run, tokens

FEW_TOKENS = dict.fromkeys((5, 6, 7), 30.0)  # so that n-grams recur
SAMPLINGS = [
    {},
    {"temperature": 0.4, "top_p": 0.9, "seed": 3},
    {"logit_bias": FEW_TOKENS, "temperature": 1.0, "seed": 4, "logprobs": True, "num_top_logprobs": 2},
    {"logit_bias": FEW_TOKENS, "repetition_penalty": 1.02, "frequency_penalty": 0.1, "prompt_logprobs": True},
    {"logit_bias": FEW_TOKENS, "no_repeat_ngram_size": 4, "stop_token_ids": frozenset({6}), "min_new_tokens": 9},
]
PROMPT = list(range(10, 30))
NGRAMS = SpeculationPlan(4, ngram_sizes=range(1, 4))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return models.save_tiny(tmp_path_factory.mktemp("tiny"), "llama")


def drafted_by(folder, **options):
    return SpeculationPlan(4, draft=DraftPlan(lambda: plan_for(folder, **options), cost=0.05))


def outputs(results):
    return [
        (ids, [score for delta in deltas for score in delta.scores], deltas[0].prompt_scores, deltas[-1].finish)
        for ids, deltas in zip(tokens(results), results, strict=True)
    ]


def counts(engine):
    return engine.usage().num_drafted, engine.usage().num_accepted


@pytest.mark.parametrize("precision", [Precision(), Precision(weights="int8", cache="fp32")], ids=["exact", "int8"])
@pytest.mark.parametrize("source", ["n-grams", "draft model"])
@pytest.mark.parametrize("is_cramped", [False, True], ids=["roomy", "cramped"])
def test_tokens_and_scores_are_the_same_bits(tiny, source, precision, is_cramped):
    kv_cache_mb = {"n-grams": 0.045, "draft model": 0.07}[source] if is_cramped else None  # five blocks either way
    rng = random.Random(5)
    requests = [
        (PROMPT + rng.choices(range(211), k=rng.randint(0, 9)), Sampling(max_new_tokens=rng.randint(20, 35), **options))
        for options in SAMPLINGS * 2
    ]
    expected = outputs(run(engine_for(tiny, precision=precision), requests))
    speculation = NGRAMS if source == "n-grams" else drafted_by(tiny, precision=Precision(weights="int4"))
    engine = engine_for(tiny, speculation, precision=precision, kv_cache_mb=kv_cache_mb, max_model_len=64)
    for _ in range(2):  # The second time, the prefix cache has whatever the first one published.
        assert outputs(run(engine, requests, steps_between=6)) == expected
    drafted, accepted = counts(engine)
    assert drafted > accepted > 20
    assert bool(engine.usage().num_preemptions) == bool(kv_cache_mb)


def test_blocks_are_published_only_with_accepted_tokens(tiny):
    engine = engine_for(tiny, drafted_by(tiny, precision=Precision(weights="int4")))
    sampling = Sampling(max_new_tokens=70, logprobs=True)
    (text,) = tokens(run(engine, [(PROMPT, sampling)]))
    (cached,) = run(engine, [(PROMPT + text, sampling)])
    assert cached[0].num_cached_tokens == 80
    assert outputs([cached]) == outputs(run(engine_for(tiny), [(PROMPT + text, sampling)]))


@pytest.mark.parametrize("runner", ["native", "torch"])
def test_a_perfect_draft_is_accepted_whole_up_to_the_end_of_the_window(tiny, runner):
    engine = engine_for(tiny, drafted_by(tiny, runner=runner), runner=runner)
    (deltas,) = run(engine, [(PROMPT, Sampling(max_new_tokens=236))])
    assert tokens([deltas]) == [models.greedy(models.reference_model(tiny), PROMPT, 236)]
    assert counts(engine) == (188, 188)
    assert {len(delta.token_ids) for delta in deltas[1:]} == {5}


def test_a_resumed_sequence_goes_on_as_before(tiny):
    engine, sampling = engine_for(tiny, NGRAMS), Sampling(max_new_tokens=40, **SAMPLINGS[2])
    (whole,) = tokens(run(engine, [(PROMPT, sampling)]))
    assert tokens(run(engine, [(PROMPT + whole[:13], replace(sampling, num_resumed=13))])) == [whole[13:]]


def test_drafts_that_miss_become_rare(tiny, tmp_path):
    engine = engine_for(tiny, drafted_by(models.save_tiny(tmp_path, "llama", hidden_size=48)))
    run(engine, [(PROMPT, Sampling(max_new_tokens=200))])
    assert 10 < counts(engine)[0] < 200


def test_a_full_batch_drafts_nothing(tiny):
    engine = engine_for(tiny, drafted_by(tiny), max_prefill_tokens=1000)
    run(engine, [([index, 3], Sampling(max_new_tokens=9)) for index in range(16)])
    assert counts(engine) == (0, 0)


@pytest.mark.parametrize("draft", [{"vocab_size": 150}, {"vocab_size": 300}, {"max_position_embeddings": 30}], ids=str)
def test_a_draft_with_other_padding_or_a_shorter_window_does_no_harm(tiny, tmp_path, draft):
    requests = [(PROMPT, Sampling(max_new_tokens=40))]
    engine = engine_for(tiny, drafted_by(models.save_tiny(tmp_path, "llama", **draft)))
    assert tokens(run(engine, requests)) == tokens(run(engine_for(tiny), requests))


def test_a_draft_model_never_shortens_the_window(tiny, caplog):
    engine = engine_for(tiny, drafted_by(tiny), kv_cache_mb=0.15)
    assert engine.limits.max_total_tokens == 256
    assert caplog.messages == [
        "Serving without speculation. The KV cache has no room for the draft model. Lower option.max_model_len."
    ]


def test_a_draft_model_catches_up_with_a_long_prompt_over_several_steps(tiny):
    (deltas,) = run(engine_for(tiny, drafted_by(tiny)), [(list(range(200)), Sampling(max_new_tokens=7))])
    assert [len(delta.token_ids) for delta in deltas] == [1, 1, 5]


class Failing:
    """Allows any token, is not ready at every third question, and fails after seven tokens."""

    num_tokens = num_questions = 0

    def is_ready(self):
        self.num_questions += 1
        return self.num_questions % 3 > 0

    def allowed(self):
        if self.num_tokens == 7:
            raise InvalidRequestError("a dead end")
        return np.ones(211, bool)

    def advance(self, _):
        self.num_tokens += 1


def test_the_tokens_before_a_constraints_failure_are_delivered(tiny):
    engine, deltas = engine_for(tiny, drafted_by(tiny)), []
    engine.add(Request(1, PROMPT, Sampling(max_new_tokens=30), Failing()))
    while not (deltas and deltas[-1].finish):
        deltas += engine.step()
    assert tokens([deltas]) == [models.greedy(models.reference_model(tiny), PROMPT, 7)]
    assert deltas[-1].error == "a dead end"
    assert counts(engine)[1] > 0


@pytest.mark.parametrize(
    ("token_ids", "expected"),
    [
        ([1, 2, 3, 4, 5, 6, 7, 1, 2], [3, 4, 5, 6]),
        ([9, 1, 2, 3, 8, 1, 2, 4, 9, 1, 2], [3, 8, 1, 2]),  # The longest match beats the latest.
        ([1, 2, 3, 1, 2, 4, 0, 1, 2], [4, 0, 1, 2]),  # Among equals the latest wins.
        ([0xD800, 200_000, 0xD800, 200_000], [0xD800, 200_000, 0xD800, 200_000]),
        ([1, 2, 3, 2], []),
        ([1], []),
    ],
)
def test_ngrams(token_ids, expected):
    sequence = Sequence(0, token_ids, 1, 0)
    assert NgramDrafter(range(2, 4)).draft({sequence: 4}) == {sequence: expected}
