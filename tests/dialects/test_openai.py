"""The OpenAI routes, through the openai package with its validation on. More is in server/test_real_model.py."""

import math

import openai
import pytest

from tests.support import models
from tests.support.clients import openai_client

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def test_models(client):
    (card,) = client.models.list().data
    assert card.id == "HuggingFaceTB_SmolLM2_135M_Instruct"
    assert client.models.retrieve(models.SMOLLM) == card


def test_chat_with_n_seeds_parts_and_usage(client):
    options = {"model": "any", "max_completion_tokens": 6, "seed": 3, "n": 2, "temperature": 1.5}
    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    whole = client.chat.completions.create(messages=QUESTION, logprobs=True, **options)
    *chunks, last = client.chat.completions.create(
        messages=parts, stream=True, stream_options={"include_usage": True}, **options
    )
    streamed = ["".join(c.choices[0].delta.content for c in chunks if c.choices[0].index == index) for index in (0, 1)]
    assert [choice.message.content for choice in whole.choices] == streamed
    assert streamed[0] != streamed[1]
    assert "".join(entry.token for entry in whole.choices[0].logprobs.content) == streamed[0]
    assert (last.usage.total_tokens, last.usage.prompt_tokens_details.cached_tokens) == (whole.usage.total_tokens, 32)


def test_stop(client):
    (choice,) = client.chat.completions.create(model="any", messages=QUESTION, temperature=0, stop=" is Par").choices
    assert (choice.message.content, choice.finish_reason) == ("The capital of France", "stop")


def test_scoring_a_prompt_without_generating(smollm):
    body = {"prompt": ["One two three"], "max_tokens": 0, "echo": True, "logprobs": 1}
    reply = smollm.post("/v1/completions", body).json
    assert (reply["choices"][0]["text"], reply["usage"]["completion_tokens"]) == ("One two three", 0)
    assert [value is None for value in reply["choices"][0]["logprobs"]["token_logprobs"]] == [True, False, False]


def test_what_the_model_cannot_do(client):
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/a.png"}}]}]
    with pytest.raises(openai.BadRequestError, match=r"not served for images\. Send only text"):
        client.chat.completions.create(model="any", messages=image)
    with pytest.raises(openai.BadRequestError, match="not served for embeddings"):
        client.embeddings.create(model="any", input="a")


def test_a_failure_in_mid_stream_is_raised(echo):
    with openai_client(echo, strict=False) as client, pytest.raises(openai.APIError, match="gave up"):
        list(client.completions.create(model="any", prompt="one two ERROR", stream=True))


def test_embeddings(deploy):
    model = deploy({"serving.properties": f"option.model_id={models.MINILM}"})
    texts = ["hello world", "a longer text, of several words"]
    expected = model.post({"inputs": texts}).json
    with openai_client(model.server) as strict, openai_client(model.server, strict=False) as usual:
        floats = strict.embeddings.create(model=model.name, input=texts, encoding_format="float")
        assert ([item.embedding for item in floats.data], floats.usage.prompt_tokens) == (expected, 4 + 9)
        # By default the client asks for base64, which its own type forbids until it has been decoded.
        assert [item.embedding for item in usual.embeddings.create(model=model.name, input=texts).data] == expected
        (from_ids,) = usual.embeddings.create(model=model.name, input=[7592, 2088], dimensions=8).data
        assert from_ids.embedding == pytest.approx(
            [x / math.hypot(*expected[0][:8]) for x in expected[0][:8]], abs=1e-5
        )
        for bad in ({"input": ""}, {"input": [10**6]}, {"input": "a", "dimensions": 999}):
            with pytest.raises(openai.BadRequestError):
                strict.embeddings.create(model=model.name, **bad)
        with pytest.raises(openai.BadRequestError, match="does not generate text"):
            strict.chat.completions.create(model=model.name, messages=QUESTION)
