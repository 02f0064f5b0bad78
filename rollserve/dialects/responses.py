"""OpenAI's /v1/responses. The server keeps no history, so each request brings all of it."""

import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from rollserve import limits
from rollserve.config.model import ModelConfig
from rollserve.dialects import messages
from rollserve.dialects.errors import openai_error
from rollserve.dialects.formats import NamedSchema, ResponseFormat
from rollserve.dialects.messages import Effort, FunctionName, TemplateKeywords
from rollserve.dialects.openai import HARMLESS, NamedParameters, sampling_defaults
from rollserve.dialects.parameters import Count, read
from rollserve.dialects.parts_call import Event, PartsCall
from rollserve.dialects.transcript import Part, Transcript
from rollserve.errors import InvalidRequestError, RequestError
from rollserve.unsupported import UNSUPPORTED, names

_HARMLESS = (*(name for name in HARMLESS if name != "metadata"), "stream_options", "max_tool_calls")
_UNSUPPORTED = {**UNSUPPORTED, **names("background", "prompt", "context_management", "top_logprobs", neutral=(0,))}
_STATEFUL = ("previous_response_id", "conversation")
_ECHOED = (
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning", "temperature", "text"),
    *("tool_choice", "tools", "top_p", "truncation"),
)
_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "summary_text", "text", "refusal")
_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
_EVENTS = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}


