"""OpenAI's chat and Responses, its Agents SDK and Anthropic's SDK, on an engine that says what it is told."""

import asyncio
import dataclasses
import json
import os
import re
import signal
from typing import Literal

import agents
import anthropic
import openai
import pytest

from rollserve.dialects.table import DIALECTS
from tests.backends.tiny import save_tiny_checkpoint
from tests.support.scripted import journal
from tests.support.server import Server, scripted_model

KEY = "the-key"
AUTHORIZED = {"X-Api-Key": KEY}
MOST_BYTES = 100_000
TEMPLATE = (
    "{% if tools %}TOOLS {{ tools | tojson }} {% endif %}EFFORT {{ reasoning_effort }} "
    # The engine says what the last message tells it to.
    "{% for m in messages %}{{ m.role }}: {% if m.reasoning_content %}({{ m.reasoning_content }}) {% endif %}"
    "{{ m.content if loop.last else m.content | replace('SAY', 'SAID') }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}{% endfor %} {% endfor %}"
    "{% if enable_thinking is false %}<think></think>{% endif %}"
)
SETTINGS = {
    "thinker": [TEMPLATE, "option.reasoning_parser=qwen3", "option.tool_call_parser=hermes"],
    "opened": [f"{TEMPLATE.partition('{% if enable_thinking')[0]}<think>", "option.reasoning_parser=deepseek_r1"],
    "unset": [TEMPLATE, "option.tool_call_parser=unheard_of"],
}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "weather", "parameters": SCHEMA}
CALLS = "".join(
    f'<tool_call>{{"name": "weather", "arguments": {{"city": "{city}"}}}}</tool_call>' for city in ("Rome", "Oslo")
)
EVERYTHING = f"SAY:<think>Two cities.</think>Looking.{CALLS}:END"
ARGUMENTS = [{"city": "Rome"}, {"city": "Oslo"}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    store = tmp_path_factory.mktemp("clients")
    for name, (template, *lines) in SETTINGS.items():
        scripted_model(store / name, f"option.chat_template={template}", *lines, chats=True)
    with Server(store, "-s", store, env={"SERVING_API_KEY": KEY, "SERVING_MAX_REQUEST_SIZE": MOST_BYTES}) as server:
        server.last_prompt = lambda model="thinker": journal(store / model, "add")[-1]
        yield server.wait_until_ready()


@pytest.fixture(scope="module")
def gpt(server):
    with openai.OpenAI(
        base_url=f"{server.url}/v1", api_key=KEY, max_retries=0, _strict_response_validation=True
    ) as client:
        yield client


@pytest.fixture(scope="module")
def claude(server):
    with anthropic.Anthropic(
        base_url=server.url, api_key=KEY, max_retries=0, _strict_response_validation=True
    ) as client:
        yield client


def ask(text):
    return [{"role": "user", "content": text}]


def test_chat_has_reasoning_under_both_names_and_streams_arguments(gpt):
    options = {"model": "thinker", "messages": ask(EVERYTHING), "tools": [{"type": "function", "function": FUNCTION}]}
    whole = gpt.chat.completions.create(**options)
    with gpt.chat.completions.stream(**options) as stream:
        pieces = [event.arguments_delta for event in stream if event.type == "tool_calls.function.arguments.delta"]
        streamed = stream.get_final_completion()
    for (choice,) in (whole.choices, streamed.choices):
        message = choice.message
        assert (message.reasoning, message.reasoning_content, message.content) == ("Two cities.",) * 2 + ("Looking.",)
        assert [json.loads(call.function.arguments) for call in message.tool_calls] == ARGUMENTS
        assert choice.finish_reason == "tool_calls"
    assert len(pieces) > 6
    assert 3 <= whole.usage.completion_tokens_details.reasoning_tokens <= 9


def test_effort_and_thinking_reach_the_template(server, gpt):
    def message(model, said, **options):
        return gpt.chat.completions.create(model=model, messages=ask(f"SAY:{said}:END"), **options).choices[0].message

    assert message("opened", "Hm.</think>Yes", reasoning_effort="high").reasoning == "Hm."
    assert "EFFORT high" in server.last_prompt("opened")[0]
    for model in ("thinker", "opened"):
        for options in ({"reasoning_effort": "none"}, {"extra_body": {"enable_thinking": False}}):
            assert message(model, "Yes", **options).content == "Yes"
            assert server.last_prompt(model)[0].rstrip().endswith("</think>")
    hidden = message("thinker", "<think>Hm.</think>Yes", extra_body={"include_reasoning": False})
    assert hidden.to_dict() == {"role": "assistant", "content": "Yes"}


def test_without_the_setting_reasoning_stays_text(gpt):
    reply = gpt.chat.completions.create(model="unset", messages=ask("SAY:<think>Hm.</think>Yes:END"))
    assert reply.choices[0].message.to_dict() == {"role": "assistant", "content": "<think>Hm.</think>Yes"}
    assert reply.usage.completion_tokens_details is None


def test_check_and_the_log_suggest_the_setting(check, tmp_path, caplog):
    folder = save_tiny_checkpoint(tmp_path / "model")
    findings = check(folder, OPTION_CHAT_TEMPLATE=TEMPLATE, OPTION_TOOL_CALL_PARSER="unheard_of")
    for said in ("set option.reasoning_parser=qwen3", "unheard_of is not one of qwen3_coder"):
        assert re.search(f"warning chat: .*{said}", findings)
        assert said in caplog.text
    assert "reasoning_parser" not in check(folder, OPTION_CHAT_TEMPLATE=TEMPLATE, OPTION_REASONING_PARSER="qwen3")


def test_responses(server, gpt):
    options = {"model": "thinker", "instructions": "Be brief.", "tools": [{"type": "function", **FUNCTION}]}
    with gpt.responses.stream(input=EVERYTHING, **options) as stream:
        events = list(stream)
        streamed = stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.item.id for event in events if event.type == "response.output_item.done"] == [
        item.id for item in streamed.output
    ]
    for response in (gpt.responses.create(input=EVERYTHING, **options), streamed):
        reasoning, _, *calls = response.output
        assert (response.status, reasoning.content[0].text, response.output_text) == (
            "completed",
            "Two cities.",
            "Looking.",
        )
        assert [json.loads(call.arguments) for call in calls] == ARGUMENTS
        assert response.usage.output_tokens_details.reasoning_tokens > 0

    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "SAY:Warm.:END"} for call in calls]
    history = [*ask("Where?"), *(item.to_dict() for item in response.output), *results]
    assert gpt.responses.create(input=history, **options).output_text == "Warm."
    assert (
        'system: Be brief. user: Where? assistant: (Two cities.) Looking.<tool_call>{"name"' in server.last_prompt()[0]
    )
    cut = gpt.responses.create(model="thinker", input="SAY:a b c d:END", max_output_tokens=2)
    assert (cut.status, cut.incomplete_details.reason, cut.output_text) == ("incomplete", "max_output_tokens", "a b")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id needs a history"),
        ({"tools": [{"type": "web_search"}]}, "'web_search'"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "'item_reference'"),
        ({"input": ask([{"type": "input_file", "file_id": "a"}])}, "'input_file'"),
        ({"input": ask([{"type": "input_text", "txt": "Hi"}])}, "'input_text' that cannot be read"),
        ({"background": True}, "background is not supported"),
    ],
)
def test_what_responses_refuses(gpt, options, message):
    with pytest.raises(openai.BadRequestError, match=message):
        gpt.responses.create(**{"model": "thinker", "input": "Hi"} | options)


