"""Finds the fields in which two replies differ."""

import base64
import contextlib
import math
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

MISSING = "(missing)"

_IDS = ("id", "request_id", "requestId", "call_id", "item_id", "system_fingerprint", "sequence_number", "seed")
_TIMES = ("created", "created_at", "completed_at", "timestamp")
_IGNORED = frozenset((*_IDS, *_TIMES, "cached_tokens"))  # The last depends on what the server was asked before.
_SAMPLING = ("top_p", "top_k", "min_p", "typical_p")
_CHAT_FIELDS = frozenset(("choices", "stop_reason", "parallel_tool_calls", "content_block", "response"))


class Difference(NamedTuple):
    field: str  # without the indices of lists, so that it names a group
    expected: Any
    actual: Any


@dataclass(frozen=True)
class Comparison:
    tolerance: float
    shape_only: bool = False  # If so, values and the lengths of lists may differ.

    def differences(self, expected: Any, actual: Any, field: str = "$") -> Iterator[Difference]:
        if field.endswith(".embedding"):
            expected, actual = _vector(expected), _vector(actual)
        if isinstance(expected, dict) and isinstance(actual, dict):
            yield from self._between_objects(expected, actual, field)
        elif isinstance(expected, list) and isinstance(actual, list):
            if len(expected) != len(actual) and not self.shape_only:
                yield Difference(f"{field} (length)", len(expected), len(actual))
            for ours, theirs in zip(expected, actual, strict=False):
                yield from self.differences(ours, theirs, f"{field}[]")
        elif not self._matches(expected, actual):
            yield Difference(field, expected, actual)

    def _between_objects(self, expected: dict[str, Any], actual: dict[str, Any], field: str) -> Iterator[Difference]:
        if self.shape_only and field.endswith(".top_logprobs[]") and "token" not in expected:
            return  # Its keys are the tokens.
        for key in expected | actual:
            is_span = key == "timestamp" and isinstance(expected.get(key), list)  # A transcription's result has these.
            if key in _IGNORED and not is_span:
                continue
            if key in expected and key in actual:
                yield from self.differences(expected[key], actual[key], f"{field}.{key}")
            else:
                yield Difference(f"{field}.{key}", expected.get(key, MISSING), actual.get(key, MISSING))

    def _matches(self, expected: Any, actual: Any) -> bool:
        kinds = {type(expected), type(actual)}
        if self.shape_only:
            return len(kinds) == 1 or kinds == {int, float} or type(None) in kinds
        if kinds in ({float}, {int, float}):
            is_close = math.isclose(expected, actual, rel_tol=self.tolerance, abs_tol=self.tolerance)
            return is_close or (math.isnan(expected) and math.isnan(actual))
        return len(kinds) == 1 and expected == actual


def samples(request: Any, reply: Any, *, by_default: bool) -> bool:
    """Whether the reply depends on chance. A classifier takes `top_k` too, so the reply shows what was meant."""
    if not isinstance(request, dict):
        return False
    given = request | request["parameters"] if isinstance(request.get("parameters"), dict) else request
    if given.get("temperature") == 0 or given.get("do_sample") is False:
        return False
    if given.get("temperature") or given.get("do_sample") or given.get("decoding_strategy") == "sample":
        return True
    while isinstance(reply, list) and reply:
        reply = reply[0]
    fields = reply.keys() if isinstance(reply, dict) else set()
    if fields & {"generated_text", "token"}:
        return by_default or any(given.get(name) for name in _SAMPLING)
    is_chat = given.keys() & {"messages", "prompt", "input"} and fields & _CHAT_FIELDS
    return bool(is_chat)


def _vector(embedding: Any) -> Any:
    """OpenAI's route may write a vector's floats in base64."""
    if isinstance(embedding, str):
        with contextlib.suppress(ValueError):
            return array("f", base64.b64decode(embedding, validate=True)).tolist()
    return embedding
