"""Every format of tool calls and of reasoning, cut at any point."""

import json

import pytest
from hypothesis import given, strategies as st
from transformers import AutoTokenizer

from rollserve.protocol import Chat
from rollserve.worker.text.chat import render_chat
from rollserve.worker.text.replies import formats
from rollserve.worker.text.replies.formats import Formats
from rollserve.worker.text.replies.parser import Expectation, ReplyParser
from tests.support import models
from tests.support.replies import (
    CALLS,
    SCHEMAS,
    WRITERS,
    in_pieces,
    read_reply,
    tags,
)


def expecting(writer, **options):
    (calls,) = (each for each in formats.CALL_FORMATS if writer.partition(",")[0] in each.names)
    reasoning = formats.HARMONY if calls is formats.HARMONY_CALLS else None
    return {"calls": calls, "reasoning": reasoning, "schemas": SCHEMAS} | options


def parts(pieces, **expected):
    return [(part.kind, part.name, part.text) for part in read_reply(pieces, **expected).parts]


def said(pieces, **expected):
    return [(name, json.loads(text)) if name else (kind, text) for kind, name, text in parts(pieces, **expected)]


@pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("writer", WRITERS)
def test_parallel_calls_cut_at_every_point(writer, streams):
    text, expected = WRITERS[writer](CALLS), expecting(writer, streams_arguments=streams)
    for pieces in (text, *([text[:at], text[at:]] for at in range(len(text)))):
        assert said(pieces, **expected) == CALLS
    assert said(text, **expected | {"max_calls": 1}) == CALLS[:1]


@pytest.mark.parametrize("writer", WRITERS)
def test_arguments_are_given_out_before_the_call_ends(writer):
    text = WRITERS[writer](CALLS[:1])
    begun = text[: text.index("tags")]
    streamed, whole = (ReplyParser(Expectation(**expecting(writer, streams_arguments=each))) for each in (True, False))
    (call,) = streamed.feed(begun)
    assert (call.name, '"days": 3' in call.text, whole.feed(begun)) == ("weather", True, [])


FRAGMENTS = [
    *(token for each in formats.CALL_FORMATS for token in each.tokens if token),
    *(
        "<think>",
        "</think>",
        "weather",
        "clock",
        "weather(",
        "days=",
        "<parameter=city>",
        "</parameter>",
        "</function>",
    ),
    *('{"name": "clock", "arguments": ', "{}", "analysis", " to=functions.clock", "'''", *" \n;,{}[]()<>\"'\\x1"),
]


@pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("writer", [each.names[0] for each in formats.CALL_FORMATS])
@given(st.data(), st.integers(1, 9), st.booleans())
def test_damaged_text_reads_the_same_however_it_is_cut(writer, streams, data, size, may_reason):
    text = WRITERS[writer](CALLS)
    for _ in range(data.draw(st.integers(1, 4))):
        start = data.draw(st.integers(0, len(text)))
        inserted = data.draw(st.lists(st.sampled_from(FRAGMENTS), max_size=4))
        text = text[:start] + "".join(inserted) + text[start + data.draw(st.sampled_from([0, 1, 9, 999])) :]
    expected = expecting(writer, streams_arguments=streams)
    if may_reason and not expected["reasoning"]:
        expected |= {"reasoning": formats.QWEN_THINK, "is_reasoning_open": True}
    whole = parts([text], **expected)
    assert parts(in_pieces(text, size), **expected) == whole
    assert expected["reasoning"] or any(name for _, name, _ in whole) or "".join(each for *_, each in whole) == text


def test_a_value_takes_the_type_that_its_schema_gives():
    given = {"city": "12", "days": "many", "note": "true", "hot": "True", "other": "7"}
    expected = [("weather", {"city": "12", "days": "many", "note": "true", "hot": True, "other": "7"})]
    assert said([tags("weather", given)], **expecting("qwen3_coder")) == expected
    assert said([tags("weather", given).replace("</parameter>\n", "")], **expecting("qwen3_coder")) == expected


@pytest.mark.parametrize("text", ["[1, 2] is a list", "[print(1)]", "[weather(city=__import__('os').getcwd())]"])
def test_python_that_is_no_call_of_literals_is_text(text):
    assert said(text, **expecting("pythonic")) == [("text", text)]


CALL = '<tool_call>{"name": "clock", "arguments": {}}</tool_call>'
THOUGHT, ANSWER = ("reasoning", "Hm."), ("text", "Yes. ")
QWEN = {"reasoning": formats.QWEN_THINK, "calls": formats.HERMES, "schemas": SCHEMAS}
HARMONY = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("text", "expected", "result"),
    [
        ("<think>\nHm.\n</think>\n\nYes. ", QWEN, [THOUGHT, ANSWER]),
        ("Hm.</think>Yes. ", QWEN | {"is_reasoning_open": True}, [THOUGHT, ANSWER]),
        ("<think>\n\n</think>\n\nYes. ", QWEN, [ANSWER]),
        (" Use <think> tags", QWEN, [("text", " Use <think> tags")]),
        ("<think>Hm.", QWEN, [THOUGHT]),
        (f"<think>Hm.</think>{CALL}", QWEN, [THOUGHT, ("clock", {})]),
        (f"<think>Or {CALL}? No.</think>Yes. ", QWEN, [("reasoning", f"Or {CALL}? No."), ANSWER]),
        (f"<think>Hm.\n{CALL}", QWEN, [THOUGHT, ("clock", {})]),
        (f"<think>Or {CALL}", QWEN | {"is_cut_short": True}, [("reasoning", f"Or {CALL}")]),
        (f"<think>Or {CALL}", QWEN | {"reasoning": formats.THINK}, [("reasoning", f"Or {CALL}")]),
        ("[THINK]Hm.[/THINK]Yes. ", {"reasoning": formats.REASONING_FORMATS[2]}, [THOUGHT, ANSWER]),
        (f"{HARMONY}<|channel|>final<|message|>Yes. <|return|>", expecting("openai"), [THOUGHT, ("text", "Yes.")]),
        (
            f"{HARMONY} to=functions.clock<|channel|>commentary<|message|>{{}}",
            expecting("openai"),
            [THOUGHT, ("clock", {})],
        ),
        ("<|channel|>commentary<|message|>Yes. ", expecting("openai"), [ANSWER]),
    ],
)
def test_reasoning_cut_at_every_point(text, expected, result):
    for pieces in (text, *([text[:at], text[at:]] for at in range(len(text)))):
        assert said(pieces, **expected) == result


@pytest.mark.parametrize("writer", ["hermes", "qwen3_coder", "mistral", "deepseek_v3", "openai"])
def test_a_template_that_writes_a_format_chooses_it(writer):
    assert Formats().calls_for(WRITERS[writer](CALLS)) is expecting(writer)["calls"]


def test_templates_that_put_a_call_together_from_pieces():
    harmony = '{{ "<|start|>assistant to=" }}{{ "functions." + name + "<|channel|>commentary" }}{{ "<|call|>" }}'
    assert Formats().calls_for(harmony) is formats.HARMONY_CALLS
    assert Formats().calls_for("<seed:tool_call><function={{ name }}><parameter={{ key }}>") is formats.PLAIN


def test_a_template_that_cannot_do_without_a_list_of_tools():
    tokenizer = AutoTokenizer.from_pretrained(models.download(models.SMOLLM))
    tokenizer.chat_template = "{% for tool in tools %}{{ tool.function.name }}{% endfor %} <tool_call>"
    chat = Chat([{"role": "user", "content": "Hi"}], [{"name": "clock"}])
    assert render_chat(chat, tokenizer).text == "clock <tool_call>"
