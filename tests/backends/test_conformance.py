"""What every engine must do.

A target is real, or a double of a vendor's library under the true adapter. `pytest -m hardware` runs the same tests
on whichever of those libraries is installed: on a real model in 16 bits, so that rounding is allowed for.
"""

import contextlib
import importlib.util
import os
import random
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch

from rollserve.errors import InvalidRequestError
from rollserve.host import Host
from tests.backends import rig
from tests.backends.tiny import EOS, WINDOW, save_as_engine
from tests.support import models
from tests.support.loading import load_backend

NUM_SLOTS = 4
NOT_IN_VLLM = ("typical_p", "no_repeat_ngram_size", "constraint")
SAMPLED_BY_VENDOR = (*NOT_IN_VLLM, "logit_bias", "prompt_logprobs", "num_top_logprobs")


@dataclass(frozen=True)
class Target:
    entrypoint: str
    library: str = ""  # which needs hardware
    refuses: tuple = ()
    options: dict = field(default_factory=dict)
    shortest_prompt: int = 1
    is_prebuilt: bool = False


TARGETS = {
    "native": Target("huggingface"),
    "torch": Target("huggingface", options={"runner": "torch"}),
    "trtllm": Target("trtllm", "tensorrt_llm", SAMPLED_BY_VENDOR),
    "trtllm-prebuilt": Target("trtllm", "tensorrt_llm", SAMPLED_BY_VENDOR, is_prebuilt=True),
    "tnx": Target("neuronx", "transformers_neuronx", ("prompt_logprobs",), {"model_loader": "tnx"}),
    "nxdi": Target("neuronx", "neuronx_distributed_inference", ("prompt_logprobs",), {"model_loader": "nxdi"}, 2),
    "vllm": Target("vllm", "vllm", NOT_IN_VLLM),
}
if importlib.util.find_spec("openvino_genai"):
    TARGETS["openvino"] = Target("openvino", refuses=(*SAMPLED_BY_VENDOR, "presence_penalty", "frequency_penalty"))
PARAMETERS = [
    pytest.param((target, False), id=name, marks=[rig.needs_vllm] if name == "vllm" else [])
    for name, target in TARGETS.items()
] + [
    pytest.param((target, True), id=f"real-{name}", marks=pytest.mark.hardware)
    for name, target in TARGETS.items()
    if target.library and not target.is_prebuilt
]


class Subject(rig.Driver):
    def __init__(self, target, backend, reference, *, is_exact):
        super().__init__(backend.engine)
        self.target, self.backend, self.reference, self.is_exact = target, backend, reference, is_exact
        self.tolerance = 1e-3 if is_exact else 0.25

    @torch.no_grad()
    def logprobs(self, token_ids):
        """transformers' own, for the token after each."""
        return self.reference(torch.tensor([token_ids])).logits[0].log_softmax(-1)

    def assert_greedy(self, prompt, result, length, adjust=lambda row, earlier: row):
        """Each token is transformers' best after those before it. `adjust` changes a row, given the output so far."""
        tokens = result.tokens
        assert (len(tokens), result.finish) == (length, "length")
        rows = self.logprobs(prompt + tokens)[len(prompt) - 1 : -1]
        rows = torch.stack([adjust(row, tokens[:index]) for index, row in enumerate(rows)])
        if self.is_exact:
            assert tokens == rows.argmax(-1).tolist()
        assert (rows.max(-1).values - rows[range(length), tokens]).max() <= self.tolerance

    def ending_prompt(self):
        """One that the model soon answers with its own end-of-text token."""
        if not self.is_exact:
            question = [{"role": "user", "content": "What is the capital of France?"}]
            return self.backend.tokenizer.apply_chat_template(question, add_generation_prompt=True, return_dict=False)
        prompts = torch.arange(3, 253).repeat_interleave(2).view(-1, 2)
        with torch.no_grad():
            for _ in range(6):
                prompts = torch.cat([prompts, self.reference(prompts).logits[:, -1:].argmax(-1)], 1)
        return next(row[:2] for row in prompts.tolist() if EOS in row[4:] and EOS not in row[:4])


