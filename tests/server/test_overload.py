"""Too much work, bodies that are too large, and clients that stall."""

import gzip
import socket

import psutil
import pytest

from tests.support.deploy import ECHO, djl, write
from tests.support.scripted import journal
from tests.support.server import Server, added, eventually, scripted_model

MB = 1 << 20
FLOOD = djl("""
    def chunks(count):
        try:
            yield from (b"x" * 65536 for _ in range(count))
        finally:
            print("stream closed")

    def handle(inputs):
        if not inputs.is_empty():
            return Output().add_stream_content(chunks(int(inputs.get_as_string())), None)
""")


def head(length, path="/invocations"):
    return f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {length}\r\n\r\n".encode()


def read_to_end(connection):
    with connection, connection.makefile("rb") as file:
        return file.read()


def peak_memory(server):
    with open(f"/proc/{server.process.pid}/status") as status:  # noqa: PTH123
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    folder = write(tmp_path_factory.mktemp("strict"), ECHO)
    env = {"SERVING_MAX_REQUEST_SIZE": 10 * MB, "SERVING_MAX_QUEUED_BYTES": 12 * MB}
    with Server(folder, folder, env=env) as server:
        yield server.wait_until_ready()


def test_the_queue_is_bounded_and_what_it_accepted_finishes(start, tmp_path):
    server = start(scripted_model(tmp_path, "job_queue_size=2", "option.max_rolling_batch_size=1"))
    (tmp_path / "paused").touch()
    calls = [server.begin(f"request {i}") for i in range(3)]
    eventually(lambda: server.metric("queue_depth") == 2)
    assert server.get("/ping").status == 200  # A busy server is healthy.
    for reply in [call.finish() for call in [server.begin("more") for _ in range(17)]]:
        assert (reply.status, reply.json["type"], reply.headers["Retry-After"]) == (503, "WlmCapacityException", "1")
        assert "job_queue_size=2" in reply.json["message"]
    assert server.post("/v1/completions", {"prompt": "more"}).status == 429
    (tmp_path / "paused").unlink()
    assert [call.finish().json["generated_text"] for call in calls] == ["request 0", "request 1", "request 2"]
    assert "makes 4 sequences" in server.invoke("a", best_of=4, do_sample=True).json["error"]


def test_deadlines_count_the_time_in_the_queue(start, tmp_path):
    server = start(scripted_model(tmp_path, "option.max_rolling_batch_size=1"), env={"SERVING_REQUEST_TIMEOUT": 4})
    body = {"inputs": "FOREVER", "parameters": {"max_new_tokens": 50_000}, "stream": True}
    running = server.send("/invocations", body, {"X-Request-Timeout": "1000"})
    added(tmp_path, 1)
    queued = server.post("/v1/completions", {"prompt": "never run"}, {"X-Request-Timeout": "0.1"})
    assert queued.status == 504
    assert "still in the queue at its deadline of 0.1 s" in queued.json["error"]["message"]
    last = running.finish().events[-1]
    assert last["code"] == 504
    assert "still being served at its deadline of 4 s" in last["error"]
    eventually(lambda: journal(tmp_path, "abort"))
    assert len(journal(tmp_path, "add")) == 1
    assert server.post("/invocations", {"inputs": "a"}, {"X-Request-Timeout": "nan"}).status == 400


@pytest.mark.parametrize("form", [bytes, lambda body: iter([body])], ids=["whole", "chunked"])
def test_the_limit_on_a_body(strict, form):
    body = bytes(range(256)) * (10 * MB // 256)
    assert strict.post("/invocations", form(body)).body == body
    reply = strict.post("/invocations", form(body + b"!"))
    assert reply.status == 413
    assert f"max_request_size, which is {10 * MB} bytes" in reply.json["message"]


def test_an_oversized_body_is_never_held_whole(strict):
    with strict.connect(head(1 << 40)) as announced:
        assert announced.recv(12) == b"HTTP/1.1 413"
    before, headers = peak_memory(strict), {"Content-Encoding": "gzip"}
    assert strict.post("/invocations", gzip.compress(b"small"), headers).body == b"small"
    assert strict.post("/invocations", gzip.compress(bytes(300 * MB), 1), headers).status == 413
    assert "Content-Encoding" in strict.post("/invocations", b"no gzip", headers).json["error"]
    assert peak_memory(strict) < before + 50 * MB
    assert "Traceback" not in strict.log


def test_the_queue_is_bounded_by_bytes(strict):
    with strict.connect(head(10 * MB) + bytes(9 * MB)):
        eventually(lambda: strict.metric("queued_bytes") == 9 * MB)
        for body in (bytes(4 * MB), iter([bytes(4 * MB)])):
            refused = strict.post("/invocations", body)
            assert (refused.status, refused.headers["Retry-After"]) == (503, "1")
            assert "max_queued_bytes" in refused.json["message"]
        assert strict.post("/invocations", b"small").status == 200
    eventually(lambda: strict.metric("queued_bytes") == 0)
    assert strict.post("/invocations", bytes(4 * MB)).status == 200


def test_the_limits_on_headers(strict):
    assert strict.get("/ping", {"Cookie": "x" * 16_000}).status == 200
    long = strict.get("/ping", {"Authorization": "s3cret" * 3000})
    many = strict.get("/ping", {f"X-{i}": "1" for i in range(129)})
    assert (long.status, many.status) == (400, 400)
    assert b"16384 bytes" in long.body
    assert b"Too many headers" in many.body
    assert read_to_end(strict.connect(b"GET /ping HTTP/1.1\r\nAuthorization s3cret\r\n\r\n")).split()[1] == b"400"
    assert "s3cret" not in strict.log


def test_idle_and_half_sent_connections_time_out(start, tmp_path):
    server = start(write(tmp_path, ECHO), env={"SERVING_CONNECTION_TIMEOUT": 1})
    openings = (b"", b"POST /invoc", head(2) + b"ok", head(9) + b"half")
    silent, half_head, idle, half_body = map(server.connect, openings)
    assert read_to_end(silent) == read_to_end(half_head) == b""
    assert read_to_end(idle).endswith(b"ok")
    with half_body:
        assert b"The body stalled, or came too slowly, after 4 bytes (connection_timeout=1)" in half_body.recv(999)

    for opening in (b"GET /ping HTTP/1.1\r\nA: ", head(MB)):
        with server.connect(opening) as trickle:
            trickle.settimeout(0.1)

            def is_answered_or_closed(trickle=trickle):
                try:
                    trickle.sendall(b"x")
                    return trickle.recv(12) in (b"", b"HTTP/1.1 408")
                except OSError as error:
                    return not isinstance(error, TimeoutError)

            eventually(is_answered_or_closed, 30)


def test_a_client_that_does_not_read_costs_bounded_memory_and_holds_nobody_up(start, tmp_path):
    env = {"SERVING_MAX_UNREAD_BYTES": 8 * MB, "SERVING_CONNECTION_TIMEOUT": 2}
    server = start(write(tmp_path, FLOOD), env=env)
    before, process = peak_memory(server), psutil.Process(server.process.pid)
    with server.connect(head(10) + b"9999999999") as stalled:
        server.wait_for_log("stream closed")
        assert len(server.post("/invocations", "3").body) == 3 * 65536
        assert peak_memory(server) < before + 40 * MB
        ours = stalled.getsockname()
        eventually(lambda: not any(c.raddr == ours for c in process.net_connections() if c.family == socket.AF_INET))
    collected = server.post("/endpoints/e/invocations", "9999999999")
    assert "max_unread_bytes" in collected.json["OriginalMessage"]
