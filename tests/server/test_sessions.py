"""Stateful sessions: the built-in ones over HTTP, and the store that several processes share."""

import json
import os
import re
import time
from pathlib import Path

import boto3
import pytest

from djl_python import SessionManager
from tests.support.mocks import DUMMY_AWS
from tests.support.server import Server, scripted_model

HEADER = "X-Amzn-SageMaker-Session-Id"
NEW, CLOSE = {"requestType": "NEW_SESSION"}, {"requestType": "CLOSE"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sessions")
    settings = ["option.enable_stateful_sessions=true", f"option.sessions_path={folder}/kept", "minWorkers=2"]
    with Server(folder, scripted_model(folder / "model", *settings)) as server:
        server.manager = SessionManager({"sessions_path": folder / "kept"})
        yield server.wait_until_ready()


def test_a_session_from_its_creation_to_its_end(server):
    created = server.post("/invocations", NEW, {HEADER: "NEW_SESSION"})
    session = re.fullmatch(r"(\S{36}); Expires=\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ", created.headers[HEADER])[1]
    assert created.json == {"result": f"Session {session} created"}
    calls = [server.send("/invocations", {"inputs": "one"} | NEW, {HEADER: session}) for _ in range(8)]
    assert [call.finish().json for call in calls] == [{"generated_text": "one"}] * 8
    closed = server.post("/invocations", CLOSE, {HEADER: session})
    assert (closed.json["result"], closed.headers["X-Amzn-SageMaker-Closed-Session-Id"]) == (
        f"Session {session} closed",
        session,
    )
    for body in ({"inputs": "one"}, CLOSE):
        reply = server.post("/invocations", body, {HEADER: session})
        assert (reply.status, "session not found" in reply.json["error"]) == (424, True)
    assert server.post("/v1/completions", {"prompt": "one"}, {HEADER: session}).status == 400


@pytest.mark.parametrize(
    ("body", "headers"), [(CLOSE, {}), ({"requestType": "OPEN"}, {}), (CLOSE, {HEADER: "../model"})]
)
def test_a_bad_session_request(server, body, headers):
    assert server.post("/invocations", body, headers).status == 424
    assert server.text("one") == "one"


def test_an_expired_session_is_refused(server):
    session = server.manager.create_session()
    assert server.post("/invocations", {"inputs": "one"}, {HEADER: session.session_id}).status == 200
    session.put(".expiration_ts", time.time() - 1)
    assert "has expired" in server.post("/invocations", {"inputs": "one"}, {HEADER: session.session_id}).json["error"]


def test_sessions_through_boto3(server, monkeypatch):
    for name, value in DUMMY_AWS.items():
        monkeypatch.setenv(name, value)
    runtime = boto3.Session().client("sagemaker-runtime", endpoint_url=server.url)
    created = runtime.invoke_endpoint(EndpointName="any", Body=json.dumps(NEW), SessionId="NEW_SESSION")
    session = created["NewSessionId"].partition(";")[0]
    assert (
        runtime.invoke_endpoint(EndpointName="any", Body=json.dumps(CLOSE), SessionId=session)["ClosedSessionId"]
        == session
    )


def test_without_sessions_the_header_is_the_clients_own(echo):
    assert echo.post("/invocations", {"inputs": "one"}, {HEADER: "mine"}).status == 200
    assert "option.enable_stateful_sessions=true" in echo.post("/invocations", NEW).json["error"]


def test_managers_share_their_sessions(tmp_path):
    first, second = (SessionManager({"sessions_path": tmp_path}) for _ in range(2))
    session = first.create_session()
    session.put("a/b", {"turns": 1})
    session.get_as_numpy("state", (2,), create=True)[:] = [1, 2]
    seen = second.get_session(session.session_id)
    assert (seen.get("a/b"), seen.get("absent", 7), seen.expiration_ts) == ({"turns": 1}, 7, session.expiration_ts)
    assert seen.get_as_numpy("state", (2,)).tolist() == [1, 2]
    second.close_session(session.session_id)
    with pytest.raises(ValueError, match="session not found"):
        first.get_session(session.session_id)
    assert list(tmp_path.iterdir()) == []


def test_creating_a_session_removes_the_expired_ones_and_nothing_else(tmp_path):
    (tmp_path / "notes").mkdir()
    expired = SessionManager({"sessions_path": tmp_path, "sessions_expiration": -1}).create_session()
    manager = SessionManager({"sessions_path": tmp_path})
    assert manager.get_session(expired.session_id) is None
    kept = manager.create_session()
    assert {path.name for path in tmp_path.iterdir()} == {"notes", kept.session_id}


def test_another_users_folder_is_no_session(tmp_path, monkeypatch):
    manager = SessionManager({"sessions_path": tmp_path})
    session = manager.create_session()
    monkeypatch.setattr(os, "geteuid", lambda: Path(session.files_path).stat().st_uid + 1)
    with pytest.raises(ValueError, match="session not found"):
        manager.get_session(session.session_id)
