"""The defaults and replies of recent DJL and of the toolkit, and what generation_config.json changes under each."""

import json
import shutil

import pytest
import transformers

from rollserve.errors import InvalidRequestError, StartupError
from tests.backends.tiny import save_tiny_checkpoint
from tests.support.clients import openai_client
from tests.support.generating import Generating
from tests.support.loading import context_for
from tests.support.server import Server, scripted_model

RECENT, TOOLKIT = {"SERVING_COMPAT": "djl-0.36"}, {"SERVING_COMPAT": "hf-toolkit"}
LONG = " ".join(["word"] * 40)
CHAT = {"messages": [{"role": "user", "content": f"SAY:{LONG}:END"}]}
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    store = tmp_path_factory.mktemp("compat")
    scripted_model(store / "async", "option.enable_streaming=true", chats=True)
    scripted_model(store / "rolling", "option.rolling_batch=lmi-dist", chats=True)
    scripted_model(store / "toolkit", "compat=hf-toolkit")
    with Server(store, "-s", store, env=RECENT) as server:
        yield server.wait_until_ready()


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny_checkpoint(tmp_path_factory.mktemp("tiny"))


def with_config(tiny, folder, **settings):
    shutil.copytree(tiny, folder, dirs_exist_ok=True)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 2, "pad_token_id": 0} | settings))
    return folder


def test_an_async_chat_runs_to_its_end(server):
    reply = server.post("/predictions/async", CHAT).json
    (choice,) = reply["choices"]
    assert (choice["message"]["content"], choice["finish_reason"], reply["model"]) == (LONG, "stop", "lmi")


@pytest.mark.parametrize("body", [CHAT, {"prompt": "one two"}], ids=["chat", "completion"])
def test_async_streams_are_json_lines(server, body):
    reply = server.post("/predictions/async", body | {"stream": True})
    assert reply.headers["Content-Type"] == "application/jsonlines"
    assert json.loads(reply.body.splitlines()[-1])["choices"][0]["finish_reason"] == "stop"


def test_async_details(server):
    reply = server.invoke("one", path="/predictions/async", details=True, seed=7, max_new_tokens=1).json
    tokens = [{"id": 537, "text": "one", "logprob": -0.5}]
    details = {"finish_reason": "length", "generated_tokens": 1, "seed": 7, "prefill": [], "tokens": tokens}
    assert reply == {"generated_text": "one", "details": details}


def test_async_mode_takes_a_parameter_beside_inputs(server):
    assert server.post("/predictions/async", {"inputs": "one two", "max_new_tokens": 1}).json["generated_text"] == "one"


def test_an_async_stream_has_every_key_in_every_line(server):
    first, last = server.invoke("one", path="/predictions/async", details=True, stream=True).events
    token = {"id": 537, "text": "one", "logprob": -0.5}
    assert first == {"index": 0, "token": token, "generated_text": None, "details": None}
    details = {"finish_reason": "stop", "generated_tokens": 2, "seed": None, "input_length": 1}
    assert (last["generated_text"], last["details"]) == ("one", details)


