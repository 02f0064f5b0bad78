"""Chat messages, as every dialect sends them."""

from typing import Annotated, Any

import msgspec

from rollserve.errors import InvalidRequestError
from rollserve.protocol import Chat


class Part(msgspec.Struct):
    type: str
    text: str = ""


class Message(msgspec.Struct):
    role: Annotated[str, msgspec.Meta(min_length=1)]
    content: str | list[Part] | None = None
    name: str | None = None
    tool_calls: list[Any] | None = None


Dialog = Annotated[list[Message], msgspec.Meta(min_length=1)]


def to_chat(dialog: list[Message], path: str) -> Chat:
    return Chat([_for_template(message, f"{path}[{index}]") for index, message in enumerate(dialog)])


def _for_template(message: Message, path: str) -> dict[str, Any]:
    if message.tool_calls:
        raise InvalidRequestError(f"{path}.tool_calls is not supported. Describe the call in `content`.")
    if message.content is None:
        raise InvalidRequestError(f"{path}.content is missing.")
    parts = [Part("text", message.content)] if isinstance(message.content, str) else message.content
    if other := next((part for part in parts if part.type != "text"), None):
        raise InvalidRequestError(f"{path}.content has a part of type {other.type[:40]!r}; only text is supported.")
    return {
        "role": "system" if message.role == "developer" else message.role,
        "content": "\n".join(part.text for part in parts),
        **({"name": message.name} if message.name else {}),
    }
