"""A model's own code, and its hooks for adapters."""

import os
import re
import shutil
import signal

import pytest

from rollserve.container import defaults
from tests.support.deploy import djl, write
from tests.support.server import eventually

LORA = "option.enable_lora=true"
HOOKS = """
known = {}

DEF register_adapter(inputs):
    name = inputs.get_property("name")
    if name == "raises":
        raise ValueError("no such weights")
    if name == "refused":
        return Output(code=422, message="Not today")
    if name == "once":
        os.mkdir("only one worker can do this")
    known[name] = [inputs.get_property("alias"), inputs.get_property("src"), inputs.get_as_string("pin")]
    known[name] += [inputs.get_as_string("colour")] if inputs.contains_key("colour") else []
    return Output(message=f"Welcome, {name}")

DEF update_adapter(inputs):
    known[inputs.get_property("name")][2] = inputs.get_as_string("pin")
    return Output()

DEF unregister_adapter(inputs):
    del known[inputs.get_property("name")]

DEF handle(inputs):
    if not inputs.is_empty():
        time.sleep(0.2)
        return Output().add_as_json(known)
"""


def change(model, path, method="POST", headers=None):
    return model.server.send(f"/models/{model.name}/adapters{path}", None, headers, method).finish()


def pids(model):
    return [int(pid) for pid in re.findall(r"\(pid (\d+)\)", model.log)]


@pytest.mark.parametrize("keyword", ["def", "async def"])
def test_a_handlers_hooks(deploy, tmp_path, keyword):
    model = deploy(djl(HOOKS.replace("DEF", keyword), LORA) | {"adapters/early/any file": ""})
    early = {"early": ["early", str(model.folder / "adapters/early"), "false"]}
    assert model.post(b"x").json == early
    reply = change(model, f"?name=a&src={tmp_path}&colour=red", headers={"X-Amzn-SageMaker-Adapter-Alias": "mine"})
    assert reply.json == {"status": "Welcome, a"}
    assert model.post(b"x").json == early | {"a": ["mine", str(tmp_path), "false", "red"]}
    assert change(model, "/a/update?pin=true").json == {"status": "Adapter a updated"}

    failures = [change(model, f"?name={name}&src={tmp_path}") for name in ("raises", "refused")]
    assert [reply.status for reply in failures] == [424, 422]
    assert ["no such weights" in failures[0].json["message"], failures[1].json["message"]] == [True, "Not today"]
    assert model.post(b"x", query="?adapter=refused").status == 424

    assert change(model, "/early", "DELETE").status == 200
    os.kill(pids(model)[0], signal.SIGKILL)
    eventually(lambda: len(pids(model)) == 2)
    assert model.post(b"x", query="?adapter=a").json == {"a": ["a", str(tmp_path), "true", "red"]}


def test_a_change_is_made_in_all_workers_or_in_none(deploy, tmp_path):
    model = deploy(djl(HOOKS.replace("DEF", "def"), LORA))
    assert change(model, f"?name=a&src={tmp_path}").status == 200
    model.server.send(f"/models/{model.name}?min_worker=2", method="PUT").finish()
    eventually(lambda: len(pids(model)) == 2)
    assert "FileExistsError" in change(model, f"?name=once&src={tmp_path}").json["message"]
    assert [list(reply.json) for reply in model.together([b"x"] * 4)] == [["a"]] * 4


def test_refusals(deploy):
    without_hook = djl("def handle(inputs):\n    return None", LORA) | {"adapters/a/file": ""}
    assert "has no function register_adapter" in deploy(without_hook, fails=True)
    reply = change(deploy(djl(HOOKS.replace("DEF", "def"))), "?name=a&src=/")
    assert (reply.status, reply.json["message"].startswith("LoRA is not enabled.")) == (400, True)


@pytest.mark.parametrize(
    "source",
    [
        """
        from djl_python import huggingface
        from djl_python.huggingface import handle

        def register_adapter(inputs):
            inputs.properties["src"] += "/inner"
            return huggingface.register_adapter(inputs)
        """,
        """
        from djl_python.lmi_vllm import vllm_async_service
        from djl_python.lmi_vllm.vllm_async_service import handle

        async def register_adapter(inputs):
            inputs.properties["src"] += "/inner"
            return await vllm_async_service.register_adapter(inputs)
        """,
    ],
    ids=["rolling", "async"],
)
def test_a_handler_that_wraps_the_built_in_one(deploy, base, three, expected, tmp_path, source):
    shutil.copytree(three[0], tmp_path / "inner")
    model = deploy(djl(source, LORA, f"option.model_id={base}"))
    assert [change(model, path).status for path in (f"?name=a&src={tmp_path}", "/a/update?pin=true")] == [200, 200]
    body = {"inputs": "Hello", "parameters": {"max_new_tokens": 8, "ignore_eos": True, "details": True}}
    replies = model.together([body | {"adapters": "a"}, body])
    assert [[each["id"] for each in reply.json["details"]["tokens"]] for reply in replies] == [
        expected(three[0]),
        expected(None),
    ]
    assert change(model, "/a", "DELETE").status == 200
    assert model.post(body | {"adapters": "a"}).status == 424


def test_sagemaker_may_register_without_a_key(start, tmp_path):
    def is_open(**environ):
        return {entry.key: entry.value for entry in defaults(environ)}["open_adapter_routes"]

    assert (is_open(), is_open(KUBERNETES_SERVICE_HOST="10.0.0.1")) == ("true", "false")
    folder = write(tmp_path / "model", djl(HOOKS.replace("DEF", "def"), LORA))
    server, remote = start(folder, env={"SERVING_OPEN_ADAPTER_ROUTES": "true"}), {"X-Forwarded-For": "203.0.113.9"}
    body = {"name": "a", "src": str(tmp_path)}
    assert server.post("/adapters", body, remote | {"Origin": "https://example.com"}).status == 403
    assert server.post("/adapters", body | {"src": "s3://bucket/a"}, remote).status == 403
    assert server.post("/models", {"url": str(folder)}, remote).status == 403
    assert server.post("/adapters", body, remote).body == b"Welcome, a"
