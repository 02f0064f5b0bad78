"""Tool calls in the ways that models write them: finding the way, forcing a call, and reading calls out of text."""

import json
import re
from dataclasses import dataclass
from typing import Any

from rollserve.protocol import Grammar, ToolCall
from rollserve.worker.grammars import json_rule
from rollserve.worker.stops import safe_length


@dataclass(frozen=True)
class Convention:
    marker: str  # what begins a call
    lead_in: str  # put after the prompt when a call is forced, so that the JSON comes where the model expects it
    closer: str = ""  # what may follow a call
    arguments_key: str = "arguments"
    is_marker_optional: bool = False


HERMES = Convention("<tool_call>", "<tool_call>\n", "</tool_call>")
LLAMA3 = Convention("<|python_tag|>", "", ";", "parameters", is_marker_optional=True)
MISTRAL = Convention("[TOOL_CALLS]", "[TOOL_CALLS] [")
PLAIN = Convention("", "")  # for a model with none of these, whose calls can only be forced

_NAME_THEN_ARGUMENTS = re.compile(r"([\w-]+)(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?(?=\{)")  # Mistral's newer form
_VISIBLE = ("<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")


def convention_of(template: str) -> Convention:
    """From the text of a chat template, which writes earlier calls the way that the model was trained to."""
    if "<tool_call>" in template and "<function=" not in template and "<arg_key>" not in template:
        return HERMES
    if "[TOOL_CALLS]" in template:
        return MISTRAL
    return LLAMA3 if "ipython" in template and "<|start_header_id|>" in template else PLAIN


def marker_ids(tokenizer: Any) -> frozenset[int]:
    """The markers that are special tokens here, and so would be skipped before the parser saw them."""
    return frozenset(i for i, token in tokenizer.added_tokens_decoder.items() if token.content in _VISIBLE)


def forcing_grammar(functions: list[dict[str, Any]], convention: Convention) -> Grammar:
    """One call of one of these functions, with arguments that fit its schema."""
    calls, rules = [], []
    for index, function in enumerate(functions):
        opening = f'{{"name": {json.dumps(function["name"])}, "{convention.arguments_key}": '
        calls.append(f'{json.dumps(opening)} arguments{index} "}}"')
        schema = function.get("parameters") or {"additionalProperties": False}
        rules.append(f"arguments{index}: {json_rule({'type': 'object'} | schema)}")
    return Grammar("tool", "\n".join([f"start: {' | '.join(calls)}", *rules]))


class CallParser:
    """Splits text that arrives in pieces into content and calls. How it is cut makes no difference.

    A call is given once it is complete. What looked like one and was not is given back as content.
    """

    def __init__(
        self, convention: Convention, names: frozenset[str], *, is_forced: bool, max_calls: int | None
    ) -> None:
        self._convention = convention
        self._names = names
        self._max_calls = max_calls
        self._num_calls = 0
        self._buffer = ""
        self._opening: str | None = "" if is_forced else None  # of the call being read: its marker, and blanks before
        self._is_at_start = True  # of the reply, or just after a call

    @property
    def is_done(self) -> bool:
        return self._num_calls == self._max_calls

    def feed(self, text: str, *, is_last: bool = False) -> tuple[str, list[ToolCall]]:
        self._buffer += text
        content, calls = "", list[ToolCall]()
        while not self.is_done:
            if self._opening is None:
                content += self._read_text(is_last)
                if self._opening is None:
                    break
            if (found := self._read_calls()) is None:
                if is_last:
                    content += self._opening + self._buffer
                break
            if isinstance(found, str):
                content += found
            else:
                calls += found
        return content, calls

    def _read_text(self, is_last: bool) -> str:
        """Up to the next call, if one begins. Blanks are held, since those around calls are no part of the content."""
        convention, text = self._convention, self._buffer
        if self._is_at_start:
            closer = convention.closer if self._num_calls else ""
            rest = text.lstrip().removeprefix(closer).lstrip()
            if not is_last and (not rest or (closer and closer.startswith(text.strip()))):
                return ""
            self._is_at_start = False
            text = rest if self._num_calls else text
            if convention.is_marker_optional and rest.startswith("{"):
                self._opening, self._buffer = "", text
                return ""
        start = text.find(convention.marker)
        if start < 0 and is_last:
            self._buffer = ""
            return text
        content = text[: start if start >= 0 else safe_length(text, [convention.marker])].rstrip()
        if start >= 0:
            end = start + len(convention.marker)
            self._opening, self._buffer = text[len(content) : end], text[end:]
        else:
            self._buffer = text[len(content) :]
        return content

    def _read_calls(self) -> list[ToolCall] | str | None:
        """The calls at the start of the buffer; or its text, if it is JSON and no call; or None if it is unfinished."""
        text = self._buffer.lstrip()
        named = _NAME_THEN_ARGUMENTS.match(text) if self._convention is MISTRAL else None
        body = text[named.end() :] if named else text
        if not body.startswith(("{", "[")):
            return None
        try:
            value, end = json.JSONDecoder(strict=False).raw_decode(body)
        except (ValueError, RecursionError):
            return None
        opening, consumed = self._opening or "", self._buffer[: len(self._buffer) - len(body) + end]
        self._opening, self._buffer = None, body[end:]
        items = [{"name": named[1], "arguments": value}] if named else value if isinstance(value, list) else [value]
        calls = [call for item in items if (call := self._as_call(item, is_marked=bool(opening)))]
        if not calls or len(calls) < len(items):
            return opening + consumed
        calls = calls[: self._max_calls and self._max_calls - self._num_calls]
        self._num_calls += len(calls)
        self._is_at_start = True
        return calls

    def _as_call(self, item: Any, *, is_marked: bool) -> ToolCall | None:
        """Unmarked JSON is a call only if it names a declared function: a model may simply be answering in JSON."""
        if not isinstance(item, dict) or not isinstance(name := item.get("name"), str):
            return None
        arguments = item.get("arguments", item.get("parameters", {}))
        if not isinstance(arguments, dict | str) or not name.isprintable() or not (is_marked or name in self._names):
            return None
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return ToolCall(name, text.encode(errors="backslashreplace").decode())
