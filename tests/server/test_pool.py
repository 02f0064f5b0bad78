"""Routing, the queue, cancellation and supervision, with real processes and signals."""

import os
import signal

import psutil
import pytest

from tests.support.scripted import journal
from tests.support.server import eventually, is_running, scripted_model

LONG = {"max_new_tokens": 50_000}


def added(folder, count):
    return eventually(lambda: len(journal(folder, "add")) >= count and journal(folder, "add"))


def test_several_models_and_versions(start, tmp_path):
    a, b1, b2 = (scripted_model(tmp_path / name) for name in ("a", "b1", "b2"))
    server = start("-m", f"a={a}", f"b:1={b1}", f"b:2={b2}")
    assert server.get("/ping").json == {name: {"status": "Healthy"} for name in ("a", "b:1", "b:2")}

    unnamed = server.invoke("x")
    assert (unnamed.status, unnamed.json["type"]) == (400, "BadRequestException")
    assert "a, b:1, b:2" in unnamed.json["message"]
    assert server.post("/v1/completions", {"model": "c", "prompt": "x"}).json["error"]["code"] == "model_not_found"
    assert server.invoke("x", path="/predictions/b/3").status == 404

    server.text("path", path="/predictions/a")
    server.text("query", path="/invocations?model_name=a")
    server.post("/invocations", {"inputs": "header"}, {"model_name": "a"})
    server.post("/invocations", {"inputs": "attribute"}, {"X-Amzn-SageMaker-Custom-Attributes": "x=1; model_name = a"})
    server.post("/v1/completions", {"model": "a", "prompt": "field"})
    assert [prompt for prompt, _ in journal(a, "add")] == ["path", "query", "header", "attribute", "field"]

    for path in ("/predictions/b", "/predictions/b", "/predictions/b/2"):
        server.text("x", path=path)
    assert (len(journal(b1, "add")), len(journal(b2, "add"))) == (1, 2)


def test_requests_go_to_the_least_loaded_worker(start, tmp_path):
    server = start(scripted_model(tmp_path, "minWorkers=2"))
    eventually(lambda: len(server.worker_pids) == 2)
    calls = []
    for count in range(1, 4):
        calls.append(server.begin("FOREVER", **LONG))
        added(tmp_path, count)
    server.text("short")
    server.text("short")
    first, second = server.worker_pids
    assert [pid for _, pid in added(tmp_path, 5)] == [first, second, first, second, second]
    for call in calls:
        call.hang_up()


def test_the_queue_is_bounded_and_what_it_accepted_finishes(start, tmp_path):
    server = start(scripted_model(tmp_path, "job_queue_size=2", "option.max_rolling_batch_size=1"))
    (tmp_path / "paused").touch()
    calls = [server.begin(f"request {i}") for i in range(3)]
    assert server.get("/ping").status == 200  # P27: busy is healthy. It also lets the three requests arrive.
    lmi, openai = server.invoke("more"), server.post("/v1/completions", {"prompt": "more"})
    assert (lmi.status, lmi.json["type"], lmi.headers["Retry-After"]) == (503, "WlmCapacityException", "1")
    assert "job_queue_size=2" in lmi.json["message"]
    assert openai.status == 429
    (tmp_path / "paused").unlink()
    assert [call.finish().json["generated_text"] for call in calls] == ["request 0", "request 1", "request 2"]
    assert "makes 4 sequences" in server.invoke("a", best_of=4, do_sample=True).json["error"]


