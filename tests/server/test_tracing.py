"""Traces, as a collector receives them from a real server."""

import itertools
import re
import socket
import sys
import time
import uuid

import psutil
import pytest

from tests.support import collector as collectors
from tests.support.deploy import ECHO, handle, write
from tests.support.scripted import journal
from tests.support.server import Server, added, eventually, scripted_model

TRACE_ID, PARENT_ID = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
HANDLER = """
    while inputs.get_as_string() == "wait" and os.path.exists(os.path.dirname(__file__) + "/paused"):
        time.sleep(0.01)
    if inputs.get_as_string() == "raise":
        raise ValueError("a private word")
    return Output().add(inputs.get_property("traceparent"))
"""


@pytest.fixture(scope="module")
def collector():
    with collectors.over_http() as collector:
        yield collector


@pytest.fixture(scope="module")
def server(tmp_path_factory, collector):
    """`echo` generates one sequence at a time, and `handler` answers with the traceparent that it was given."""
    folder = tmp_path_factory.mktemp("traced")
    scripted_model(folder / "echo", "option.max_rolling_batch_size=1")
    write(folder / "handler", handle(HANDLER))
    with Server(folder, "-m", "echo=./echo", "handler=./handler", env=collector.env) as server:
        server.folder = folder
        yield server.wait_until_ready()


def send(server, model, body, **headers):
    """Returns the call and its request's id."""
    request_id = uuid.uuid4().hex
    return server.send(f"/predictions/{model}", body, {"X-Request-Id": request_id, **headers}), request_id


def traced(server, collector, model, body, **headers):
    call, request_id = send(server, model, body, **headers)
    return call.finish(), *collector.trace(request_id)


def names(spans):
    return [span.name for span in spans]


def test_a_generation_continues_its_callers_trace(server, collector):
    before_ns, body = time.time_ns(), {"inputs": "one private word"}
    _, root, phases = traced(server, collector, "echo", body, traceparent=f"00-{TRACE_ID}-{PARENT_ID}-01")
    assert (root.name, root.trace_id, root.parent_id) == ("POST /predictions/{model}", TRACE_ID, PARENT_ID)
    assert names(phases) == ["queue", "prefill", "decode"]
    times = [root.start_ns, *(each for span in phases for each in (span.start_ns, span.end_ns)), root.end_ns]
    assert [before_ns, *times] == sorted([before_ns, *times])
    assert root.end_ns < time.time_ns()
    assert root.attributes.items() >= {
        ("http.response.status_code", 200),
        ("gen_ai.request.model", "echo"),
        ("gen_ai.usage.input_tokens", 3),
        ("gen_ai.usage.output_tokens", 4),
    }
    assert phases[1].attributes["rollserve.worker"] == "echo[0]"
    assert root.resource["service.name"] == "rollserve"
    assert not any(span.has_failed for span in (root, *phases))
    assert "private" not in str(collector.spans)


@pytest.mark.parametrize("given", ["", "00-xyz", f"00-{'0' * 32}-{PARENT_ID}-01", "\xff" * 600])
def test_a_malformed_parent_starts_a_new_trace(server, collector, given):
    reply, root, _ = traced(server, collector, "handler", "a", traceparent=given, tracestate=given)
    assert (reply.status, root.parent_id) == (200, "")


def test_a_handler_can_continue_the_trace(server, collector):
    parent = {"TraceParent": f"00-{TRACE_ID}-{PARENT_ID}-01", "tracestate": "a private word"}
    reply, root, phases = traced(server, collector, "handler", "a", **parent)
    assert reply.body.decode() == f"00-{TRACE_ID}-{root.id}-01"
    assert names(phases) == ["queue", "predict"]
    assert "private word" not in server.log


def test_unsampled_requests_and_health_checks_leave_no_span(server, collector):
    count, unsampled = len(collector.spans), f"00-{TRACE_ID}-{PARENT_ID}-00"
    assert send(server, "handler", "a", traceparent=unsampled)[0].finish().body.decode() == unsampled
    assert [server.get(path).status for path in ("/ping", "/metrics", "/status", "/console")] == [200] * 4
    assert (server.post("/ping").status, server.post("/no/such/route").status) == (200, 404)
    traced(server, collector, "handler", "a")
    assert names(collector.spans[count:]) == ["queue", "predict", "POST /predictions/{model}"]


def test_failures_are_marked_without_their_messages(server, collector):
    _, root, _ = traced(server, collector, "handler", "raise")
    assert (root.has_failed, root.attributes["error.type"]) == (True, "424")
    reply, root, phases = traced(server, collector, "echo", {"inputs": "a b c ERROR", "stream": True})
    assert (reply.status, root.has_failed) == (200, True)
    assert [span.attributes.get("error.type") for span in phases] == [None, None, "GenerationError"]
    reply, root, phases = traced(server, collector, "nothing", "a")
    assert (reply.status, root.has_failed, phases) == (404, False, [])
    assert "private" not in str(collector.spans)


