"""Renders messages and tools as a prompt, and picks the reply's grammar and parser."""

import contextlib
import functools
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from rollserve.errors import InvalidRequestError
from rollserve.protocol import Chat, Grammar
from rollserve.worker.text import history
from rollserve.worker.text.grammars import Calls, Lead, forcing_grammar
from rollserve.worker.text.history import Messages
from rollserve.worker.text.replies import harmony
from rollserve.worker.text.replies.formats import (
    HARMONY,
    HARMONY_CALLS,
    MISTRAL,
    PLAIN,
    CallFormat,
    Formats,
    ReasoningFormat,
)
from rollserve.worker.text.replies.parser import Expectation

_PROBE = "Is this shown?"
_THINKING_SWITCHES = ("enable_thinking", "thinking")  # Qwen's name, and DeepSeek's


@dataclass(frozen=True)
class RenderedChat:
    text: str
    grammar: Grammar | None = None
    lead: Lead | None = None  # for that grammar or the request's own
    expected: Expectation | None = None  # None if the reply is plain text
    budget: tuple[int, Lead] | None = None  # the most tokens of reasoning, and its markers


def render_chat(chat: Chat, tokenizer: Any, formats: Formats = Formats()) -> RenderedChat:  # noqa: B008
    if not tokenizer.chat_template:
        raise InvalidRequestError(
            "This model has no chat template, so it cannot take messages. "
            "Send a plain prompt, or start the server with option.chat_template."
        )
    try:
        return _render(chat, tokenizer, formats)
    except InvalidRequestError:
        raise
    except Exception as error:  # A template may raise any exception.
        if (messages := history.with_named_arguments(chat.messages)) != chat.messages:
            return render_chat(msgspec.structs.replace(chat, messages=messages), tokenizer, formats)
        raise InvalidRequestError(f"The model's chat template rejects these messages: {error}") from error


def why_chat_fails(tokenizer: Any) -> str | None:
    """Tries the simplest chat, and returns the cause and the remedy if that fails."""
    try:
        render_chat(Chat([{"role": "user", "content": "Hello"}]), tokenizer)
    except InvalidRequestError as error:
        remedy = ". Correct it, or set option.chat_template" if tokenizer.chat_template else ""
        return f"{str(error).rstrip('.')}{remedy}."
    return None


@functools.lru_cache(maxsize=8)
def _takes_only_parts(tokenizer: Any, template: str) -> bool:
    """The templates of some vision-language models look for a message's parts, and leave a plain text out."""

    def shows(messages: Messages) -> bool:
        with contextlib.suppress(Exception):
            return _PROBE in tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False)
        return False

    plain = [{"role": "user", "content": _PROBE}]
    return not shows(plain) and shows(history.with_parts(plain))


def _render(chat: Chat, tokenizer: Any, formats: Formats) -> RenderedChat:
    has_history = any("tool_calls" in message or message["role"] == "tool" for message in chat.messages)
    template = tokenizer.get_chat_template(tools=[] if chat.functions or has_history else None)
    calls = formats.calls_for(template)
    reasoning = HARMONY if calls is HARMONY_CALLS and (chat.functions or formats.calls) else formats.reasoning
    options = chat.template_options
    if reasoning and (given := [options[name] for name in _THINKING_SWITCHES if name in options]):
        options = dict.fromkeys(_THINKING_SWITCHES, given[0]) | options
    text = _prompt(msgspec.structs.replace(chat, template_options=options), tokenizer, template, calls)

    thinker = reasoning or (formats.reasoning_for(template) if chat.reasoning_budget is not None else None)
    is_off = options.get("enable_thinking") is False
    if thinker and thinker is not HARMONY and is_off and text.rstrip().endswith(thinker.start):
        text += f"\n{thinker.end}\n\n"  # This template knows no way to turn reasoning off.
    lead, budget = _reasoning_lead(reasoning, text, chat), None
    if chat.reasoning_budget is not None and (limited := _reasoning_lead(thinker, text, chat)):
        budget = chat.reasoning_budget, limited
    if not (reasoning or chat.functions):
        return RenderedChat(text, budget=budget)
    expected = Expectation(
        reasoning=reasoning,
        is_reasoning_open=bool(lead and not lead.start),
        calls=calls if chat.functions else PLAIN,
        schemas={function["name"]: function.get("parameters") for function in chat.functions},
        max_calls=None if chat.allows_parallel_calls else 1,
        streams_arguments=chat.streams_arguments or formats.calls is not None,
    )
    if not chat.is_call_forced:
        lead = (lead or Lead())._replace(calls=_free_calls(calls, chat.functions)) if chat.functions else lead
        return RenderedChat(text, None, lead, expected, budget)
    if lead is None:
        text += calls.forced_prefix
    elif not lead.prefix:
        lead = lead._replace(prefix=calls.forced_prefix)
    expected = replace(expected, is_call_forced=True, answer_prefix=lead.prefix if lead else "", max_calls=1)
    return RenderedChat(text, forcing_grammar(chat.functions, calls.arguments_key), lead, expected, budget)


