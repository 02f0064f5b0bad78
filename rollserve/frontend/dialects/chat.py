"""OpenAI's /v1/chat/completions, and DJL's variant of it on /invocations."""

from typing import Any, ClassVar

from rollserve.config.model import ModelConfig
from rollserve.errors import RequestError
from rollserve.frontend.dialects import lmi
from rollserve.frontend.dialects.call import Transcript, joined
from rollserve.frontend.dialects.errors import lmi_generation_error
from rollserve.frontend.dialects.messages import Dialog, to_chat
from rollserve.frontend.dialects.openai import HARMLESS, OpenAICall, OpenAIParameters
from rollserve.frontend.dialects.parameters import UNSUPPORTED, Count, NumTop, read
from rollserve.protocol import Token, Update

_ALIASES = {"max_completion_tokens": "max_tokens"}
_HARMLESS = (*HARMLESS, "parallel_tool_calls", "prediction")
_UNSUPPORTED = {
    **UNSUPPORTED,
    **dict.fromkeys(("tools", "functions", "audio", "reasoning_effort", "web_search_options", "echo"), ()),
    **dict.fromkeys(("chat_template", "chat_template_kwargs", "continue_final_message", "documents"), ()),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    "modalities": (["text"],),
    "best_of": (1,),
}


class _Request(OpenAIParameters, kw_only=True):
    messages: Dialog
    max_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: NumTop = 0


class ChatCall(OpenAICall):
    id_prefix = "chatcmpl"
    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"
    default_max_tokens: ClassVar[int | None] = None

    def __init__(self, body: dict[str, Any], model: ModelConfig) -> None:
        request = read(body, _Request, aliases=_ALIASES, unsupported=_UNSUPPORTED, harmless=_HARMLESS)
        super().__init__(request, model, candidates_per_prompt=request.n)
        self._has_logprobs = request.logprobs or request.top_logprobs > 0
        self.generations = request.generations(
            to_chat(request.messages, "messages"),
            request.n,
            max_new_tokens=request.max_tokens or self.default_max_tokens,
            logprobs=self._has_logprobs,
            num_top_logprobs=request.top_logprobs,
        )

    def choices(self, transcripts: list[Transcript]) -> list[object]:
        return [
            self._choice(index, t.tokens, t, message={"role": "assistant", "content": t.text})
            for index, t in enumerate(transcripts)
        ]

    def streamed_choice(self, index: int, update: Update, transcript: Transcript) -> object:
        role = {"role": "assistant"} if update.prompt else {}
        return self._choice(index, update.tokens, transcript, delta={**role, "content": joined(update.tokens)})

    def _choice(self, index: int, tokens: list[Token], transcript: Transcript, **content: object) -> object:
        logprobs = None
        if self._has_logprobs:
            logprobs = {"content": [_logprob(t) | {"top_logprobs": list(map(_logprob, t.top))} for t in tokens]}
        return {"index": index, **content, "logprobs": logprobs, "finish_reason": self.finish_reason(transcript)}


class LmiChatCall(ChatCall):
    """Streams JSON Lines, keeps LMI's finish reasons and default length, and names no model."""

    default_max_tokens = 30

    def __init__(self, body: dict[str, Any], model: ModelConfig) -> None:
        super().__init__(body, model)
        self.framing = lmi.framing(model.settings, stream=self.framing is not None)
        del self._envelope["model"]

    def finish_reason(self, transcript: Transcript) -> str | None:
        return transcript.finish

    def error_chunk(self, error: RequestError) -> object:
        return lmi_generation_error(error)


def _logprob(token: Token) -> dict[str, object]:
    return {"token": token.text, "logprob": token.logprob, "bytes": list(token.text.encode())}
