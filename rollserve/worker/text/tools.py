"""Detects a model's tool-call convention, forces calls, and parses calls out of text."""

import json
import re
from dataclasses import dataclass
from typing import Any

from rollserve import limits
from rollserve.protocol import Grammar, ToolCall
from rollserve.worker.text.grammars import json_rule
from rollserve.worker.text.stops import safe_length


@dataclass(frozen=True)
class Convention:
    marker: str  # what begins a call
    forced_prefix: str  # This ends a forced call's prompt, so the JSON comes where the model expects it.
    closer: str = ""  # what may follow a call
    arguments_key: str = "arguments"
    is_marker_optional: bool = False


HERMES = Convention("<tool_call>", "<tool_call>\n", "</tool_call>")
LLAMA3 = Convention("<|python_tag|>", "", ";", "parameters", is_marker_optional=True)
MISTRAL = Convention("[TOOL_CALLS]", "[TOOL_CALLS] [")
PLAIN = Convention("", "")  # Any other model can make only forced calls.

_NAME_THEN_ARGUMENTS = re.compile(r"([\w-]+)(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?(?=\{)")  # Mistral's newer form
_NAME_THEN_MARKERS = re.compile(r"[\w-]+(?:\[CALL_ID\]|(?:\[CALL_ID\]\w+)?\[ARGS\])")  # that form, before the arguments
_STRUCTURE = re.compile(r'[][{}"\\]')
_MARKERS = ("<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")


def convention_of(template: str) -> Convention:
    """A chat template writes earlier calls in the convention that the model was trained on."""
    if "<tool_call>" in template and "<function=" not in template and "<arg_key>" not in template:
        return HERMES
    if "[TOOL_CALLS]" in template:
        return MISTRAL
    return LLAMA3 if "ipython" in template and "<|start_header_id|>" in template else PLAIN


def marker_ids(tokenizer: Any) -> frozenset[int]:
    """Finds the markers that are special tokens, which would be skipped before the parser saw them."""
    return frozenset(i for i, token in tokenizer.added_tokens_decoder.items() if token.content in _MARKERS)


def forcing_grammar(functions: list[dict[str, Any]], convention: Convention) -> Grammar:
    """Allows one call to any of the functions, with arguments that fit its schema."""
    calls, rules = [], []
    for index, function in enumerate(functions):
        opening = f'{{"name": {json.dumps(function["name"])}, "{convention.arguments_key}": '
        calls.append(f'{json.dumps(opening)} arguments{index} "}}"')
        schema = function.get("parameters") or {"additionalProperties": False}
        rules.append(f"arguments{index}: {json_rule({'type': 'object'} | schema)}")
    return Grammar("tool", "\n".join([f"start: {' | '.join(calls)}", *rules]))


class _Brackets:
    """Finds where a JSON array or object ends, in text that arrives in pieces, and reads each piece once."""

    def __init__(self) -> None:
        self.greatest_depth = 0
        self._depth = 0
        self._is_in_string = False
        self._escaped = -1  # the index, in the next piece, of the character after a backslash

    def find_end(self, text: str) -> int | None:
        escaped = self._escaped
        for match in _STRUCTURE.finditer(text):
            if self._is_in_string:
                if match.start() != escaped:
                    escaped = match.end() if match[0] == "\\" else -1
                    self._is_in_string = match[0] != '"'
            elif match[0] in "[{":
                self._depth += 1
                self.greatest_depth = max(self.greatest_depth, self._depth)
            elif self._depth and match[0] in "]}":
                self._depth -= 1
                if not self._depth:
                    return match.end()
            else:
                self._is_in_string = self._depth > 0 and match[0] == '"'
        self._escaped = escaped - len(text)
        return None


class CallParser:
    """Splits text that arrives in pieces into content and calls. Where the pieces are cut makes no difference.

    A call is returned once it is complete. Text that only looked like a call is returned as content.
    """

    def __init__(
        self, convention: Convention, names: frozenset[str], *, is_forced: bool, max_calls: int | None
    ) -> None:
        self._convention = convention
        self._names = names
        self._max_calls = max_calls
        self._num_calls = 0
        self._held: list[str] = []  # read, but not yet known to be content or a call
        self._brackets = _Brackets()
        self._opening: str | None = "" if is_forced else None  # the current call's marker and the blanks before it
        self._is_at_start = True  # true at the reply's start and just after a call

    @property
    def is_done(self) -> bool:
        return self._num_calls == self._max_calls

    def feed(self, text: str, *, is_last: bool = False) -> tuple[str, list[ToolCall]]:
        content, calls = "", list[ToolCall]()
        while not self.is_done:
            if self._opening is None and (is_last or text.strip()):
                said, text = self._read_text(self._with_held(text), is_last)
                content += said
            if self._opening is None or (end := self._brackets.find_end(text)) is None:
                self._held.append(text)
                if is_last:
                    content += (self._opening or "") + self._with_held("")
                break
            closed, text = self._with_held(text[:end]), text[end:]
            is_shallow, self._brackets = self._brackets.greatest_depth <= limits.MAX_JSON_DEPTH, _Brackets()
            if self._convention is MISTRAL and _NAME_THEN_MARKERS.fullmatch(closed.lstrip()):
                self._held.append(closed)
                continue
            found = self._read_calls(closed.lstrip()) if is_shallow else []
            content += "" if found else self._opening + closed
            calls += found
            self._num_calls += len(found)
            self._opening, self._is_at_start = None, bool(found)
        return content, calls

    def _with_held(self, text: str) -> str:
        held, self._held = self._held, []
        return "".join(held) + text

    def _read_text(self, text: str, is_last: bool) -> tuple[str, str]:
        """Returns the content up to the next call, and the rest. Blanks around calls are dropped."""
        convention = self._convention
        if self._is_at_start:
            closer = convention.closer if self._num_calls else ""
            rest = text.lstrip().removeprefix(closer).lstrip()
            if not is_last and (not rest or (closer and closer.startswith(text.strip()))):
                return "", text
            self._is_at_start = False
            text = rest if self._num_calls else text
            if convention.is_marker_optional and rest.startswith("{"):
                self._opening = ""
                return "", text
        start = text.find(convention.marker)
        if start < 0:
            content = text if is_last else text[: safe_length(text, [convention.marker])].rstrip()
            return content, text[len(content) :]
        content, end = text[:start].rstrip(), start + len(convention.marker)
        self._opening = text[len(content) : end]
        return content, text[end:]

    def _read_calls(self, text: str) -> list[ToolCall]:
        """Returns the calls, up to max_calls in all, or none if any item is not a call."""
        named = _NAME_THEN_ARGUMENTS.match(text) if self._convention is MISTRAL else None
        try:
            value = json.loads(text[named.end() :] if named else text, strict=False)
            items = [{"name": named[1], "arguments": value}] if named else value if isinstance(value, list) else [value]
            calls = [call for item in items if (call := self._as_call(item, is_marked=bool(self._opening)))]
        except ValueError:
            return []
        return calls[: self._max_calls and self._max_calls - self._num_calls] if len(calls) == len(items) else []

    def _as_call(self, item: Any, *, is_marked: bool) -> ToolCall | None:
        """Unmarked JSON is a call only if it names a declared function: a model may simply be answering in JSON."""
        if not isinstance(item, dict) or not isinstance(name := item.get("name"), str):
            return None
        arguments = item.get("arguments", item.get("parameters", {}))
        if not isinstance(arguments, dict | str) or not name.isprintable() or not (is_marked or name in self._names):
            return None
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        return ToolCall(name, text.encode(errors="backslashreplace").decode())
