"""What would change the output is honoured or refused: a request's fields, a checkpoint's files and TGI's variables."""

import json
import shutil

import pytest
from transformers import AutoConfig, AutoTokenizer

from rollserve.dialects import invocations
from rollserve.dialects.chat import ChatCall
from rollserve.dialects.table import DIALECTS
from rollserve.errors import InvalidRequestError, StartupError
from rollserve.handlers.choice import plan_backend
from rollserve.worker.text.chat import render_chat
from tests.backends.tiny import WINDOW, save_tiny_checkpoint
from tests.support import models
from tests.support.deploy import write
from tests.support.generating import Generating
from tests.support.loading import context_for
from tests.support.server import scripted_model

MODEL = context_for("org/name").model
HELLO = [{"role": "user", "content": "Hello"}]
TEMPLATE = (
    "{% for d in documents or [] %}[{{ d.title }}]{% endfor %}{% if budget is defined %}{{ budget + 1 }}{% endif %}"
    "{% for m in messages %}<{{ m.role }}>{{ m.reasoning_content }}{{ m.tool_plan }}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}ARGUMENTS{% endfor %}</>{% endfor %}"
    "{% if add_generation_prompt %}<go>{% endif %}"
)
BODIES = {
    "/invocations": lambda fields: {"inputs": "Hi", "parameters": fields},
    "/generate": lambda fields: {"inputs": "Hi", "parameters": fields},
    "/v1/completions": lambda fields: {"prompt": "Hi", **fields},
    "/v1/chat/completions": lambda fields: {"messages": HELLO, **fields},
}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def tokenizer(tiny):
    return AutoTokenizer.from_pretrained(tiny, chat_template=TEMPLATE)


def prompt_of(tokenizer, messages, **fields):
    return render_chat(ChatCall({"messages": messages, **fields}, MODEL).generations[0].prompt, tokenizer).text


def parse(path, fields):
    (operation,) = (each for dialect in DIALECTS for each in dialect.operations if each.path == path)
    return operation.parse(BODIES[path](fields), MODEL).generations[0]


@pytest.mark.parametrize(
    ("reply", "fields", "options"),
    [
        ({"reasoning_content": "Hmm."}, {}, {}),
        ({"tool_plan": "Look it up.", "refusal": None}, {}, {}),
        ({}, {"chat_template_kwargs": {"budget": 3}}, {"budget": 3}),
        ({}, {"add_generation_prompt": False}, {"add_generation_prompt": False}),
        ({}, {"chat_template_kwargs": {"add_generation_prompt": False}}, {"add_generation_prompt": False}),
        ({}, {"continue_final_message": True}, {"add_generation_prompt": False, "continue_final_message": True}),
        ({}, {"documents": [{"title": "Atlas"}]}, {"documents": [{"title": "Atlas"}]}),
    ],
)
def test_the_prompt_is_that_of_apply_chat_template(tokenizer, reply, fields, options):
    messages = [*HELLO, {"role": "assistant", "content": "Hi", **reply}]
    expected = tokenizer.apply_chat_template(messages, tokenize=False, **{"add_generation_prompt": True} | options)
    assert expected != prompt_of(tokenizer, [*HELLO, {"role": "assistant", "content": "Hi"}])
    assert prompt_of(tokenizer, messages, **fields) == expected


def test_reasoning_reaches_a_template_by_either_name(tokenizer):
    assert "<assistant>Hmm.</>" in prompt_of(tokenizer, [{"role": "assistant", "content": None, "reasoning": "Hmm."}])


