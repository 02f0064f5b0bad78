"""Tool calls. No model that was trained for tools is small enough to test with, so the conventions are tested on an
engine that says what it is told, behind templates in each convention's style; forced calls run on the real model."""

import json

import jsonschema
import openai
import pytest
from hypothesis import given, strategies as st

from rollserve.worker.text.replies.formats import HERMES, LLAMA3, MISTRAL
from tests.support.clients import openai_client
from tests.support.replies import read_reply
from tests.support.scripted import journal
from tests.support.server import Server, scripted_model

PLACE = {"type": "string", "maxLength": 12}
WEATHER = {"type": "object", "properties": {"city": {"$ref": "#/$defs/place"}}, "required": ["city"]}
WEATHER |= {"additionalProperties": False, "$defs": {"place": PLACE}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Today's weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "clock"}},
]
CALLS = [("weather", {"city": "Zürich }"}), ("clock", {})]
A, B = (json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False) for name, arguments in CALLS)

TEMPLATE = (
    "{% if tools %}TOOLS {{ tools | tojson }} {% endif %}{% for m in messages %}HEAD{{ m.role }}: {{ m.content }}"
    "{% for call in m.tool_calls or [] %}CHECK MARKER{{ call.function | tojson }}{% endfor %} {% endfor %}"
)
MISTRAL_CHECK = "{% if call.id | length != 9 %}{{ raise_exception('ids have 9 characters') }}{% endif %}"
TEMPLATES = {
    "hermes": TEMPLATE.replace("HEAD", "").replace("CHECK MARKER", "<tool_call>"),
    "llama": TEMPLATE.replace("HEAD", "<|start_header_id|>").replace("CHECK MARKER", "{# ipython #}"),
    "mistral": TEMPLATE.replace("HEAD", "").replace("CHECK MARKER", f"{MISTRAL_CHECK}[TOOL_CALLS]"),
}
SAID = [
    ("hermes", f"Let me look.\n<tool_call>\n{A}\n</tool_call>\n<tool_call>\n{B}\n</tool_call>", "Let me look.", CALLS),
    ("hermes", f"<tool_call>{B}", None, CALLS[1:]),
    ("hermes", "Is 1 <tool> 2? ", "Is 1 <tool> 2? ", []),
    ("hermes", 'So <tool_call>{"name": "clock", "argu', 'So <tool_call>{"name": "clock", "argu', []),
    ("llama", A.replace("arguments", "parameters"), None, CALLS[:1]),
    ("llama", f"<|python_tag|>{A}; {B}", None, CALLS),
    ("llama", ' {"name": "Ann", "age": 3} is JSON', ' {"name": "Ann", "age": 3} is JSON', []),
    ("mistral", f"[TOOL_CALLS] [{A}, {B}]", None, CALLS),
    ("mistral", 'Sure[TOOL_CALLS]weather[ARGS]{"city": "Zürich }"}[TOOL_CALLS]clock{}', "Sure", CALLS),
]


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    store = tmp_path_factory.mktemp("tools")
    for name, template in TEMPLATES.items():
        scripted_model(store / name, f"option.chat_template={template}", chats=True)
    with Server(store, "-s", store) as server, openai_client(server.wait_until_ready()) as client:
        client.store = store
        yield client


def ask(text):
    return [{"role": "user", "content": text}]


def calls_of(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]


@pytest.mark.parametrize(("model", "said", "content", "calls"), SAID)
def test_calls_come_back_structured_streamed_or_not(scripted, model, said, content, calls):
    options = {"model": model, "messages": ask(f"SAY:{said}:END"), "tools": TOOLS}
    with scripted.chat.completions.stream(**options) as stream:
        streamed = stream.until_done().current_completion_snapshot.choices[0]
    for choice in (scripted.chat.completions.create(**options).choices[0], streamed):
        assert (choice.message.content or None, calls_of(choice.message)) == (content, calls)
        assert choice.finish_reason == ("tool_calls" if calls else "stop")
    assert "Today's weather" in journal(scripted.store / model, "add")[-1][0]


@pytest.mark.parametrize("model", TEMPLATES)
def test_results_round_trip(scripted, model):
    call = {
        "id": "call_from_elsewhere",
        "type": "function",
        "function": {"name": "weather", "arguments": '{"city":"Rome"}'},
    }
    history = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "21 C"},
    ]
    reply = scripted.chat.completions.create(model=model, messages=[*ask("SAY:Warm.:END"), *history], tools=TOOLS)
    assert reply.choices[0].message.content == "Warm."
    prompt, _ = journal(scripted.store / model, "add")[-1]
    assert '{"name": "weather", "arguments": {"city": "Rome"}}' in prompt
    assert "tool: 21 C" in prompt


def test_none_and_no_parallel_calls(scripted):
    options = {"model": "mistral", "messages": ask(f"SAY:[TOOL_CALLS][{A}, {B}]:END"), "tools": TOOLS}
    assert (
        calls_of(scripted.chat.completions.create(**options, parallel_tool_calls=False).choices[0].message) == CALLS[:1]
    )
    assert calls_of(scripted.chat.completions.create(**options, tool_choice="none").choices[0].message) == []


PIECES = [A, B, "<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "clock", *' \n;{}[]<"x', "{}"]


@pytest.mark.parametrize("convention", [HERMES, LLAMA3, MISTRAL], ids=TEMPLATES)
@given(st.lists(st.sampled_from(PIECES), max_size=10).map("".join), st.integers(1, 9))
def test_how_the_text_is_cut_makes_no_difference(convention, text, size):
    def parse(pieces):
        reply = read_reply(pieces, calls=convention, schemas=dict.fromkeys(["weather", "clock"]))
        return reply.text, reply.calls

    content, calls = parse([text])
    assert parse([text[at : at + size] for at in range(0, len(text), size)]) == (content, calls)
    assert calls or content == text


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_a_forced_call_is_valid_on_a_model_that_knows_no_tools(client, choice):
    messages = ask("What is the weather in Rome?")
    reply = client.chat.completions.create(model="any", messages=messages, tools=TOOLS, tool_choice=choice, n=4, seed=0)
    for each in reply.choices:
        ((name, arguments),) = calls_of(each.message)
        assert (each.finish_reason, each.message.content) == ("tool_calls", None)
        assert name == "weather" or (choice, name) == ("required", "clock")
        jsonschema.validate(arguments, WEATHER if name == "weather" else {"const": {}})

    message = reply.choices[0].message
    messages += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Sunny, 21 degrees"}]
    followed = client.chat.completions.create(model="any", messages=messages, temperature=0, max_tokens=40)
    assert "21" in followed.choices[0].message.content


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "has no place for tools"),
        ({"tool_choice": {"type": "function", "function": {"name": "absent"}}}, "not among `tools`"),
        ({"extra_body": {"guided_choice": ["yes", "no"]}}, "cannot call tools"),
    ],
)
def test_what_a_model_cannot_do_is_a_400(client, options, message):
    with pytest.raises(openai.BadRequestError, match=message):
        client.chat.completions.create(model="any", messages=ask("Hi"), tools=TOOLS, **options)
