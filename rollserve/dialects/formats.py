"""Turns each way of asking for structured output into a Grammar."""

from typing import Annotated, Any, Literal

import msgspec

from rollserve import limits
from rollserve.bodies.payloads import check_json_size
from rollserve.errors import InvalidRequestError
from rollserve.protocol import Grammar

Schema = dict[str, Any] | str  # or its JSON
Choices = Annotated[list[Annotated[str, msgspec.Meta(min_length=1)]], msgspec.Meta(min_length=1)]


class NamedSchema(msgspec.Struct):
    schema: dict[str, Any] | None = None


class ResponseFormat(msgspec.Struct):
    """OpenAI's format, or TGI's if it has `value`."""

    type: Literal["text", "json_object", "json_schema", "json", "regex"]
    json_schema: NamedSchema | None = None
    value: Schema | None = None


class StructuredOutputs(msgspec.Struct, forbid_unknown_fields=True):
    """vLLM's format."""

    json: Schema | None = None
    regex: str | None = None
    choice: Choices | None = None
    json_object: bool | None = None


class Formats(msgspec.Struct, kw_only=True):
    response_format: ResponseFormat | None = None
    grammar: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None

    def chosen_grammar(self) -> Grammar | None:
        vllm = self.structured_outputs or StructuredOutputs()
        grammars = [
            *(_from_format(given) for given in (self.response_format, self.grammar) if given and given.type != "text"),
            *(_json(schema) for schema in (self.guided_json, vllm.json) if schema is not None),
            *(Grammar("regex", regex) for regex in (self.guided_regex, vllm.regex) if regex is not None),
            *(Grammar("choice", _encode(choices)) for choices in (self.guided_choice, vllm.choice) if choices),
            *([_json({"type": "object"})] if vllm.json_object else []),
        ]
        if len(grammars) > 1:
            raise InvalidRequestError("The request asks for more than one format of output. Keep one.")
        if grammars:
            check_size("The grammar", grammars[0].source)
        return grammars[0] if grammars else None


def check_size(what: str, source: str | bytes) -> None:
    if len(source) > limits.MAX_GRAMMAR_LENGTH:
        raise InvalidRequestError(
            f"{what} has {len(source)} characters, and the limit is {limits.MAX_GRAMMAR_LENGTH}. Shorten it."
        )


def _from_format(given: ResponseFormat) -> Grammar:
    if given.type == "regex":
        if not isinstance(given.value, str):
            raise InvalidRequestError("A grammar of type regex needs the expression, as a string, in `value`.")
        return Grammar("regex", given.value)
    schema = given.json_schema.schema if given.json_schema else given.value
    if given.type == "json_schema" and isinstance(given.value, dict):
        schema = given.value.get("schema", given.value)
    if schema is None and given.type != "json_object":
        place = "`value`" if given.type == "json" else "`json_schema.schema`"
        raise InvalidRequestError(f"A format of type {given.type} needs the schema in {place}.")
    return _json({"type": "object"} if schema is None else schema)


def _json(schema: Any) -> Grammar:
    if isinstance(schema, str):
        check_json_size(schema, "The schema")
    try:
        parsed = msgspec.json.decode(schema, type=dict) if isinstance(schema, str) else msgspec.convert(schema, dict)
    except msgspec.DecodeError as error:
        raise InvalidRequestError(f"A JSON schema must be a JSON object: {error}.") from error
    return Grammar("json", _encode(parsed))


def _encode(value: Any) -> str:
    return msgspec.json.encode(value).decode()
