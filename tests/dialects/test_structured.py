"""Output that ends normally always validates: sampled, on the 135M model, inside one rolling batch."""

import json
import re
from typing import Literal

import jsonschema
import pydantic
import pytest

from tests.support.scripted import journal

SHORT = {"type": "string", "maxLength": 8}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def array(items, fewest=1, most=3):
    return {"type": "array", "items": items, "minItems": fewest, "maxItems": most}


SCHEMAS = [
    {"type": "boolean"},
    {"type": "null"},
    {"type": "integer", "minimum": -50, "maximum": -10},
    {"type": "integer", "exclusiveMinimum": 0, "maximum": 1000, "multipleOf": 7},
    {"type": "number", "minimum": 0.5, "maximum": 2.5, "multipleOf": 0.5},
    {"type": "string", "minLength": 5, "maxLength": 5},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "uuid"},
    {"type": "string", "format": "ipv4"},
    {"enum": ["red", 1, None, [2], {"a": True}]},
    {"enum": ["안녕", "😀", 'say "hi"\n']},
    {"const": {"fixed": [1, 2]}},
    {"type": ["boolean", "null"]},
    array(DIGIT, 4, 4),
    array(array({"type": "boolean"}, 0, 2), 2, 2),
    {"type": "array", "prefixItems": [SHORT, DIGIT], "items": False, "minItems": 2},
    array(record(x=DIGIT)),
    record(),
    record(name=SHORT, age={"type": "integer", "minimum": 1, "maximum": 120}),
    record(**{"a b": DIGIT, "é": DIGIT, "": DIGIT}),
    record(outer=record(middle=record(inner=SHORT))),
    record(tags=array({"enum": ["a", "b", "c"]}), ok={"type": "boolean"}),
    record(must=DIGIT) | {"properties": {"may": SHORT, "must": DIGIT}},
    {"type": "object", "patternProperties": {"^k[0-2]$": DIGIT}, "additionalProperties": False, "maxProperties": 1},
    {"anyOf": [DIGIT, SHORT, record(a=DIGIT)]},
    {"oneOf": [record(kind={"const": "cat"}, lives=DIGIT), record(kind={"const": "dog"}, name=SHORT)]},
    {"allOf": [{"type": "integer", "minimum": 5}, {"maximum": 8}]},
    record(first={"$ref": "#/$defs/point"}, last={"$ref": "#/$defs/point"}) | {"$defs": {"point": record(x=DIGIT)}},
    record(more={"anyOf": [{"type": "boolean"}, DIGIT, {"$ref": "#"}]}),
]


def chat(content="Reply in JSON.", **options):
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 150, "seed": 1, **options}


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


def content(reply):
    assert reply.status == 200, reply.body
    (choice,) = reply.json["choices"]
    assert choice["finish_reason"] == "stop", choice
    return choice["message"]["content"]


def test_thirty_schemas(smollm):
    assert len(SCHEMAS) == 30
    calls = [smollm.send("/v1/chat/completions", chat(seed=seed, **with_schema(s))) for seed, s in enumerate(SCHEMAS)]
    for schema, call in zip(SCHEMAS, calls, strict=True):
        jsonschema.validate(json.loads(content(call.finish())), schema, format_checker=jsonschema.FormatChecker())


def test_the_clients_own_parsing(client):
    class City(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=12)
        country: Literal["France", "Peru"]

    messages = [{"role": "user", "content": "Describe Paris."}]
    reply = client.chat.completions.parse(model="any", messages=messages, response_format=City, temperature=0)
    assert reply.choices[0].message.parsed.country == "France"


def test_a_json_object_a_regex_and_choices(smollm):
    anything = chat('Repeat: {"a": 1}', temperature=0, response_format={"type": "json_object"})
    assert isinstance(json.loads(content(smollm.post("/v1/chat/completions", anything))), dict)
    for options in ({"guided_choice": ["a.b", "é|\n"]}, {"structured_outputs": {"choice": ["a.b", "é|\n"]}}):
        assert content(smollm.post("/v1/chat/completions", chat(**options))) in ("a.b", "é|\n")
    text = smollm.text("An address:", do_sample=True, grammar={"type": "regex", "value": r"\d{3}/[a-c]{2}"})
    assert re.fullmatch(r"\d{3}/[a-c]{2}", text)


def test_other_streams_go_on_while_a_grammar_compiles(echo):
    """The second request is sent after the first and answered before it, which takes a thread for the compiler."""
    fields = {f"k{i}": {"type": "string", "pattern": f"^[a-z]{{{i % 50 + 1}}}$"} for i in range(2000)}
    slow = echo.begin("slow grammar", stream=True, grammar={"type": "json", "value": record(**fields)})
    echo.get("/ping")
    assert echo.text("quick") == "quick"
    assert slow.finish().status == 200
    assert [prompt for prompt, _ in journal(echo.folder, "add")][-2:] == ["quick", "slow grammar"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (with_schema({"type": "strng"}), "cannot be enforced.*strng"),
        (with_schema({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}), "uniqueItems"),
        (with_schema({"$ref": "http://127.0.0.1:1/schema.json"}), "cannot be enforced"),
        (with_schema({"type": "integer", "minimum": 2, "maximum": 1}), "cannot be enforced"),
        (with_schema({"description": "x" * 200_000}), "the limit is 131072"),
        ({"guided_regex": "(a"}, "unclosed group"),
        ({"guided_json": "{"}, "must be a JSON object"),
        ({"response_format": {"type": "json_schema"}}, "needs the schema"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "more than one format"),
        ({"guided_regex": "a", "stop": "x"}, "stop cannot be combined with a format"),
    ],
)
def test_a_bad_grammar_is_a_400(smollm, options, message):
    reply = smollm.post("/v1/chat/completions", chat(stream=True, **options))
    assert reply.status == 400
    assert re.search(message, reply.json["error"]["message"])
