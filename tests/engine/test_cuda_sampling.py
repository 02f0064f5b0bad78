"""The device's draws are the host sampler's."""

import itertools

import numpy as np
import pytest
import torch

from rollserve.engine.runners.cuda.sampling import DeviceSampler
from rollserve.engine.sampler import Sampler, score
from rollserve.sampling import Sampling

# Rounded to bfloat16, as a model's are, so that there are ties at every threshold.
LOGITS = (torch.randn(8, 700, generator=torch.Generator().manual_seed(0)) * 3).bfloat16()
SETTINGS = [
    {},
    {"temperature": 1.0},
    {"temperature": 0.6, "top_k": 7},
    {"temperature": 1.3, "top_p": 0.7},
    {"temperature": 1.0, "min_p": 0.1},
    {"temperature": 2.0, "top_k": 50, "top_p": 0.8, "min_p": 0.2},
    {"temperature": 1e-30},
    {"temperature": 1e300, "top_k": 5},
    {"temperature": 9.0, "top_k": 1},
    {"temperature": 9.0, "top_k": 10**9},
    {"temperature": 9.0, "top_p": 0.0},
    {"temperature": 9.0, "min_p": 1.0},
]
ADJUSTED = [
    {"repetition_penalty": 1.7},
    {"repetition_penalty": 1e-300, "temperature": 1.0},
    {"presence_penalty": 2.0, "frequency_penalty": -0.5, "temperature": 0.8},
    {"logit_bias": {3: 9.0, 5: -100.0}, "repetition_penalty": 1.2, "temperature": 1.0, "top_k": 3},
    {"no_repeat_ngram_size": 1},
    {"min_new_tokens": 3, "stop_token_ids": frozenset(range(0, 700, 2))},
    {},
]


class EveryThird:
    def allowed(self):
        return np.arange(690) % 3 == 0  # A grammar may know fewer tokens than the model.

    def advance(self, token):
        pass


def draw_tokens(logits, draws):
    return DeviceSampler(logits.shape[1], len(draws), logits.device).draw(logits.float().clone(), draws)()


def sampler(**options):
    return Sampler(Sampling(max_new_tokens=99, seed=7, **options), ())


@pytest.mark.parametrize("batch", [*([options] for options in SETTINGS), SETTINGS], ids=[*map(str, SETTINGS), "mixed"])
def test_a_draw_is_the_hosts_whatever_its_neighbours_ask_for(device, batch):
    num_rows = 300 if device.type == "cuda" else 60  # The interpreter takes its time over each row.
    samplers = [sampler(**options) for options in itertools.islice(itertools.cycle(batch), num_rows)]
    logits = LOGITS[torch.arange(num_rows) % len(LOGITS)]
    drawn = draw_tokens(logits.to(device), [each.as_draw(position) for position, each in enumerate(samplers)])
    expected = [each.sample(logits[position].float().numpy(), position) for position, each in enumerate(samplers)]
    assert [each.token for each in drawn] == expected


def test_a_vocabulary_of_several_tiles(device):
    logits = (torch.randn(6, 40_001, generator=torch.Generator().manual_seed(0)) * 4).bfloat16()
    logits[0, [20_000, 39_000]] = 99
    samplers = [sampler(**options) for options in SETTINGS[:6]]
    drawn = draw_tokens(logits.to(device), [each.as_draw(position) for position, each in enumerate(samplers)])
    expected = [each.sample(logits[position].float().numpy(), position) for position, each in enumerate(samplers)]
    assert [each.token for each in drawn] == expected


def test_penalties_bans_and_grammars_are_the_hosts(device):
    likeliest = LOGITS.topk(2).indices.flatten().tolist()
    samplers = [Sampler(Sampling(max_new_tokens=9, **options), likeliest) for options in ADJUSTED]
    samplers.append(Sampler(Sampling(max_new_tokens=9, temperature=1.0, top_k=400), (), EveryThird()))
    for position in range(6):
        drawn = draw_tokens(LOGITS.to(device), [each.as_draw(position) for each in samplers])
        expected = [each.sample(row, position) for each, row in zip(samplers, LOGITS.float().numpy(), strict=True)]
        assert [each.token for each in drawn] == expected


def test_log_probabilities_are_the_models_own(device):
    logits = torch.randn(4, 700, generator=torch.Generator().manual_seed(0))
    options = {"temperature": 3.0, "top_k": 9, "logit_bias": {4: 5.0}}
    samplers = [sampler(logprobs=True, num_top_logprobs=count, **options) for count in (0, 5, 2)] + [sampler()]
    *drawn, unscored = draw_tokens(logits.to(device), [each.as_draw(0) for each in samplers])
    for row, each, count in zip(logits.numpy(), drawn, (0, 5, 2), strict=False):
        expected = score(row, each.token, count)
        assert each.score.logprob == pytest.approx(expected.logprob, abs=1e-5)
        assert list(each.score.top) == [(token, pytest.approx(value, abs=1e-5)) for token, value in expected.top]
    assert unscored.score is None


def test_placeholders_stand_for_the_last_draws(device):
    drawing = DeviceSampler(700, 8, device)
    tokens = [each.token for each in drawing.draw(LOGITS[:3].float().to(device), [sampler().as_draw(0)] * 3)()]
    assert drawing.resolve(torch.tensor([699, -1, 0, -3], device=device)).tolist() == [699, tokens[2], 0, tokens[0]]


@pytest.mark.parametrize(("fraction", "expected"), [(0.0, 1), (np.nextafter(1, 0), 2)])
def test_the_ends_of_the_range_give_no_impossible_token(device, fraction, expected):
    logits = torch.tensor([[-torch.inf, 0.0, 1.0, -torch.inf]], device=device)
    (drawn,) = draw_tokens(logits, [sampler(temperature=1.0).as_draw(0)._replace(fraction=fraction)])
    assert drawn.token == expected


@pytest.mark.parametrize("options", SETTINGS[:4], ids=str)
def test_broken_rows_are_marked_and_spare_their_neighbour(device, options):
    logits = torch.tensor([[1.0, torch.nan], [1.0, torch.inf], [-torch.inf, -torch.inf], [-90.0, 2.0]], device=device)
    drawn = draw_tokens(logits, [sampler(logprobs=True, **options).as_draw(0)] * 4)
    assert [np.isfinite(each.best_logit) for each in drawn] == [False, False, False, True]
    assert drawn[3].token == 1


def test_typical_sampling_stays_on_the_host():
    assert sampler(temperature=1.0, typical_p=0.5).as_draw(0) is None
