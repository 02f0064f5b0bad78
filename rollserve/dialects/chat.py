"""OpenAI's /v1/chat/completions, and DJL's variant of it on /invocations."""

import secrets
from collections.abc import Iterable
from typing import Annotated, Any

import msgspec

from rollserve.config.model import ModelConfig
from rollserve.dialects import lmi
from rollserve.dialects.call import json_array
from rollserve.dialects.errors import lmi_generation_error
from rollserve.dialects.messages import Dialog, ToolChoice, Tools, to_chat, with_tools
from rollserve.dialects.openai import HARMLESS, OpenAICall, OpenAIParameters, sampling_defaults
from rollserve.dialects.parameters import Count, NumTop, read
from rollserve.dialects.transcript import Transcript, joined
from rollserve.errors import InvalidRequestError, RequestError
from rollserve.protocol import Token, ToolCall, Update
from rollserve.unsupported import UNSUPPORTED, names

_ALIASES = {"max_completion_tokens": "max_tokens"}
_HARMLESS = (*HARMLESS, "include_reasoning", "prediction", "media_io_kwargs", "mm_processor_kwargs")
_UNSUPPORTED = {
    **UNSUPPORTED,
    **names("audio", "chat_template", "echo", "functions", "reasoning_effort", "tool_prompt", "web_search_options"),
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
    chat_template_kwargs: Annotated[dict[str, Any], msgspec.Meta(max_length=16)] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    documents: list[dict[str, Any]] | None = None

    @property
    def template_options(self) -> dict[str, Any]:
        fields = {name: value for name in _TEMPLATE_FIELDS if (value := getattr(self, name)) is not None}
        return fields | self.chat_template_kwargs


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
        chat = to_chat(body["messages"], "messages")
        chat = msgspec.structs.replace(chat, template_options=request.template_options)
        chat = with_tools(chat, request.tools, request.tool_choice, parallel=request.parallel_tool_calls)
        if chat.is_call_forced:
            request.check_ends_freely("a forced tool call")
        elif chat.functions and request.chosen_grammar():
            raise InvalidRequestError(
                'A reply held to a format cannot call tools. Set tool_choice to "none", or drop the format.'
            )
        self.generations = request.generations(
            [chat],
            request.n,
            max_new_tokens=request.max_tokens or defaults.get("max_new_tokens", default_max_tokens),
            logprobs=self._has_logprobs,
            num_top_logprobs=request.top_logprobs,
        )

    def choices(self, transcripts: list[Transcript]) -> list[object]:
        return [self._choice(index, t.tokens, t, message=_message(t)) for index, t in enumerate(transcripts)]

    def streamed_choice(self, index: int, update: Update, transcript: Transcript) -> object:
        delta: dict[str, object] = {"role": "assistant"} if update.prompt else {}
        delta["content"] = joined(update.tokens) if update.content is None else update.content
        if update.calls:
            first = len(transcript.calls) - len(update.calls)
            delta["tool_calls"] = [{"index": at, **_tool_call(call)} for at, call in enumerate(update.calls, first)]
        return self._choice(index, update.tokens, transcript, delta=delta)

    def finish_reason(self, transcript: Transcript) -> str | None:
        reason = super().finish_reason(transcript)
        return "tool_calls" if transcript.calls and reason == "stop" else reason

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


def _message(transcript: Transcript) -> object:
    if not transcript.calls:
        return {"role": "assistant", "content": transcript.text}
    calls = list(map(_tool_call, transcript.calls))
    return {"role": "assistant", "content": transcript.text or None, "tool_calls": calls}


def _tool_call(call: ToolCall) -> dict[str, object]:
    """Mistral's templates require ids of nine letters and digits."""
    return {"id": secrets.token_hex(5)[:9], "type": "function", "function": msgspec.structs.asdict(call)}
