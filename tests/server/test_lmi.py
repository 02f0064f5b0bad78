"""The LMI routes' shapes and refusals, on an engine that says the prompt back."""

import gzip
import json
import random
import subprocess
import sys

import pytest

from examples import stream_client
from tests.support.server import scripted_model

ONE = {"id": 537, "text": "one", "log_prob": -0.5}
TWO = {"id": 827, "text": " two", "log_prob": -0.5}
END = {"id": 2, "text": "", "log_prob": -0.5, "special_token": True}
SUMMARY = {"finish_reason": "eos_token", "generated_tokens": 3, "inputs": "one two"}
BODY = json.dumps({"inputs": "é"}, ensure_ascii=False)


def test_json(echo):
    reply = echo.post("/invocations", {"inputs": "one two"})
    assert (reply.headers["Content-Type"], reply.json) == ("application/json", {"generated_text": "one two"})
    details = echo.invoke("one two", details=True, return_full_text=True).json
    assert details == {"generated_text": "one twoone two", "details": SUMMARY | {"tokens": [ONE, TWO, END]}}


def test_the_default_length_is_30(echo):
    details = echo.invoke(" a" * 50, details=True).json["details"]
    assert (details["finish_reason"], details["generated_tokens"]) == ("length", 30)


@pytest.mark.parametrize(
    ("options", "content_type", "template"),
    [
        ({"stream": True}, "application/jsonlines", "{}\n"),
        ({"output_formatter": "jsonlines"}, "application/jsonlines", "{}\n"),
        ({"output_formatter": "sse"}, "text/event-stream", "data: {}\n\n"),
    ],
)
def test_streams(echo, options, content_type, template):
    reply = echo.invoke("one two", details=True, **options)
    events = [{"token": ONE}, {"token": TWO}, {"token": END, "generated_text": "one two", "details": SUMMARY}]
    assert reply.headers["Content-Type"] == content_type
    assert reply.body.decode() == "".join(template.format(json.dumps(e, separators=(",", ":"))) for e in events)


def test_configured_formats(start, tmp_path):
    scripted_model(tmp_path / "tgi", "option.tgi_compat=true", chats=True)
    scripted_model(tmp_path / "lines", "option.output_formatter=jsonlines", chats=True)
    server = start("-s", tmp_path)
    (reply,) = server.invoke("one", path="/predictions/tgi").json
    assert reply["details"]["tokens"][0] == {"id": 537, "text": "one", "logprob": -0.5, "special": False}
    assert server.invoke("one", path="/predictions/tgi", stream=True).body.startswith(b"data: {")
    assert server.invoke("one", path="/predictions/lines").events[0] == {"token": ONE}


@pytest.mark.parametrize("shape", ["SCALAR", "NESTED", "BEAMS", "BURST", "BURST NESTED"])
def test_token_ids_of_any_shape_give_the_same_text(echo, shape):
    prompt = f"hey 😀 {shape}"
    assert echo.post("/invocations", {"inputs": prompt, "parameters": {}}).json == {"generated_text": prompt}
    assert "".join(event["token"]["text"] for event in echo.invoke(prompt, stream=True).events) == prompt


@pytest.mark.parametrize(("word", "message"), [("UNDECODABLE", "Decoding the output failed"), ("ERROR", "gave up")])
def test_a_failure_ends_only_its_own_request(echo, word, message):
    neighbour = echo.begin("FOREVER", stream=True, max_new_tokens=150)
    neighbour.first_line()
    whole, stream = echo.invoke(f"one two {word}"), echo.invoke(f"one two {word}", stream=True)
    assert (whole.status, whole.json["code"], stream.status) == (424, 424, 200)
    assert message in whole.json["error"]
    assert stream.events == [{"token": ONE}, {"token": TWO}, whole.json]
    assert len(neighbour.finish().events) == 150
    assert len(echo.worker_pids) == 1


