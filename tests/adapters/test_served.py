"""Adapters on a running server, with two workers."""

import os
import shutil
import signal
import tarfile
from urllib.parse import urlencode

import pytest
from transformers import AutoTokenizer

from tests.support.adapters import edit_config
from tests.support.clients import openai_client
from tests.support.deploy import write
from tests.support.server import Server, eventually

HEADER = "X-Amzn-SageMaker-Adapter-Identifier"
PARAMETERS = {"max_new_tokens": 8, "ignore_eos": True, "details": True}
PROXIED = {"X-Forwarded-For": "203.0.113.9"}


@pytest.fixture(scope="module")
def server(base, three, tmp_path_factory):
    settings = f"option.model_id={base}\noption.enable_lora=true\noption.max_cpu_loras=3\nminWorkers=2"
    folder = write(tmp_path_factory.mktemp("served") / "model", {"serving.properties": settings, "adapters/notes": ""})
    shutil.copytree(three[0], folder / "adapters" / "first")
    (folder.parent / "tmp").mkdir()
    env = {"LORA_ADAPTERS": f"org/second={three[1]}", "TMPDIR": folder.parent / "tmp", "OMP_NUM_THREADS": 1}
    with Server(folder.parent, folder, env=env) as server:
        server.copies = lambda: list((folder.parent / "tmp").glob("rollserve-adapter-*"))
        server.wait_until_ready()
        eventually(lambda: len(server.worker_pids) == 2)
        yield server


@pytest.fixture(autouse=True)
def only_those_of_start_up(server):
    yield
    for name in {each["name"] for each in server.get("/adapters").json["adapters"]} - {"first", "org/second"}:
        assert delete(server, f"/adapters/{name}").status == 200
    eventually(lambda: not server.copies())


def delete(server, path, body=None, headers=None):
    return server.send(path, body, headers, "DELETE").finish()


def register(server, prefix="/adapters", headers=None, **query):
    return server.post(f"{prefix}?{urlencode(query)}", None, headers)


def ids_of(reply):
    assert reply.status == 200, reply.body
    return [token["id"] for token in reply.json["details"]["tokens"]]


def invoke(server, path="/invocations", headers=None, **fields):
    return server.post(path, {"inputs": "Hello", "parameters": PARAMETERS} | fields, headers)


def streamed_ids(call):
    return [event["token"]["id"] for event in call.finish().events]


def begin_stream(server, adapter, length):
    body = {"inputs": "Hello", "parameters": PARAMETERS | {"max_new_tokens": length}, "stream": True}
    call = server.send("/invocations", body | {"adapters": adapter})
    call.first_line()
    return call


def test_every_way_of_choosing(server, three, expected):
    plain, first, second = (expected(each) for each in (None, *three[:2]))
    assert len({tuple(each) for each in (plain, first, second)}) == 3
    assert [ids_of(invoke(server, **fields)) for fields in ({}, {"adapters": ""})] == [plain, plain]
    assert ids_of(invoke(server, adapters="first")) == ids_of(invoke(server, adapters=["first"])) == first
    assert ids_of(invoke(server, "/predictions/model?adapter=org/second", adapters="first")) == second
    assert ids_of(invoke(server, "/invocations?adapter=org/second", {HEADER.lower(): "first"})) == first
    assert ids_of(invoke(server, "/generate", parameters=PARAMETERS | {"adapter_id": "org/second"})) == second
    entries = invoke(server, inputs=["Hello"] * 3, adapters=["org/second", "", "first"]).json
    assert [[token["id"] for token in entry["details"]["tokens"]] for entry in entries] == [second, plain, first]


def test_openais_client(server, base, three, expected):
    decode = AutoTokenizer.from_pretrained(base).decode
    with openai_client(server) as client:
        cards = {card.id: card for card in client.models.list()}
        assert list(cards) == ["model", "first", "org/second"]
        assert (cards["org/second"].parent, cards["org/second"].root) == ("model", str(three[1]))
        assert client.models.retrieve("first") == cards["first"]
        options = {"max_tokens": 8, "temperature": 0, "extra_body": {"ignore_eos": True, "skip_special_tokens": False}}
        for name, adapter in (("first", three[0]), ("model", None), ("tgi", None)):
            reply = client.completions.create(model=name, prompt="Hello", **options)
            assert (reply.model, reply.choices[0].text) == (name, decode(expected(adapter)))
        messages = [{"role": "user", "content": "Hi"}]
        chat = client.chat.completions.create(model="x", messages=messages, extra_headers={HEADER: "first"}, **options)
        assert chat.choices[0].message.content == decode(expected(three[0], "user: Hi\n"))


