"""A marker is planted in every way that a secret can be given, and searched for wherever it must not appear."""

import base64
import os
import signal
import subprocess
import sys

import psutil
import pytest

from rollserve.config.secrets import hide_secrets_in, shown_location
from tests.support.deploy import djl, write
from tests.support.mocks import DUMMY_AWS, tar_gz, web_server
from tests.support.server import eventually

MARKER = "m4rk3r5ecret"
KEY = f"key{MARKER}"
AUTHORIZED = {"Authorization": f"Bearer {KEY}"}
HANDLER = """
    import urllib.request

    def handle(inputs):
        if inputs.is_empty():
            global location
            location = inputs.get_property("callback")
            return None
        wish = inputs.get_as_string()
        if wish == "raise":
            raise RuntimeError(f"403 for url: {location}; the token is {os.environ['HF_TOKEN']}")
        if wish == "stream":
            return Output().add_stream_content(fail_late(), None)
        if wish == "exit":
            print("cannot reach", location, flush=True)
            os._exit(3)
        return Output().add(inputs.get_property("Authorization") or "no key")

    def fail_late():
        yield "a"
        raise OSError(f"Max retries exceeded with url: /{location.rpartition('/')[2]}")
"""


def signed(web, path, password=MARKER):
    return f"{web.url.replace('://', f'://me:{password}@')}{path}?X-Amz-Signature={MARKER}"


def properties(web):
    return (
        f"option.model_id={signed(web, '/my weights.tar.gz')}",
        f"option.callback={signed(web, '/done')}",
        *(f"option.{key}={MARKER}" for key in ("db_pass", "api_keys", "dtpye", "env=PIN")),
        f"option.dsn=Server=db;Password={MARKER};",
        f"option.header=Bearer {MARKER}",
        f"option.header=Bearer other{MARKER}",
    )


def broken_locations(web):
    return [
        *(signed(web, path) for path in ("/absent.tar.gz", "/with space.tar.gz", "/damaged.tar.gz", "/moved", "")),
        *(signed(web, "/absent.zip", password) for password in (f"a/{MARKER}", f"{MARKER}?a", f"{MARKER}#", "[")),
        f"{web.url}/absent.zip#token={MARKER}",
        f"{web.url}/absent.zip?{MARKER}",
        f"s3://me:{MARKER}@bucket/model",
        f"ftp://me:{MARKER}@127.0.0.1/model",
    ]


@pytest.fixture
def web():
    with web_server() as web:
        web.pages["/my%20weights.tar.gz"] = 200, {}, tar_gz({"weights": "heavy"})
        web.pages["/damaged.tar.gz"] = 200, {}, b"no archive"
        web.pages["/moved"] = 302, {"Location": f"{web.url}/forbidden?token={MARKER}"}, b""
        yield web


@pytest.fixture
def environ(web):
    return DUMMY_AWS | {
        "AWS_ENDPOINT_URL": web.url,
        **dict.fromkeys(("SERVING_APIKEY", "SERVING_Api-Key"), KEY),
        "SERVING_API_KEY": f"overridden{MARKER}",
        "SERVING_MODEL_URL_PATTERN": "(?!.*forbidden).*",
        "SERVING_ACCESS_LOG": "true",
        "HF_TOKEN": f"hf_{MARKER}",
        "OPTION_LICENSE": MARKER,
        "ARGS_PHRASE": MARKER,
        "PIP_NO_INDEX": "1",
    }


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_no_reply_log_line_or_worker_has_a_secret(start, tmp_path, web, environ, log_format):
    model = write(tmp_path / "model", djl(HANDLER, *properties(web)))
    server = start(model, env=environ | {"SERVING_LOG_FORMAT": log_format})
    headers = AUTHORIZED | {"Cookie": MARKER, "X-Api-Key": MARKER}
    assert web.authorizations == ["Basic " + base64.b64encode(f"me:{MARKER}".encode()).decode()]
    worker = psutil.Process(server.worker_pids[0]).environ()
    assert [name for name, value in worker.items() if KEY in value or "overridden" in value] == []

    replies = [server.post(f"/invocations?token={MARKER}", wish, headers) for wish in ("a", "raise", "stream", "exit")]
    assert [reply.status for reply in replies] == [200, 424, 200, 503]
    replies += [server.get(path, {"Authorization": f"Bearer wrong{MARKER}"}) for path in ("/status", "/ping")]
    with server.connect(f"GET / HTTP/1.1\r\nAuthorization : Bearer {KEY}\r\n\r\n".encode()) as malformed:
        assert b" 400 " in malformed.recv(100)

    files = [
        *({"serving.properties": f"option.model_id={url}"} for url in broken_locations(web)[:2]),
        {"serving.properties": f"option.entryPoint={signed(web, '/absent.py')}"},
        {"serving.properties": f"option.env={MARKER}"},
        {"serving.properties": f"option.callback={MARKER}", "model.py": f"raise OSError('{signed(web, '/a')}')"},
        {"model.py": "", "requirements.txt": f"absent @ {signed(web, '/absent-1-py3-none-any.whl')}"},
    ]
    folders = [str(write(tmp_path / f"broken{index}", each)) for index, each in enumerate(files)]
    for index, url in enumerate([*broken_locations(web), *(folders if log_format == "text" else [])]):
        name = {"model_name": f"m{index}"} if index != 4 else {}  # Without a name, the model is named for its URL.
        replies.append(server.post("/models", {"url": url, "synchronous": False, **name}, headers))
    eventually(lambda: b"PENDING" not in server.get("/models", headers).body)
    os.kill(eventually(lambda: server.worker_pids[1:])[0], signal.SIGKILL)
    paths = ("/ping", "/health", "/status", "/models", "/models/model", "/models/m0", "/v1/models", "/metrics")
    replies += [server.get(path, headers) for path in paths]
    replies.append(info := server.get("/info?model_name=model", headers))

    assert info.json["model_id"] == f"{web.url.replace('://', '://<hidden>@')}/my weights.tar.gz?<hidden>"
    assert "/with space.tar.gz?<hidden>: HTTP Error 404" in server.log
    assert [reply.body for reply in replies if MARKER in f"{reply.headers}{reply.body}"] == []
    assert [line for line in server.log.splitlines() if MARKER in line] == []


def test_check_shows_no_secret(tmp_path, web, environ):
    folder = write(tmp_path / "model", djl(HANDLER, *properties(web)))
    specs = [f"m{index}={url}" for index, url in enumerate(broken_locations(web)) if " " not in url]
    command = [sys.executable, "-m", "rollserve", "check", "-m", f"a={folder}", *specs[:-1]]
    environ = os.environ | environ | {"DJL_CACHE_DIR": str(tmp_path / "cache")}
    report = subprocess.run(command, env=environ, capture_output=True, text=True)
    assert "my weights.tar.gz?<hidden>" in report.stdout
    assert MARKER not in report.stdout + report.stderr


@pytest.mark.parametrize("location", ["org/name", "/a/b@c", "s3://bucket/a@b/c", "https://host:8443/a b.zip"])
def test_a_location_without_secrets_is_shown_whole(location):
    assert shown_location(location) == location


def test_text_is_hidden_once_and_the_rest_is_kept():
    text = "See https://host/docs#setup. Why? Cannot read https://me:pw@host/a?sig=1 or /b?sig=2 today."
    hidden = "See https://host/docs#setup. Why? Cannot read https://<hidden>@host/a?<hidden> or /b?<hidden> today."
    assert hide_secrets_in(text) == hide_secrets_in(hidden) == hidden