@pytest.mark.parametrize("streams", [False, True])
def test_an_agent_calls_its_tools_and_answers(server, streams):
    agents.set_tracing_disabled(True)
    asked = []

    @agents.function_tool
    def weather(city: str) -> str:
        asked.append(city)
        return "SAY:It is warm.:END"

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=KEY) as client:
            agent = agents.Agent("a", tools=[weather], model=agents.OpenAIResponsesModel("thinker", client))
            if not streams:
                return await agents.Runner.run(agent, EVERYTHING)
            result = agents.Runner.run_streamed(agent, EVERYTHING)
            async for _ in result.stream_events():
                pass
            return result

    assert (asyncio.run(run()).final_output, sorted(asked)) == ("It is warm.", ["Oslo", "Rome"])


def test_messages(server, claude):
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: 1", "Be brief.")]
    options = {"model": "thinker", "system": system, "tools": [{"name": "weather", "input_schema": SCHEMA}]}
    with claude.messages.stream(messages=ask(EVERYTHING), max_tokens=999, **options) as stream:
        streamed = stream.get_final_message()
    for message in (claude.messages.create(messages=ask(EVERYTHING), max_tokens=999, **options), streamed):
        thinking, text, *calls = message.content
        assert (thinking.thinking, text.text, [call.input for call in calls]) == ("Two cities.", "Looking.", ARGUMENTS)
        assert (message.stop_reason, bool(thinking.signature)) == ("tool_use", True)
    assert claude.messages.count_tokens(messages=ask(EVERYTHING), **options).input_tokens == message.usage.input_tokens

    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "SAY:Warm. Dry.:END"} for call in calls]
    history = [*ask("Where?"), {"role": "assistant", "content": message.content}, *ask(results)]
    reply = claude.messages.create(messages=history, max_tokens=99, stop_sequences=[" Dry"], **options)
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("Warm.", "stop_sequence", " Dry")
    assert (
        'system: Be brief. user: Where? assistant: (Two cities.) Looking.<tool_call>{"name"' in server.last_prompt()[0]
    )
    cut = claude.messages.create(model="thinker", messages=ask("a b c"), max_tokens=1, thinking={"type": "disabled"})
    assert (cut.stop_reason, server.last_prompt()[0].endswith("</think>")) == ("max_tokens", True)


