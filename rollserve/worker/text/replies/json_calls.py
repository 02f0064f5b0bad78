"""Calls whose arguments are JSON: those of Hermes and Qwen, Llama 3, Mistral and DeepSeek.

Each function reads what follows a format's marker, and returns False if that is not a call.
"""

import json
import re
from typing import Any

from rollserve.worker.text.replies.parts import Parts, is_name, to_json
from rollserve.worker.text.replies.reader import Reader, Reading

DEEPSEEK_CALLS, DEEPSEEK_END = (f"<\uff5ctool\u2581calls\u2581{side}\uff5c>" for side in ("begin", "end"))
DEEPSEEK_CALL, DEEPSEEK_CALL_END = (f"<\uff5ctool\u2581call\u2581{side}\uff5c>" for side in ("begin", "end"))
DEEPSEEK_SEPARATOR = "<\uff5ctool\u2581sep\uff5c>"

NAME = re.compile(r"[\w.-]*")


def read_objects(reader: Reader, parts: Parts, marker: str) -> Reading[bool]:
    """Reads `{"name": ..., "arguments": ...}`, or a list of them."""
    if parts.streams_arguments and (yield from reader.skip("[")):
        while (is_call := (yield from _read_object(reader, parts, marker))) and (yield from reader.skip(",")):
            pass
        return is_call and bool((yield from reader.skip("]")))
    return (yield from _read_object(reader, parts, marker))


def read_mistral(reader: Reader, parts: Parts, marker: str) -> Reading[bool]:
    """Newer tokenizers write a name, perhaps an id, and then the arguments."""
    yield from reader.blanks()
    if not (name := (yield from reader.run_of(NAME))):
        return (yield from read_objects(reader, parts, marker))
    if (yield from reader.skip("[CALL_ID]")):
        yield from reader.run_of(NAME)
    yield from reader.skip("[ARGS]")
    return (yield from read_arguments(reader, parts, name))


def read_deepseek(reader: Reader, parts: Parts, marker: str) -> Reading[bool]:
    """V3 writes `function`, the separator, the name and a fenced block. V3.1 has the name before the separator."""
    is_call = False
    while (yield from reader.skip(DEEPSEEK_CALL)):
        name = yield from reader.run_of(NAME)
        yield from reader.skip(DEEPSEEK_SEPARATOR)
        name = (yield from reader.run_of(NAME)) or name
        yield from reader.skip("```json", "```")
        if not (is_call := (yield from read_arguments(reader, parts, name))):
            break
        yield from reader.skip("```")
        yield from reader.skip(DEEPSEEK_CALL_END)
    return is_call


def read_arguments(reader: Reader, parts: Parts, name: str) -> Reading[bool]:
    yield from reader.blanks()
    if not (name and (yield from reader.is_at("{"))):
        return False
    parts.begin_call(name)
    return (yield from reader.bracketed(parts.add_arguments)) and parts.end_call()


def _read_object(reader: Reader, parts: Parts, marker: str) -> Reading[bool]:
    """Unmarked JSON is a call only if it names a declared function: a model may simply be answering in JSON."""
    if parts.streams_arguments:
        place = reader.place
        name = yield from _read_name(reader)
        if name and (marker or name in parts.schemas):
            return (yield from read_arguments(reader, parts, name)) and (yield from _skip_rest(reader))
        reader.rewind(place)
    pieces: list[str] = []
    if not (yield from reader.bracketed(pieces.append)):
        return False
    try:
        value = json.loads("".join(pieces), strict=False)
        calls = [_as_call(item) for item in (value if isinstance(value, list) else [value])]
    except ValueError:
        return False
    if not (marker or all(name in parts.schemas for name, _ in calls)):
        return False
    for name, arguments in calls:
        parts.add_call(name, arguments)
    return bool(calls)


def _read_name(reader: Reader) -> Reading[str]:
    """Reads up to the arguments if the object begins as models write it, and otherwise returns an empty string."""
    for expected in ("{", '"name"', ":", '"'):
        if not (yield from reader.skip(expected)):
            return ""
    name = yield from reader.run_of(NAME)
    for choices in (['"'], [","], ['"arguments"', '"parameters"'], [":"]):
        if not (yield from reader.skip(*choices)):
            return ""
    yield from reader.blanks()
    return name if (yield from reader.is_at("{")) else ""


def _skip_rest(reader: Reader) -> Reading[bool]:
    """Skips the object's other fields. A model sometimes leaves out its last brace."""
    yield from reader.blanks()
    if (yield from reader.is_at("}", ",")):
        yield from reader.bracketed(str, depth=1)
    reader.mark()
    return True


def _as_call(item: Any) -> tuple[str, str]:
    arguments = item.get("arguments", item.get("parameters", {})) if isinstance(item, dict) else None
    if not (isinstance(arguments, dict | str) and is_name(item.get("name"))):
        raise ValueError("it is not a call")
    text = arguments.encode(errors="backslashreplace").decode() if isinstance(arguments, str) else to_json(arguments)
    return item["name"], text