def test_a_named_rolling_batch_keeps_its_shapes_and_has_the_recent_chat(server):
    assert "log_prob" in server.invoke("one", path="/predictions/rolling", stream=True).events[0]["token"]
    (choice,) = server.post("/predictions/rolling", CHAT).json["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (LONG, "eos_token")
    assert server.post("/predictions/rolling", CHAT | {"stream": True}).body.endswith(b"\n\ndata: [DONE]\n\n")


def test_openais_routes_stay_openais(server):
    with openai_client(server) as client:
        chunks = client.chat.completions.create(model="async", stream=True, **CHAT)
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == LONG
        assert client.completions.create(model="toolkit", prompt="one").choices[0].text == "one"


@pytest.mark.parametrize("compat", ["djl-0.29", "djl-0.36", "hf-toolkit"])
def test_async_mode_does_not_read_enable_streaming(compat):
    environ = {"SERVING_COMPAT": compat, "OPTION_ENABLE_STREAMING": "true", "OPTION_ROLLING_BATCH": "disable"}
    assert not context_for("org/name", **environ).model.settings.allows_rolling_batch
    assert context_for("org/name", **environ, OPTION_ASYNC_MODE="true").model.settings.allows_rolling_batch


def test_the_toolkits_reply_and_its_one_status(server):
    assert server.post("/predictions/toolkit", {"inputs": "one"}).json == [{"generated_text": "oneone"}]
    for body, headers, message in [
        ({"inputs": "one", "parameters": {"num_beams": 4}}, {}, "option.rolling_batch=disable"),
        ({"inputs": 7}, {}, "inputs must be a text"),
        ({"inputs": "one two ERROR"}, {}, "gave up"),
        ("<a/>", {"Content-Type": "application/xml"}, "is not supported"),
    ]:
        reply = server.post("/predictions/toolkit", body, headers)
        assert (reply.status, reply.json["code"], reply.json["type"]) == (400, 400, "InternalServerException")
        assert message in reply.json["message"]


@pytest.mark.parametrize(
    ("config", "inputs", "parameters"),
    [
        ({}, "Hello", {"max_new_tokens": 8}),
        ({}, "Hello", {"max_length": 12, "return_full_text": False}),
        ({}, "Hello", {"max_length": 12, "max_new_tokens": 3, "truncation": True}),
        ({}, "Hello, world", {"max_length": 5, "max_new_tokens": 3, "truncation": True}),
        ({}, ["Hello", "Bye"], {"max_new_tokens": 8, "repetition_penalty": 1.5}),
        ({}, "Hello", {"max_new_tokens": 60, "no_repeat_ngram_size": 1}),
        ({}, "Hello", {"max_new_tokens": 8, "prefix": "Say: "}),
        ({}, "Hello", {"max_new_tokens": 20, "eos_token_id": list(range(3, 200))}),
        ({}, "Hello", {"max_new_tokens": 20, "eos_token_id": list(range(3, 200)), "min_length": 11}),
        ({}, HELLO, {"max_new_tokens": 8}),
        ({}, [HELLO, [*HELLO, {"role": "assistant", "content": "Well"}]], {"max_new_tokens": 8}),
        ({"max_new_tokens": 5, "repetition_penalty": 2.0}, "Hello", {}),
        ({"max_length": 9, "no_repeat_ngram_size": 2}, "Hello", {}),
        ({"max_length": 9}, "Hello", {"max_new_tokens": 7}),
    ],
)
def test_the_toolkits_text_is_the_pipelines(tiny, tmp_path, config, inputs, parameters):
    folder = with_config(tiny, tmp_path, do_sample=False, **config)
    expected = transformers.pipeline("text-generation", str(folder))(inputs, **parameters)
    assert Generating(folder, **TOOLKIT)({"inputs": inputs, "parameters": parameters}) == expected


def test_the_toolkits_defaults_are_the_pipelines(tiny):
    own = transformers.TextGenerationPipeline._default_generation_config
    model = Generating(tiny, **TOOLKIT)
    first, second = model.parse({"inputs": "Hi", "parameters": {"num_return_sequences": 2}}).generations
    assert (first.sampling.max_new_tokens, first.sampling.temperature) == (own.max_new_tokens, own.temperature)
    assert (first.sampling.top_k, first.sampling.seed != second.sampling.seed) == (50, True)
    with pytest.raises(InvalidRequestError, match="has 5 tokens, and max_length, which counts them, is 5"):
        model({"inputs": "Hello", "parameters": {"max_length": 5}})


@pytest.mark.parametrize(
    ("environ", "lmi", "chat"),
    [
        ({}, (0, 0, 30), (1, 0, 30)),
        (RECENT, (0.5, 7, 30), (0.5, 7, 9)),
        (RECENT | {"OPTION_ROLLING_BATCH": "lmi-dist"}, (0, 0, 30), (0.5, 7, 9)),
        (RECENT | {"OPTION_GENERATION_CONFIG": "vllm"}, (1, 0, 30), (1, 0, 2**31 - 1)),
        (RECENT | {"OPTION_OVERRIDE_GENERATION_CONFIG": '{"top_k": 3}'}, (0.5, 3, 30), (0.5, 3, 9)),
        (TOOLKIT, (0.5, 7, 9), (1, 0, 30)),
    ],
)
def test_generation_config_applies_where_the_old_container_applied_it(tiny, tmp_path, environ, lmi, chat):
    def chosen(body):
        sampling = model.parse(body).generations[0].sampling
        return sampling.temperature, sampling.top_k, sampling.max_new_tokens

    folder = with_config(tiny, tmp_path, do_sample=True, temperature=0.5, top_k=7, max_new_tokens=9)
    model = Generating(folder, **environ)
    assert (chosen({"inputs": "Hi"}), chosen({"messages": HELLO})) == (lmi, chat)
    assert chosen({"inputs": "Hi", "parameters": {"do_sample": False, "top_k": 2, "max_new_tokens": 4}}) == (0, 2, 4)
    assert chosen({"messages": HELLO, "temperature": 2, "top_k": 2, "max_tokens": 4}) == (2, 2, 4)


def test_a_bad_default_stops_start_up_only_where_it_would_apply(tiny, tmp_path):
    folder = with_config(tiny, tmp_path, do_sample=True, top_p=7)
    assert Generating(folder).ready.generation_defaults == {}
    with pytest.raises(StartupError, match=r"generation_config.json has a bad value.*top_p"):
        Generating(folder, **RECENT)


@pytest.mark.parametrize(
    ("environ", "suggested"),
    [
        ({"OPTION_ASYNC_MODE": "true"}, "djl-0.36"),
        ({"OPTION_ENTRYPOINT": "djl_python.lmi_vllm.vllm_async_service"}, "djl-0.36"),
        ({"HF_TASK": "fill-mask", "HF_TRUST_REMOTE_CODE": "true"}, "hf-toolkit"),
        ({"HF_TASK": "fill-mask", "OPTION_DTYPE": "fp16"}, None),
        ({"OPTION_ASYNC_MODE": "false"}, None),
        ({"OPTION_ASYNC_MODE": "true", "SERVING_COMPAT": "djl-0.29"}, None),
    ],
)
def test_compat_is_suggested(environ, suggested):
    notes = context_for("org/name", **environ).model.settings.notes
    assert [note.rpartition("SERVING_COMPAT=")[2] for note in notes] == ([suggested] if suggested else [])