def test_waiting_inside_a_handlers_worker_counts_as_queueing(server, collector):
    (paused := server.folder / "handler/paused").touch()
    waits = server.metric("queue_wait_seconds_count", model="handler")
    first, first_id = send(server, "handler", "wait")
    eventually(lambda: server.metric("batch_size", model="handler"))
    second, second_id = send(server, "handler", "a")
    eventually(lambda: server.metric("queue_depth", model="handler"))
    assert server.metric("queue_wait_seconds_count", model="handler") == waits + 1
    paused.unlink()
    assert [call.finish().status for call in (first, second)] == [200, 200]
    (_, earlier), (queue, _) = collector.trace(first_id)[1], collector.trace(second_id)[1]
    assert queue.end_ns > (earlier.start_ns + earlier.end_ns) / 2
    assert server.metric("queue_wait_seconds_count", model="handler") == waits + 2


def test_a_large_batch_has_few_spans_and_all_its_tokens(server, collector):
    body, lines = b'{"inputs": "a b"}\n' * 40, {"Content-Type": "application/jsonlines"}
    _, root, phases = traced(server, collector, "echo", body, **lines)
    assert {span.attributes["rollserve.sequence"] for span in phases} == set(range(16))
    assert root.attributes["gen_ai.usage.input_tokens"] == 80


def test_a_crash_and_a_client_that_leaves(server, collector):
    body = {"inputs": "FOREVER", "parameters": {"max_new_tokens": 90_000}, "stream": True}
    count = len(journal(server.folder / "echo", "add"))
    call, request_id = send(server, "echo", body)
    call.first_line()
    psutil.Process(added(server.folder / "echo", count + 1)[-1][1]).kill()
    added(server.folder / "echo", count + 2)
    tokens = server.metric("generated_tokens_total")
    eventually(lambda: server.metric("generated_tokens_total") > tokens)
    call.hang_up()
    root, phases = collector.trace(request_id)
    assert names(phases) == ["queue", "prefill", "decode"] * 2
    assert [span.attributes.get("error.type") for span in phases] == [None, None, "WorkerCrash", None, None, None]
    assert all(one.end_ns <= other.start_ns for one, other in itertools.pairwise(phases))
    assert (root.attributes["http.response.status_code"], root.has_failed) == (499, False)


def test_a_collector_that_refuses_harms_no_request(server, collector):
    collector.status = 403
    try:
        assert send(server, "handler", "a")[0].finish().status == 200
        assert "not reaching the collector" in eventually(lambda: server.get("/status").json["warnings"])[0]
    finally:
        collector.status = 200
    traced(server, collector, "handler", "a")
    eventually(lambda: not server.get("/status").json["warnings"])


def test_grpc_and_the_last_spans_of_a_server_that_stops(start, tmp_path):
    with collectors.over_grpc() as collector:
        given = {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc", "OTEL_SERVICE_NAME": "mine", "OTEL_BSP_SCHEDULE_DELAY": 600_000}
        server = start(write(tmp_path, ECHO), env=collector.env | given)
        server.post("/invocations", "a", {"X-Request-Id": "last"})
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert collector.trace("last")[0].resource["service.name"] == "mine"


def test_workers_restart_and_the_server_stops_while_a_grpc_collector_hangs(start, tmp_path, collector):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        given = {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc", "OTEL_EXPORTER_OTLP_ENDPOINT": url}
        server = start(write(tmp_path, ECHO), env=collector.env | given | {"OTEL_EXPORTER_OTLP_TIMEOUT": 600})
        assert server.post("/invocations", "a").status == 200
        with silent.accept()[0]:  # The export has begun.
            psutil.Process(server.worker_pids[0]).kill()
            eventually(lambda: len(server.worker_pids) == 2)
            server.process.terminate()
            assert server.process.wait(60) == 0
    assert not re.search(r"fork\(\)|SIGSEGV", server.log)


def test_opentelemetrys_variables_alone_turn_nothing_on(start, tmp_path, collector):
    count = len(collector.spans)
    server = start(write(tmp_path, ECHO), env=collector.env | {"SERVING_TRACING": "", "PYTHONPROFILEIMPORTTIME": 1})
    assert server.post("/invocations", "a").status == 200
    server.process.terminate()
    assert server.process.wait(60) == 0
    assert len(collector.spans) == count
    assert "opentelemetry.sdk" not in server.log


def test_check_and_serve_refuse_what_cannot_trace(start, check, tmp_path, monkeypatch, collector):
    folder = write(tmp_path / "model", ECHO)
    failure = start(folder, env=collector.env | {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}, wait=False).failure()
    assert "SERVING_TRACING: tracing=true: the OTLP protocol must be http/protobuf or grpc" in failure
    server = start(folder, env=collector.env | {"OTEL_EXPORTER_OTLP_HEADERS": "authorization private"}, wait=False)
    assert "headers must be pairs" in server.failure()
    assert "private" not in server.log
    monkeypatch.delitem(sys.modules, "rollserve.frontend.http.tracing.spans", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.resources", None)
    assert "pip install '.[otel]'" in check(folder, SERVING_TRACING="true")
