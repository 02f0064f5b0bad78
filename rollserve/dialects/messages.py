"""Chat messages and tool declarations, as every dialect sends them."""

import contextlib
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from rollserve import limits
from rollserve.bodies.fields import convert
from rollserve.bodies.payloads import check_json_size
from rollserve.dialects.formats import check_size
from rollserve.errors import InvalidRequestError
from rollserve.protocol import Chat


class Part(msgspec.Struct):
    type: str
    text: str = ""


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
    name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.-]{1,64}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(msgspec.Struct):
    function: Function
    type: Literal["function"] = "function"


Dialog = Annotated[list[Message], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]
Tools = Annotated[list[Tool], Meta(max_length=limits.MAX_TOOLS)]
ToolChoice = Literal["none", "auto", "required"] | Tool


def to_chat(given: list[Any], path: str) -> Chat:
    """Fields that we do not know reach the template too, since it may print them."""
    dialog: list[Message] = convert(given, Dialog, path=path)
    return Chat([_others(given[i]) | _for_template(message, f"{path}[{i}]") for i, message in enumerate(dialog)])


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


def _others(message: dict[str, Any]) -> dict[str, Any]:
    others = {
        key: value for key, value in message.items() if key not in Message.__struct_fields__ and value is not None
    }
    return {"reasoning_content": others["reasoning"]} | others if "reasoning" in others else others


def _for_template(message: Message, path: str) -> dict[str, Any]:
    if message.content is None and not message.tool_calls and message.role != "assistant":
        raise InvalidRequestError(f"{path}.content is missing.")
    parts = [Part("text", message.content)] if isinstance(message.content, str) else message.content or []
    if other := next((part for part in parts if part.type != "text"), None):
        raise InvalidRequestError(f"{path}.content has a part of type {other.type[:40]!r}; only text is supported.")
    calls = [_past_call(call, f"{path}.tool_calls[{index}]") for index, call in enumerate(message.tool_calls or ())]
    optional = {"name": message.name, "tool_calls": calls, "tool_call_id": message.tool_call_id}
    return {
        "role": "system" if message.role == "developer" else message.role,
        "content": "\n".join(part.text for part in parts),
        **{key: value for key, value in optional.items() if value},
    }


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
