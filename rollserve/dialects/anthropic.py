"""Anthropic's /v1/messages, and its count of tokens."""

import contextlib
import uuid
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from rollserve import limits
from rollserve.bodies.payloads import check_json_size
from rollserve.config.model import ModelConfig
from rollserve.dialects import messages
from rollserve.dialects.errors import anthropic_error
from rollserve.dialects.formats import NamedSchema, ResponseFormat
from rollserve.dialects.messages import Effort, FunctionName, TemplateKeywords
from rollserve.dialects.openai import NamedParameters, sampling_defaults
from rollserve.dialects.parameters import Count, read
from rollserve.dialects.parts_call import Event, PartsCall
from rollserve.dialects.transcript import Part, Transcript
from rollserve.errors import InvalidRequestError, RequestError
from rollserve.unsupported import UNSUPPORTED, names

_ALIASES = {"stop_sequences": "stop"}
_HARMLESS = ("metadata", "service_tier", "cache_control", "context_management", "inference_geo", "speed")
_UNSUPPORTED = {**UNSUPPORTED, **names("container", "mcp_servers")}
_BILLING = "x-anthropic-billing-header"  # Its hash changes with each request, which would defeat the prefix cache.
_CHOICES: dict[str, messages.ToolChoice] = {"auto": "auto", "any": "required", "none": "none"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"  # Clients send a block of thinking back only if it has one.


class Source(msgspec.Struct):
    type: str
    data: str = ""
    url: str = ""


class Block(msgspec.Struct):
    type: str
    text: str | None = None
    thinking: str = ""
    source: Source | None = None
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    content: "str | list[Block] | None" = None
    is_error: bool | None = None


class Turn(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]


class InputTool(msgspec.Struct):
    name: FunctionName
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None


class ToolUse(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(msgspec.Struct):
    type: str
    budget_tokens: Count | None = None


class OutputFormat(msgspec.Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(msgspec.Struct):
    effort: Effort | None = None
    format: OutputFormat | None = None


class MessagesRequest(NamedParameters, kw_only=True):
    messages: Annotated[list[Turn], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]
    max_tokens: Count | None = None
    system: str | list[Block] = ""
    tools: Annotated[list[InputTool], Meta(max_length=limits.MAX_TOOLS)] = []
    tool_choice: ToolUse = msgspec.field(default_factory=ToolUse)
    thinking: Thinking | None = None
    output_config: OutputConfig = msgspec.field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None
    chat_template_kwargs: TemplateKeywords = {}


class MessagesCall(PartsCall):
    def __init__(self, body: dict[str, Any], model: ModelConfig) -> None:
        defaults = sampling_defaults(model)
        request = read(
            body, MessagesRequest, aliases=_ALIASES, unsupported=_UNSUPPORTED, harmless=_HARMLESS, defaults=defaults
        )
        if form := request.output_config.format or request.output_format:
            request.response_format = ResponseFormat(form.type, NamedSchema(form.schema))
        turns = [*([Turn("system", request.system)] if request.system else []), *request.messages]
        dialog = [message for turn in turns for message in _chat_messages(turn)]
        is_thinking = request.thinking.type != "disabled" if request.thinking else None
        options = messages.thinking_options(request.output_config.effort, is_thinking)
        if dialog and dialog[-1]["role"] == "assistant" and dialog[-1]["content"] and "tool_calls" not in dialog[-1]:
            options["continue_final_message"] = True
        chat = messages.to_chat(dialog, "messages")
        options |= request.chat_template_kwargs
        budget = request.thinking.budget_tokens if request.thinking else None
        chat = msgspec.structs.replace(chat, template_options=options, reasoning_budget=budget)
        use, tools = request.tool_choice, list(map(_tool, request.tools))
        choice = _CHOICES.get(use.type) or messages.Tool(messages.Function(use.name))
        chat = messages.with_tools(chat, tools, choice, parallel=not use.disable_parallel_tool_use)
        super().__init__(request, chat, model, request.max_tokens)
        self._id = f"msg_{uuid.uuid4().hex}"

    def whole(self, transcripts: list[Transcript]) -> object:
        (transcript,) = transcripts
        return self._message(transcript, list(map(_block, transcript.parts))) | _ending(transcript)

    def first_events(self, transcript: Transcript) -> Iterable[Event]:
        message = self._message(transcript, []) | {"stop_reason": None, "stop_sequence": None}
        return [{"type": "message_start", "message": message}]

    def opening(self, index: int, empty: Part) -> Iterable[Event]:
        return [{"type": "content_block_start", "index": index, "content_block": _block(empty)}]

    def delta(self, index: int, kind: str, text: str) -> Event:
        name, field = _DELTAS[kind]
        return {"type": "content_block_delta", "index": index, "delta": {"type": name, field: text}}

    def closing(self, index: int, transcript: Transcript) -> Iterator[Event]:
        if transcript.parts[index].kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}

    def last_events(self, transcript: Transcript) -> Iterable[Event]:
        ending = {"type": "message_delta", "delta": _ending(transcript), "usage": _usage(transcript)}
        return [ending, {"type": "message_stop"}]

    def error_chunk(self, error: RequestError) -> object:
        return anthropic_error(error)[1]

    def _message(self, transcript: Transcript, content: list[Event]) -> Event:
        envelope = {"id": self._id, "type": "message", "role": "assistant", "model": self.model_name}
        return {**envelope, "content": content, "usage": _usage(transcript)}


class CountTokensCall(MessagesCall):
    def __init__(self, body: dict[str, Any], model: ModelConfig) -> None:
        super().__init__(body | {"stream": False}, model)
        self.generations = [msgspec.structs.replace(self.generations[0], only_tokenize=True)]

    def whole(self, transcripts: list[Transcript]) -> object:
        return {"input_tokens": transcripts[0].prompt.num_tokens}


def _block(part: Part) -> Event:
    if part.kind == "text":
        return {"type": "text", "text": part.text}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": part.text, "signature": _SIGNATURE if part.text else ""}
    arguments = {}  # if the model wrote no valid object
    with contextlib.suppress(msgspec.DecodeError, InvalidRequestError):
        check_json_size(part.text, "The call")
        arguments = msgspec.json.decode(part.text, type=dict)
    return {"type": "tool_use", "id": messages.new_call_id(), "name": part.name, "input": arguments}


def _ending(transcript: Transcript) -> Event:
    reason = {"length": "max_tokens", "stop_sequence": "stop_sequence"}.get(transcript.finish or "")
    return {
        "stop_reason": reason or ("tool_use" if transcript.calls else "end_turn"),
        "stop_sequence": transcript.stop or None,
    }


def _usage(transcript: Transcript) -> Event:
    num_cached = transcript.prompt.num_cached_tokens
    return {
        "input_tokens": transcript.prompt.num_tokens - num_cached,
        "cache_read_input_tokens": num_cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": len(transcript.tokens),
    }


def _tool(tool: InputTool) -> messages.Tool:
    if tool.type not in (None, "custom"):
        raise InvalidRequestError(
            f"The tool {tool.name} is of type {tool.type[:40]!r}. Send only tools with an input_schema."
        )
    return messages.Tool(messages.Function(tool.name, tool.description, tool.input_schema))


def _chat_messages(turn: Turn) -> Iterator[dict[str, Any]]:
    """The results of tools, which a user's turn begins with, become messages of their own."""
    message: dict[str, Any] = {"role": turn.role, "content": []}
    has_results = False
    for block in _blocks(turn.content):
        if block.type == "tool_result":
            content, has_results = list(map(_chat_part, _blocks(block.content or ""))), True
            failure = [{"type": "text", "text": "The tool failed:"}] if block.is_error else []
            yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": failure + content}
        elif block.type == "tool_use":
            call = {"id": block.id, "function": {"name": block.name, "arguments": block.input}}
            message.setdefault("tool_calls", []).append(call)
        elif block.type in ("thinking", "redacted_thinking"):
            message["reasoning_content"] = message.get("reasoning_content", "") + block.thinking
        elif not (turn.role == "system" and (block.text or "").startswith(_BILLING)):
            message["content"].append(_chat_part(block))
    if message["content"] or not (has_results or turn.role == "system"):
        yield message


def _blocks(content: str | list[Block]) -> list[Block]:
    return content if isinstance(content, list) else [Block("text", content)] if content else []


def _chat_part(block: Block) -> dict[str, Any]:
    if block.type == "text" and block.text is not None:
        return {"type": "text", "text": block.text}
    if block.type == "image" and (source := block.source) and source.type in ("base64", "url"):
        return {"type": "image_url", "image_url": source.url if source.type == "url" else f"data:;base64,{source.data}"}
    raise InvalidRequestError(
        f"A block of type {block.type[:40]!r} cannot be read. Send text, thinking, tool_use, tool_result, or an image "
        "in base64 or by URL."
    )
