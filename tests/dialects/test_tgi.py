"""TGI's routes, through huggingface_hub's InferenceClient."""

import json

import pytest
from huggingface_hub import InferenceClient, errors

from tests.support import models
from tests.support.server import scripted_model

PROMPT, TEXT = "The capital of France is", " Paris. Paris"


@pytest.fixture
def tgi(smollm):
    return InferenceClient(smollm.url, token="none")


def test_generation(tgi):
    assert tgi.text_generation(PROMPT, max_new_tokens=3) == TEXT
    assert tgi.text_generation(PROMPT, stop=["."], return_full_text=True) == f"{PROMPT} Paris."
    details = tgi.text_generation(
        PROMPT, max_new_tokens=3, details=True, decoder_input_details=True, top_n_tokens=2
    ).details
    assert (details.finish_reason, details.generated_tokens, details.seed, len(details.prefill)) == (
        "length",
        3,
        None,
        5,
    )
    assert [token.text for token in details.tokens] == [top[0]["text"] for top in details.top_tokens]


def test_streaming(tgi):
    assert "".join(tgi.text_generation(PROMPT, max_new_tokens=3, stream=True)) == TEXT
    events = list(tgi.text_generation(PROMPT, max_new_tokens=3, stream=True, details=True))
    assert [(event.index, event.generated_text) for event in events] == [(1, None), (2, None), (3, TEXT)]
    assert (events[-1].details.input_length, events[0].details, events[0].token.special) == (5, None, False)


def test_a_sampling_parameter_implies_sampling_and_the_seed_is_reported(tgi):
    options = {"max_new_tokens": 8, "details": True, "do_sample": False, "temperature": 1.5, "typical_p": 0.95}
    best = tgi.text_generation(PROMPT, best_of=2, **options)
    assert len(best.details.best_of_sequences) == 1
    assert tgi.text_generation(PROMPT, seed=best.details.seed, **options).generated_text == best.generated_text


def test_grammar_and_chat(tgi):
    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    assert set(json.loads(tgi.text_generation(PROMPT, grammar={"type": "json", "value": schema}))) == {"ok"}
    assert tgi.text_generation(PROMPT, grammar={"type": "regex", "value": " (Rome|Paris)"}) == " Paris"
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    assert "Paris" in tgi.chat_completion(messages, max_tokens=8, temperature=0).choices[0].message.content


def test_errors(tgi, echo):
    with pytest.raises(errors.ValidationError, match="9000 tokens"):
        tgi.text_generation(" the" * 9000)
    for stream in (False, True):
        with pytest.raises(errors.GenerationError, match="gave up"):
            list(InferenceClient(echo.url, token="none").text_generation("one two ERROR", stream=stream))
    assert echo.post("/generate", {"inputs": ""}).status == 422


def test_the_routes_that_the_client_does_not_choose(smollm):
    body = {"inputs": PROMPT, "parameters": {"max_new_tokens": 3}}
    assert smollm.post("/generate", body).json == {"generated_text": TEXT}
    assert smollm.post("/generate_stream", body).events[-1]["generated_text"] == TEXT
    tokens = smollm.post("/tokenize", {"inputs": "one two"}).json
    assert tokens == [
        {"id": 537, "text": "one", "start": 0, "stop": 3},
        {"id": 827, "text": " two", "start": 3, "stop": 7},
    ]
    tgi = InferenceClient(smollm.url, provider="hf-inference", token="none")  # these two calls insist on a provider
    info = tgi.get_endpoint_info()
    assert (info["model_id"], info["max_total_tokens"], info["model_sha"]) == (
        models.SMOLLM,
        8192,
        models.download(models.SMOLLM).name,
    )
    assert tgi.health_check()


def test_tgi_compat_on_invocations(start, tmp_path):
    server = start(scripted_model(tmp_path, "option.tgi_compat=true", chats=True))
    client = InferenceClient(f"{server.url}/invocations", token="none")
    assert client.text_generation("one two") == "".join(client.text_generation("one two", stream=True)) == "one two"
    assert client.text_generation("one two", details=True).details.tokens[-1].special
