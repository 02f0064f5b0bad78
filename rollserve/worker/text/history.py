"""Rewrites a chat's messages for templates that cannot take them as they are."""

import hashlib
import json
from typing import Any

_MISTRAL_ID_LENGTH = 9

Messages = list[dict[str, Any]]


def with_parts(messages: Messages) -> Messages:
    return [message | {"content": _parts(message["content"])} for message in messages]


def with_thinking(messages: Messages) -> Messages:
    """gpt-oss's template has its own name for reasoning, and takes it only in place of a call's text."""
    return [
        {"thinking": message["reasoning_content"]} | message
        if "reasoning_content" in message and not message["content"]
        else message
        for message in messages
    ]


def with_declarations(messages: Messages, functions: list[dict[str, Any]], arguments_key: str) -> Messages:
    """Lists the functions in the last user turn, which every template renders."""
    listing = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
    form = f'{{"name": ..., "{arguments_key}": ...}}'
    last = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)
    content = _joined([f"Answer by calling one of these functions, as {form}:\n{listing}\n", messages[last]["content"]])
    return [*messages[:last], messages[last] | {"content": content}, *messages[last + 1 :]]


def as_plain_turns(messages: Messages) -> Messages:
    """Calls become the assistant's text, and their results the user's."""
    turns: list[Messages] = []
    follows_result = False
    for message in messages:
        role, content = message["role"], message["content"]
        if calls := message.get("tool_calls"):
            lines = (json.dumps(call["function"], ensure_ascii=False) for call in calls)
            message = {"role": role, "content": _joined(list(filter(None, [content, *lines])))}
        elif role == "tool":
            message = {
                "role": "user",
                "content": _joined(["The function returned: ", content, "\nNow answer in words."], ""),
            }
        if follows_result and message["role"] == "user":  # Many templates need the roles to alternate.
            turns[-1].append(message)
        else:
            turns.append([message])
        follows_result = role == "tool"
    return [parts[0] | {"content": _joined([part["content"] for part in parts])} for parts in turns]


def with_named_arguments(messages: Messages) -> Messages:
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


def with_short_ids(messages: Messages) -> Messages:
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


def _parts(content: str | list[Any]) -> list[Any]:
    return content if isinstance(content, list) else [{"type": "text", "text": content or ""}]


def _joined(contents: list[Any], separator: str = "\n") -> str | list[Any]:
    if all(isinstance(content, str) for content in contents):
        return separator.join(contents)
    return [part for content in contents for part in (*_parts(separator), *_parts(content))][1:]
