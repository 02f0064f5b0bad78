"""The API key, TLS and CORS."""

import re
import ssl
import subprocess
import urllib.request

import psutil
import pytest
import trustme

from tests.support.deploy import ECHO, handle, write
from tests.support.routes import OPERATIONS
from tests.support.server import scripted_model

KEY = {"Authorization": "Bearer s3cret"}
FILES = ("SERVING_CERTIFICATE_FILE", "SERVING_PRIVATE_KEY_FILE")
PAGE = {"Origin": "https://app.example"}
PREFLIGHT = PAGE | {"Access-Control-Request-Method": "POST"}


@pytest.fixture
def tls(tmp_path):
    """The variables that turn TLS on, and a client's context that trusts the certificate."""
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    issued.private_key_pem.write_to_path(tmp_path / "key.pem")
    return {
        "SERVING_CERTIFICATE_FILE": tmp_path / "cert.pem",
        "SERVING_PRIVATE_KEY_FILE": tmp_path / "key.pem",
    }, context


def test_every_route_but_health_needs_the_key(start, tmp_path):
    tells_all = handle("return Output().add(json.dumps([dict(os.environ), dict(inputs.get_properties())]))")
    server = start(write(tmp_path, tells_all), env={"SERVING_API_KEY": "s3cret"})
    wrong = [{}, {"Authorization": "Bearer s3cre"}, {"Authorization": "Basic s3cret"}, {"Authorization": "Bearer é"}]
    for operation in (*OPERATIONS, "GET /nowhere", "OPTIONS /invocations", "GET /console/../status", "GET /consoles"):
        method, path = re.sub(r"{\w+}", "x", operation).split()
        statuses = {server.send(path, None, headers, method).finish().status for headers in wrong}
        assert statuses == {200 if path in ("/ping", "/health") else 404 if ".." in path else 401}, operation
    replies = [server.post("/invocations", "x", KEY), server.get("/status", KEY)]
    assert [reply.status for reply in replies] == [200, 200]
    assert not any(b"s3cret" in reply.body for reply in replies)
    assert "s3cret" not in server.log
    worker = psutil.Process(server.worker_pids[0])
    assert [(c.laddr, c.raddr) for c in worker.net_connections("all") if c.laddr or c.raddr] == []  # nothing to open


def test_tls_and_the_curl_command_of_the_ready_line(start, tmp_path, tls):
    env, context = tls
    server = start(scripted_model(tmp_path / "model"), env=env | {"SERVING_API_KEY": "s3cret"})
    with urllib.request.urlopen(f"https://127.0.0.1:{server.port}/ping", context=context) as reply:
        assert reply.status == 200
    with pytest.raises(ConnectionError):
        server.get("/ping")
    command = server.wait_for_log(rf"ready on https://127\.0\.0\.1:{server.port} .*Try: (.*)")[1]
    output = subprocess.check_output(["sh", "-c", f"SERVING_API_KEY=s3cret; {command}"], text=True)
    assert output == '{"generated_text":"The capital of France is"}'


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"SERVING_CERTIFICATE_FILE": ""}, "TLS needs a certificate"),
        (dict.fromkeys(FILES, "") | {"SERVING_INFERENCE_ADDRESS": "https://127.0.0.1"}, "TLS needs a certificate"),
        ({"SERVING_PRIVATE_KEY_FILE": ""}, "cannot load it with the key in the same file"),
        ({"SERVING_PRIVATE_KEY_FILE": "/no/key.pem"}, "/no/key.pem: [Errno 2] No such file"),
        ({"SERVING_KEYSTORE": "a.p12"}, "Export it to PEM"),
    ],
)
def test_tls_that_cannot_work_is_refused(start, tls, change, message):
    assert message in start(env=tls[0] | change | {"SERVING_LOAD_MODELS": "NONE"}, wait=False).failure()


def test_cors_is_off_unless_set(empty_server):
    for reply in (
        empty_server.get("/ping", PAGE),
        empty_server.send("/invocations", None, PREFLIGHT, "OPTIONS").finish(),
    ):
        assert not any(name.lower().startswith("access-control") for name in reply.headers)


def test_cors_lets_in_the_listed_origins(start, tmp_path):
    env = {"SERVING_CORS_ALLOWED_ORIGIN": "https://other.example, https://app.example/", "SERVING_API_KEY": "s3cret"}
    server = start(write(tmp_path, ECHO), env=env)
    preflight = server.send("/v1/completions", None, PREFLIGHT, "OPTIONS").finish()
    assert (preflight.status, preflight.headers["Access-Control-Allow-Headers"]) == (204, "Authorization, *")
    for reply in (preflight, server.post("/invocations", "x", PAGE | KEY), server.post("/invocations", "x", PAGE)):
        assert reply.headers["Access-Control-Allow-Origin"] == PAGE["Origin"]
    stranger = server.post("/invocations", "x", KEY | {"Origin": "https://app.example.evil"})
    assert "Access-Control-Allow-Origin" not in stranger.headers


def test_a_web_page_cannot_change_models_even_in_multi_model_mode(start, tmp_path):
    server = start(env={"SAGEMAKER_MULTI_MODEL": "true", "SERVING_CORS_ALLOWED_ORIGIN": "*"})
    body = {"url": str(write(tmp_path, ECHO)), "model_name": "m"}
    assert [server.post("/models", body, headers).status for headers in (PAGE, {})] == [403, 200]