@pytest.fixture(scope="module", params=PARAMETERS)
def loaded(request, tiny, cache, tmp_path_factory):
    target, on_hardware = request.param
    options = {"max_rolling_batch_size": NUM_SLOTS, "max_model_len": WINDOW, **target.options}
    checkpoint, devices = tiny, None
    with contextlib.ExitStack() as stack:
        stack.enter_context(rig.own_environment(cache))
        if on_hardware:
            pytest.importorskip(target.library)
            host, checkpoint = Host.detect(os.environ), models.download(models.SMOLLM)
            devices, options["dtype"] = (host.neuron_cores or host.gpus)[:1], "fp16"
        elif target.library == "vllm":
            stack.enter_context(rig.vllm_on_cpu())
            options["dtype"] = "fp32"
        elif target.library:
            stack.enter_context(rig.doubles())
        folder = save_as_engine(tiny, tmp_path_factory.mktemp("trt") / "engine") if target.is_prebuilt else checkpoint
        backend = load_backend(rig.context(folder, target.entrypoint, devices, **options))
        stack.callback(backend.engine.close)
        yield Subject(target, backend, models.reference_model(checkpoint), is_exact=not on_hardware)


@pytest.fixture
def subject(loaded):
    yield loaded
    for rid in list(loaded.live):
        loaded.abort(rid)


def prompt_of(length, seed=0):
    return random.Random(length + 1000 * seed).choices(range(3, 250), k=length)


PROMPT = prompt_of(7)


@pytest.mark.parametrize("length", [1, 2, 7, 200])
def test_greedy_output_is_that_of_transformers(subject, length):
    if length < subject.target.shortest_prompt:
        with pytest.raises(InvalidRequestError, match="a prompt of one token"):
            subject.add(prompt_of(length))
        return
    result = subject.run(prompt_of(length), 20)
    subject.assert_greedy(prompt_of(length), result, 20)
    assert result.scores == []
    if subject.is_exact:
        assert result.tokens == models.greedy(subject.reference, prompt_of(length), 20)


@pytest.mark.parametrize("is_staggered", [False, True])
def test_neighbours_change_nothing(subject, is_staggered):
    """More requests than slots, of unlike lengths, so that slots are freed and filled out of order."""
    lengths = [(30, 40), (1, 9), (150, 25), (4, 2), (1, 30), (64, 1), (9, 17), (1, 5), (2, 33), (17, 12)]
    shortest = subject.target.shortest_prompt
    requests = [(prompt_of(max(length, shortest), seed), count) for seed, (length, count) in enumerate(lengths)]
    rids = [(subject.start if is_staggered else subject.add)(*request) for request in requests]
    for (prompt, count), result in zip(requests, subject.finish(*rids), strict=True):
        subject.assert_greedy(prompt, result, count)


def test_the_whole_window_can_be_used(subject):
    limits = subject.engine.limits
    assert (limits.max_prompt_tokens, limits.max_total_tokens) == (WINDOW - 1, WINDOW)
    for length in (WINDOW - 1, WINDOW - 10):
        subject.assert_greedy(prompt_of(length), subject.run(prompt_of(length), WINDOW - length), WINDOW - length)


def test_an_aborted_request_is_silent_and_gives_up_its_place(subject):
    survivor = subject.start(PROMPT, 60)
    for _ in range(2):
        running = [subject.start(prompt_of(5, seed), 200) for seed in range(NUM_SLOTS - 1)]
        for rid in [subject.add(PROMPT, 200), *running, *running, 123456]:
            subject.abort(rid)
    newcomer = subject.add(prompt_of(3), 10)
    results = subject.finish(survivor, newcomer)
    subject.assert_greedy(PROMPT, results[0], 60)
    subject.assert_greedy(prompt_of(3), results[1], 10)


def test_an_aborted_requests_id_may_be_used_again_at_once(subject):
    rid = subject.start(PROMPT, 200)
    subject.abort(rid)
    del subject.results[rid]
    subject.assert_greedy(prompt_of(3), subject.run(prompt_of(3), 10, rid=rid), 10)


