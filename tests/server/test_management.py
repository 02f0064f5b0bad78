import re

import psutil
import pytest

from tests.support.deploy import ECHO, djl, handle, write
from tests.support.mocks import tar_gz, web_server
from tests.support.server import eventually

NONE = {"SERVING_LOAD_MODELS": "NONE"}
GATED = """
    while not os.path.exists("open"):
        time.sleep(0.01)
    return Output().add(os.getpid())
"""


def call(server, method, path, headers=None):
    return server.send(path, None, headers, method).finish()


def workers(server, name):
    (group,) = server.get(f"/models/{name}").json[0]["models"][0]["workerGroups"]
    return [worker["status"] for worker in group["workers"]]


def test_register_list_describe_and_unregister(start, tmp_path):
    folder, server = write(tmp_path / "echo", ECHO), start(env=NONE)
    assert (server.get("/ping").status, server.post("/invocations").status) == (200, 503)
    assert server.post(f"/models?url={folder}&batch_size=4&max_batch_delay=1").json == {
        "status": 'Model "echo" registered.'
    }
    assert server.post("/invocations", "alone").body == b"alone"
    assert "ALLOW_REQUEST_HANDLER_OVERRIDE" in server.post("/invocations", "a", {"handler": "other"}).json["message"]
    assert server.post("/models", {"url": str(folder)}).status == 409
    later = {"url": folder.as_uri(), "model_name": "b", "model_version": "2", "synchronous": False}
    assert server.post("/models", later).status == 202
    eventually(lambda: server.post("/predictions/b/2", "b").status == 200)

    first = server.get("/models?limit=1").json
    assert first["models"] == [{"modelName": "b", "version": "2", "modelUrl": str(folder), "status": "READY"}]
    assert server.get(f"/models?next_page_token={first['nextPageToken']}").json.keys() == {"models"}
    (described,) = server.get("/models/echo").json[0]["models"]
    assert (described["batchSize"], described["loadedAtStartup"], workers(server, "echo")) == (4, False, ["READY"])

    assert call(server, "DELETE", "/models/echo").status == 200
    assert not psutil.pid_exists(server.worker_pids[0])
    assert [call(server, method, "/models/echo").status for method in ("GET", "PUT", "DELETE")] == [404] * 3
    assert call(server, "PATCH", "/models/b").json["type"] == "MethodNotAllowedException"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({}, "url is required"),
        ({"url": "/no/such/folder"}, "there is no folder"),
        ({"url": "/", "model_name": "a/b\n"}, "may have only letters"),
        ({"url": "/", "batch_size": "many"}, "batch_size=many: expected an integer"),
        ({"url": "/", "device": 7}, "there is no GPU 7"),
        ([], "Send the fields"),
    ],
)
def test_bad_registrations(empty_server, body, message):
    reply = empty_server.post("/models", body)
    assert (reply.status, message in reply.json["message"]) == (400, True)
    assert empty_server.get("/models").json == {"models": []}


def test_a_failed_registration_leaves_the_server_healthy(deploy, empty_server, tmp_path):
    model = deploy(ECHO)
    empty_server.post("/models", {"url": str(write(tmp_path / "bad", {"model.py": "1 / 0"})), "synchronous": "false"})
    eventually(lambda: empty_server.get("/models/bad").json[0]["models"][0]["status"] == "FAILED")
    assert "ZeroDivisionError" in empty_server.post("/predictions/bad").json["message"]
    assert (empty_server.get("/ping").status, model.post("a").body) == (200, b"a")
    assert call(empty_server, "DELETE", "/models/bad").status == 200


def test_workers_grow_with_the_queue_and_retire_when_idle(deploy):
    model = deploy(handle(GATED, "maxWorkers=3", "max_idle_time=0.5"))
    calls = [model.send() for _ in range(9)]
    eventually(lambda: workers(model.server, model.name) == ["READY"] * 3)
    (model.folder / "open").touch()
    pids = {call.finish().json for call in calls}
    assert len(pids) == 3
    eventually(lambda: sum(map(psutil.pid_exists, pids)) == 1)
    assert (workers(model.server, model.name), model.post().status) == (["READY"], 200)
    assert "ERROR" not in model.log