@pytest.mark.parametrize("arguments", ['{"where": "Eur', '"Eur"', '["Eur"]'])
@pytest.mark.parametrize(
    "printing",
    ["{{ call.function.arguments | tojson }}", "{% for k, v in call.function.arguments | items %}{{ v }}{% endfor %}"],
)
def test_a_past_call_with_broken_arguments_stays_in_the_prompt(tokenizer, arguments, printing):
    tokenizer.chat_template = TEMPLATE.replace("ARGUMENTS", printing)
    call = {"id": "1", "function": {"name": "weather", "arguments": arguments}}
    assert "Eur" in prompt_of(tokenizer, [*HELLO, {"role": "assistant", "tool_calls": [call]}, *HELLO])


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(
    ("name", "neutral", "changing"),
    [
        ("detokenize", True, False),
        ("forced_bos_token_id", None, 0),
        ("guidance_scale", 1.0, 3),
        ("guided_grammar", "", "root ::= 'a'"),
        ("logits_processors", [], ["my.Processor"]),
        ("logprob_token_ids", [], [4]),
        ("prompt_logprobs", None, 1),
        ("repetition_detection", {}, {"min_count": 2}),
        ("return_token_ids", False, True),
        ("watermarking", False, True),
    ],
)
def test_what_cannot_be_honoured_is_refused_unless_it_is_neutral(path, name, neutral, changing):
    assert parse(path, {name: neutral, "seed": 1}) == parse(path, {"seed": 1})
    with pytest.raises(InvalidRequestError, match=f"{name} is not supported"):
        parse(path, {name: changing})


def test_only_a_chat_has_a_budget_for_reasoning():
    chats = [parse("/v1/chat/completions", {"thinking_token_budget": budget}).prompt for budget in (-1, 5)]
    assert [chat.reasoning_budget for chat in chats] == [None, 5]
    assert parse("/v1/completions", {"thinking_token_budget": -1, "seed": 1}) == parse("/v1/completions", {"seed": 1})
    with pytest.raises(InvalidRequestError, match="thinking_token_budget is not supported"):
        parse("/v1/completions", {"thinking_token_budget": 0})


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
def test_truncate_prompt_tokens(echo, path):
    text = "one two three four five six seven " * 20_000  # more than the window
    body = {"prompt": text} if path == "/v1/completions" else {"messages": [{"role": "user", "content": text}]}
    assert echo.post(path, body).status == 400
    assert echo.post(path, body | {"truncate_prompt_tokens": 5}).json["usage"]["prompt_tokens"] == 5


def test_decoding_strategy():
    sampling = context_for("org/name", OPTION_DECODING_STRATEGY="sample").model
    assert invocations.for_body({"inputs": "Hi"}, sampling).generations[0].sampling.temperature == 1
    assert parse("/invocations", {"decoding_strategy": "sample"}).sampling.temperature == 1
    assert parse("/invocations", {"decoding_strategy": "greedy"}).sampling.temperature == 0
    with pytest.raises(InvalidRequestError, match=r"decoding_strategy.*contrastive"):
        parse("/invocations", {"decoding_strategy": "contrastive"})


def test_tokens_as_ids_and_usage_in_each_chunk(echo):
    options = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    body = {"prompt": "one", "logprobs": 0, "return_tokens_as_token_ids": True, **options}
    chunks = echo.post("/v1/completions", body).events
    assert chunks[0]["choices"][0]["logprobs"]["tokens"] == ["token_id:537"]
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 2]


def test_an_ordinary_token_that_ends_the_text_is_left_out_of_it(tmp_path):
    for file in models.download(models.SMOLLM).iterdir():
        if file.name != "generation_config.json":
            (tmp_path / file.name).symlink_to(file)
    model = Generating(write(tmp_path, {"generation_config.json": '{"eos_token_id": [2, 30]}'}))

    def complete(**fields):
        reply = model({"prompt": "The capital of France is", "temperature": 0, **fields})
        return reply["choices"][0]["text"], reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]

    assert complete() == (" Paris", "stop", 2)
    assert complete(include_stop_str_in_output=True) == (" Paris.", "stop", 2)
    assert complete(stop_token_ids=[7042]) == ("", "stop", 1)
    assert complete(ignore_eos=True, max_tokens=2) == (" Paris.", "length", 2)


