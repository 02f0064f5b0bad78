"""How the texts of several requests share an encoder's steps."""

import dataclasses
import json

import pytest

from rollserve.protocol import Invocation, Invoke
from rollserve.worker.services.backends import service_for
from tests.support import models
from tests.support.loading import context_for, load_backend

QUERY = ["Where is it?"]
PASSAGES = [f"Passage {number} " + "is long and " * 40 for number in range(12)]


@pytest.fixture(scope="module")
def load():
    context = context_for(models.download(models.MINILM))
    backend = load_backend(context)

    def load(**settings):
        changed = dataclasses.replace(context.model.settings, **settings)
        return service_for(backend, dataclasses.replace(context.model, settings=changed))

    return load


def add(service, rid, texts):
    body = json.dumps({"inputs": texts}).encode()
    return service.add(Invoke(rid, Invocation(body, {"Content-Type": "application/json"})))


def finish(service):
    events = []
    while service.poll_timeout_s() is not None:
        events += service.step()
    return events


def test_a_lone_request_waits_for_nobody_and_others_share_its_step(load):
    service = load()
    add(service, 0, QUERY)
    assert service.poll_timeout_s() == 0
    (alone,) = service.step()
    for rid in range(1, 9):
        add(service, rid, QUERY)
    assert [(reply.id, reply.body) for reply in service.step()] == [(rid, alone.body) for rid in range(1, 9)]
    assert service.poll_timeout_s() is None


def test_lists_do_not_hold_up_a_query(load):
    service = load()
    for rid in range(4):
        add(service, rid, PASSAGES)
    for _ in range(8):
        assert not service.step()
    add(service, 9, QUERY)
    assert [reply.id for reply in service.step() + service.step()] == [9]
    assert len({reply.body for reply in finish(service)}) == 1


def test_no_number_of_queries_stops_a_list(load):
    service, done = load(), set()
    add(service, 0, PASSAGES)
    for step in range(len(PASSAGES)):
        for number in range(40):
            add(service, 1 + 40 * step + number, QUERY)
        done |= {reply.id for reply in service.step()}
    assert 0 in done


def test_a_cancelled_request_ends_at_once_and_alone(load):
    service = load()
    add(service, 1, PASSAGES)
    add(service, 2, PASSAGES[:3])
    service.step()
    assert [(reply.id, reply.is_terminal) for reply in service.cancel(1)] == [(1, True)]
    assert service.cancel(1) == []
    assert [(reply.id, len(json.loads(reply.body))) for reply in finish(service)] == [(2, 3)]


def test_a_bad_request_fails_alone(load):
    service = load()
    add(service, 1, QUERY)
    replies = add(service, 2, ["Fine", 7]) + finish(service)
    assert {reply.id: reply.status for reply in replies} == {1: 200, 2: 424}


def test_a_request_past_its_time_names_the_setting(load):
    service = load(predict_timeout_s=0)
    add(service, 1, PASSAGES)
    (reply,) = finish(service)
    assert reply.status == 503
    assert b"option.predict_timeout" in reply.body
