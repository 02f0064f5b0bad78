"""Renders messages and tools as a prompt, and picks the reply's grammar and parser."""

import contextlib
import functools
import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from rollserve.errors import InvalidRequestError
from rollserve.protocol import Chat, Grammar
from rollserve.worker.text import tools
from rollserve.worker.text.tools import CallParser, Convention

_MISTRAL_ID_LENGTH = 9

_PROBE = "Is this shown?"


@dataclass(frozen=True)
class RenderedChat:
    text: str
    grammar: Grammar | None = None
    make_parser: Callable[[], CallParser] | None = None  # Each sequence needs a parser of its own.


def render_chat(chat: Chat, tokenizer: Any) -> RenderedChat:
    if not tokenizer.chat_template:
        raise InvalidRequestError(
            "This model has no chat template, so it cannot take messages. "
            "Send a plain prompt, or start the server with option.chat_template."
        )
    try:
        return _render(chat, tokenizer)
    except InvalidRequestError:
        raise
    except Exception as error:  # A template may raise any exception.
        if (messages := _with_named_arguments(chat.messages)) != chat.messages:
            return render_chat(msgspec.structs.replace(chat, messages=messages), tokenizer)
        raise InvalidRequestError(f"The model's chat template rejects these messages: {error}") from error


@functools.lru_cache(maxsize=8)
def _takes_only_parts(tokenizer: Any, template: str) -> bool:
    """The templates of some vision-language models look for a message's parts, and leave a plain text out."""

    def shows(messages: list[dict[str, Any]]) -> bool:
        with contextlib.suppress(Exception):
            return _PROBE in tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False)
        return False

    plain = [{"role": "user", "content": _PROBE}]
    return not shows(plain) and shows(_with_parts(plain))


def _with_parts(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [message | {"content": [{"type": "text", "text": message["content"] or ""}]} for message in messages]


def _render(chat: Chat, tokenizer: Any) -> RenderedChat:
    has_history = any("tool_calls" in message or message["role"] == "tool" for message in chat.messages)
    declared = [{"type": "function", "function": function} for function in chat.functions] or None
    template = tokenizer.get_chat_template(tools=[] if declared or has_history else None)
    convention = tools.convention_of(template)

    def apply(messages: list[dict[str, Any]], declared: list[dict[str, Any]] | None) -> str:
        options = {"add_generation_prompt": not chat.template_options.get("continue_final_message")}
        own = {"chat_template": template, "tools": declared, "tokenize": False}
        messages = _with_parts(messages) if _takes_only_parts(tokenizer, template) else messages
        return str(tokenizer.apply_chat_template(messages, **own, **options | chat.template_options))

    # Some templates write only the tool declarations, and silently drop earlier calls.
    messages = _with_short_ids(chat.messages) if convention is tools.MISTRAL else chat.messages
    messages = messages if "tool_calls" in template else _as_plain_turns(messages)
    if not declared:
        return RenderedChat(apply(messages, None))

    text = apply(messages, declared)
    is_declared = text != apply(messages, None)
    if not chat.is_call_forced:
        if not is_declared or convention is tools.PLAIN:
            raise InvalidRequestError(
                "This model cannot choose whether to call a tool: its chat template "
                + ("writes calls in no way that rollserve can read" if is_declared else "has no place for tools")
                + '. Set tool_choice to "required" or to one function, or serve a model that was trained for tools.'
            )
        return RenderedChat(text, make_parser=partial(_parser, chat, convention))
    if not is_declared:
        text = apply(_with_declarations(messages, chat.functions, convention), None)
    grammar = tools.forcing_grammar(chat.functions, convention)
    return RenderedChat(text + convention.forced_prefix, grammar, partial(_parser, chat, convention))


def _parser(chat: Chat, convention: Convention) -> CallParser:
    names = frozenset(function["name"] for function in chat.functions)
    max_calls = None if chat.allows_parallel_calls and not chat.is_call_forced else 1
    return CallParser(convention, names, is_forced=chat.is_call_forced, max_calls=max_calls)


def _with_declarations(
    messages: list[dict[str, Any]], functions: list[dict[str, Any]], convention: Convention
) -> list[dict[str, Any]]:
    """Lists the functions in the last user turn, which every template renders."""
    listing = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
    form = f'{{"name": ..., "{convention.arguments_key}": ...}}'
    last = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)
    content = f"Answer by calling one of these functions, as {form}:\n{listing}\n\n{messages[last]['content']}"
    return [*messages[:last], messages[last] | {"content": content}, *messages[last + 1 :]]


def _as_plain_turns(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Calls become the assistant's text, and their results the user's."""
    turns: list[list[dict[str, Any]]] = []
    follows_result = False
    for message in messages:
        role, content = message["role"], message["content"]
        if calls := message.get("tool_calls"):
            lines = (json.dumps(call["function"], ensure_ascii=False) for call in calls)
            message = {"role": role, "content": "\n".join(filter(None, [content, *lines]))}
        elif role == "tool":
            message = {"role": "user", "content": f"The function returned: {content}\nNow answer in words."}
        if follows_result and message["role"] == "user":  # Many templates need the roles to alternate.
            turns[-1].append(message)
        else:
            turns.append([message])
        follows_result = role == "tool"
    return [parts[0] | {"content": "\n".join(part["content"] for part in parts)} for parts in turns]


def _with_named_arguments(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Some templates take only an object as a call's arguments, and a call that was cut short has only text."""

    def named(call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        if isinstance(function["arguments"], dict):
            return call
        return call | {"function": function | {"arguments": {"arguments": function["arguments"]}}}

    return [
        message | {"tool_calls": list(map(named, message["tool_calls"]))} if "tool_calls" in message else message
        for message in messages
    ]


def _with_short_ids(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Mistral's templates accept only ids of nine letters and digits, and a history may come from another server."""

    def shorten(item: dict[str, Any], key: str) -> dict[str, Any]:
        given = item.get(key)
        if given is None or (len(given) == _MISTRAL_ID_LENGTH and given.isalnum()):
            return item
        return item | {key: hashlib.sha256(given.encode()).hexdigest()[:_MISTRAL_ID_LENGTH]}

    return [
        message | {"tool_calls": [shorten(call, "id") for call in message["tool_calls"]]}
        if "tool_calls" in message
        else shorten(message, "tool_call_id")
        for message in messages
    ]