def test_an_unknown_adapter_is_never_the_base_model(server):
    replies = [
        (424, invoke(server, adapters="nope")),
        (424, invoke(server, headers={HEADER: "nope"})),
        (424, invoke(server, "/invocations?adapter=nope")),
        (422, invoke(server, "/generate", parameters={"adapter_id": "nope"})),
        (404, server.post("/v1/completions", {"model": "nope", "prompt": "a"})),
        (404, server.get("/v1/models/nope")),
    ]
    assert [reply.status for _, reply in replies] == [status for status, _ in replies]
    assert all(b"Adapter nope is not registered" in reply.body for _, reply in replies)
    assert b"2 names for 1 inputs" in invoke(server, adapters=["first", "first"]).body


@pytest.mark.parametrize("prefix", ["/adapters", "/models/model/adapters"])
def test_djls_routes(server, three, expected, prefix):
    src = f"file://{three[2]}"
    assert register(server, prefix, name="a1", src=src, preload="FALSE").json == {"status": "Adapter a1 registered"}
    assert server.get(f"{prefix}/a1").json == {"name": "a1", "src": src, "preload": False, "pin": False}
    assert [ids_of(invoke(server, adapters="a1")) for _ in range(3)] == [expected(three[2])] * 3
    page = server.get(f"{prefix}?limit=2").json
    assert ([each["name"] for each in page["adapters"]], page["nextPageToken"]) == (["a1", "first"], "2")
    assert server.get(f"{prefix}?next_page_token=2").json == {"adapters": [server.get(f"{prefix}/org/second").json]}

    assert register(server, prefix, name="a1", src=three[0]).status == 409
    assert server.post(f"{prefix}/a1/update?pin=true").status == 424
    assert server.post(f"{prefix}/a1/update?pin=true&preload=true").json == {"status": "Adapter a1 updated"}
    assert server.get(f"{prefix}/a1").json["pin"]
    assert [server.post(f"{prefix}/a1/update?{query}").status for query in ("pin=false", "src=/x")] == [424, 424]
    assert server.send(f"{prefix}/a1", method="PUT").finish().status == 405
    assert delete(server, f"{prefix}/a1").json == {"status": "Adapter a1 unregistered"}
    assert delete(server, f"{prefix}/a1").json["message"] == "The adapter a1 was not found."
    assert invoke(server, adapters="a1").status == 424


def test_sagemakers_inference_components(server, three, expected):
    alias = {"X-Amzn-SageMaker-Adapter-Alias": "my-component"}
    reply = server.post("/adapters", {"name": "ic-123", "src": str(three[2]), "preload": True, "pin": False}, alias)
    assert (reply.body, reply.headers.get_content_type()) == (b"Adapter my-component registered", "text/plain")
    assert ids_of(invoke(server, headers={HEADER: "ic-123"} | alias)) == expected(three[2])
    assert delete(server, "/adapters/ic-123", None, alias).json == {"status": "Adapter my-component unregistered"}


def test_vllms_routes(server, three, tmp_path):
    def load(name, path, **fields):
        return server.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(path), **fields})

    assert load("a1", three[2]).body == b"Success: LoRA adapter 'a1' added successfully."
    failures = [
        load("a1", three[2]),
        load("model", three[2]),
        load("", three[2]),
        load("b", "/no"),
        load("b", tmp_path),
    ]
    assert [reply.status for reply in failures] == [400, 400, 400, 404, 500]
    assert "There is no adapter_config.json" in failures[-1].json["error"]["message"]
    unloads = [server.post("/v1/unload_lora_adapter", {"lora_name": "a1"}) for _ in range(2)]
    assert (unloads[0].body, unloads[1].status) == (b"Success: LoRA adapter 'a1' removed successfully.", 404)


def test_a_bad_registration_fails_alone(server, three, expected, tmp_path):
    edit_config(broken := shutil.copytree(three[2], tmp_path / "broken"), use_qalora=True)
    cases = [
        (400, "parameter name is required", {"src": three[2]}),
        (400, "name may have", {"name": "../x", "src": three[2]}),
        (400, "expected true or false", {"name": "a", "src": three[2], "pin": "maybe"}),
        (403, "model_url_pattern", {"name": "a", "src": "s3://bucket/adapter"}),
        (403, "only from this machine", {"name": "a", "src": three[2], "headers": PROXIED}),
        (404, "There is no model 'other'", {"prefix": "/models/other/adapters"}),
        (424, "There is no folder or archive org/name", {"name": "a", "src": "org/name"}),
        (424, "use_qalora", {"name": "a", "src": broken}),
        (424, "use_qalora", {"name": "a", "src": broken, "preload": "false"}),
    ]
    for status, message, fields in cases:
        reply = register(server, **fields)
        assert (reply.status, reply.json["code"], message in reply.json["message"]) == (status, status, True), fields
    body = {"lora_name": "first", "lora_path": str(broken), "load_inplace": True}
    assert server.post("/v1/load_lora_adapter", body).status == 500
    assert ids_of(invoke(server, adapters="first")) == expected(three[0])


