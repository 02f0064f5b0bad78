"""Adapters that a running server fetches from S3 and from the Hub."""

import pytest

from tests.support.deploy import write
from tests.support.mocks import model_hub

BODY = {"inputs": "Hello", "parameters": {"max_new_tokens": 8, "ignore_eos": True, "details": True}}


def ids_with(server, adapter):
    reply = server.post("/invocations", BODY | {"adapters": adapter})
    assert reply.status == 200, reply.body
    return [token["id"] for token in reply.json["details"]["tokens"]]


@pytest.fixture
def hub(three, tmp_path, monkeypatch):
    """The variables that lead a server to a Hub whose org/tuned is the first adapter."""
    files = {path.name: path.read_bytes() for path in three[0].iterdir()}
    with model_hub("org/tuned", files, tmp_path / "hub", monkeypatch) as server:
        yield {"HF_ENDPOINT": server.url, "HF_HUB_CACHE": tmp_path / "hub", "HF_HUB_OFFLINE": 0}


def test_adapters_in_a_model_on_s3_and_registered_from_there(bucket, base, three, expected, start, tmp_path):
    for prefix, folder in {"llm": base, "llm/adapters/first": three[0], "second": three[1]}.items():
        for path in folder.iterdir():
            bucket.upload_file(path, f"{prefix}/{path.name}")
    settings = "option.model_id=s3://models/llm/\noption.enable_lora=true"
    env = {"SERVING_MODEL_URL_PATTERN": "s3://models/.*", "SERVING_DOWNLOAD_DIR": tmp_path / "cache"}
    server = start(write(tmp_path / "model", {"serving.properties": settings}), env=env)
    assert server.post("/adapters", {"name": "second", "src": "s3://models/second/"}).status == 200
    assert [ids_with(server, name) for name in ("first", "second")] == [expected(each) for each in three[:2]]


def test_an_adapter_on_the_hub_is_listed_or_registered(hub, base, three, expected, start):
    server = start(base, env=hub | {"LORA_ADAPTERS": "org/tuned", "SERVING_MODEL_URL_PATTERN": "org/.*"})
    assert server.post("/adapters", {"name": "again", "src": "org/tuned"}).status == 200
    assert [ids_with(server, name) for name in ("org/tuned", "again")] == [expected(three[0])] * 2


def test_an_adapter_on_the_hub_is_the_model(hub, three, expected, start):
    assert ids_with(start("org/tuned", env=hub), "") == expected(three[0])