class ItemPart(msgspec.Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    input_audio: messages.Sound | None = None


class Item(msgspec.Struct):
    type: str = "message"
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | list[ItemPart] | None = None
    summary: list[ItemPart] = []
    call_id: str = ""
    name: str = ""
    arguments: str = "{}"
    output: str | list[ItemPart] = ""


class FlatTool(msgspec.Struct):
    type: str
    name: FunctionName | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class FlatFormat(msgspec.Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: dict[str, Any] | None = None


class TextOptions(msgspec.Struct):
    format: FlatFormat | None = None


class ReasoningOptions(msgspec.Struct):
    effort: Effort | None = None


class ResponsesRequest(NamedParameters, kw_only=True):
    input: str | Annotated[list[Item], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: Annotated[list[FlatTool], Meta(max_length=limits.MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | FlatTool = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = msgspec.field(default_factory=TextOptions)
    reasoning: ReasoningOptions = msgspec.field(default_factory=ReasoningOptions)
    include: list[str] = []
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: Annotated[dict[str, str], Meta(max_length=16)] = {}
    chat_template_kwargs: TemplateKeywords = {}


class ResponsesCall(PartsCall):
    def __init__(self, body: dict[str, Any], model: ModelConfig) -> None:
        if name := next(filter(body.get, _STATEFUL), None):
            raise InvalidRequestError(f"{name} needs a history, and this server keeps none. Send it all in input.")
        defaults = sampling_defaults(model)
        request = read(body, ResponsesRequest, unsupported=_UNSUPPORTED, harmless=_HARMLESS, defaults=defaults)
        if "message.output_text.logprobs" in request.include:
            raise InvalidRequestError("include asks for log-probabilities. Call /v1/chat/completions for those.")
        if form := request.text.format:
            request.response_format = ResponseFormat(form.type, NamedSchema(form.schema))
        options = messages.thinking_options(request.reasoning.effort) | request.chat_template_kwargs
        chat = msgspec.structs.replace(messages.to_chat(_dialog(request), "input"), template_options=options)
        choice = request.tool_choice if isinstance(request.tool_choice, str) else _tool(request.tool_choice)
        chat = messages.with_tools(chat, list(map(_tool, request.tools)), choice, parallel=request.parallel_tool_calls)
        if request.truncation == "auto" and not chat.media:
            request.truncate = request.truncate or -1
        super().__init__(request, chat, model, request.max_output_tokens)
        self._envelope = {name: getattr(request, name) for name in _ECHOED}
        self._envelope |= {"id": f"resp_{uuid.uuid4().hex}", "object": "response", "created_at": int(time.time())}
        self._ids = defaultdict[int, str](messages.new_call_id)  # of each part
        self._num_events = 0

    def whole(self, transcripts: list[Transcript]) -> dict[str, Any]:
        (transcript,) = transcripts
        is_cut = transcript.finish == "length"
        num_input, num_output = transcript.prompt.num_tokens, len(transcript.tokens)
        output = [self._finished_item(index, transcript) for index in range(len(transcript.parts))]
        usage = {
            "input_tokens": num_input,
            "output_tokens": num_output,
            "total_tokens": num_input + num_output,
            "input_tokens_details": {"cached_tokens": transcript.prompt.num_cached_tokens, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": transcript.num_reasoning_tokens},
        }
        details = {"reason": "max_output_tokens"} if is_cut else None
        return self._response("incomplete" if is_cut else "completed", output, usage=usage, incomplete_details=details)

    def first_events(self, transcript: Transcript) -> Iterable[Event]:
        return [self._event(name, response=self._response("in_progress", [])) for name in ("created", "in_progress")]

    def opening(self, index: int, empty: Part) -> Iterator[Event]:
        item = self._item(index, empty, "in_progress")
        added = item | {"content": []} if "content" in item else item
        yield self._event("output_item.added", output_index=index, item=added)
        if empty.kind == "text":
            yield self._part_event("content_part.added", index, empty.kind, part=item["content"][0])

    def delta(self, index: int, kind: str, text: str) -> Event:
        return self._part_event(f"{_EVENTS[kind]}.delta", index, kind, delta=text)

    def closing(self, index: int, transcript: Transcript) -> Iterator[Event]:
        part, item = transcript.parts[index], self._finished_item(index, transcript)
        whole = {"name": part.name, "arguments": part.text} if part.kind == "call" else {"text": part.text}
        yield self._part_event(f"{_EVENTS[part.kind]}.done", index, part.kind, **whole)
        if part.kind == "text":
            yield self._part_event("content_part.done", index, part.kind, part=item["content"][0])
        yield self._event("output_item.done", output_index=index, item=item)

    def last_events(self, transcript: Transcript) -> Iterable[Event]:
        response = self.whole([transcript])
        return [self._event(response["status"], response=response)]

    def error_chunk(self, error: RequestError) -> object:
        """The SDK raises only for an event that has the field `error`."""
        details = openai_error(error)[1]["error"]
        return self._event("", **details) | {"type": "error", "error": details}

    def _response(self, status: str, output: list[Event], **fields: object) -> dict[str, Any]:
        unset = dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage"))
        return self._envelope | unset | {"model": self.model_name, "status": status, "output": output, **fields}

    def _finished_item(self, index: int, transcript: Transcript) -> Event:
        is_cut = transcript.finish == "length" and index == len(transcript.parts) - 1
        return self._item(index, transcript.parts[index], "incomplete" if is_cut else "completed")

    def _item(self, index: int, part: Part, status: str) -> Event:
        item = {"id": self._item_id(index, part.kind), "status": status}
        if part.kind == "call":
            call = {"call_id": self._ids[index], "name": part.name, "arguments": part.text}
            return item | {"type": "function_call", **call}
        if part.kind == "reasoning":
            thought = {"type": "reasoning_text", "text": part.text}
            return item | {"type": "reasoning", "summary": [], "content": [thought]}
        text = {"type": "output_text", "text": part.text, "annotations": [], "logprobs": []}
        return item | {"type": "message", "role": "assistant", "content": [text]}

    def _item_id(self, index: int, kind: str) -> str:
        return f"{_ID_PREFIXES[kind]}_{self._ids[index]}"

    def _part_event(self, event: str, index: int, kind: str, **fields: object) -> Event:
        fields |= {} if kind == "call" else {"content_index": 0}
        fields |= {"logprobs": []} if event.startswith("output_text") else {}
        return self._event(event, item_id=self._item_id(index, kind), output_index=index, **fields)

    def _event(self, event: str, /, **fields: object) -> Event:
        self._num_events += 1
        return {"type": f"response.{event}", "sequence_number": self._num_events - 1, **fields}


def _tool(tool: FlatTool) -> messages.Tool:
    if tool.type != "function" or not tool.name:
        raise InvalidRequestError(f"A tool is of type {tool.type[:40]!r}. Send only functions, each with its name.")
    return messages.Tool(messages.Function(tool.name, tool.description, tool.parameters))


def _dialog(request: ResponsesRequest) -> list[dict[str, Any]]:
    """The reasoning, the text and the calls of one turn are separate items, and a template wants one message."""
    dialog: list[dict[str, Any]] = [{"role": "system", "content": request.instructions}] if request.instructions else []

    def turn(new_field: str) -> dict[str, Any]:
        last = dialog[-1] if dialog else {}
        has_room = new_field == "tool_calls" or not last.keys() & {new_field, "content"}
        if not (last.get("role") == "assistant" and has_room):
            dialog.append({"role": "assistant"})
        return dialog[-1]

    items = [Item(role="user", content=request.input)] if isinstance(request.input, str) else request.input
    for index, item in enumerate(items):
        path = f"input[{index}]"
        if item.type == "message" and item.role == "assistant":
            turn("content")["content"] = _content(item.content, path)
        elif item.type == "message" and item.role:
            dialog.append({"role": item.role, "content": _content(item.content, path)})
        elif item.type == "reasoning":
            parts = item.content or item.summary
            thought = parts if isinstance(parts, str) else "".join(part.text or "" for part in parts)
            turn("reasoning_content")["reasoning_content"] = thought
        elif item.type == "function_call":
            call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
            turn("tool_calls").setdefault("tool_calls", []).append(call)
        elif item.type == "function_call_output":
            dialog.append({"role": "tool", "tool_call_id": item.call_id, "content": _content(item.output, path)})
        else:
            raise InvalidRequestError(
                f"{path} is of type {item.type[:40]!r} or has no role. Send messages, reasoning, function_call and "
                "function_call_output items."
            )
    return dialog


def _content(content: str | list[ItemPart] | None, path: str) -> str | list[dict[str, Any]]:
    return [_chat_part(part, path) for part in content] if isinstance(content, list) else content or ""


def _chat_part(part: ItemPart, path: str) -> dict[str, Any]:
    if part.type in _TEXT_PARTS and (text := part.refusal or part.text) is not None:
        return {"type": "text", "text": text}
    if part.type == "input_image" and part.image_url:
        return {"type": "image_url", "image_url": part.image_url}
    if part.type == "input_audio" and part.input_audio:
        return {"type": "input_audio", "input_audio": {"data": part.input_audio.data}}
    raise InvalidRequestError(
        f"{path} has a part of type {part.type[:40]!r} that cannot be read. Send text, or an image as image_url."
    )
