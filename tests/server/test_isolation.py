"""One request does not hold what all share, and one that is cut short is not served."""

import gzip
import json
import os
import random
import signal
import zlib

import psutil
import pytest

from benchmarks.stress import run
from tests.support.deploy import ECHO, handle, write
from tests.support.mocks import tar_gz, web_server
from tests.support.scripted import journal
from tests.support.server import added, eventually, is_running, scripted_model

ROWS = b"".join(b"%d,%d\n" % (number, number**3) for number in range(1000))


def parsers(server):
    children = psutil.Process(server.process.pid).children()
    return [child.pid for child in children if is_running(child.pid) and "parsers" in child.cmdline()[-1]]


def test_a_compressed_body_is_served_whole_or_not_at_all(deploy):
    model, whole = deploy(ECHO), {"gzip": gzip.compress(ROWS), "deflate": zlib.compress(ROWS)}
    for encoding, body in [*whole.items(), ("deflate", whole["deflate"][2:-4]), ("identity", ROWS), ("UTF-8", ROWS)]:
        assert model.post(body, {"Content-Encoding": encoding}).body == ROWS
    assert model.post(whole["gzip"] * 2, {"Content-Encoding": "gzip"}).body == ROWS * 2
    for encoding, body in whole.items():
        for end in (len(body) // 2, -1):
            reply = model.post(body[:end], {"Content-Encoding": encoding})
            assert (reply.status, "ends in the middle" in reply.json["error"]) == (424, True)
    assert model.post(b"a", {"Content-Encoding": "br"}).status == 415


def test_large_bodies_reach_a_handler_and_return_whole(deploy):
    source = """
        output = Output()
        for index, request in enumerate(inputs.get_batches()):
            output.add(request.get_as_bytes(), batch_index=index)
        return output
    """
    bodies = [random.Random(size).randbytes(size) for size in (3 << 20, 5, (1 << 20) + 1)]
    model = deploy(handle(source, "batch_size=3", "max_batch_delay=60000"))
    assert [reply.body for reply in model.together(bodies)] == bodies


def test_a_large_body_is_parsed_while_the_server_answers(start, tmp_path):
    server = start(scripted_model(tmp_path))
    padded = {"inputs": "fine", "padding": "a" * 100_000}
    assert server.post("/invocations", padded).json == {"generated_text": "fine"}
    assert "unknown field 'padding'" in server.log
    (helper,) = parsers(server)
    os.kill(helper, signal.SIGSTOP)
    held = server.send("/invocations", padded)
    eventually(lambda: server.metric("queued_bytes") > 100_000)
    assert (server.get("/ping").status, server.text("small")) == (200, "small")
    keys = server.post("/v1/completions", dict.fromkeys(map(str, range(100_000)), 0))
    assert (keys.status, "100000 fields, and the limit is 1024" in keys.json["error"]["message"]) == (400, True)
    os.kill(helper, signal.SIGKILL)
    assert "memory ran out" in held.finish().json["message"]
    assert server.post("/invocations", padded).status == 200
    remaining = parsers(server)
    server.process.kill()
    eventually(lambda: not any(map(is_running, remaining)))


def test_requests_take_turns_in_the_queue(start, tmp_path):
    server = start(scripted_model(tmp_path, "option.max_rolling_batch_size=1"))
    (tmp_path / "paused").touch()
    many = server.send("/v1/completions", {"prompt": ["a", "b", "c", "d"]})
    added(tmp_path, 1)
    one = server.begin("short")
    eventually(lambda: server.metric("queue_depth") == 4)
    (tmp_path / "paused").unlink()
    assert [call.finish().status for call in (many, one)] == [200, 200]
    assert [prompt for prompt, _ in journal(tmp_path, "add")] == ["a", "b", "short", "c", "d"]


@pytest.mark.parametrize(
    ("grammar", "status"),
    [
        ({"guided_choice": [f"item {number}" for number in range(2001)]}, 200),
        ({"guided_json": {"type": "object", "properties": {f"p{i}": {"const": 1} for i in range(1000)}}}, 200),
        ({"guided_regex": r"\w?" * 100}, 200),
        ({"guided_regex": r"\w?" * 2700}, 400),
        ({"guided_regex": "[ab]((a{1000}){1000}){1000}"}, 400),
    ],
    ids=["choices", "properties", "optional parts", "too many of those", "too costly after the first token"],
)
def test_a_large_grammar_is_served_or_is_the_clients_fault(smollm, grammar, status):
    bias = {"logit_bias": {"96": 100, "18": 50, "39428": 60}}  # p, " and {", so that the object gets a property
    reply = smollm.post("/v1/completions", {"prompt": "a", "max_tokens": 6, "n": 2, "seed": 1} | bias | grammar)
    assert reply.status == status, reply.body


def test_a_reply_past_its_limit_is_refused_before_the_work(echo):
    body = {"messages": [{"role": "user", "content": "never begun"}], "n": 128, "top_logprobs": 20, "max_tokens": 400}
    reply = echo.post("/v1/chat/completions", body)
    assert (reply.status, "limit of 700000" in reply.json["error"]["message"]) == (400, True)
    assert not any("never begun" in prompt for prompt, _ in journal(echo.folder, "add"))
    del body["max_tokens"]
    assert len(echo.post("/v1/chat/completions", body).json["choices"]) == 128


def test_two_archives_that_load_together_share_the_cores(start, tmp_path):
    source = ECHO["model.py"] + "\nprint('threads:', os.environ['OMP_NUM_THREADS'])"
    with web_server() as web:
        web.pages["/a.tar.gz"] = web.pages["/b.tar.gz"] = 200, {}, tar_gz({"model.py": source})
        with web.holding("/b.tar.gz"):
            server = start("-m", f"{web.url}/a.tar.gz", f"{web.url}/b.tar.gz", wait=False)
            first = server.wait_for_log(r"a\[0\]: threads: (\d+)")[1]
        assert server.wait_for_log(r"b\[0\]: threads: (\d+)")[1] == first


def test_the_change_of_a_model_takes_a_small_body(empty_server, tmp_path):
    body = json.dumps({"url": str(write(tmp_path, ECHO)), "padding": "a" * 70_000})
    assert empty_server.post("/models", body).status == 413


def test_a_little_stress():
    report = run.run_stress(range(500), ["generation", "classification", "embedding", "handler"])
    assert report.faults == []
    assert report.outcomes[run.SERVED] >= 500 / 3
    assert report.num_streams > 0
