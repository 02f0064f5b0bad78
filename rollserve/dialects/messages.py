"""Chat messages and tool declarations, as every dialect sends them."""

import base64
import contextlib
import secrets
from typing import Annotated, Any, Literal
from urllib.parse import unquote_to_bytes

import msgspec
from msgspec import Meta

from rollserve import limits
from rollserve.bodies.fields import convert
from rollserve.bodies.payloads import check_json_size
from rollserve.dialects.formats import check_size
from rollserve.errors import InvalidRequestError
from rollserve.protocol import Chat, Grammar, Media

FunctionName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.-]{1,64}$")]


class Location(msgspec.Struct):
    url: str


class Sound(msgspec.Struct):
    data: str  # in base64


class Part(msgspec.Struct):
    type: str
    text: str = ""
    image_url: Location | str | None = None
    audio_url: Location | str | None = None
    input_audio: Sound | None = None


class CalledFunction(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] = "{}"


class PastCall(msgspec.Struct):
    function: CalledFunction
    id: str = ""


class Message(msgspec.Struct):
    role: Annotated[str, Meta(min_length=1)]
    content: str | list[Part] | None = None
    name: str | None = None
    tool_calls: list[PastCall] | None = None
    tool_call_id: str | None = None


class Function(msgspec.Struct, omit_defaults=True):
    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(msgspec.Struct):
    function: Function
    type: Literal["function"] = "function"


Dialog = Annotated[list[Message], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]
Tools = Annotated[list[Tool], Meta(max_length=limits.MAX_TOOLS)]
ToolChoice = Literal["none", "auto", "required"] | Tool
TemplateKeywords = Annotated[dict[str, Any], Meta(max_length=16)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_MEDIA_PARTS: dict[str, Literal["image", "audio"]] = {
    "image_url": "image",
    "input_audio": "audio",
    "audio_url": "audio",
}


def to_chat(given: list[Any], path: str) -> Chat:
    """Fields that we do not know reach the template too, since it may print them."""
    dialog: list[Message] = convert(given, Dialog, path=path)
    media: list[Media] = []
    messages = [_others(given[i]) | _for_template(message, f"{path}[{i}]", media) for i, message in enumerate(dialog)]
    return Chat(messages, media=media)


def with_tools(chat: Chat, tools: list[Tool], choice: ToolChoice, *, parallel: bool) -> Chat:
    functions = [tool.function for tool in tools]
    check_size("tools", msgspec.json.encode(functions))
    if isinstance(choice, Tool):
        functions = [function for function in functions if function.name == choice.function.name]
    is_forced = choice not in ("none", "auto")
    if is_forced and not functions:
        raise InvalidRequestError("tool_choice asks for a function that is not among `tools`. Declare it there.")
    declared = [] if choice == "none" else msgspec.to_builtins(functions)
    return msgspec.structs.replace(chat, functions=declared, is_call_forced=is_forced, allows_parallel_calls=parallel)


def check_not_both(chat: Chat, grammar: Grammar | None) -> None:
    """A reply may be either calls or JSON. Any other format could be mistaken for a call."""
    if chat.functions and not chat.is_call_forced and grammar and grammar.kind != "json":
        raise InvalidRequestError(
            f'A reply held to a {grammar.kind} cannot call tools. Set tool_choice to "none", or ask for JSON.'
        )


def thinking_options(effort: str | None, is_enabled: bool | None = None) -> dict[str, Any]:
    """The template's keywords for how much the model reasons."""
    options: dict[str, Any] = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
    return options if is_enabled is None else options | {"enable_thinking": is_enabled}


def new_call_id() -> str:
    """Mistral's templates require ids of nine letters and digits."""
    return secrets.token_hex(5)[:9]


def _others(message: dict[str, Any]) -> dict[str, Any]:
    others = {
        key: value for key, value in message.items() if key not in Message.__struct_fields__ and value is not None
    }
    return {"reasoning_content": others["reasoning"]} | others if "reasoning" in others else others


def _for_template(message: Message, path: str, media: list[Media]) -> dict[str, Any]:
    """Adds the message's images and sounds to `media`."""
    if message.content is None and not message.tool_calls and message.role != "assistant":
        raise InvalidRequestError(f"{path}.content is missing.")
    parts = [Part("text", message.content)] if isinstance(message.content, str) else message.content or []
    content: str | list[dict[str, Any]] = "\n".join(part.text for part in parts)
    if any(part.type != "text" for part in parts):
        content = [_part(part, f"{path}.content[{index}]", media) for index, part in enumerate(parts)]
    calls = [_past_call(call, f"{path}.tool_calls[{index}]") for index, call in enumerate(message.tool_calls or ())]
    optional = {"name": message.name, "tool_calls": calls, "tool_call_id": message.tool_call_id}
    return {
        "role": "system" if message.role == "developer" else message.role,
        "content": content,
        **{key: value for key, value in optional.items() if value},
    }


def _part(part: Part, path: str, media: list[Media]) -> dict[str, Any]:
    if part.type == "text":
        return {"type": "text", "text": part.text}
    if part.type not in _MEDIA_PARTS:
        raise InvalidRequestError(
            f"{path} is of type {part.type[:40]!r}. Send only text, image_url, input_audio and audio_url."
        )
    if (source := getattr(part, part.type)) is None:
        raise InvalidRequestError(f"{path}.{part.type} is missing.")
    url = f"data:;base64,{source.data}" if isinstance(source, Sound) else getattr(source, "url", source)
    media.append(_media(kind := _MEDIA_PARTS[part.type], url, path))
    return {"type": kind, kind: ""}


def _media(kind: Literal["image", "audio"], url: str, path: str) -> Media:
    scheme = url[:8].lower()
    if scheme.startswith(("http://", "https://")):
        return Media(kind, url=url)
    header, comma, data = url.partition(",")
    if not (scheme.startswith("data:") and comma):
        raise InvalidRequestError(f"{path} needs a data:, http: or https: URL. Files on the server are not opened.")
    try:
        raw = unquote_to_bytes(data)
        return Media(kind, base64.b64decode(raw + b"==") if header.lower().endswith(";base64") else raw)
    except ValueError as error:
        raise InvalidRequestError(f"{path} is not valid base64. Encode the whole file.") from error


def _past_call(call: PastCall, path: str) -> dict[str, Any]:
    """OpenAI carries arguments as a string of JSON, and templates want them parsed.

    Arguments that were cut short stay text. Clients send their history again, so a refusal would end the conversation.
    """
    arguments = call.function.arguments
    if isinstance(arguments, str):
        check_json_size(arguments, f"{path}.function.arguments")
        with contextlib.suppress(msgspec.DecodeError):
            arguments = msgspec.json.decode(arguments or "{}")
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}