@pytest.mark.parametrize("others", [[], [0], [258]], ids=["alone", "not-the-lowest", "not-the-highest"])
def test_any_stop_token_ends_the_output_and_is_its_last(subject, others):
    free = subject.run(PROMPT).tokens
    for length in range(1, 7):
        result = subject.run(PROMPT, stop_token_ids=frozenset([free[length - 1], *others]))
        assert (result.tokens, result.finish) == (free[: free.index(free[length - 1]) + 1], "eos")


def test_only_the_requests_own_stop_tokens_count(subject):
    prompt, eos_ids = subject.ending_prompt(), subject.backend.eos_token_ids
    ended = subject.run(prompt, 60, stop_token_ids=eos_ids)
    assert (ended.finish, ended.tokens[-1] in eos_ids) == ("eos", True)
    length = len(ended.tokens) + 2
    unseen = max(set(range(250)) - set(subject.run(prompt, length).tokens))
    for stops in ([], [unseen]):
        subject.assert_greedy(prompt, subject.run(prompt, length, stop_token_ids=frozenset(stops)), length)


@pytest.mark.parametrize("minimum", [6, 50])
def test_min_new_tokens_holds_a_stop_token_back(subject, minimum):
    stop = subject.run(PROMPT).tokens[1]
    result = subject.run(PROMPT, 6, min_new_tokens=minimum, stop_token_ids=frozenset([stop]))
    subject.assert_greedy(PROMPT, result, 6, lambda row, _: row.index_fill(0, torch.tensor(stop), -torch.inf))


def test_the_repetition_penalty_is_that_of_transformers(subject):
    result = subject.run(PROMPT, repetition_penalty=0.3)
    assert result.tokens != subject.run(PROMPT).tokens
    if subject.is_exact:
        assert result.tokens == models.greedy(subject.reference, PROMPT, 12, repetition_penalty=0.3)


def test_a_seed_gives_the_same_sample_in_any_company(subject):
    seeds = [7, 8, 2**64 - 1, 7]
    together = subject.finish(*(subject.add(PROMPT, temperature=1.0, seed=seed) for seed in seeds))
    assert len({tuple(result.tokens) for result in [*together[:3], subject.run(PROMPT)]}) == 4
    length = 12 if subject.is_exact else 2
    alone = subject.run(PROMPT, temperature=1.0, seed=7)
    assert alone.tokens[:length] == together[0].tokens[:length] == together[3].tokens[:length]


@pytest.mark.parametrize(
    "narrow",
    [{"top_k": 1}, {"top_p": 1e-6}, {"top_p": 0.0}, {"min_p": 0.99999}, {"min_p": 1.0}, {"temperature": 1e-9}],
    ids=str,
)
def test_a_filter_that_leaves_one_token_is_greedy(subject, narrow):
    subject.assert_greedy(PROMPT, subject.run(PROMPT, **{"temperature": 1.5, "seed": 3} | narrow), 12)


def test_sampled_tokens_are_among_the_top_k_and_have_their_scores(subject):
    result = subject.run(PROMPT, 30, temperature=1.0, top_k=3, seed=1, logprobs=True)
    rows = subject.logprobs(PROMPT + result.tokens)[len(PROMPT) - 1 : -1]
    chosen = rows[range(30), result.tokens]
    assert (chosen >= rows.topk(3).values[:, -1] - subject.tolerance).all()
    assert result.tokens != rows.argmax(-1).tolist()
    assert len(result.scores) == 30


def test_log_probabilities_are_the_models(subject):
    result = subject.run(PROMPT, logprobs=True)
    expected = subject.logprobs(PROMPT + result.tokens)[len(PROMPT) - 1 : -1][range(12), result.tokens]
    assert [score.logprob for score in result.scores] == pytest.approx(expected.tolist(), abs=subject.tolerance)


