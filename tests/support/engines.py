"""Drives an engine in process."""

from collections import defaultdict

from transformers import AutoConfig

from rollserve.engine.build import build_engine
from rollserve.engine.interface import Request
from rollserve.engine.plan import EngineOptions, plan_engine
from rollserve.engine.weights.files import read_weights


def plan_for(folder, **options):
    config = AutoConfig.from_pretrained(folder)
    return plan_engine(config, read_weights(folder, vars(config)), EngineOptions(**options))


def engine_for(folder, speculation=None, **options):
    return build_engine(plan_for(folder, **options), speculation=speculation)


def run(engine, requests, *, steps_between=0):
    """Adds each request, as the fields that follow its id, some steps apart, and returns the deltas of each."""
    pending, live, deltas, step = list(enumerate(requests)), set(), defaultdict(list), 0
    while pending or live:
        while pending and (not live or step >= pending[0][0] * steps_between):
            rid, request = pending.pop(0)
            engine.add(Request(rid, *request))
            live.add(rid)
        for delta in engine.step():
            assert delta.rid in live
            deltas[delta.rid].append(delta)
            if delta.finish:
                live.remove(delta.rid)
        step += 1
    assert engine.scheduler.blocks.num_free == engine.scheduler.blocks.num_blocks
    return [deltas[rid] for rid in range(len(requests))]


def tokens(results):
    return [[token for delta in deltas for token in delta.token_ids] for deltas in results]
