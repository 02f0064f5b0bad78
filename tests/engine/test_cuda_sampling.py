"""The device's draws are the host sampler's."""

import itertools

import numpy as np
import pytest
import torch

from rollserve.engine.runners.cuda.sampling import draw_tokens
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
ON_A_GPU = [pytest.mark.hardware, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=ON_A_GPU)])
def device(request):
    return request.param


def sampler(**options):
    return Sampler(Sampling(max_new_tokens=99, seed=7, **options), ())


@pytest.mark.parametrize("batch", [*([options] for options in SETTINGS), SETTINGS], ids=[*map(str, SETTINGS), "mixed"])
def test_a_draw_is_the_hosts_whatever_its_neighbours_ask_for(device, batch):
    samplers = [sampler(**options) for options in itertools.islice(itertools.cycle(batch), 300)]
    logits = LOGITS[torch.arange(300) % len(LOGITS)]
    drawn = draw_tokens(logits.to(device), [each.as_draw(position) for position, each in enumerate(samplers)])
    expected = [each.sample(logits[position].float().numpy(), position) for position, each in enumerate(samplers)]
    assert [each.token for each in drawn] == expected


def test_log_probabilities_are_the_models_own(device):
    draws = [sampler(temperature=3.0, top_k=9, logprobs=True).as_draw(position) for position in range(len(LOGITS))]
    for row, drawn in zip(LOGITS.float().numpy(), draw_tokens(LOGITS.to(device), draws), strict=True):
        assert drawn.logprob == pytest.approx(score(row, drawn.token, 0).logprob, abs=1e-5)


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


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.1},
        {"presence_penalty": 0.1},
        {"frequency_penalty": 0.1},
        {"logit_bias": {3: 1.0}},
        {"temperature": 1.0, "typical_p": 0.5},
        {"logprobs": True, "num_top_logprobs": 2},
    ],
    ids=str,
)
def test_what_the_device_lacks_stays_on_the_host(options):
    assert sampler(**options).as_draw(0) is None


def test_a_constraint_stays_on_the_host():
    assert Sampler(Sampling(max_new_tokens=9), (), constraint=object()).as_draw(0) is None


def test_a_request_moves_to_the_device_once_it_may_stop():
    chooser = sampler(min_new_tokens=1, stop_token_ids=frozenset({2}))
    assert chooser.as_draw(0) is None
    chooser.accept(5)
    assert chooser.as_draw(1) is not None