def test_scaling_down_and_unloading_lose_no_running_request(deploy):
    model = deploy(handle(GATED))
    server, path = model.server, f"/models/{model.name}"
    assert call(server, "PUT", f"{path}?min_worker=3&max_worker=2").status == 400
    assert call(server, "PUT", f"{path}?min_worker=2").status == 200
    eventually(lambda: workers(server, model.name) == ["READY"] * 2)
    calls = [model.send(), model.send()]
    assert call(server, "PUT", f"{path}?max_worker=1").status == 200
    eventually(lambda: len(workers(server, model.name)) == 1)
    unloading = server.send(path, method="DELETE")
    eventually(lambda: server.get(path).status == 404)
    (model.folder / "open").touch()
    assert len({call.finish().json for call in calls}) == 2
    assert unloading.finish().status == 200


def test_remote_urls_need_the_allow_list_even_after_a_redirect(start, empty_server, deploy, tmp_path):
    with web_server() as web, web_server() as other:
        web.pages["/ok/m.tar.gz"] = other.pages["/m.tar.gz"] = 200, {}, tar_gz(ECHO)
        web.pages["/ok/moved.tar.gz"] = 302, {"Location": f"{other.url}/m.tar.gz"}, b""
        url = f"{web.url}/ok/m.tar.gz"
        for location in (url, "s3://bucket/m/", "org/name"):
            assert empty_server.post("/models", {"url": location}).status == 403
        assert empty_server.post(f"/invocations?model_name=m&model_url={url}").status == 404
        assert web.seen == []

        pattern = re.escape(f"{web.url}/ok/") + ".*"
        server = start(env=NONE | {"SERVING_MODEL_URL_PATTERN": pattern, "SERVING_DOWNLOAD_DIR": tmp_path})
        assert server.post("/models", {"url": url}).status == 200
        assert server.post("/models", {"url": f"{other.url}/m.tar.gz?{url}"}).status == 403
        assert "does not allow" in server.post("/models", {"url": f"{web.url}/ok/moved.tar.gz"}).json["message"]
        assert other.seen == []


@pytest.mark.parametrize("header", ["Origin", "Sec-Fetch-Site", "X-Forwarded-For"])
def test_a_web_page_or_a_proxy_cannot_change_models(deploy, header):
    model = deploy(ECHO)
    for method, path in (
        ("POST", f"?url={model.folder}&model_name=x"),
        ("PUT", f"/{model.name}"),
        ("DELETE", f"/{model.name}"),
    ):
        assert call(model.server, method, f"/models{path}", {header: "x"}).status == 403


def test_multi_model_mode(start, tmp_path):
    server = start("-s", write(tmp_path / "ignored", ECHO), env={"SAGEMAKER_MULTI_MODEL": "true"})
    remote = {"X-Forwarded-For": "192.0.2.1"}

    def load(name, files):
        return server.post("/models", {"model_name": name, "url": str(write(tmp_path / name, files))}, remote).status

    assert (server.get("/ping").json, server.post("/models/9f86d0/invoke").status) == ({}, 404)
    assert [load("9f86d0", ECHO), load("9f86d0", ECHO)] == [200, 409]
    assert [load("a", djl("raise MemoryError")), load("b", djl("", "required_memory_mb=999999999"))] == [507, 507]
    assert server.post("/models/9f86d0/invoke", "hi", {"X-Amzn-SageMaker-Target-Model": "a.tar.gz"}).body == b"hi"
    assert server.get("/models/9f86d0").json["modelUrl"] == str(tmp_path / "9f86d0")
    assert [model["modelName"] for model in server.get("/models").json["models"]] == ["9f86d0"]
    assert (call(server, "DELETE", "/models/9f86d0", remote).status, server.get("/ping").status) == (200, 200)
