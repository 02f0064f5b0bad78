"""The pool as a state machine: generated sequences of requests, kills, stalls and scaling, with real workers."""

import contextlib
import itertools
import os
import signal

from hypothesis import Phase, settings, strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.support.server import eventually, is_running, scripted_model

NUM_EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 0))
_numbers = itertools.count()


class PoolMachine(RuleBasedStateMachine):
    """The engine is paused between events, so that each one finds requests in progress."""

    def __init__(self, server, root):
        super().__init__()
        self.server, self.name = server, f"pool{next(_numbers)}"
        lines = ("option.max_rolling_batch_size=3", "retry_threshold=99", "max_idle_time=0.5")
        self.folder = scripted_model(root / self.name, *lines)
        self.requests, self.stopped, self.pids, self.bounds = [], set(), set(), (1, 1)
        self.kills = 0

    @initialize()
    def register(self):
        assert self.server.post("/models", {"url": str(self.folder)}).status == 200
        self.flag("paused", True)

    def flag(self, name, is_set):
        (self.folder / name).touch() if is_set else (self.folder / name).unlink(missing_ok=True)

    @property
    def status(self):
        (model,) = (model for model in self.server.get("/status").json["models"] if model["name"] == self.name)
        self.pids |= {worker["pid"] for worker in model["workers"] if worker["pid"]}
        return model

    def signal_one(self, choice, number):
        pids = [worker["pid"] for worker in self.status["workers"] if worker["pid"] and is_running(worker["pid"])]
        if pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pids[choice % len(pids)], number)
            return pids[choice % len(pids)]
        return None

    @rule(count=st.integers(1, 4))
    def send(self, count):
        for _ in range(count):
            self.begin(f"request {next(_numbers)} has several words")

    @precondition(lambda self: not any("SEGFAULT" in text for text, *_ in self.requests))
    @rule()
    def send_poison(self):
        self.begin("a b SEGFAULT")

    def begin(self, text):
        call = self.server.begin(text, stream=True, path=f"/predictions/{self.name}")
        self.requests.append((text, call, self.kills))

    @precondition(lambda self: self.requests)
    @rule(choice=st.integers(0, 9))
    def hang_up(self, choice):
        self.requests.pop(choice % len(self.requests))[1].hang_up()

    @rule(choice=st.integers(0, 2))
    def kill(self, choice):
        self.kills += bool(self.signal_one(choice, signal.SIGKILL))

    @rule(choice=st.integers(0, 2))
    def stall(self, choice):
        self.stopped.add(self.signal_one(choice, signal.SIGSTOP))

    @rule(fewest=st.integers(1, 2), more=st.integers(0, 1))
    def scale(self, fewest, more):
        path = f"/models/{self.name}?min_worker={fewest}&max_worker={fewest + more}"
        assert self.server.send(path, method="PUT").finish().status == 200
        self.bounds = fewest, fewest + more
        eventually(lambda: fewest <= len(self.status["workers"]) <= fewest + more)

    @rule(is_blocked=st.booleans())
    def block_loading(self, is_blocked):
        self.flag("block-loading", is_blocked)

    @precondition(lambda self: self.requests)
    @rule()
    def settle(self):
        """Every request gets its whole text. Only the poison fails, or a request that two kills found alone."""
        self.release()
        while self.requests:
            text, call, kills_before = self.requests.pop()
            events = call.finish().events
            if "SEGFAULT" in text or (events[-1].get("code") == 503 and self.kills - kills_before >= 2):
                assert "the last of them alone" in str(events[-1])
            else:
                assert "".join(event["token"]["text"] for event in events) == events[-1]["generated_text"] == text
        self.flag("paused", True)

    def release(self):
        for name in ("paused", "block-loading"):
            self.flag(name, False)
        while self.stopped:
            with contextlib.suppress(ProcessLookupError, TypeError):
                os.kill(self.stopped.pop(), signal.SIGCONT)

    @invariant()
    def the_model_lives(self):
        assert self.status["status"] in ("Healthy", "Unhealthy")

    def teardown(self):
        try:
            self.settle()
            self.release()
            eventually(lambda: [worker["state"] for worker in self.status["workers"]] == ["READY"] * self.bounds[0])
            assert (self.status["queue_depth"], self.status["batch_size"]) == (0, 0)
        finally:
            assert self.server.send(f"/models/{self.name}", method="DELETE").finish().status == 200
        assert not any(map(is_running, self.pids))


def test_any_sequence_of_events_loses_no_request_and_leaves_no_worker(empty_server, tmp_path):
    options = settings(
        max_examples=NUM_EXAMPLES or 6, stateful_step_count=14, derandomize=not NUM_EXAMPLES, phases=[Phase.generate]
    )
    run_state_machine_as_test(lambda: PoolMachine(empty_server, tmp_path), settings=options)
