"""Qwen3-Coder's calls, whose arguments are bare text in tags. The function's schema says which are strings."""

import json
from typing import Any

from rollserve.worker.text.replies.json_calls import NAME
from rollserve.worker.text.replies.parts import Parts, is_name, to_json
from rollserve.worker.text.replies.python_calls import literal_as_json
from rollserve.worker.text.replies.reader import Reader, Reading

FUNCTION, PARAMETER = "<function=", "<parameter="

# The model sometimes leaves a parameter unclosed.
_VALUE_ENDS = ("\n</parameter>", "</parameter>", f"\n{PARAMETER}", "\n</function>")
_JSON_TYPES = {"object": dict, "array": list, "boolean": bool, "integer": int, "number": int | float}


def read_tags(reader: Reader, parts: Parts, marker: str) -> Reading[bool]:
    if marker != FUNCTION and not (yield from reader.skip(FUNCTION)):
        return False
    if not ((name := (yield from reader.run_of(NAME))) and (yield from reader.skip(">"))):
        return False
    parts.begin_call(name)
    separator = "{"
    while (yield from reader.skip(PARAMETER)):
        if not is_name(key := (yield from reader.text_until(">"))):
            return False
        parts.add_arguments(f"{separator}{to_json(key)}: ")
        if not (yield from _read_value(reader, parts, _types_of(parts.schemas.get(name), key))):
            return False
        separator = ", "
    if not (yield from reader.skip("</function>")):
        return False
    parts.add_arguments("{}" if separator == "{" else "}")
    return parts.end_call()


def _read_value(reader: Reader, parts: Parts, types: set[str]) -> Reading[bool]:
    if (yield from reader.is_at("\n")) and not (yield from reader.is_at(*_VALUE_ENDS)):
        yield from reader.text_until("\n")
    if types == {"string"}:
        parts.add_arguments('"')
        if not (yield from reader.until(_VALUE_ENDS, lambda text: parts.add_arguments(to_json(text)[1:-1]))):
            return False
        parts.add_arguments('"')
    else:
        pieces: list[str] = []
        if not (yield from reader.until(_VALUE_ENDS, pieces.append)):
            return False
        parts.add_arguments(_typed("".join(pieces), types))
    yield from reader.skip("</parameter>")
    return True


def _typed(text: str, types: set[str]) -> str:
    """Text that is none of the declared types stays a string."""
    if (written := literal_as_json(text)) is not None:
        value = json.loads(written)
        allowed = [_JSON_TYPES[name] for name in types & _JSON_TYPES.keys()]
        if not types or (value is None and types != {"string"}) or any(isinstance(value, kind) for kind in allowed):
            return written
    return to_json(text)


def _types_of(schema: Any, key: str | None) -> set[str]:
    """The JSON types that a parameter may have. An undeclared one is a string, and an empty set allows any."""
    properties = schema.get("properties") if isinstance(schema, dict) else None
    if not (isinstance(properties, dict) and key in properties):
        return {"string"}
    types, pending, seen = set[str](), [properties[key]], set[int]()
    while pending:
        if isinstance(node := pending.pop(), list):
            pending += node
        elif isinstance(node, str):
            types.add(node)
        elif isinstance(node, dict) and id(node) not in seen:
            seen.add(id(node))
            pending += (node.get(field) for field in ("type", "anyOf", "oneOf", "allOf"))
            pending.append(_referenced(schema, node.get("$ref")))
            if isinstance(node.get("enum"), list) and any(isinstance(each, str) for each in node["enum"]):
                types.add("string")
    return types


def _referenced(schema: Any, reference: object) -> Any:
    if not (isinstance(reference, str) and reference.startswith("#/")):
        return None
    for step in reference.split("/")[1:]:
        schema = schema.get(step) if isinstance(schema, dict) else None
    return schema
