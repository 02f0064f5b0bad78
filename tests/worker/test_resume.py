"""Wherever a generation is cut, another worker's service goes on with exactly the rest."""

import dataclasses
import itertools

import msgspec
import pytest
from transformers import AutoTokenizer

from rollserve.config.model import ModelSettings
from rollserve.handlers.backend import GenerationBackend
from rollserve.protocol import Chat, Generate, Generation, Grammar
from rollserve.sampling import Sampling
from rollserve.worker.services.generation import GenerationService
from tests.support import models
from tests.support.engines import engine_for

GREEDY = Sampling(max_new_tokens=20, min_new_tokens=5, repetition_penalty=1.2)
SEEDED = Sampling(max_new_tokens=20, temperature=1.5, top_p=0.9, seed=5, frequency_penalty=1.0, logprobs=True)
FUNCTION = {"name": "f", "parameters": {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}}
CALL = Chat([{"role": "user", "content": "Hi"}], [FUNCTION], is_call_forced=True)
CASES = {
    "greedy": Generation(prompt="Hello there", sampling=GREEDY, echo=True),
    "seeded": Generation(prompt="Hello there", sampling=SEEDED),
    "stop strings": Generation(
        prompt="a", sampling=SEEDED, stop=("abba", "bbbb"), grammar=Grammar("regex", "[ab]{99}")
    ),
    "split characters": Generation(prompt="a", sampling=SEEDED, grammar=Grammar("regex", "[한글😀é]{9}")),
    "a tool call": Generation(prompt=CALL, sampling=msgspec.structs.replace(SEEDED, max_new_tokens=60)),
}
_ids = itertools.count(1)


@pytest.fixture(scope="module")
def backend(tmp_path_factory):
    folder = models.save_tiny(tmp_path_factory.mktemp("tiny"), "llama", vocab_size=49152)
    tokenizer = AutoTokenizer.from_pretrained(models.download(models.SMOLLM))
    return GenerationBackend(engine_for(folder, num_threads=1), tokenizer, frozenset({2}))


def updates(service, generation):
    events = service.add(service.prepare(Generate(next(_ids), generation)))
    while service.poll_timeout_s() is not None:
        events += service.step()
    return [msgspec.structs.replace(event, id=0) for event in events]


def check_every_cut(service, generation):
    whole = updates(service, generation)
    assert len(whole) > 2
    for cut in range(1, len(whole)):
        sent = [token.id for update in whole[:cut] for token in update.tokens]
        rest = updates(service, msgspec.structs.replace(generation, resumed=sent))
        assert said(rest) == said(whole[cut:])


def said(events):
    return (
        [token for event in events for token in event.tokens],
        [part for event in events for part in event.parts or ()],
        [(event.prompt, event.finish) for event in events if event.prompt or event.finish],
    )


@pytest.mark.parametrize("case", CASES)
def test_our_engine_resumes_anything(backend, case):
    check_every_cut(GenerationService(backend, ModelSettings()), CASES[case])


def test_another_engine_resumes_what_depends_on_the_text_alone(backend, monkeypatch):
    monkeypatch.setattr(backend.engine, "limits", dataclasses.replace(backend.engine.limits, can_resume=False))
    assert [case for case, generation in CASES.items() if generation.depends_on_text_alone] == ["greedy"]
    check_every_cut(GenerationService(backend, ModelSettings()), CASES["greedy"])
