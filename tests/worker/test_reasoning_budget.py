"""A request's limit on reasoning, with a real model whose template opens a thought that it would never end."""

import json

import msgspec
import pytest

from tests.support import models
from tests.support.generating import Generating

TEMPLATE = "<|im_start|>user\n{{ messages[0].content }}<|im_end|>\n<|im_start|>assistant\n<think>"
BODY = {"messages": [{"role": "user", "content": "Count from 1 to 50, twice."}], "temperature": 0, "max_tokens": 24}
BODY |= {"ignore_eos": True, "logprobs": True, "return_tokens_as_token_ids": True}
BUDGET = {"thinking_token_budget": 8}


def thinker(**environ):
    return Generating(models.download(models.SMOLLM), OPTION_CHAT_TEMPLATE=TEMPLATE, **environ)


@pytest.fixture(scope="module")
def generating():
    return thinker(OPTION_REASONING_PARSER="deepseek_r1")


def message_of(reply):
    return reply["choices"][0]["message"]


def test_the_answer_begins_where_the_budget_ends(generating):
    endless, cut = (message_of(generating(BODY | {"max_tokens": length})) for length in (24, 8))
    assert (endless["content"], endless["reasoning"].startswith(cut["reasoning"])) == (None, True)
    reply = generating(BODY | BUDGET)
    assert message_of(reply)["reasoning"] == cut["reasoning"]
    assert message_of(reply)["content"]
    assert reply["usage"]["completion_tokens"] == len(reply["choices"][0]["logprobs"]["content"]) == 24
    assert "reasoning" not in message_of(generating(BODY | {"thinking_token_budget": 0}))


def test_a_format_applies_after_it(generating):
    schema = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
    reply = generating(BODY | BUDGET | {"ignore_eos": False, "guided_json": schema})
    assert json.loads(message_of(reply)["content"])["n"] in (1, 2)


@pytest.mark.parametrize("num_sent", [3, 8, 9, 11, 15])
def test_a_crash_changes_nothing(generating, num_sent):
    (generation,) = generating.parse(BODY | BUDGET).generations
    token_ids = [token.id for token in generating.run([generation])[0].tokens]
    (rest,) = generating.run([msgspec.structs.replace(generation, resumed=token_ids[:num_sent])])
    assert [token.id for token in rest.tokens] == token_ids[num_sent:]


def test_it_holds_with_speculation_and_without_a_parser(generating):
    split = message_of(generating(BODY | BUDGET))
    whole = message_of(thinker(OPTION_SPECULATIVE_MODEL="[ngram]")(BODY | BUDGET))["content"]
    assert [part.strip() for part in whole.split("</think>", 1)] == [split["reasoning"], split["content"].strip()]
