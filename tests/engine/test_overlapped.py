"""Starting a step before the last one's tokens are known changes no request's output."""

import random
from collections import defaultdict

import numpy as np
import pytest
import torch

from rollserve.engine.blocks import BlockPool
from rollserve.engine.interface import Request
from rollserve.engine.overlapped import OverlappedEngine
from rollserve.engine.runners.base import DeviceRunner
from rollserve.engine.runners.cuda.sampling import DeviceSampler
from rollserve.engine.scheduler import Scheduler
from rollserve.engine.sequence import BLOCK_SIZE, Chunk, Sequence
from rollserve.errors import InvalidRequestError
from rollserve.sampling import Sampling
from tests.support import models
from tests.support.engines import engine_for, run, tokens
from tests.support.gpu import interpreted

VOCAB_SIZE = models.TINY["vocab_size"]
SAMPLINGS = [
    {},
    {"stop_token_ids": frozenset(range(0, VOCAB_SIZE, 9))},
    {"stop_token_ids": frozenset(range(100)), "min_new_tokens": 5},
    {"temperature": 1.0, "repetition_penalty": 2.0},
    {"no_repeat_ngram_size": 1},
    {"temperature": 1.0, "typical_p": 0.5},
    {"logprobs": True, "prompt_logprobs": True},
]


class NativeDevice(DeviceRunner):
    """The native runner in a device's place. It is quick, and its logits do not depend on the batch."""

    can_draw = True

    def __init__(self, native):
        self._native, self._sampler = native, DeviceSampler(VOCAB_SIZE, 8, torch.device("cpu"))
        self.calls = []

    def allocate(self, num_blocks):
        raise NotImplementedError

    room_for_cache = allocate

    def start(self, chunks):
        self.calls.append("start")
        self._logits = self._native.forward([self._resolved(chunk) for chunk in chunks])

    def draw(self, rows, draws):
        self.calls.append("draw")
        wait = self._sampler.draw(torch.from_numpy(self._logits[rows]), draws)
        return lambda: self.calls.append("wait") or wait()

    def read_logits(self, rows):
        return self._logits[rows]

    def _resolved(self, chunk):
        token_ids = self._sampler.resolve(torch.tensor(chunk.sequence.token_ids)).tolist()
        sequence = Sequence(0, token_ids, 0, 0, block_table=chunk.sequence.block_table)
        return Chunk(sequence, chunk.start, chunk.end, chunk.num_logits)


class Rising:
    """Allows a token that depends on the last one. Like a slow grammar, it is not ready when it is first asked."""

    def __init__(self, delay=0, fails_after=None):
        self._last, self._delay, self._num_waits, self._num_left = 0, delay, 0, fails_after

    def is_ready(self):
        self._num_waits -= 1
        return self._num_waits < 0

    def allowed(self):
        if self._num_left == 0:
            raise InvalidRequestError("no token can follow")
        return np.arange(VOCAB_SIZE) % 7 == (self._last + 1) % 7

    def advance(self, token):
        self._last, self._num_waits = token, self._delay
        self._num_left = self._num_left and self._num_left - 1


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    folder = models.save_tiny(tmp_path_factory.mktemp("tiny"), "llama")
    return engine_for(folder), engine_for(folder)


@pytest.fixture
def overlapped(engines):
    def build(num_blocks=64, max_sequences=4):
        scheduler = Scheduler(BlockPool(num_blocks, num_blocks), max_sequences=max_sequences, max_prefill_tokens=20)
        return OverlappedEngine(NativeDevice(engines[1].runner), scheduler, engines[1].limits)

    with interpreted():
        yield build


def alone(engine, prompt, sampling, constraint=None):
    engine.add(Request(0, prompt, sampling, constraint))
    deltas = []
    while not (deltas and deltas[-1].finish):
        deltas += engine.step()
    return [(list(delta.token_ids), delta.finish, len(delta.prompt_scores)) for delta in deltas]


@pytest.mark.parametrize("seed", range(6))
def test_under_preemption_aborts_and_reused_ids(engines, overlapped, seed):
    rng, engine = random.Random(seed), overlapped(num_blocks=6)
    text = rng.choices(range(VOCAB_SIZE), k=40)
    live, outputs, num_finished = {}, defaultdict(list), 0
    while num_finished < 16 or engine.scheduler.num_preemptions < 2:
        if (rid := rng.randrange(6)) not in live:
            sampling = Sampling(max_new_tokens=rng.choice([1, 2, 17, 34]), seed=seed, **rng.choice(SAMPLINGS))
            request, delay = (text[: rng.choice([1, 14, 15, 31, 32])], sampling), rng.choice([None] * 4 + [0, 3])
            live[rid], outputs[rid] = alone(engines[0], *request, None if delay is None else Rising()), []
            engine.add(Request(rid, *request, None if delay is None else Rising(delay)))
        elif rng.random() < 0.03:
            engine.abort(rid)
            del live[rid]
            continue
        for delta in engine.step():
            outputs[delta.rid].append((list(delta.token_ids), delta.finish, len(delta.prompt_scores)))
            assert outputs[delta.rid] == live[delta.rid][: len(outputs[delta.rid])]
            if delta.finish:
                del live[delta.rid]
                num_finished += 1
    engine.close()
    assert engine.scheduler.blocks.num_free == 6


def test_the_next_step_is_queued_before_the_host_waits_and_none_follows_the_last_token(overlapped):
    engine = overlapped()
    run(engine, [([5, 6], Sampling(max_new_tokens=3))])
    assert engine.runner.calls == ["start", "draw", "start", "wait", "draw", "start", "wait", "draw", "wait"]


def test_blocks_of_generated_tokens_are_shared(engines, overlapped):
    engine, sampling = overlapped(), Sampling(max_new_tokens=2 * BLOCK_SIZE)
    prompt = [5, 6, *tokens(run(engine, [([5, 6], sampling)]))[0]]
    results = run(engine, [(prompt, sampling)])
    assert results[0][0].num_cached_tokens == 2 * BLOCK_SIZE
    assert tokens(results) == tokens(run(engines[0], [(prompt, sampling)]))


def test_a_grammar_that_cannot_go_on_fails_its_request(engines, overlapped):
    request = [5, 6], Sampling(max_new_tokens=9)
    actual = alone(overlapped(), *request, Rising(fails_after=2))
    assert [finish for _, finish, _ in actual] == [None, None, "error"]
    assert actual == alone(engines[0], *request, Rising(fails_after=2))
