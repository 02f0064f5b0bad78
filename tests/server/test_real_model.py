"""SmolLM2 over HTTP, as `make serve` runs it, against transformers."""

import functools
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from transformers import AutoTokenizer

from tests.support import models
from tests.support.clients import openai_client

PROMPT = "The three longest rivers in Europe are"
DIALOG = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "What is the capital of France?"}]


class Reference:
    def __init__(self, model_id):
        self.tokenizer = AutoTokenizer.from_pretrained(models.download(model_id))
        self._model = models.reference_model(models.download(model_id))
        self.text = functools.cache(self._text)

    def _text(self, prompt, count=12):
        ids = models.greedy(self._model, self.tokenizer.encode(prompt), count)
        end = ids.index(self.tokenizer.eos_token_id) if self.tokenizer.eos_token_id in ids else count
        return self.tokenizer.decode(ids[:end], skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def answer(self, dialog):
        return self.text(self.tokenizer.apply_chat_template(dialog, add_generation_prompt=True, tokenize=False))


@pytest.fixture(scope="module")
def reference():
    return Reference(models.SMOLLM)


def test_the_log_says_what_serves(smollm):
    assert "native runner (bfloat16 weights" in smollm.log
    assert "loading layer 1 of 30" in smollm.log
    assert "WARNING" not in smollm.log


def test_sixteen_clients_stream_at_once(smollm, reference):
    prompts = [f"{PROMPT}{' not' * (i % 4)}" for i in range(16)]
    calls = [smollm.begin(prompt, stream=True, max_new_tokens=2000, ignore_eos=True) for prompt in prompts]
    for call in calls:  # none can have finished, so all sixteen are in the batch
        assert b'"token"' in call.first_line()
    for call in calls:
        call.hang_up()
    with ThreadPoolExecutor(16) as clients:
        replies = list(clients.map(lambda prompt: smollm.invoke(prompt, stream=True, max_new_tokens=12), prompts))
    assert ["".join(event["token"]["text"] for event in r.events) for r in replies] == list(
        map(reference.text, prompts)
    )


def test_a_jumpstart_dialog_needs_no_model_name(smollm, reference):
    dialogs = [DIALOG, DIALOG[1:]]
    headers = {"X-Amzn-SageMaker-Custom-Attributes": "accept_eula=true"}
    reply = smollm.post("/invocations", {"inputs": dialogs, "parameters": {"max_new_tokens": 12}}, headers)
    assert reply.json == [{"generation": {"role": "assistant", "content": reference.answer(d)}} for d in dialogs]
    assert "Paris" in reply.json[0]["generation"]["content"]


def test_temperature_zero_is_greedy_on_every_route(smollm, client, reference):
    for extra in ({}, {"do_sample": True}, {"top_p": 1.0}):
        assert smollm.text(PROMPT, max_new_tokens=12, temperature=0, **extra) == reference.text(PROMPT)
    options = {"model": "any", "max_tokens": 12, "temperature": 0, "top_p": 1.0}
    assert client.completions.create(prompt=PROMPT, **options).choices[0].text == reference.text(PROMPT)
    assert client.chat.completions.create(messages=DIALOG, **options).choices[0].message.content == reference.answer(
        DIALOG
    )
    assert smollm.post("/invocations", {"prompt": PROMPT, **options}).json["choices"][0]["text"] == reference.text(
        PROMPT
    )
    chat = smollm.post("/invocations", {"messages": DIALOG, **options}).json
    assert chat["choices"][0]["message"]["content"] == reference.answer(DIALOG)


def test_a_seed_gives_the_same_text_alone_and_in_company(smollm):
    options = {"max_new_tokens": 24, "temperature": 1.2, "top_p": 0.95, "details": True, "ignore_eos_token": True}
    alone = [smollm.invoke(PROMPT, seed=42, **options).json for _ in range(2)]
    unseeded = [smollm.begin(PROMPT, **options) for _ in range(3)]
    assert alone[0] == alone[1] == smollm.invoke(PROMPT, seed=42, **options).json
    assert len({call.finish().json["generated_text"] for call in unseeded}) == 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_beyond_the_window_is_refused_before_any_stream_byte(smollm, stream):
    lmi = smollm.invoke(" the" * 9000, stream=stream)
    completion = smollm.post("/v1/completions", {"prompt": " the" * 9000, "stream": stream})
    assert (lmi.status, completion.status) == (424, 400)
    assert lmi.json["error"] == completion.json["error"]["message"]
    assert "has 9000 tokens" in lmi.json["error"]
    assert "window is 8192" in lmi.json["error"]


def test_a_bad_request_leaves_three_streams_unchanged(smollm, reference):
    calls = [smollm.begin(PROMPT, stream=True, max_new_tokens=40) for _ in range(3)]
    for call in calls:
        call.first_line()
    assert "top_k" in smollm.invoke(PROMPT, top_k=0.01).json["error"]
    assert "stop_token_ids" in smollm.invoke(PROMPT, stop_token_ids=[10**6]).json["error"]
    assert [call.finish().events[-1]["generated_text"] for call in calls] == [reference.text(PROMPT, 40)] * 3
    assert len(smollm.worker_pids) == 1


def test_details(smollm, reference):
    details = smollm.invoke(PROMPT, max_new_tokens=4, decoder_input_details=True, top_n_tokens=3).json["details"]
    assert [token["id"] for token in details["prefill"]] == reference.tokenizer.encode(PROMPT)
    assert "".join(token["text"] for token in details["prefill"]) == PROMPT
    assert [token["log_prob"] is None for token in details["prefill"]] == [True] + [False] * 6
    assert [len(top) for top in details["top_tokens"]] == [3] * 4
    assert [top[0] for top in details["top_tokens"]] == details["tokens"]


def test_best_of_returns_the_likeliest_and_lists_the_rest(smollm):
    options = {"max_new_tokens": 8, "do_sample": True}
    reply = smollm.invoke(PROMPT, best_of=3, seed=7, **options).json
    others = reply["details"]["best_of_sequences"]
    logprobs = [sum(token["log_prob"] for token in s["tokens"]) for s in (reply["details"], *others)]
    assert logprobs == sorted(logprobs, reverse=True)
    assert set(others[0]) == {"finish_reason", "generated_tokens", "tokens", "generated_text"}
    singles = {smollm.text(PROMPT, seed=seed, **options) for seed in (7, 8, 9)}
    assert {sequence["generated_text"] for sequence in (reply, *others)} == singles


def test_completions_stream_with_usage_and_ignore_eos(smollm, client):
    options = {"model": "any", "prompt": PROMPT * 3, "max_tokens": 5, "logit_bias": {"2": 100}}
    stopped = client.completions.create(**options)
    assert (stopped.choices[0].finish_reason, stopped.usage.completion_tokens) == ("stop", 1)
    with openai_client(smollm, strict=False) as usual:  # the type forbids the null finish_reason that OpenAI streams
        streaming = {"stream": True, "stream_options": {"include_usage": True}, "extra_body": {"ignore_eos": True}}
        *chunks, last = usual.completions.create(**options, **streaming)
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 4 + ["length"]
    assert (last.choices, last.usage.prompt_tokens, last.usage.completion_tokens) == ([], 21, 5)
    assert last.usage.prompt_tokens_details.cached_tokens == 16


def test_completions_with_several_prompts_echo_and_logprobs(smollm, reference):
    prompts = [reference.tokenizer.encode(text) for text in (PROMPT, f"{PROMPT} not")]
    body = {"prompt": prompts, "n": 2, "max_tokens": 12, "temperature": 0, "echo": True, "logprobs": 2}
    reply = smollm.post("/v1/completions", body).json
    expected = [text + reference.text(text) for text in (PROMPT, PROMPT, f"{PROMPT} not", f"{PROMPT} not")]
    assert [(choice["index"], choice["text"]) for choice in reply["choices"]] == list(enumerate(expected))
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (15, 48)
    logprobs = reply["choices"][0]["logprobs"]
    assert (logprobs["tokens"][:2], logprobs["text_offset"][:3]) == (["The", " three"], [0, 3, 9])
    assert (logprobs["token_logprobs"][0], logprobs["top_logprobs"][0]) == (None, None)
    assert logprobs["top_logprobs"][-1][logprobs["tokens"][-1]] == logprobs["token_logprobs"][-1]


def test_chat_streams_in_both_shapes(smollm, client, reference):
    options = {"model": "any", "messages": DIALOG, "max_tokens": 12, "temperature": 0, "stream": True}
    chunks = [chunk.choices[0] for chunk in client.chat.completions.create(**options, logprobs=True, top_logprobs=2)]
    assert "".join(chunk.delta.content for chunk in chunks) == reference.answer(DIALOG)
    assert (chunks[0].delta.role, chunks[-1].finish_reason) == ("assistant", "stop")
    assert len(chunks[0].logprobs.content[0].top_logprobs) == 2
    lmi = smollm.post("/invocations", options)
    assert lmi.headers["Content-Type"] == "application/jsonlines"
    assert (lmi.events[-1]["choices"][0]["finish_reason"], "model" in lmi.events[-1]) == ("eos_token", False)


def test_openai_errors(client):
    with pytest.raises(openai.BadRequestError, match="suffix is not supported"):
        client.completions.create(model="any", prompt="a", suffix="b")


def test_the_server_builds_every_input_for_torch_and_fallback_models(start):
    server = start("-m", f"gpt={models.DISTILGPT2}", f"t5={models.FLAN_T5}", env={"OPTION_MAX_MODEL_LEN": 160})
    assert "gpt[0]: torch runner (float32 on cpu" in server.log
    assert "t5[0]: fallback runner" in server.log
    prompts = ["Translate to German: The house is big.", "Summarize: " + "The river runs past the old mill. " * 12]
    for name, model_id in (("gpt", models.DISTILGPT2), ("t5", models.FLAN_T5)):
        expected, path = list(map(Reference(model_id).text, prompts)), f"/predictions/{name}"
        assert [server.text(prompt, path=path, max_new_tokens=12) for prompt in prompts] == expected
        together = [server.begin(prompt, path=path, max_new_tokens=12, stream=True) for prompt in prompts]
        assert [call.finish().events[-1]["generated_text"] for call in together] == expected

    # Generation that reaches the window ends there.
    details = server.invoke(" the" * 155, path="/predictions/gpt", details=True, ignore_eos=True).json["details"]
    assert (details["finish_reason"], details["generated_tokens"]) == ("length", 5)
    assert "no chat template" in server.invoke([DIALOG], path="/predictions/gpt").json["error"]
    assert "encoder-decoder" in server.invoke("a", path="/predictions/t5", decoder_input_details=True).json["error"]


def test_the_native_runner_does_without_transformers_model_code():
    """Importing it costs every worker seconds, and over 100 MB."""
    script = """
        import sys
        from tests.support.loading import load_backend
        from tests.support import loading, models
        assert load_backend(loading.context_for(models.download(models.SMOLLM))).engine.runner.name == "native"
        assert not {"transformers.modeling_utils", "triton"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], cwd=Path(__file__).parents[2], check=True)