@pytest.mark.parametrize("stop", [{"stop_sequences": [" b c d"]}, {"stop": " b c d"}])
@pytest.mark.parametrize(("prompt", "expected"), [("a b c d e", "a"), ("a b c x", "a b c x"), ("a b c", "a b c")])
def test_the_joined_stream_equals_the_unstreamed_reply(echo, stop, prompt, expected):
    events = echo.invoke(prompt, stream=True, details=True, **stop).events
    assert "".join(event["token"]["text"] for event in events) == echo.text(prompt, **stop) == expected
    assert events[-1]["details"]["finish_reason"] == ("eos_token" if prompt == expected else "stop_sequence")


@pytest.mark.parametrize("formatter", ["jsonlines", "sse"])
def test_a_stream_cut_at_random_rebuilds_the_same_text(echo, formatter):
    prompt, rng = '안녕 😀\n\ndata: "x"\u2028\r', random.Random(0)

    def recut(body):
        cuts = sorted(rng.sample(range(len(body)), len(body) // 3))
        return [body[start:end] for start, end in zip([0, *cuts], [*cuts, len(body)], strict=True)]

    body = echo.invoke(prompt, output_formatter=formatter).body
    assert {"".join(stream_client.texts(recut(body))) for _ in range(20)} == {prompt}
    with pytest.raises(RuntimeError, match="gave up"):
        list(stream_client.texts(recut(echo.invoke("one two ERROR", output_formatter=formatter).body)))


def test_the_example_client_runs(echo):
    command = [sys.executable, stream_client.__file__, "one 😀", f"{echo.url}/invocations"]
    assert subprocess.check_output(command, encoding="utf-8") == "one 😀\n"


@pytest.mark.parametrize(
    ("headers", "body"),
    [
        ({}, BODY.encode()),
        ({"Content-Type": "application/json;charset=utf-8", "Accept": "text/html, */*"}, BODY.encode()),
        ({"Content-Type": "Application/JSON; Charset=UTF-8"}, BODY.encode("utf-8-sig")),
        ({"Content-Type": "application/json; charset=iso-8859-1"}, BODY.encode("latin-1")),
        ({"Content-Type": "application/json"}, BODY.encode("utf-16")),
        ({"Content-Type": "application/x-www-form-urlencoded"}, BODY.encode()),
        ({"Content-Type": "text/plain"}, "é".encode()),
        ({"Content-Encoding": "gzip"}, gzip.compress(BODY.encode())),
    ],
)
def test_content_types(echo, headers, body):
    reply = echo.post("/invocations", body, headers)
    assert (reply.headers["Content-Type"], reply.json) == ("application/json", {"generated_text": "é"})


def test_an_unsupported_type_lists_the_supported_ones(echo):
    reply = echo.post("/invocations", b"<a/>", {"Content-Type": "application/xml"})
    assert reply.status == 415
    assert "application/json, text/plain" in reply.json["message"]


def with_parameters(**parameters):
    return {"inputs": "a", "parameters": parameters}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "not valid JSON"),
        (b'{"inputs": "a",}', "not valid JSON"),
        (b'{"inputs": "\\ud800"}', "not valid JSON"),
        (b'{"inputs": "\xff"}', "not valid utf-8"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
        (b"[]", "must be a JSON object"),
        ({}, "inputs must be a non-empty string"),
        ({"inputs": ""}, "inputs must be a non-empty string"),
        ({"inputs": ["a", "b"]}, "inputs must be a non-empty string"),
        ({"inputs": 5}, "inputs: expected str | array, got int"),
        ({"inputs": [[{"content": "a"}]]}, "inputs[0][0]: object missing required field role"),
        ({"inputs": "a", "parameters": "x"}, "parameters: expected object"),
        ({"inputs": "a", "adapters": "mine"}, "LoRA is not enabled. Set option.enable_lora=true"),
        ({"inputs": "a", "max_new_tokens": 5}, "max_new_tokens belongs inside `parameters`"),
        (with_parameters(top_k=0.01), "parameters.top_k: expected int, got float"),
        (with_parameters(temperature=-1), "parameters.temperature: expected float >= 0"),
        (with_parameters(temperature="nan"), "parameters.temperature"),
        (with_parameters(max_new_tokens=0), "parameters.max_new_tokens: expected int >= 1"),
        (with_parameters(max_new_tokens=10**30), "parameters.max_new_tokens"),
        (with_parameters(max_new_tokens=2, max_tokens=3), "mean the same"),
        (with_parameters(stop_sequences=[1]), "parameters.stop_sequences[0]: expected str"),
        (with_parameters(logit_bias={"999999": 1}), "logit_bias has token id 999999"),
        (with_parameters(num_beams=4), "parameters.num_beams is not supported"),
        (with_parameters(epsilon_cutoff=0.1), "parameters.epsilon_cutoff is not supported"),
        (with_parameters(watermark=True), "parameters.watermark is not supported"),
        (with_parameters(best_of=2), "need sampling"),
        (with_parameters(best_of=2, do_sample=True, stream=True), "Only one sequence can be streamed"),
    ],
)
def test_a_bad_payload_is_a_424_that_names_the_cause(echo, body, message):
    reply = echo.post("/invocations", body)
    assert (reply.status, reply.json["code"]) == (424, 424)
    assert message in reply.json["error"]


