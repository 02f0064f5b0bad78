"""The types that formatters take and return."""

import dis
import functools
import sys
from dataclasses import dataclass, field
from types import CodeType
from typing import Any


@dataclass
class Token:
    id: int
    text: str
    log_prob: float | None = None
    special_token: bool | None = None
    error_msg: str | None = None
    request_id: int | None = None

    def as_dict(self) -> dict[str, Any]:
        optional = {"special_token": self.special_token, "error_msg": self.error_msg}
        return {"id": self.id, "text": self.text, "log_prob": self.log_prob} | {k: v for k, v in optional.items() if v}

    def as_tgi_dict(self) -> dict[str, Any]:
        return {"id": self.id, "text": self.text, "logprob": self.log_prob, "special": bool(self.special_token)}


@dataclass
class Sequence:
    tokens: list[Token] = field(default_factory=list)
    top_tokens: list[list[Token]] = field(default_factory=list)
    cumulative_log_prob: float = 0.0
    finish_reason: str | None = None
    stop_reason: str | None = None
    _num_read: int = 0
    _num_top_read: int = 0
    _has_last_token: bool = False

    def set_next_token(self, token: Token, is_last_token: bool = False) -> None:
        self.tokens.append(token)
        self._has_last_token = is_last_token

    def set_next_top_tokens(self, top_tokens: list[Token]) -> None:
        self.top_tokens.append(top_tokens)

    def has_next_token(self) -> bool:
        return self._num_read < len(self.tokens)

    def get_next_token(self) -> tuple[Any, ...]:
        """Returns (token, is_first, is_last). A caller that unpacks four values gets DJL 0.35's (token, index,
        is_first, is_last). The token is None when none is left."""
        index, token = self._num_read, None
        if self.has_next_token():
            token = self.tokens[index]
            self._num_read += 1
        is_first = token is not None and index == 0
        is_last = token is not None and self.get_last_token() is not None and not self.has_next_token()
        caller = sys._getframe(1)
        if _unpacks_four(caller.f_code, caller.f_lasti):
            return token, index, is_first, is_last
        return token, is_first, is_last

    def get_last_token(self) -> Token | None:
        return self.tokens[-1] if self.tokens and (self.finish_reason or self._has_last_token) else None

    def has_next_top_tokens(self) -> bool:
        return self._num_top_read < len(self.top_tokens)

    def get_next_top_tokens(self) -> list[Token] | None:
        if not self.has_next_top_tokens():
            return None
        self._num_top_read += 1
        return self.top_tokens[self._num_top_read - 1]


@functools.cache
def _unpacks_four(code: CodeType, call_offset: int) -> bool:
    """DJL changed the tuple's length between releases, and code for either must run. Only the instruction after the
    call shows which length it expects."""
    following = next((step for step in dis.get_instructions(code) if step.offset > call_offset), None)
    return following is not None and (following.opname, following.arg) == ("UNPACK_SEQUENCE", 4)


@dataclass
class RequestInput:
    request_id: int | None = None
    client_request_id: str | None = None
    output_formatter: Any = None
    parameters: dict[str, Any] = field(default_factory=dict)
    server_parameters: dict[str, Any] = field(default_factory=dict)
    tgi_compat: bool = False


@dataclass
class TextInput(RequestInput):
    input_text: Any = None
    input_ids: list[int] = field(default_factory=list)
    adapters: Any = None
    tokenizer: Any = None


@dataclass
class RequestOutput:
    request_id: int
    input: Any
    finished: bool = False


@dataclass
class TextGenerationOutput(RequestOutput):
    sequences: dict[int, Sequence] = field(default_factory=dict)
    best_sequence_index: int = 0
    other_sequences_indices: list[int] = field(default_factory=list)
    prompt_tokens_details: list[Token] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.sequences.setdefault(self.best_sequence_index, Sequence())

    def set_next_token(
        self, token: Token, sequence_index: int = 0, is_last_token: bool = False, finish_reason: str | None = None
    ) -> None:
        self.sequences.setdefault(sequence_index, Sequence()).set_next_token(token, is_last_token)
        if finish_reason:
            self.set_finish_reason(finish_reason, sequence_index)

    def set_next_top_tokens(self, top_tokens: list[Token], sequence_index: int) -> None:
        self.sequences[sequence_index].set_next_top_tokens(top_tokens)

    def set_best_sequence_index(self, sequence_index: int) -> None:
        self.best_sequence_index = sequence_index

    def set_finish_reason(self, finish_reason: str, sequence_index: int = 0) -> None:
        self.sequences[sequence_index].finish_reason = finish_reason

    def get_tokens_as_dict(self, sequence_index: int = 0) -> list[dict[str, Any]]:
        return self._as_dicts(self.sequences[sequence_index].tokens)

    def get_prompt_tokens_as_dict(self) -> list[dict[str, Any]]:
        return self._as_dicts(self.prompt_tokens_details)

    def get_top_tokens_as_dict(self, sequence_index: int = 0) -> list[list[dict[str, Any]]]:
        return [self._as_dicts(tokens) for tokens in self.sequences[sequence_index].top_tokens]

    def _as_dicts(self, tokens: list[Token]) -> list[dict[str, Any]]:
        return [token.as_tgi_dict() if self.input.tgi_compat else token.as_dict() for token in tokens]