def test_more_adapters_than_slots(server, three, expected, tmp_path):
    with tarfile.open(archive := tmp_path / "adapter.tar.gz", "w:gz") as file:
        file.add(three[0], "inner")
    for index in range(9):
        assert register(server, name=f"n{index}", src=three[index % 3] if index else archive).status == 200
    body = {"inputs": "Hello", "parameters": PARAMETERS}
    calls = [server.send("/invocations", body | {"adapters": f"n{index % 9}"}) for index in range(27)]
    assert [ids_of(call.finish()) for call in calls] == [expected(each) for each in three] * 9

    assert [server.post(f"/adapters/n{index}/update?pin=true").status for index in range(4)] == [200, 200, 200, 507]
    assert register(server, name="more", src=three[0]).status == 507


def test_streams_keep_their_weights_through_a_replacement_and_a_crash(server, three, expected, tmp_path):
    folder = shutil.copytree(three[2], tmp_path / "adapter")
    assert register(server, name="live", src=folder).status == 200
    whole = streamed_ids(begin_stream(server, "live", 4000))
    assert whole[:8] == expected(three[2])

    streams = [begin_stream(server, "live", 4000) for _ in range(6)]
    shutil.copyfile(three[1] / "adapter_model.safetensors", folder / "adapter_model.safetensors")
    body = {"lora_name": "live", "lora_path": str(folder), "load_inplace": True}
    assert server.post("/v1/load_lora_adapter", body).status == 200
    shutil.rmtree(folder)
    for pid in server.worker_pids:
        os.kill(pid, signal.SIGKILL)
    assert [streamed_ids(call) == whole for call in streams] == [True] * 6
    assert server.metric("resumed_total") > 0
    eventually(lambda: len(server.worker_pids) == 4)
    assert [ids_of(invoke(server, adapters=name)) for name in ("live", "first")] == [
        expected(three[1]),
        expected(three[0]),
    ]


def test_a_cache_salt_keeps_prefixes_apart(server):
    def num_cached(salt):
        body = {"model": "first", "prompt": "A long prompt, " * 5, "max_tokens": 1, "cache_salt": salt}
        return server.post("/v1/completions", body).json["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [num_cached(salt) for salt in "abab"] == [0, 0, 64, 64]


def test_metrics(server, three):
    assert register(server, name="counted", src=three[2]).status == 200
    assert invoke(server, inputs=["Hello", "Hi"], adapters=["counted"]).status == 200
    assert invoke(server, adapters="nope").status == 424
    names = ("requests", "prompt_tokens", "generated_tokens")
    assert [server.metric(f"adapter_{name}_total", model="model", adapter="counted") for name in names] == [1, 7, 16]
    delete(server, "/adapters/counted")
    assert [name in server.get("/metrics").body for name in (b"nope", b"counted", b"first")] == [False, False, True]


def test_an_adapters_own_formatters(server, base, three, expected, tmp_path):
    source = """
        import wording
        from djl_python.input_parser import input_formatter
        from djl_python.output_formatter import output_formatter

        @input_formatter
        def read(body, tokenizer=None):
            assert tokenizer.eos_token
            return {"prompt": wording.PROMPT, "max_tokens": 8, "temperature": 0, "ignore_eos": True}

        @output_formatter
        def write(reply):
            return {"answer": reply.choices[0].text}
    """
    undecorated = "def output_fn(reply):\n    return {'count': reply.usage.completion_tokens}"
    for name, code in {"one": source, "two": source, "plain": undecorated, "broken": "import nothing_here"}.items():
        files = {"model.py": code, "wording.py": f"PROMPT = {name!r}"}
        reply = register(server, name=name, src=write(shutil.copytree(three[2], tmp_path / name), files))
        assert reply.status == (424 if name == "broken" else 200)
    assert "nothing_here" in reply.json["message"]

    decode = AutoTokenizer.from_pretrained(base).decode
    answers = [server.post("/invocations", {"adapters": "one"}), server.post("/invocations", {}, {HEADER: "two"})]
    texts = [decode(expected(three[2], name), skip_special_tokens=True) for name in ("one", "two")]
    assert [reply.json for reply in answers] == [{"answer": text} for text in texts]
    assert invoke(server, adapters="plain").json == {"count": 8}
    assert "choices" in server.post("/invocations", {"model": "one", "prompt": "a"}).json
    assert ids_of(invoke(server, adapters="first")) == expected(three[0])