def test_what_clients_really_send_is_accepted(echo):
    nulls = dict.fromkeys(["seed", "top_k", "typical_p", "stop", "truncate", "best_of", "grammar"])
    assert echo.text("one two", **nulls, watermark=False, num_beams=1, bad_sequences=[], use_cache=True) == "one two"
    assert echo.text("one two", max_new_tokens="1", do_sample="false", top_k=50.0, seed=-(10**30)) == "one"
    assert echo.text("one two three", truncate=2) == " two three"


def test_an_unknown_parameter_is_logged_once_as_text(start, tmp_path):
    """It needs a new server, since one logs only the first 100 unknown names."""
    echo = start(scripted_model(tmp_path / "model"))
    for _ in range(2):
        assert echo.text("a", **{"temprature\nERROR": 1}) == "a"
    assert (
        echo.log.count(r"'parameters.temprature\nERROR', which is ignored; did the client mean parameters.temperature")
        == 1
    )


def test_a_huge_prompt_is_refused_without_being_tokenized(echo):
    assert "The prompt has at least" in echo.invoke("word " * 1_500_000).json["error"]
    assert "limit of 8388608 bytes" in echo.invoke("word " * 4_000_000).json["error"]


def test_front_end_errors(echo):
    replies = [echo.get("/nope"), echo.send("/ping", method="PUT").finish(), echo.invoke("a", path="/predictions/nope")]
    assert [(reply.status, reply.json["code"], reply.json["type"]) for reply in replies] == [
        (404, 404, "ResourceNotFoundException"),
        (405, 405, "MethodNotAllowedException"),
        (404, 404, "ModelNotFoundException"),
    ]
    assert "The loaded models are: model" in replies[2].json["message"]


def test_an_adapter_is_refused_and_not_left_out(echo):
    reply = echo.post("/invocations", {"inputs": "a"}, {"X-Amzn-SageMaker-Adapter-Identifier": "mine"})
    assert (reply.status, "Set option.enable_lora=true" in reply.json["error"]) == (424, True)
    assert echo.post("/invocations?adapter=mine", {"inputs": "a"}).json == reply.json


def test_request_ids(echo):
    assert echo.get("/ping", {"x-request-id": "mine-1"}).headers["x-request-id"] == "mine-1"
    ids = {
        reply.headers["x-request-id"] for reply in (echo.invoke("a", stream=True), echo.invoke(""), echo.get("/nope"))
    }
    assert [len(value) for value in ids] == [36] * 3


def test_batch_transform(echo):
    prompts = ["one two three four", "five", "six seven"]
    lines = "".join(json.dumps({"inputs": prompt}) + "\n" for prompt in prompts)
    reply = echo.post("/invocations", lines, {"Content-Type": "application/jsonlines"})
    assert (reply.headers["Content-Type"], reply.events) == (
        "application/jsonlines",
        [{"generated_text": p} for p in prompts],
    )
    table = echo.post(
        "/invocations", "\r\n".join(["inputs", *prompts]), {"Content-Type": "text/csv", "Accept": "text/csv"}
    )
    assert table.body.decode().splitlines() == ["generated_text", *prompts]
    assert (
        echo.post("/invocations", lines + "{}", {"Content-Type": "application/jsonlines"})
        .json["error"]
        .startswith("Line 4: ")
    )
