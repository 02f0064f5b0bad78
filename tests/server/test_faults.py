"""Workers that crash or hang, and servers that are stopped, with real processes and signals."""

import os
import signal

import psutil
import pytest

from benchmarks import chaos
from tests.support.deploy import djl, handle, write
from tests.support.models import SMOLLM, save_tiny_chat
from tests.support.scripted import journal
from tests.support.server import added, eventually, is_running, scripted_model

SPAWNS = handle("""
    import subprocess, sys
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
    open("child", "w").write(f"{child.pid}\\n")
    import ctypes
    ctypes.PyDLL(None).sleep(600)  # with the GIL held, so that no thread of the worker runs
""")


def streamed_text(reply):
    return "".join(event["token"]["text"] for event in reply.events)


def kill_worker(server):
    """Kills the newest, and waits for its replacement."""
    pids = server.worker_pids
    os.kill(pids[-1], signal.SIGKILL)
    eventually(lambda: len(server.worker_pids) > len(pids))


def test_real_streams_outlive_their_worker_unchanged(start):
    server = start(SMOLLM)
    schema = {"type": "array", "items": {"enum": ["red", "green", "blue"]}, "minItems": 20, "maxItems": 20}
    chat = {"messages": [{"role": "user", "content": "Colours?"}], "temperature": 1, "seed": 3, "max_tokens": 200}
    requests = [
        ("/v1/completions", {"prompt": "Once upon a time", "temperature": 0, "ignore_eos": True, "echo": True}),
        ("/v1/completions", {"prompt": "The sea", "seed": 7, "frequency_penalty": 0.5, "ignore_eos": True, "n": 2}),
        ("/v1/completions", {"prompt": "1, 2, 3,", "temperature": 0, "stop": [", 19"]}),
        (
            "/v1/chat/completions",
            chat | {"response_format": {"type": "json_schema", "json_schema": {"name": "c", "schema": schema}}},
        ),
    ]

    def run(disturb):
        calls = [server.send(path, {"max_tokens": 70, "stream": True} | body) for path, body in requests]
        for call in calls:
            call.first_line()
        disturb()
        choices = [[c for event in call.finish().events for c in event["choices"]] for call in calls]
        return [sorted(stream, key=lambda choice: choice["index"]) for stream in choices]

    undisturbed = run(lambda: None)
    assert undisturbed[2][-1]["finish_reason"] == "stop"
    assert run(lambda: kill_worker(server)) == undisturbed
    assert server.metric("resumed_total") == 5


def test_a_stream_moves_to_another_worker_and_fails_if_that_dies_before_it_progresses(start, tmp_path):
    server = start(scripted_model(tmp_path, "minWorkers=2"))
    eventually(lambda: len(server.worker_pids) == 2)
    call = server.begin("FOREVER a b", stream=True, max_new_tokens=50_000)
    call.first_line()
    first, second = server.worker_pids
    for name in ("block-loading", "paused"):
        (tmp_path / name).touch()
    os.kill(first, signal.SIGKILL)
    assert [pid for _, pid in added(tmp_path, 2)] == [first, second]
    assert server.get("/ping").status == 200
    os.kill(second, signal.SIGKILL)
    *tokens, error = call.finish().events
    assert ("FOREVER a b" * 50_000).startswith("".join(event["token"]["text"] for event in tokens))
    assert error["code"] == 503
    assert "two crashes" in error["error"]
    assert "SIGKILL, which often means that memory ran out" in error["error"]
    assert server.metric("requests_total", route="/invocations", status="503") == 1


def test_a_stream_outlives_every_crash_that_others_cause(start, tmp_path):
    server = start(scripted_model(tmp_path, "retry_threshold=0"))
    call = server.begin("FOREVER a b", stream=True, max_new_tokens=50_000)
    call.first_line()
    poisons = [server.begin("a b SEGFAULT") for _ in range(2)]
    assert [poison.finish().status for poison in poisons] == [503, 503]
    assert server.invoke("a b SEGFAULT").status == 503
    before = server.metric("generated_tokens_total")
    eventually(lambda: server.metric("generated_tokens_total") > before + 5)
    assert server.metric("lost_total") == 3
    call.hang_up()


@pytest.mark.parametrize("ending", ["os._exit(3)", "raise SystemExit(3)"])
def test_calls_that_end_their_worker_fail_at_once_and_never_end_the_model(deploy, ending):
    source = f"""
        import threading
        threading.Thread(target=time.sleep, args=[600]).start()
        print("called with", inputs.get_as_string())
        if inputs.get_as_string() == "exit":
            {ending}
        return Output().add("done")
    """
    model = deploy(handle(source, "retry_threshold=1"))
    for _ in range(3):
        assert "exited with code 3" in model.post("exit").json["message"]
    assert model.post("next").body == b"done"
    assert model.log.count("called with exit") == 3


def test_a_worker_that_keeps_dying_by_itself_is_given_up(deploy):
    source = "import threading\nthreading.Timer(1, os._exit, [3]).start()\ndef handle(inputs): pass"
    model = deploy(djl(source, "retry_threshold=1"))
    eventually(lambda: "not restarting it again" in model.log)
    assert "retry_threshold=1" in model.post("a").json["message"]


def test_a_model_py_without_a_handler_does_not_keep_streams_from_resuming(start, tmp_path):
    save_tiny_chat(tmp_path, hidden_size=24, max_position_embeddings=2048)
    server = start(write(tmp_path, {"model.py": "HELPER = 1"}))
    options = {"stream": True, "max_new_tokens": 2000, "ignore_eos": True}
    undisturbed, call = server.invoke("a", **options), server.begin("a", **options)
    call.first_line()
    kill_worker(server)
    assert call.finish().events == undisturbed.events
    assert server.metric("resumed_total") == 1


