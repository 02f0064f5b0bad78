"""Writes tool calls in every format, and drives the parser of replies."""

import json

from rollserve.dialects.transcript import Transcript
from rollserve.protocol import Update
from rollserve.worker.text.replies.parser import Expectation, ReplyParser

PROPERTIES = {
    "city": {"$ref": "#/$defs/place"},
    "days": {"type": "integer"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "tags": {"type": "array"},
    "hot": {"type": "boolean"},
}
SCHEMAS = {"weather": {"properties": PROPERTIES, "$defs": {"place": {"type": "string"}}}, "clock": None}
ARGUMENTS = {"city": '12 "Zürich", }\n\\)', "days": 3, "note": None, "tags": ["a", {"b": 1.5}], "hot": True}
CALLS = [("weather", ARGUMENTS), ("clock", {})]


def deepseek(name):
    return "<\uff5c" + name.replace(" ", "\u2581") + "\uff5c>"


def objects(calls, key="arguments"):
    return [json.dumps({"name": name, key: arguments}, ensure_ascii=key != "parameters") for name, arguments in calls]


def tags(name, arguments):
    values = {key: value if isinstance(value, str) else repr(value) for key, value in arguments.items()}
    listed = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{listed}</function>\n</tool_call>\n"


def python(calls):
    return "[" + ", ".join(f"{n}({', '.join(f'{key}={value!r}' for key, value in a.items())})" for n, a in calls) + "]"


def section(calls, write):
    inner = "".join(deepseek("tool call begin") + write(n, json.dumps(a)) + deepseek("tool call end") for n, a in calls)
    return deepseek("tool calls begin") + inner + deepseek("tool calls end")


SEPARATOR = deepseek("tool sep")
WRITERS = {
    "hermes": lambda calls: "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in objects(calls)),
    "qwen3_json, unclosed": lambda calls: "</tool_call>".join(f"<tool_call>{each}" for each in objects(calls)),
    "qwen3_coder": lambda calls: "".join(tags(*call) for call in calls),
    "qwen3_xml, bare": lambda calls: "".join(tags(*call) for call in calls).replace("<tool_call>\n", ""),
    "llama3_json": lambda calls: "; ".join(objects(calls, "parameters")),
    "llama4_json, marked": lambda calls: "<|python_tag|>" + "; ".join(objects(calls)),
    "pythonic": python,
    "llama4_pythonic": lambda calls: f"<|python_start|>{python(calls)}<|python_end|>",
    "mistral": lambda calls: f"[TOOL_CALLS][{', '.join(objects(calls))}]",
    "mistral, v11": lambda calls: "".join(f"[TOOL_CALLS]{n}[ARGS]{json.dumps(a)}" for n, a in calls),
    "deepseek_v31": lambda calls: section(calls, lambda n, a: f"{n}{SEPARATOR}{a}"),
    "deepseek_v3": lambda calls: section(calls, lambda n, a: f"function{SEPARATOR}{n}\n```json\n{a}\n```"),
    "openai": lambda calls: (
        "<|end|><|start|>assistant".join(
            f"<|channel|>commentary to=functions.{n} <|constrain|>json<|message|>{json.dumps(a)}" for n, a in calls
        )
        + "<|call|>"
    ),
}


def read_reply(pieces, *, is_cut_short=False, **expected):
    parser, transcript = ReplyParser(Expectation(**expected)), Transcript()
    for piece in pieces:
        transcript.record(Update(0, parts=parser.feed(piece)))
    transcript.record(Update(0, parts=parser.finish(is_cut_short=is_cut_short)))
    return transcript


def in_pieces(text, size):
    return [text[at : at + size] for at in range(0, len(text), size)]
