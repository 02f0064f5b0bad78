"""Speculative decoding with a real model, behind a real server."""

import os
import signal

import pytest

from tests.support.models import SMOLLM, download
from tests.support.server import eventually

PASSAGE = "The quick brown fox jumps over the lazy dog, and then runs far away into the deep green forest. "
SCHEMA = {"type": "array", "items": {"enum": ["red", "green"]}, "minItems": 12, "maxItems": 12}
REQUESTS = [
    {"prompt": PASSAGE * 2, "temperature": 0, "logprobs": 2},
    {"prompt": PASSAGE * 2, "temperature": 0, "stop": ["far aw"]},
    {"prompt": PASSAGE * 3, "seed": 7, "top_p": 0.9, "frequency_penalty": 0.1, "ignore_eos": True},
    {"prompt": "Colours:", "temperature": 0, "structured_outputs": {"json": SCHEMA}},
]


def complete(server, body):
    reply = server.post("/v1/completions", {"max_tokens": 48} | body)
    assert reply.status == 200, reply.body
    return reply.json["choices"], reply.json["usage"]["completion_tokens"]


@pytest.mark.parametrize("source", ["n-grams", "draft model"])
def test_replies_are_the_same_and_the_drafts_are_counted(smollm, start, source):
    settings = {"OPTION_SPECULATIVE_CONFIG": '{"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 4}'}
    if source == "draft model":
        settings = {"OPTION_SPECULATIVE_DRAFT_MODEL": download(SMOLLM), "OPTION_SPECULATIVE_LENGTH": 3}
    server = start(SMOLLM, env=settings | {"OMP_NUM_THREADS": 1})
    for body in REQUESTS:
        assert complete(server, body) == complete(smollm, body)
    assert server.metric("drafted_tokens_total") >= server.metric("accepted_tokens_total") > 20
    assert smollm.metric("drafted_tokens_total") == 0


def test_a_stream_that_speculates_outlives_its_worker(smollm, start):
    server = start(SMOLLM, env={"OPTION_SPECULATIVE_MODEL": "[ngram]", "OMP_NUM_THREADS": 1})
    body = REQUESTS[2] | {"max_tokens": 150}
    call = server.send("/v1/completions", body | {"stream": True})
    call.first_line()
    os.kill(server.worker_pids[0], signal.SIGKILL)
    text = "".join(event["choices"][0]["text"] for event in call.finish().events)
    assert text == complete(smollm, body)[0][0]["text"]
    eventually(lambda: server.metric("resumed_total") == 1)