def test_tgis_limits(start, tmp_path):
    server = start(scripted_model(tmp_path / "model"), env={"MAX_TOTAL_TOKENS": 48, "MAX_INPUT_LENGTH": 32})
    info = server.get("/info").json
    assert (info["max_input_tokens"], info["max_total_tokens"]) == (32, 48)
    assert server.invoke(" one" * 40, path="/generate").status == 422
    assert server.invoke(" one" * 30, path="/generate", details=True).json["details"]["generated_tokens"] == 18


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({"MAX_TOTAL_TOKENS": "48"}, (47, 48)),
        ({"MAX_TOTAL_TOKENS": "100000", "MAX_INPUT_TOKENS": "9"}, (9, WINDOW)),
        (
            {
                "MAX_TOTAL_TOKENS": "48",
                "MAX_INPUT_LENGTH": "9",
                "OPTION_MAX_MODEL_LEN": "64",
                "OPTION_MAX_INPUT_LEN": "60",
            },
            (60, 64),
        ),
    ],
)
def test_tgis_limits_yield_to_the_settings_and_to_the_model(tiny, environ, expected):
    ready = Generating(tiny, **environ).ready
    assert (ready.max_prompt_tokens, ready.max_total_tokens) == expected


def test_tgis_plain_names_are_left_to_a_users_own_code(tmp_path):
    settings = context_for(tmp_path, DTYPE="bfloat16", REVISION="v2").model.settings
    assert (settings.dtype, settings.revision) == ("bf16", "v2")
    for name in ("ROPE_SCALING", "ROPE_FACTOR", "TOKENIZER_CONFIG_PATH"):
        with pytest.raises(StartupError, match=f"^{name}: "):
            context_for(tmp_path, **{name: "x"})
    write(tmp_path, {"model.py": ""})
    settings = context_for(tmp_path, DTYPE="mine", LORA_ADAPTERS="mine").model.settings
    assert (settings.dtype, settings.has_adapters) == ("auto", False)


ADAPTER = {
    "adapter_config.json": json.dumps({"peft_type": "LORA", "base_model_name_or_path": "org/base"}),
    "adapter_model.safetensors": "",
}


@pytest.mark.parametrize(
    ("files", "has_base", "remedy"),
    [
        (ADAPTER, False, "Cannot read adapter_model.safetensors.* Save the adapter again"),
        (ADAPTER, True, "Cannot read adapter_model.safetensors.* Save the adapter again"),
        ({"model-Q4_K_M.gguf": "GGUF"}, False, "not a valid GGUF file.* Fetch the files again"),
        (
            {"model-Q4_K_M.gguf": "GGUF", "config.json": '{"model_type": "llama"}'},
            False,
            "not a valid GGUF file.* Fetch the files again",
        ),
    ],
)
def test_files_that_cannot_be_served_have_their_remedy(tiny, tmp_path, files, has_base, remedy):
    if has_base:
        shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    with pytest.raises(StartupError, match=remedy):
        plan_backend(context_for(write(tmp_path, files)))


@pytest.mark.parametrize("model_type", ["paligemma", "janus", "qwen3_vl_moe"])
def test_a_vision_model_has_its_remedy(tiny, tmp_path, model_type):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    AutoConfig.for_model(model_type, architectures=["VisionForConditionalGeneration"]).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=r"vision model.* option\.entryPoint=vllm.* model\.py"):
        plan_backend(context_for(tmp_path))


def test_a_tokenizer_that_is_only_a_sentencepiece_file(tmp_path):
    whole = models.download(models.FLAN_T5)
    for file in whole.iterdir():
        if file.name != "tokenizer.json":
            (tmp_path / file.name).symlink_to(file)
    text = "Translate to German:  Où est la gare?\n"
    assert plan_backend(context_for(tmp_path)).tokenizer.encode(text) == AutoTokenizer.from_pretrained(whole).encode(
        text
    )
