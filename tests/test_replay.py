"""`rollserve replay`, against real servers."""

import base64
import json
import signal
import socket
import subprocess
import sys
import tracemalloc
from array import array

import pytest

from rollserve.bodies.payloads import Payload
from rollserve.cli import main
from rollserve.replay.captures import read_captures
from rollserve.replay.comparing import Comparison, samples
from rollserve.replay.values import value_of
from tests.support.deploy import write
from tests.support.server import Server

MIRROR = """
import time
from djl_python import Output

def handle(inputs):
    if inputs.is_empty():
        return None
    body, output = inputs.get_as_bytes(), Output()
    if body == b'"slow"':
        time.sleep(0.5)
    if body == b'"away"':
        output = Output(code=307).add_property("Location", "/ping")
    if body == b'"attributes"':
        body = inputs.get_property("X-Amzn-SageMaker-Custom-Attributes").encode()
    return output.add(body).add_property("Content-Type", inputs.get_property("Content-Type"))
"""
CHAT = {"messages": [{"role": "user", "content": "Name a river."}], "max_tokens": 6}


@pytest.fixture(scope="module")
def mirror(tmp_path_factory):
    folder = write(tmp_path_factory.mktemp("mirror"), {"model.py": MIRROR})
    with Server(tmp_path_factory.mktemp("server"), folder) as server:
        yield server.wait_until_ready()


def body(value, content_type="application/json", encoding="JSON"):
    data = value if isinstance(value, bytes) else json.dumps(value).encode()
    text = (base64.b64encode(data) if encoding == "BASE64" else data).decode()
    return {"observedContentType": content_type, "data": text, "encoding": encoding}


def event(name, request, reply, *kind, **metadata):
    bodies = {"endpointInput": body(request, *kind), "endpointOutput": body(reply, *kind)}
    return json.dumps({"captureData": bodies, "eventMetadata": {"eventId": name, **metadata}, "eventVersion": "0"})


@pytest.fixture
def replay(tmp_path, capsys):
    def replay(lines, url, *options):
        if isinstance(location := lines, list):
            (location := tmp_path / "capture.jsonl").write_text("\n".join(lines))
        code = main(["replay", str(location), "--url", url, "--json", *options])
        out, err = capsys.readouterr()
        return code, json.loads(out) if out.strip() else err

    return replay


def test_each_encoding_matches_within_the_tolerance(mirror, replay):
    lines = [
        event("json", {"score": 0.5, "id": "a", "created": 1}, {"created": 2, "id": "b", "score": 0.50005}),
        event("csv", b"0.25,cat\n", b"0.25004,cat\r\n", "text/csv", "CSV"),
        event("bytes", b"\xff\xd8\xfe", b"\xff\xd8\xfe", "image/jpeg", "BASE64"),
        event("header", "attributes", 7, customAttributes=["7"]),
    ]
    code, report = replay(lines, mirror.url, "--concurrency", "3")
    assert (code, report["exact"]) == (0, {"matched": 4, "differed": 0})
    assert report["latency_ms"][f"{mirror.url}/invocations"]["p50"] > 0
    code, report = replay(lines, mirror.url, "--tolerance", "0")
    assert (code, [group["example"] for group in report["differences"]]) == (1, ["json", "csv"])


def test_the_command_groups_differences_by_field(mirror, tmp_path):
    lines = [
        event(f"e{n}", [{"label": "a", "score": 0.1}] * 2, [{"label": "a", "score": n / 10}] * 2) for n in range(4)
    ]
    lines += ['{"captureData": {"endpointIn', event("odd\x1b[2J", {"new\n": 1}, {})]
    (tmp_path / "c.jsonl").write_text("\ufeff" + "\r\n\r\n".join(lines))
    command = [sys.executable, "-m", "rollserve", "replay", "c.jsonl", "--url", mirror.url]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert done.stdout.startswith("$[].score differs in 3 of 5, such as e0\n  expected  0.0\n  actual    0.1\n")
    assert "c.jsonl:9 was skipped: it is not one JSON value" in done.stdout
    assert "Compared in full: 1 matched, 4 differed." in done.stdout
    assert "\x1b" not in done.stdout


def test_a_folder_and_an_s3_prefix_are_read_whole(mirror, replay, tmp_path, bucket):
    files = {"2026/01/a.jsonl": event("a", 1, 1), "2026/02/b.jsonl": f"{event('b', 2, 2)}\n{event('c', 3, 4)}\n"}
    for name, text in files.items():
        bucket.put_object(Key=f"capture/{name}", Body=text.encode())
    folder = write(tmp_path / "folder", files | {".DS_Store": "x"})
    for location in (folder, "s3://models/capture"):
        code, report = replay(location, mirror.url)
        assert (code, report["exact"], report["damaged"]["count"]) == (1, {"matched": 2, "differed": 1}, 0)
    assert replay("s3://models/capture/2026/01/a.jsonl", mirror.url)[0] == 0


def test_a_redirect_is_not_followed_and_a_late_reply_differs(mirror, replay):
    _, report = replay([event("a", "away", "away")], mirror.url)
    assert report["differences"][0]["actual"].startswith('"307')
    _, report = replay([event("a", "slow", "slow")], mirror.url, "--timeout", "0.05")
    assert "--timeout" in report["differences"][0]["actual"]


