"""OpenAI's /v1/chat/completions, and DJL's variant of it on /invocations."""

from collections.abc import Iterable
from typing import Annotated, Any

import msgspec

from rollserve.config.model import ModelConfig
from rollserve.dialects import lmi
from rollserve.dialects.call import json_array
from rollserve.dialects.errors import lmi_generation_error
from rollserve.dialects.messages import (
    Dialog,
    Effort,
    TemplateKeywords,
    ToolChoice,
    Tools,
    check_not_both,
    new_call_id,
    thinking_options,
    to_chat,
    with_tools,
)
from rollserve.dialects.openai import HARMLESS, OpenAICall, OpenAIParameters, sampling_defaults
from rollserve.dialects.parameters import Count, NumTop, read
from rollserve.dialects.transcript import Transcript, pieces_of
from rollserve.errors import InvalidRequestError, RequestError
from rollserve.protocol import ReplyPart, Token, Update
from rollserve.unsupported import UNSUPPORTED, names

_ALIASES = {"max_completion_tokens": "max_tokens"}
_HARMLESS = (*HARMLESS, "prediction", "media_io_kwargs", "mm_processor_kwargs")
_UNSUPPORTED = {
    **UNSUPPORTED,
    **names("audio", "chat_template", "echo", "functions", "tool_prompt", "web_search_options"),
    "best_of": (1,),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
}
_TEMPLATE_FIELDS = ("add_generation_prompt", "continue_final_message", "documents")
_LMI_MAX_TOKENS = 30


class ChatRequest(OpenAIParameters, kw_only=True):
    messages: Dialog
    max_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: NumTop = 0
    tools: Tools = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: TemplateKeywords = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    documents: list[dict[str, Any]] | None = None
    reasoning_effort: Effort | None = None
    enable_thinking: bool | None = None
    include_reasoning: bool = True
    thinking_token_budget: Annotated[int, msgspec.Meta(ge=-1, le=2**31 - 1)] = -1  # -1 sets no limit

    @property
    def template_options(self) -> dict[str, Any]:
        fields = {name: value for name in _TEMPLATE_FIELDS if (value := getattr(self, name)) is not None}
        is_thinking = False if self.thinking_token_budget == 0 else self.enable_thinking
        return fields | thinking_options(self.reasoning_effort, is_thinking) | self.chat_template_kwargs


class ChatCall(OpenAICall):
    id_prefix = "chatcmpl"
    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def __init__(self, body: dict[str, Any], model: ModelConfig, *, default_max_tokens: int | None = None) -> None:
        defaults = sampling_defaults(model)
        request = read(
            body,
            ChatRequest,
            aliases=_ALIASES,
            unsupported=_UNSUPPORTED,
            harmless=_HARMLESS,
            defaults=defaults,
        )
        super().__init__(request, model, candidates_per_prompt=request.n)
        self._has_logprobs = request.logprobs or request.top_logprobs > 0
        self._shows_reasoning = request.include_reasoning
        chat = to_chat(body["messages"], "messages")
        budget = None if request.thinking_token_budget == -1 else request.thinking_token_budget
        chat = msgspec.structs.replace(chat, template_options=request.template_options, reasoning_budget=budget)
        if chat.media and body.get("mm_processor_kwargs"):
            raise InvalidRequestError("mm_processor_kwargs cannot be set by a request. Set option.mm_processor_kwargs.")
        chat = with_tools(chat, request.tools, request.tool_choice, parallel=request.parallel_tool_calls)
        check_not_both(chat, request.chosen_grammar())
        self.generations = request.generations(
            [chat],
            request.n,
            max_new_tokens=request.max_tokens or defaults.get("max_new_tokens", default_max_tokens),
            logprobs=self._has_logprobs,
            num_top_logprobs=request.top_logprobs,
        )

    def choices(self, transcripts: list[Transcript]) -> list[object]:
        return [self._choice(index, t.tokens, t, message=self._message(t)) for index, t in enumerate(transcripts)]

    def streamed_choice(self, index: int, update: Update, transcript: Transcript) -> object:
        delta: dict[str, object] = {"role": "assistant"} if update.prompt else {}
        pieces = pieces_of(update)
        delta["content"] = "".join(piece.text for piece in pieces if piece.kind == "text")
        if update.parts:
            delta |= self._reasoning("".join(piece.text for piece in pieces if piece.kind == "reasoning"))
            if calls := [piece for piece in pieces if piece.kind == "call"]:
                delta["tool_calls"] = _call_deltas(calls, len(transcript.calls))
        return self._choice(index, update.tokens, transcript, delta=delta)

    def finish_reason(self, transcript: Transcript) -> str | None:
        reason = super().finish_reason(transcript)
        return "tool_calls" if reason == "stop" and transcript.calls else reason

    def _message(self, transcript: Transcript) -> object:
        calls = [_tool_call(call.name, call.text) for call in transcript.calls]
        content = transcript.text or (None if calls or transcript.reasoning else "")
        message = {"role": "assistant", "content": content, **self._reasoning(transcript.reasoning)}
        return message | {"tool_calls": calls} if calls else message

    def _reasoning(self, text: str) -> dict[str, Any]:
        """DJL's clients read the one field, and those of today's vLLM the other."""
        return {"reasoning_content": text, "reasoning": text} if text and self._shows_reasoning else {}

    def _choice(self, index: int, tokens: Iterable[Token], transcript: Transcript, **content: object) -> object:
        logprobs = None
        if self._has_logprobs:
            logprobs = {"content": json_array(map(self._logprobs, tokens))}
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": self.finish_reason(transcript)}

    def _logprobs(self, token: Token) -> dict[str, object]:
        return self._logprob(token) | {"top_logprobs": list(map(self._logprob, token.top))}

    def _logprob(self, token: Token) -> dict[str, object]:
        return {"token": self.spelling(token), "logprob": token.logprob, "bytes": list(token.text.encode())}


class LmiChatCall(ChatCall):
    """Chat in DJL's rolling batch, which keeps LMI's finish reasons and names no model."""

    def __init__(self, body: dict[str, Any], model: ModelConfig) -> None:
        settings = model.settings
        is_vllms = settings.container.has_vllm_chat and settings.named_entrypoint not in ("trtllm", "neuronx")
        super().__init__(body, model, default_max_tokens=None if is_vllms else _LMI_MAX_TOKENS)
        if not is_vllms:
            self.framing = lmi.framing(settings, stream=self.framing is not None)
        del self._envelope["model"]

    def finish_reason(self, transcript: Transcript) -> str | None:
        return "tool_calls" if super().finish_reason(transcript) == "tool_calls" else transcript.finish

    def error_chunk(self, error: RequestError) -> object:
        return lmi_generation_error(error)


def _tool_call(name: str, arguments: str) -> dict[str, Any]:
    return {"id": new_call_id(), "type": "function", "function": {"name": name, "arguments": arguments}}


def _call_deltas(pieces: list[ReplyPart], num_calls: int) -> list[dict[str, Any]]:
    """`num_calls` includes those that these pieces begin. Clients want only one entry for a call in a chunk."""
    deltas: list[dict[str, Any]] = []
    for piece in pieces:
        if piece.name or not deltas:
            deltas.append(_tool_call(piece.name, "") if piece.name else {"function": {"arguments": ""}})
        deltas[-1]["function"]["arguments"] += piece.text
    return [{"index": index, **delta} for index, delta in enumerate(deltas, num_calls - len(deltas))]
