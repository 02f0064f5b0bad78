"""A grammar applies only after the reasoning has ended, and leaves the model free to call tools instead."""

import numpy as np
import pytest
from transformers import AutoTokenizer

from rollserve.protocol import Chat, Grammar
from rollserve.worker.text.chat import render_chat
from rollserve.worker.text.grammars import Grammars, Matcher
from rollserve.worker.text.replies import formats, harmony
from rollserve.worker.text.replies.formats import Formats
from tests.support import models
from tests.support.replies import CALLS, SCHEMAS, WRITERS, read_reply

CALL = '{"name": "f", "arguments": {}}'
ANALYSIS = "<|channel|>analysis<|message|>Hm {.<|end|><|start|>assistant"
CALL_TOKENS = [token for each in formats.CALL_FORMATS for token in each.tokens if token.endswith((">", "]"))]


@pytest.fixture(scope="module", params=["special", "added", "in pieces"])
def tokenizer(request):
    tokenizer = AutoTokenizer.from_pretrained(models.download(models.SMOLLM))
    tokenizer.add_tokens(list(harmony.MARKERS), special_tokens=True)
    if request.param != "in pieces":
        tokenizer.add_tokens(["<think>", "</think>", *CALL_TOKENS], special_tokens=request.param == "special")
    tokenizer.grammars = Grammars(tokenizer, len(tokenizer), frozenset({2}))
    return tokenizer


def is_allowed(tokenizer, rendered, grammar, text):
    matcher = Matcher(tokenizer.grammars.compile(rendered.grammar or grammar, rendered.lead), lambda work: None)
    for token in [*tokenizer.encode(text), 2]:
        matcher._grammar.is_slow = False
        if not np.asarray(matcher.allowed())[token]:
            return False
        matcher.advance(token)
    return True


@pytest.mark.parametrize(
    ("ending", "reasoning", "allowed", "refused"),
    [
        ("", formats.THINK, ["42", "<think>Hm {.</think>\n\n42"], ["<think>Hm.", "<think>Hm.</think>no", "Hm 42"]),
        ("<think>\n", formats.THINK, ["Hm.\n</think>42"], ["42"]),
        ("<think></think>", formats.THINK, ["42"], ["<think>Hm.</think>42"]),
        ("", formats.HARMONY, [f"{ANALYSIS}{harmony.ANSWER}42", f"{harmony.ANSWER}42"], ["42", ANALYSIS]),
    ],
)
def test_a_format(tokenizer, ending, reasoning, allowed, refused):
    tokenizer.chat_template = f"Hi{ending}"
    rendered = render_chat(Chat([{"role": "user", "content": ""}]), tokenizer, Formats(reasoning=reasoning))
    outcomes = [is_allowed(tokenizer, rendered, Grammar("regex", "[0-9]+"), text) for text in allowed + refused]
    assert outcomes == [True] * len(allowed) + [False] * len(refused)
    assert {read_reply([text], **vars(rendered.expected)).text for text in allowed} == {"42"}


@pytest.mark.parametrize(
    ("chosen", "text"),
    [
        (Formats(formats.HERMES, formats.QWEN_THINK), f"<think>Hm {{.</think>\n<tool_call>\n{CALL}"),
        (Formats(formats.QWEN_XML, formats.THINK), f"<think>Hm {{.</think>\n{CALL}"),
        (Formats(formats.HARMONY_CALLS), f"{ANALYSIS}{harmony.ANSWER}{CALL}"),
    ],
)
def test_a_forced_call(tokenizer, chosen, text):
    tokenizer.chat_template = "Hi {{ tools }}"
    rendered = render_chat(Chat([{"role": "user", "content": ""}], [{"name": "f"}], True), tokenizer, chosen)
    assert is_allowed(tokenizer, rendered, None, text)
    assert not is_allowed(tokenizer, rendered, None, text.replace('"f"', '"g"'))
    reply = read_reply(text, **vars(rendered.expected))
    assert [(part.name, part.text) for part in reply.parts] == [("", "Hm {."), ("f", "{}")]


@pytest.mark.parametrize("reasons", [False, True])
@pytest.mark.parametrize("name", WRITERS)
def test_a_reply_with_tools_and_a_schema_is_either_calls_or_fits_it(tokenizer, name, reasons):
    calls = next(each for each in formats.CALL_FORMATS if name.partition(",")[0] in each.names)
    thought, prefix = "<think>Hm {.</think>\n" * reasons, ""
    if calls is formats.HARMONY_CALLS:
        thought, prefix = ANALYSIS * reasons, harmony.ANSWER
    tokenizer.chat_template = "Hi {{ tools }}"
    chat = Chat([{"role": "user", "content": ""}], [{"name": each} for each in SCHEMAS])
    rendered = render_chat(chat, tokenizer, Formats(calls, formats.THINK if reasons else None))
    schema = Grammar("json", '{"type": "object", "properties": {"name": {"type": "integer"}}, "required": ["name"]}')
    replies = WRITERS[name](CALLS), prefix + '{"name": 1}', prefix + '{"name": "x"}', prefix + "Hello"
    assert [is_allowed(tokenizer, rendered, schema, thought + reply) for reply in replies] == [True, True, False, False]
    assert read_reply([thought + replies[1]], **vars(rendered.expected)).text == '{"name": 1}'


def test_a_continued_message_may_be_in_the_middle_of_its_reasoning(tokenizer):
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    for begun, reasoning in (("<think>So", "on."), ("<think>So</think>Yes", "")):
        messages = [{"role": "user", "content": "<think>?"}, {"role": "assistant", "content": begun}]
        chat = Chat(messages, template_options={"continue_final_message": True})
        rendered = render_chat(chat, tokenizer, Formats(reasoning=formats.THINK))
        assert read_reply([" on.</think>"], **vars(rendered.expected)).reasoning == reasoning