def test_progress_is_shown_and_ctrl_c_keeps_the_report_so_far(mirror, tmp_path):
    (tmp_path / "c.jsonl").write_text(f"{event('a', 'slow', 'slow')}\n" * 1000)
    command = [sys.executable, "-m", "rollserve", "replay", tmp_path / "c.jsonl", "--url", mirror.url, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        progress = process.stderr.readline()
        process.send_signal(signal.SIGINT)
        report = json.loads(process.communicate()[0])
    count, rest = progress.split(" ", 1)
    assert (process.returncode, report["ok"], rest) == (130, False, "replayed, 0 differed\n")
    assert 0 < int(count) <= report["exact"]["matched"] < 1000


def test_errors_on_both_servers_are_counted(mirror, replay):
    wrong = f"{mirror.url}/predictions/absent"
    _, report = replay(['{"inputs": "Hi"}'], wrong, "--against", wrong)
    assert (report["exact"]["matched"], report["failed_on_both"]) == (1, 1)


def test_what_stops_a_replay_is_named(mirror, replay, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        code, message = replay([event("a", 1, 1)], f"http://127.0.0.1:{closed.getsockname()[1]}")
    assert (code, message[:12]) == (2, "Cannot reach")
    for lines, url, options, cause in [
        (tmp_path / "absent", mirror.url, [], "There is no file or folder"),
        ([], mirror.url, [], "No request could be replayed"),
        ([], "localhost:8080", [], "is not a URL"),
        ([], mirror.url, ["-H", "no colon"], "A header must be"),
    ]:
        code, message = replay(lines, url, *options)
        assert (code, cause in message) == (2, True), message
    code, report = replay(['{"inputs": "Hi"}'], mirror.url)
    assert (code, "needs --against" in report["damaged"]["lines"][0]["problem"]) == (2, True)


@pytest.mark.parametrize(
    ("path", "request_body", "greedy"),
    [
        ("", {"inputs": "Rivers:", "parameters": {"max_new_tokens": 6}}, {}),
        ("/v1/chat/completions", CHAT | {"n": 2, "logprobs": True}, {"temperature": 0}),
        ("/v1/completions", {"prompt": "Rivers:", "max_tokens": 6, "logprobs": 2}, {"temperature": 0}),
        ("/v1/messages", CHAT | {"model": "any"}, {"temperature": 0}),
        ("/v1/responses", {"input": "Name a river.", "max_output_tokens": 16}, {"temperature": 0}),
    ],
)
def test_two_live_servers_agree_in_each_dialect(smollm, replay, path, request_body, greedy):
    sampled = {} if path else {"parameters": {"max_new_tokens": 6, "top_p": 0.99}}
    bodies = [request_body | each | {"stream": stream} for each in (greedy, sampled) for stream in (False, True)]
    for each in bodies:  # The replies say how much of the prompt was cached.
        assert smollm.post(path or "/invocations", each).status == 200
    code, report = replay(list(map(json.dumps, bodies)), smollm.url + path, "--against", smollm.url + path)
    assert (code, report["exact"]["matched"], report["sampled"]["matched"]) == (0, 2, 2), report


def stream(events, kind="text/event-stream"):
    pattern = "data: {}\n\n" if kind == "text/event-stream" else "{}\n"
    return value_of(Payload("".join(pattern.format(json.dumps(each)) for each in events).encode(), kind))


def test_streams_are_what_they_add_up_to():
    def chunks(*pieces):
        return stream({"choices": [{"index": index, "delta": {"content": text}}]} for index, text in pieces)

    def tokens(*texts):
        return stream(({"token": {"id": len(text), "text": text}} for text in texts), "application/jsonlines")

    assert chunks((1, "c"), (0, "a"), (0, "b")) == chunks((0, "ab"), (1, "c")) != chunks((0, "ba"), (1, "c"))
    assert tokens("a", "bc") == tokens("abc") == {"token": {"text": "abc"}}
    assert stream([{"outputs": ["a", "x"]}, {"outputs": ["b", "y"]}], "application/jsonlines") == {
        "outputs": ["ab", "xy"]
    }
    assert stream([{"text": "a"}, {"text": "b"}], "application/jsonlines") == [{"text": "a"}, {"text": "b"}]


@pytest.mark.parametrize(
    ("expected", "actual", "in_full", "by_shape"),
    [
        (100_000, 100_001, ["$"], []),
        (1, 1.00001, [], []),
        (True, 1, ["$"], ["$"]),
        (float("nan"), float("nan"), [], []),
        ({"timestamp": 1}, {"timestamp": 2}, [], []),
        ({"timestamp": [0.0, 1.0]}, {"timestamp": [0.0, 2.0]}, ["$.timestamp[]"], []),
        ([1, 2], [1], ["$ (length)"], []),
        ({"a": "x"}, {"a": ["x"]}, ["$.a"], ["$.a"]),
        ({"a": 1}, {"b": 1}, ["$.a", "$.b"], ["$.a", "$.b"]),
        (*({"embedding": base64.b64encode(array("f", [x])).decode()} for x in (0.5, 0.50001)), [], []),
    ],
)
def test_values_are_compared_in_full_or_by_shape(expected, actual, in_full, by_shape):
    for shape_only, fields in ((False, in_full), (True, by_shape)):
        assert [each.field for each in Comparison(1e-4, shape_only).differences(expected, actual)] == fields


def test_only_generation_samples():
    top_k, text = {"inputs": "Hi", "parameters": {"top_k": 3}}, [{"generated_text": "x"}]
    assert samples(top_k, text, by_default=False)
    assert not samples(top_k, [{"label": "a"}], by_default=True)
    assert not samples({"input": "Hi"}, {"data": []}, by_default=True)
    assert [samples({"inputs": "Hi"}, text, by_default=each) for each in (False, True)] == [False, True]


def test_a_large_capture_takes_little_memory(tmp_path):
    (path := tmp_path / "large.jsonl").write_text((event("a", "x" * 10_000, 1) + "\n") * 2000)
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_captures([str(path)], needs_replies=True)) == 2000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 20
    finally:
        tracemalloc.stop()