class EvenTokens:
    def __init__(self, vocab_size):
        self._allowed = np.arange(vocab_size) % 2 == 0

    def is_ready(self):
        return True

    def allowed(self):
        return self._allowed

    def advance(self, token):
        assert self._allowed[token]


@pytest.mark.parametrize(
    ("feature", "named"),
    [
        ("typical_p", "typical_p"),
        ("logit_bias", "logit_bias"),
        ("presence_penalty", "presence_penalty"),
        ("frequency_penalty", "frequency_penalty"),
        ("prompt_logprobs", "decoder_input_details"),
        ("num_top_logprobs", "top_logprobs"),
        ("no_repeat_ngram_size", "no_repeat_ngram_size"),
        ("constraint", "response_format"),
    ],
)
def test_a_parameter_is_honoured_or_refused_by_name(subject, feature, named):
    request = {
        "typical_p": {"typical_p": 1e-6, "temperature": 1.0},
        "logit_bias": {"logit_bias": {42: 100.0}},
        "presence_penalty": {"presence_penalty": -2.0},
        "frequency_penalty": {"frequency_penalty": -2.0},
        "prompt_logprobs": {"prompt_logprobs": True},
        "num_top_logprobs": {"logprobs": True, "num_top_logprobs": 3},
        "no_repeat_ngram_size": {"no_repeat_ngram_size": 1, "logit_bias": {42: 100.0}},
        "constraint": {"constraint": EvenTokens(subject.engine.limits.vocab_size)},
    }[feature]
    neighbour = subject.start(prompt_of(3), 20)
    if feature in subject.target.refuses:
        with pytest.raises(InvalidRequestError, match=f"{subject.target.entrypoint} entrypoint .*{named}"):
            subject.add(PROMPT, **request)
    else:
        assert_honoured(subject, feature, subject.run(PROMPT, **request))
    subject.assert_greedy(prompt_of(3), *subject.finish(neighbour), 20)


def assert_honoured(subject, feature, result):
    rows = subject.logprobs(PROMPT)
    if feature == "typical_p":
        distance = (-rows[-1] + rows[-1].exp() @ rows[-1]).abs()
        assert distance[result.tokens[0]] <= distance.min() + subject.tolerance
    elif feature == "logit_bias":
        assert result.tokens == [42] * 12
    elif feature == "no_repeat_ngram_size":
        assert (result.tokens[0], len({*result.tokens} - {*PROMPT})) == (42, 12)
    elif feature.endswith("_penalty"):

        def rewarded(row, earlier):
            counts = torch.bincount(torch.tensor(earlier, dtype=torch.long), minlength=len(row))
            return row + 2 * (counts if feature == "frequency_penalty" else counts.clamp(max=1))

        subject.assert_greedy(PROMPT, result, 12, rewarded)
        assert result.tokens != subject.run(PROMPT).tokens
    elif feature == "prompt_logprobs":
        expected = rows[range(len(PROMPT) - 1), PROMPT[1:]].tolist()
        assert [s.logprob for s in result.deltas[0].prompt_scores] == pytest.approx(expected, abs=subject.tolerance)
    elif feature == "num_top_logprobs":
        ids, logprobs = map(list, zip(*result.scores[0].top, strict=True))
        assert logprobs == pytest.approx(rows[-1].topk(3).values.tolist(), abs=subject.tolerance)
        assert logprobs == pytest.approx(rows[-1][ids].tolist(), abs=subject.tolerance)
    else:
        subject.assert_greedy(
            PROMPT, result, 12, lambda row, _: row.masked_fill(torch.arange(len(row)) % 2 == 1, -torch.inf)
        )


def test_resuming_is_offered_only_on_our_own_scheduler(subject):
    assert subject.engine.limits.can_resume == (subject.target.entrypoint in ("huggingface", "neuronx"))
    if subject.engine.limits.can_resume and subject.is_exact:
        whole = subject.run(PROMPT, temperature=1.0, seed=5).tokens
        assert subject.run(PROMPT + whole[:5], temperature=1.0, seed=5, num_resumed=5).tokens == whole[5:]