def test_p18_a_disconnect_frees_the_slot(start, tmp_path):
    server = start(scripted_model(tmp_path, "option.max_rolling_batch_size=1"))
    streamed = server.begin("FOREVER streamed", stream=True, **LONG)
    streamed.first_line()  # P17: an event is flushed at once, not when the reply ends
    queued, unstreamed = server.begin("FOREVER queued", **LONG), server.begin("FOREVER unstreamed", **LONG)
    server.get("/ping")
    queued.hang_up()
    server.get("/ping")
    streamed.hang_up()
    added(tmp_path, 2)
    unstreamed.hang_up()
    assert server.text("next") == "next"
    assert [prompt for prompt, _ in journal(tmp_path, "abort")] == ["FOREVER streamed", "FOREVER unstreamed"]
    assert [prompt for prompt, _ in journal(tmp_path, "add")] == ["FOREVER streamed", "FOREVER unstreamed", "next"]
    assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("prompt", "ending"),
    [
        ("a b SEGFAULT", "was killed by SIGSEGV"),
        ("a b RAISE", "exited with code 1"),
        ("a b HANG", "was stuck for 2 s (option.predict_timeout), and was killed"),
    ],
)
def test_a_dead_worker_is_replaced(start, tmp_path, prompt, ending):
    server = start(scripted_model(tmp_path, "option.predict_timeout=2"))
    reply = server.invoke(prompt)
    assert (reply.status, reply.json["type"]) == (503, "WlmException")
    assert ending in reply.json["message"]
    assert server.text("again") == "again"  # it waits in the queue for the replacement
    assert f"{ending}; restarting it" in server.log
    assert not psutil.pid_exists(server.worker_pids[0])
    assert server.get("/ping").status == 200


def test_p27_ping_while_loading_restarting_and_given_up(start, tmp_path):
    folder = scripted_model(tmp_path / "model", "retry_threshold=2")
    (folder / "block-loading").touch()
    server = start(folder, wait=False)
    server.wait_for_log("waiting for the test")
    ping, early = server.get("/ping"), server.invoke([[{"role": "user", "content": "Hi"}]])
    assert (ping.status, ping.json) == (503, {"model": {"status": "PENDING", "reason": "waiting for the test"}})
    assert early.status == 503  # F1
    assert "not ready yet (waiting for the test)" in early.json["message"]
    (folder / "block-loading").unlink()
    assert server.wait_until_ready().get("/ping").status == 200

    (folder / "block-loading").touch()
    (folder / "fail-loading").touch()
    os.kill(server.worker_pids[0], signal.SIGKILL)
    server.wait_for_log("restarting it")
    ping, waiting = server.get("/ping"), server.begin("a")
    assert (ping.status, ping.json["model"]["status"]) == (503, "Unhealthy")
    assert "SIGKILL, which often means that memory ran out" in ping.json["model"]["reason"]
    (folder / "block-loading").unlink()
    assert "the test said to fail" in waiting.finish().json["message"]
    ping = server.get("/ping")
    assert (ping.status, ping.json["model"]["status"]) == (503, "FAILED")
    assert "no worker can restart (retry_threshold=2)" in ping.json["model"]["reason"]


def test_p27_ping_after_a_failed_load(start, tmp_path):
    folder = scripted_model(tmp_path / "model")
    (folder / "fail-loading").touch()
    server = start(folder, wait=False)
    ping = eventually(lambda: (reply := server.get("/ping")).json["model"]["status"] != "PENDING" and reply)
    assert (ping.status, ping.json["model"]) == (
        503,
        {"status": "FAILED", "reason": "failed to load: the test said to fail"},
    )
    assert server.failure() == "model failed to load: the test said to fail"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_drains(start, tmp_path, number):
    server = start(scripted_model(tmp_path))
    (tmp_path / "paused").touch()
    running = server.begin("one two")
    added(tmp_path, 1)
    server.process.send_signal(number)
    server.wait_for_log("finishing 1 request")
    assert (server.get("/ping").status, server.invoke("new").status) == (503, 503)
    (tmp_path / "paused").unlink()
    assert running.finish().json == {"generated_text": "one two"}
    assert server.process.wait(60) == 0
    assert journal(tmp_path, "close")
    assert not is_running(server.worker_pids[0])
    assert "Traceback" not in server.log


def test_workers_end_with_a_killed_front_end_even_when_hung(start, tmp_path):
    server = start(scripted_model(tmp_path))
    call = server.begin("a b HANG", stream=True)
    call.first_line()
    server.process.kill()
    eventually(lambda: not is_running(server.worker_pids[0]))
    call.hang_up()
    assert start(tmp_path, port=server.port).text("again") == "again"