def _reasoning_lead(reasoning: ReasoningFormat | None, prompt: str, chat: Chat) -> Lead | None:
    """Returns None if the reply cannot have reasoning. The template or a continued message may have begun it."""
    if reasoning is None or prompt.rstrip().endswith(reasoning.end):
        return None
    if reasoning is HARMONY:
        return Lead(reasoning.start, reasoning.end, f"{harmony.START}assistant", harmony.ANSWER)
    continued = str(chat.messages[-1]["content"]) if chat.template_options.get("continue_final_message") else ""
    is_open = prompt.rstrip().endswith(reasoning.start) or reasoning.start in continued.rpartition(reasoning.end)[2]
    return Lead("" if is_open else reasoning.start, reasoning.end)


def _free_calls(calls: CallFormat, functions: list[dict[str, Any]]) -> Calls:
    names = [function["name"] for function in functions]
    if calls is HARMONY_CALLS:
        return Calls(harmony.CALL_OPENERS, calls.tokens)
    if calls.unmarked != "{":
        return Calls((*calls.markers, *(f"{calls.unmarked}{name}(" for name in names if calls.unmarked)), calls.tokens)
    fields = {"name": {"enum": names}, calls.arguments_key: {"type": "object"}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    return Calls(calls.markers, calls.tokens, schema)


def _prompt(chat: Chat, tokenizer: Any, template: str, calls: CallFormat) -> str:
    def apply(messages: Messages, declared: list[dict[str, Any]] | None) -> str:
        options = {"add_generation_prompt": not chat.template_options.get("continue_final_message")}
        own = {"chat_template": template, "tools": declared, "tokenize": False}
        messages = history.with_parts(messages) if _takes_only_parts(tokenizer, template) else messages
        return str(tokenizer.apply_chat_template(messages, **own, **options | chat.template_options))

    messages = history.with_short_ids(chat.messages) if calls is MISTRAL else chat.messages
    messages = history.with_thinking(messages) if calls is HARMONY_CALLS else messages
    # Some templates write only the tool declarations, and silently drop earlier calls.
    messages = messages if "tool_calls" in template else history.as_plain_turns(messages)

    def without_tools() -> str:
        try:
            return apply(messages, None)
        except TypeError:  # A template that is only for tools may need a list of them.
            return apply(messages, [])

    if not chat.functions:
        return without_tools()
    text = apply(messages, [{"type": "function", "function": function} for function in chat.functions])
    is_declared = text != without_tools()
    if chat.is_call_forced and not is_declared:
        return apply(history.with_declarations(messages, chat.functions, calls.arguments_key), None)
    if not (chat.is_call_forced or (is_declared and calls is not PLAIN)):
        problem = "writes calls in no way that rollserve knows" if is_declared else "has no place for tools"
        remedy = "set option.tool_call_parser" if is_declared else "set option.chat_template to one that has"
        raise InvalidRequestError(
            f"This model cannot choose whether to call a tool: its chat template {problem}. "
            f'Set tool_choice to "required" or to one function, or {remedy}.'
        )
    return text
