"""Renders a chat template, in the Jinja environment that such templates are written for."""

import functools
import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

Message = dict[str, Any]

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # Templates and clients use all three.
_END_MARK = "CONTINUE_FINAL_MESSAGE_TAG"


class _GenerationBlock(Extension):
    """{% generation %} marks the assistant's text for training, and changes nothing in a prompt."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter sorts the keys, and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@functools.lru_cache(maxsize=8)
def compile_template(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda shape: datetime.now().strftime(shape)}
    return environment.from_string(source)


def render(source: str, messages: list[Message], variables: Mapping[str, Any], *, continues: bool | str = False) -> str:
    """With `continues`, the text ends where the last message's content does, or the field that it names."""
    if not messages:
        raise ValueError("there are no messages")
    messages = list(map(_as_templates_expect, messages))
    if not continues:
        return compile_template(source).render(messages=messages, **variables)
    if variables.get("add_generation_prompt"):
        raise ValueError("continue_final_message and add_generation_prompt exclude each other")
    messages[-1], begun = _with_end_mark(messages[-1], continues if isinstance(continues, str) else "content", source)
    text, mark, rest = compile_template(source).render(messages=messages, **variables).rpartition(_END_MARK)
    if not mark or begun.strip() not in text + mark + rest:
        raise ValueError("the template leaves out the message that continue_final_message is to continue")
    return text if rest.startswith(" ") else text.rstrip()  # A template that trims the mark's blank trims the text's.


def _as_templates_expect(message: Message) -> Message:
    message = {name: value for name, value in message.items() if value is not None}
    reasoning = next((message[name] for name in _REASONING_FIELDS if name in message), None)
    return message if reasoning is None else {"thinking": reasoning, **message, "reasoning_content": reasoning}


def _with_end_mark(message: Message, field: str, source: str) -> tuple[Message, str]:
    """Also returns the text that has been begun."""
    if (begun := message.get(field)) is None:
        raise ValueError(f"the last message has no {field} for continue_final_message to continue")
    fields = (
        [name for name in _REASONING_FIELDS if message.get(name) == begun] if field in _REASONING_FIELDS else [field]
    )
    if not any(name in source for name in fields):
        raise ValueError(f"the template does not read the {field} that continue_final_message is to continue")
    if not isinstance(begun, list):
        return message | dict.fromkeys(fields, f"{begun}{_END_MARK} "), begun
    if (index := max((i for i, part in enumerate(begun) if "text" in part), default=None)) is None:
        raise ValueError("the last message has no text for continue_final_message to continue")
    marked = begun[index] | {"text": f"{begun[index]['text']}{_END_MARK} "}
    return message | {field: [*begun[:index], marked, *begun[index + 1 :]]}, begun[index]["text"]