@pytest.mark.parametrize(
    ("poison", "ending"),
    [
        ("a b SEGFAULT", "was killed by SIGSEGV"),
        ("a b RAISE", "exited with code 1"),
        ("a b HANG", "was stuck for 3 s (option.predict_timeout), and was killed"),
    ],
)
def test_a_request_that_kills_workers_fails_alone(start, tmp_path, poison, ending):
    server = start(scripted_model(tmp_path, "option.predict_timeout=3"))
    texts = [" ".join([word] * 30) for word in ("one", "two")]
    (tmp_path / "paused").touch()
    calls = []
    for text in (texts[0], poison, texts[1]):
        calls.append(server.begin(text, stream=text != poison, max_new_tokens=99))
        added(tmp_path, len(calls))
    (tmp_path / "paused").unlink()
    before, reply, after = (call.finish() for call in calls)
    assert [streamed_text(before), streamed_text(after)] == texts
    assert (reply.status, reply.json["type"]) == (503, "WlmException")
    assert f"the last of them alone, so it is the likely cause. Its worker {ending}" in reply.json["message"]
    assert server.text("again") == "again"
    crashes = server.log.count(f"{ending}; restarting it")
    assert crashes in (2, 3)  # The second is the last if the first neighbour has finished by then.
    assert not any(map(psutil.pid_exists, server.worker_pids[:-1]))  # not even as zombies
    assert (server.metric("restarts_total"), server.metric("lost_total")) == (crashes, 1)


def test_what_cannot_be_resumed_exactly_fails_at_once(start, tmp_path):
    (tmp_path / "cannot-resume").touch()
    server = start(scripted_model(tmp_path))
    sampled = server.begin("FOREVER", stream=True, do_sample=True, max_new_tokens=50_000)
    sampled.first_line()
    (tmp_path / "paused").touch()
    unstarted = server.begin("not begun", do_sample=True)
    added(tmp_path, 2)
    (tmp_path / "block-loading").touch()
    os.kill(server.worker_pids[0], signal.SIGKILL)
    assert "Send the request again" in sampled.finish().events[-1]["error"]
    for name in ("paused", "block-loading"):
        (tmp_path / name).unlink()
    assert unstarted.finish().json == {"generated_text": "not begun"}


def test_only_crashes_in_a_row_count_towards_the_limit(start, tmp_path):
    server = start(scripted_model(tmp_path, "retry_threshold=1"))
    for _ in range(2):
        kill_worker(server)
        assert server.text("fine") == "fine"


def test_a_hung_handler_is_replaced_and_its_call_not_repeated(deploy):
    source = """
        print("called with", inputs.get_as_string())
        time.sleep(600 if inputs.get_as_string() == "hang" else 0)
        return Output().add("done")
    """
    files = handle(source, "option.predict_timeout=2")
    model = deploy(files | {"model.py": "import time; time.sleep(3)\n" + files["model.py"]})
    reply = model.post("hang")
    assert reply.status == 503
    assert "stuck for 2 s (option.predict_timeout)" in reply.json["message"]
    assert model.post("next").body == b"done"  # though loading took longer than a call may
    assert model.log.count("called with hang") == 1


@pytest.mark.parametrize("victim", ["worker", "front-end"])
def test_nothing_is_orphaned(start, tmp_path, victim):
    server = start(write(tmp_path, SPAWNS))
    call = server.send("/invocations", "x")
    note = tmp_path / "child"
    child = int(eventually(lambda: note.exists() and note.read_text().endswith("\n") and note.read_text()))
    doomed = [server.worker_pids[0], child]
    if victim == "worker":
        os.kill(doomed[0], signal.SIGKILL)
        assert call.finish().status == 503
    else:
        doomed += [process.pid for process in psutil.Process(server.process.pid).children()]
        server.process.kill()
        call.hang_up()
    eventually(lambda: not any(map(is_running, doomed)))
    if victim == "front-end":
        assert start(tmp_path, port=server.port).get("/ping").status == 200


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_drains(start, tmp_path, number):
    server = start(scripted_model(tmp_path))
    children = [process.pid for process in psutil.Process(server.process.pid).children()]
    (tmp_path / "paused").touch()
    running = server.begin("one two", stream=True)
    added(tmp_path, 1)
    server.process.send_signal(number)
    server.wait_for_log("finishing 1 request")
    assert (server.get("/ping").status, server.invoke("new").status) == (503, 503)
    (tmp_path / "paused").unlink()
    assert streamed_text(running.finish()) == "one two"
    assert server.process.wait(60) == 0
    assert journal(tmp_path, "close")
    assert not any(map(is_running, children))
    assert "Traceback" not in server.log


def test_a_stream_that_is_cut_short_by_a_shutdown_says_so(start, tmp_path):
    server = start(scripted_model(tmp_path))
    call = server.begin("FOREVER", stream=True, max_new_tokens=50_000)
    call.first_line()
    server.process.terminate()
    server.wait_for_log("signal again")
    server.process.terminate()
    assert "the server has stopped" in call.finish().events[-1]["error"]
    assert server.process.wait(60) == 0


def test_a_little_chaos():
    report = chaos.run_chaos(num_requests=300, num_kills=2)
    assert set(report.outcomes) - {chaos.TWO_CRASHES} == {chaos.CORRECT, chaos.REFUSED, chaos.ABANDONED}
    assert report.metrics["requests_total"] == 300 + chaos.CASES
    assert all(report.metrics[name] for name in ("resumed_total", "adapter_requests_total", "accepted_tokens_total"))
    assert report.with_image
    assert [report.metrics[name] for name in ("queue_depth", "batch_size", "queued_bytes")] == [0, 0, 0]
