"""Greedy tokens equal transformers' float32 `generate`, whichever runner serves and whatever else is going on."""

import random
from dataclasses import dataclass, replace

import pytest
import torch
from transformers import AutoTokenizer

from rollserve.engine.blocks import BlockPool
from rollserve.engine.runners.base import DeviceRunner
from rollserve.engine.sequence import BLOCK_SIZE, blocks_for
from rollserve.sampling import Sampling
from tests.support import models
from tests.support.cases import CASES, TINY_CASES, Case
from tests.support.engines import engine_for, run, tokens
from tests.support.gpu import ON_A_GPU

NEW_TOKENS = 36
GREEDY = Sampling(max_new_tokens=NEW_TOKENS)
PROSE = (
    "The river rises in the hills north of the town and runs for sixty miles through farmland before it reaches the "
    "sea. In spring, when the snow melts, it often floods the lower meadows, and the farmers move their sheep to "
    "higher ground. A stone bridge, built in 1742, still carries the main road across it, although lorries now take "
    "the bypass and the old toll house has become a small museum of local history with a tea room at the back."
)


ON_GPUS = [pytest.param((name, 1), id=f"{name}-on-a-gpu", marks=ON_A_GPU) for name in TINY_CASES]


@dataclass
class Subject:
    case: Case
    engine: object
    model: object
    prompts: list  # the last two share a prefix of two blocks
    expected: list
    is_fusable: bool

    def with_fresh_cache(self, num_blocks=None):
        scheduler = self.engine.scheduler
        num_blocks = num_blocks or 64
        scheduler.blocks = BlockPool(num_blocks, num_blocks, share_prefixes=self.engine.runner.paged)
        scheduler.num_preemptions = 0
        return self.engine


@pytest.fixture(scope="module", params=[*(pytest.param((name, 0), id=name) for name in CASES), *ON_GPUS])
def subject(request, tmp_path_factory):
    name, num_gpus = request.param
    case = CASES[name]
    if num_gpus:
        runner = "torch" if case.runner == "native" else case.runner
        case = replace(
            case, runner=runner, options=case.options | {"num_gpus": 1, "kv_cache_mb": 64, "max_sequences": 4}
        )
    if "/" in case.source:
        folder = models.download(case.source)
        text = AutoTokenizer.from_pretrained(folder).encode(PROSE)
    else:
        folder = models.save_tiny(tmp_path_factory.mktemp("tiny"), case.source, **case.config)
        text = random.Random(0).choices(range(3, models.TINY["vocab_size"]), k=90)
    prompts = [text[60:61], text[70:83], text[:75], text[:37] + text[50:55]]
    model = models.reference_model(folder)
    expected = [models.greedy(model, prompt, NEW_TOKENS) for prompt in prompts]
    options = {"max_prefill_tokens": 24, "num_threads": 2 if case.runner == "native" else 1} | case.options
    engine = engine_for(folder, **options)
    torch.set_num_threads(1)  # The native runner has threads of its own.
    return Subject(case, engine, model, prompts, expected, is_fusable=CASES[name].runner == "native")


def test_runner_is_the_fastest_that_is_exact(subject):
    runner = subject.engine.runner
    assert runner.name == subject.case.runner
    if isinstance(runner, DeviceRunner):
        assert runner.uses_kernels
        assert runner.is_fused or not subject.is_fusable
        assert runner.uses_graphs or any("experts" in name for name, _ in subject.model.named_parameters())


def test_alone(subject):
    actual = [tokens(run(subject.with_fresh_cache(), [(prompt, GREEDY)]))[0] for prompt in subject.prompts]
    assert actual == subject.expected


def test_in_a_batch_that_mixes_prefill_and_decode(subject):
    results = run(subject.with_fresh_cache(), [(prompt, GREEDY) for prompt in subject.prompts], steps_between=3)
    assert tokens(results) == subject.expected


@pytest.mark.parametrize("steps_between", [0, 1000], ids=["still being computed", "finished"])
def test_with_a_cached_prefix(subject, steps_between):
    requests = [(prompt, GREEDY) for prompt in subject.prompts[2:]]
    results = run(subject.with_fresh_cache(), requests, steps_between=steps_between)
    assert tokens(results) == subject.expected[2:]
    assert results[1][0].num_cached_tokens == (2 * BLOCK_SIZE if subject.engine.runner.paged else 0)


def test_after_preemption(subject):
    engine = subject.with_fresh_cache(blocks_for(75 + NEW_TOKENS))
    order = [3, 1, 0, 2]  # the three short prompts fit together, and their outputs do not
    assert tokens(run(engine, [(subject.prompts[i], GREEDY) for i in order])) == [subject.expected[i] for i in order]
    assert engine.scheduler.num_preemptions > 0


def test_log_probabilities(subject):
    if subject.model.config.is_encoder_decoder:
        pytest.skip("an encoder gives its input no probabilities")
    prompt, engine = subject.prompts[3], subject.with_fresh_cache()
    run(engine, [(prompt, Sampling(max_new_tokens=1))])  # a cached prefix must not cost the prompt its scores
    sampling = Sampling(max_new_tokens=1, logprobs=True, prompt_logprobs=True, num_top_logprobs=3)
    ((delta,),) = run(engine, [(prompt, sampling)])
    with torch.no_grad():
        expected = subject.model(torch.tensor([prompt])).logits[0].log_softmax(-1)
    chosen = expected[range(len(prompt)), [*prompt[1:], *delta.token_ids]]
    scores = [*delta.prompt_scores, *delta.scores]
    tolerance = 0.02 if subject.case.source == models.PYTHIA else 1e-3  # its logits are so large that float32 is coarse
    assert [score.logprob for score in scores] == pytest.approx(chosen.tolist(), abs=tolerance)
    assert [token for token, _ in scores[-1].top] == expected[-1].topk(3).indices.tolist()
