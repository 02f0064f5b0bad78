"""Calls that are written as a Python list, such as `[f(a=1, b="x"), g()]`. Nothing is evaluated but literals."""

import ast
import json
import re
import warnings

from rollserve.worker.text.replies.json_calls import NAME
from rollserve.worker.text.replies.parts import Parts, to_json
from rollserve.worker.text.replies.reader import Reader, Reading

_PLAIN = re.compile(r"""[^][(){},"']*""")
_JSON_NAMES = {"true": True, "false": False, "null": None}


def read_list(reader: Reader, parts: Parts, marker: str) -> Reading[bool]:
    if not (yield from reader.skip("[")):
        return False
    while (is_call := (yield from _read_call(reader, parts, marker))) and (yield from reader.skip(",")):
        yield from reader.blanks()
        if (yield from reader.is_at("]")):
            break
    return is_call and bool((yield from reader.skip("]")))


def literal_as_json(text: str) -> str | None:
    """Takes JSON, Python, or a mix of their words. Returns None for anything else."""
    try:
        return to_json(json.loads(text, strict=False))
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):  # of escapes such as \d
            return to_json(ast.literal_eval(_JsonNames().visit(ast.parse(text.strip(), mode="eval"))))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


class _JsonNames(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_NAMES[node.id]) if node.id in _JSON_NAMES else node


def _read_call(reader: Reader, parts: Parts, marker: str) -> Reading[bool]:
    yield from reader.blanks()
    name = yield from reader.run_of(NAME)
    if not ((name in parts.schemas or (marker and name)) and (yield from reader.skip("("))):
        return False
    parts.begin_call(name)
    separator = "{"
    while not (yield from reader.skip(")")):
        key = yield from reader.run_of(NAME)
        if not (key and (yield from reader.skip("=")) and (value := literal_as_json((yield from _source(reader))))):
            return False
        parts.add_arguments(f"{separator}{to_json(key)}: {value}")
        separator = ", "
        yield from reader.skip(",")
    parts.add_arguments("{}" if separator == "{" else "}")
    return parts.end_call()


def _source(reader: Reader) -> Reading[str]:
    """Reads one argument's value, up to the comma or the parenthesis that follows it."""
    pieces, depth = list[str](), 0
    while True:
        pieces.append((yield from reader.run_of(_PLAIN)))
        if not depth and (yield from reader.is_at(",", ")", "]", "}")):
            return "".join(pieces)
        if not (sign := (yield from reader.skip('"""', "'''", *"\"'[](){},"))):
            return ""
        pieces.append(sign)
        depth += (sign in "[({") - (sign in "])}")
        while sign[0] in "\"'" and (end := (yield from reader.until(("\\\\", f"\\{sign[0]}", sign), pieces.append))):
            pieces.append((yield from reader.skip(end)))
            if end == sign:
                break
