import numpy as np
import pytest
import torch
import transformers

from rollserve.engine.sampler import Sampler, score, uniform
from rollserve.errors import GenerationError
from rollserve.sampling import Sampling

LOGITS = (np.random.default_rng(0).normal(size=700) * 3).astype(np.float32)


def sampler(context=(), **options):
    return Sampler(Sampling(max_new_tokens=99, **options), context)


def picks(logits, count, context=(), **options):
    chooser = sampler(context, **options)
    return [chooser.sample(np.array(logits, np.float32), position) for position in range(count)]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0},
        {"temperature": 0.6, "top_k": 7},
        {"temperature": 1.3, "top_p": 0.7},
        {"temperature": 1.0, "min_p": 0.1},
        {"temperature": 1.0, "typical_p": 0.5},
        {"temperature": 2.0, "top_k": 50, "top_p": 0.8, "min_p": 0.2},
    ],
    ids=str,
)
def test_draws_follow_the_distribution_that_transformers_gives(options):
    warpers = {
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
        "typical_p": transformers.TypicalLogitsWarper,
    }
    scores = torch.tensor(LOGITS)[None]
    for name, value in options.items():
        scores = warpers[name](value)(None, scores)
    ends = scores[0].double().softmax(-1).cumsum(-1).numpy()
    expected = [int(ends.searchsorted(uniform(7, position), side="right")) for position in range(2000)]
    assert picks(LOGITS, 2000, seed=7, **options) == expected


def test_uniform_is_uniform_and_pinned():
    counts, _ = np.histogram([uniform(seed, position) for seed in range(100) for position in range(100)], 10, (0, 1))
    assert counts.min() > 900
    assert counts.max() < 1100
    assert uniform(42, 3) == 0.6137423568902238  # a change here changes every seeded text


def test_a_draw_depends_only_on_the_seed_and_the_position():
    whole = picks(LOGITS, 30, temperature=2.0, seed=5)
    assert [sampler(temperature=2.0, seed=5).sample(LOGITS, p) for p in range(29, -1, -1)] == whole[::-1]
    assert picks(LOGITS, 30, temperature=2.0, seed=6) != whole


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.0, "top_p": 1.0},
        {"temperature": 1e-30},
        {"temperature": 9.0, "top_k": 1},
        {"temperature": 9.0, "top_p": 0.0},
        {"temperature": 9.0, "min_p": 1.0},
    ],
    ids=str,
)
def test_the_narrowest_settings_are_greedy(options):
    assert set(picks(LOGITS, 50, **options)) == {LOGITS.argmax()}


def test_repetition_penalty_counts_the_prompt_and_heeds_signs():
    assert picks([3.0, 2.0, 1.4], 3, context=[0], repetition_penalty=2.0) == [1, 0, 0]
    assert picks([-1.0, -1.5, -9.0], 3, repetition_penalty=2.0) == [0, 1, 0]
    assert picks([3.0, 2.0], 2, context=[1], repetition_penalty=1e-300) == [1, 1]


def test_presence_and_frequency_count_only_generated_tokens():
    assert picks([3.0, 2.5, 0.0], 4, context=[0], presence_penalty=1.0) == [0, 1, 0, 0]
    assert picks([3.0, 2.5, 0.9], 6, context=[0], frequency_penalty=1.0) == [0, 1, 0, 1, 0, 2]


def test_logit_bias_bans_and_forces_without_touching_the_logits():
    logits = np.array([3.0, 2.0, 1.0], np.float32)
    assert sampler(logit_bias={0: -100}).sample(logits, 0) == 1
    assert sampler(logit_bias={2: 100}, temperature=1.0).sample(logits, 0) == 2
    assert logits.tolist() == [3.0, 2.0, 1.0]


def test_stop_tokens_wait_for_min_new_tokens():
    assert picks([3.0, 2.0], 3, min_new_tokens=2, stop_token_ids=frozenset({0})) == [1, 1, 0]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_broken_logits_are_an_error_and_not_a_token(bad):
    with pytest.raises(GenerationError, match="weights may be damaged"):
        picks([1.0, bad], 1, temperature=1.0)


def test_score_is_log_softmax():
    expected = torch.tensor(LOGITS).log_softmax(-1)
    actual = score(LOGITS, 11, 5)
    assert actual.logprob == pytest.approx(expected[11].item(), abs=1e-5)
    assert [token for token, _ in actual.top] == expected.topk(5).indices.tolist()
    assert [logprob for _, logprob in actual.top] == pytest.approx(expected.topk(5).values.tolist(), abs=1e-5)
    assert len(score(LOGITS[:3], 0, 20).top) == 3


@pytest.mark.parametrize("size", [1, 2, 3, 40])
def test_no_repeat_ngram_size_bans_what_transformers_bans(size):
    logits, ids = LOGITS[:40], [3, 5, 3, 5, 3]
    chooser, processor = sampler(ids, no_repeat_ngram_size=size), transformers.NoRepeatNGramLogitsProcessor(size)
    for position in range(30):
        ids.append(int(processor(torch.tensor([ids]), torch.tensor(logits)[None]).argmax()))
        assert chooser.sample(logits, position) == ids[-1]
