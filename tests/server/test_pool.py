"""Routing, cancellation and health, with real processes."""

import os
import signal
import time

from tests.support.deploy import djl, handle, write
from tests.support.scripted import journal
from tests.support.server import added, eventually, scripted_model

LONG = {"max_new_tokens": 50_000}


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


def test_a_silent_worker_gets_no_new_requests_until_it_answers(start, tmp_path):
    server = start(scripted_model(tmp_path, "minWorkers=2"))
    eventually(lambda: len(server.worker_pids) == 2)
    first, second = server.worker_pids
    os.kill(first, signal.SIGSTOP)
    impatient = {"X-Request-Timeout": "0.2"}
    assert server.post("/invocations", {"inputs": "lost"}, impatient).status == 504
    eventually(lambda: server.post("/invocations", {"inputs": "a"}, impatient).status == 200)
    assert [server.text("b") for _ in range(3)] == ["b"] * 3
    assert {pid for _, pid in journal(tmp_path, "add")} == {second}
    os.kill(first, signal.SIGCONT)
    eventually(lambda: server.text("c") and journal(tmp_path, "add")[-1] == ("c", first))
    assert server.metric("restarts_total") == 0


def test_a_second_worker_that_dies_while_it_loads_is_replaced(start, tmp_path):
    source = """
        if os.path.exists("loaded") and not os.path.exists("died"):
            open("died", "w").close()
            os.kill(os.getpid(), 9)
        open("loaded", "w").close()
        def handle(inputs): pass
    """
    server = start(write(tmp_path, djl(source, "minWorkers=2")))
    eventually(lambda: len(server.worker_pids) == 2)
    assert (server.metric("restarts_total"), server.get("/ping").status) == (1, 200)


def test_unloading_waits_for_a_retiring_worker(deploy):
    source = """
        print("began")
        while not os.path.exists(inputs.get_as_string()):
            time.sleep(0.01)
        return Output().add("done")
    """
    model = deploy(handle(source, "minWorkers=2"))
    eventually(lambda: model.log.count("loaded in") == 2)
    calls = {}
    for name in ("staying", "retiring"):
        calls[name] = model.send(name)
        eventually(lambda: model.log.count("began") == len(calls))
    model.server.send(f"/models/{model.name}?max_worker=1", method="PUT").finish()
    eventually(lambda: "[1]: retiring" in model.log)
    unloading = model.server.send(f"/models/{model.name}", method="DELETE")
    for name, call in calls.items():
        (model.folder / name).touch()
        assert call.finish().body == b"done"
        time.sleep(3 if name == "staying" else 0)  # A worker that was told to end would be gone by now.
    assert unloading.finish().status == 200


def test_a_disconnect_frees_the_slot(start, tmp_path):
    server = start(scripted_model(tmp_path, "option.max_rolling_batch_size=1"))
    streamed = server.begin("FOREVER streamed", stream=True, **LONG)
    streamed.first_line()  # An event is flushed at once, not when the reply ends.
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


def test_ping_while_loading_restarting_and_given_up(start, tmp_path):
    folder = scripted_model(tmp_path / "model", "retry_threshold=2")
    (folder / "block-loading").touch()
    server = start(folder, wait=False)
    server.wait_for_log("waiting for the test")
    ping, early = server.get("/ping"), server.invoke([[{"role": "user", "content": "Hi"}]])
    assert (ping.status, ping.json) == (503, {"model": {"status": "PENDING", "reason": "waiting for the test"}})
    assert early.status == 503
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


def test_ping_after_a_failed_load(start, tmp_path):
    folder = scripted_model(tmp_path / "model")
    (folder / "fail-loading").touch()
    server = start(folder, wait=False)
    ping = eventually(lambda: (reply := server.get("/ping")).json["model"]["status"] != "PENDING" and reply)
    assert (ping.status, ping.json["model"]) == (
        503,
        {"status": "FAILED", "reason": "failed to load: the test said to fail"},
    )
    assert server.failure() == "model failed to load: the test said to fail"