def test_the_budget_for_thinking_reaches_the_worker(claude):
    thinking, said = {"type": "enabled", "budget_tokens": 2}, "SAY:a b c d e f g h:END"
    message = claude.messages.create(model="opened", messages=ask(said), max_tokens=99, thinking=thinking)
    assert [message.content[0].thinking, message.content[1].type] == ["a b", "text"]


def test_errors_have_each_dialects_shape_in_mid_stream_too(server, gpt, claude):
    with pytest.raises(anthropic.APIStatusError, match="the engine gave up") as caught:
        list(claude.messages.create(model="thinker", messages=ask("ERROR"), max_tokens=9, stream=True))
    assert caught.value.body["error"]["type"] == "api_error"
    with pytest.raises(openai.APIError, match="the engine gave up"):
        list(gpt.responses.create(model="thinker", input="ERROR", stream=True))
    with pytest.raises(anthropic.NotFoundError) as caught:
        claude.messages.create(model="absent", messages=ask("Hi"), max_tokens=9)
    assert caught.value.body["error"]["type"] == "not_found_error"
    refusal = server.post("/v2/rerank", {"model": "thinker"}, AUTHORIZED).json["message"]
    assert "option.task=text-ranking. Send its requests to /invocations, /v1/messages, " in refusal


@pytest.mark.parametrize("path", [operation.path for dialect in DIALECTS[1:] for operation in dialect.operations])
def test_every_route_has_the_key_the_limit_on_size_and_metrics(server, path):
    assert [server.post(path, {}, headers).status for headers in ({}, {"X-Api-Key": "other"})] == [401, 401]
    assert server.post(path, {"model": "a" * MOST_BYTES}, AUTHORIZED).status == 413
    counted = server.get("/metrics", AUTHORIZED).body.decode()
    assert re.search(rf'rollserve_requests_total{{route="{path}",status="413"}} 1', counted)


def test_a_deadline_ends_a_stream_in_its_own_shape(gpt, claude):
    options = {"model": "thinker", "stream": True, "extra_headers": {"X-Request-Timeout": "0.5"}}
    with pytest.raises(anthropic.APIStatusError, match=r"0\.5"):
        list(claude.messages.create(messages=ask("FOREVER"), max_tokens=9999, **options))
    with pytest.raises(openai.APIError, match=r"0\.5"):
        list(gpt.responses.create(input="FOREVER", max_output_tokens=9999, **options))


def test_a_response_resumes_in_the_middle_of_its_reasoning(server, gpt):
    thought = "far " * 4000 + "away"
    with gpt.responses.stream(model="thinker", input=f"SAY:<think>{thought}</think>Yes:END") as stream:
        next(event for event in stream if event.type == "response.reasoning_text.delta")
        os.kill(server.last_prompt()[1], signal.SIGKILL)
        response = stream.get_final_response()
    assert (response.output[0].content[0].text, response.output_text) == (thought, "Yes")
    assert response.usage.output_tokens - response.usage.output_tokens_details.reasoning_tokens == 2


def test_a_stream_resumes_in_the_middle_of_a_calls_arguments(server, claude):
    city = "far " * 4000
    said = f'SAY:<think>Hm.</think><tool_call>{{"name": "weather", "arguments": {{"city": "{city}"}}}}:END'
    options = {"model": "thinker", "max_tokens": 9999, "tools": [{"name": "weather", "input_schema": SCHEMA}]}
    with claude.messages.stream(messages=ask(said), **options) as stream:
        next(event for event in stream if event.type == "input_json")
        os.kill(server.last_prompt()[1], signal.SIGKILL)
        thinking, call = stream.get_final_message().content
    assert (thinking.thinking, call.input) == ("Hm.", {"city": city})


def test_one_prompt_gives_the_same_text_in_every_dialect(smollm, client):
    messages = ask("What is the capital of France?")
    chat = client.chat.completions.create(model="any", messages=messages, temperature=0, max_tokens=20)
    response = client.responses.create(model="any", input=messages, temperature=0, max_output_tokens=20)
    with anthropic.Anthropic(base_url=smollm.url, api_key="none") as claude:
        message = claude.messages.create(model="any", messages=messages, max_tokens=20, extra_body={"temperature": 0})
    assert chat.choices[0].message.content == response.output_text == message.content[0].text
    assert "Paris" in response.output_text


def test_an_agent_with_a_typed_output(smollm):
    agents.set_tracing_disabled(True)

    @dataclasses.dataclass
    class Answer:
        city: Literal["Paris", "Rome"]

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{smollm.url}/v1", api_key="none") as client:
            model, settings = agents.OpenAIResponsesModel("any", client), agents.ModelSettings(temperature=0)
            agent = agents.Agent("a", output_type=Answer, model=model, model_settings=settings)
            return await agents.Runner.run(agent, "What is the capital of France?")

    assert asyncio.run(run()).final_output == Answer("Paris")
