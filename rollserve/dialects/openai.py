"""What OpenAI's completions and chat have in common."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar

import msgspec

from rollserve import limits
from rollserve.config.model import ModelConfig
from rollserve.dialects.call import OPENAI_SSE, Call
from rollserve.dialects.errors import openai_error
from rollserve.dialects.parameters import NumCandidates, Parameters
from rollserve.dialects.transcript import Transcript
from rollserve.errors import RequestError
from rollserve.protocol import Token, Update

HARMLESS = (
    *("metadata", "prompt_cache_key", "prompt_cache_retention", "safety_identifier", "service_tier", "store", "user"),
    *("priority", "request_id", "session_id", "stream_interval"),
)


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedParameters(Parameters):
    """Those of a dialect that names the model in its body."""

    model: str = ""
    stream: bool = False

    @property
    def named_model(self) -> str:
        return self.model[: limits.MAX_NAME_LENGTH]


class OpenAIParameters(NamedParameters):
    n: NumCandidates = 1
    stream_options: StreamOptions | None = None
    return_tokens_as_token_ids: bool = False


def sampling_defaults(model: ModelConfig) -> dict[str, Any]:
    """The checkpoint's defaults where vLLM would apply them. The toolkit had no such routes."""
    return {} if model.settings.generation_defaults == "transformers" else model.generation_defaults


class OpenAICall(Call):
    id_prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(self, request: OpenAIParameters, model: ModelConfig, *, candidates_per_prompt: int) -> None:
        self.framing = OPENAI_SSE if request.stream else None
        options = request.stream_options or StreamOptions()
        self._streams_usage = bool(options.include_usage)
        self._counts_each_chunk = self._streams_usage and bool(options.continuous_usage_stats)
        self._splits_reasoning = bool(model.settings.reasoning_parser)
        self._spells_ids = request.return_tokens_as_token_ids
        self._candidates_per_prompt = candidates_per_prompt
        self._envelope = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": request.model or model.settings.served_model_name or model.label,
        }

    @abstractmethod
    def choices(self, transcripts: list[Transcript]) -> list[object]: ...

    @abstractmethod
    def streamed_choice(self, index: int, update: Update, transcript: Transcript) -> object: ...

    def whole(self, transcripts: list[Transcript]) -> object:
        choices = self.choices(transcripts)
        return {**self._envelope, "object": self.whole_kind, "choices": choices, "usage": self._usage(transcripts)}

    def chunks(self, index: int, update: Update, transcript: Transcript) -> Iterable[object]:
        usage = self._usage([transcript]) if self._counts_each_chunk else None
        return [self._chunk([self.streamed_choice(index, update, transcript)], usage)]

    def last_chunks(self, transcripts: list[Transcript]) -> Iterable[object]:
        return [self._chunk([], self._usage(transcripts))] if self._streams_usage else []

    def error_chunk(self, error: RequestError) -> object:
        return openai_error(error)[1]

    def finish_reason(self, transcript: Transcript) -> str | None:
        return transcript.finish and ("length" if transcript.finish == "length" else "stop")

    def spelling(self, token: Token) -> str:
        """How log-probabilities name a token."""
        return f"token_id:{token.id}" if self._spells_ids else token.text

    def _chunk(self, choices: list[object], usage: object) -> object:
        chunk = {**self._envelope, "object": self.chunk_kind, "choices": choices}
        return chunk | {"usage": usage} if self._streams_usage else chunk

    def _usage(self, transcripts: list[Transcript]) -> object:
        prompts = [transcript.prompt for transcript in transcripts[:: self._candidates_per_prompt]]
        prompt_tokens = sum(prompt.num_tokens for prompt in prompts)
        completion_tokens = sum(len(transcript.tokens) for transcript in transcripts)
        reasoning = {"reasoning_tokens": sum(transcript.num_reasoning_tokens for transcript in transcripts)}
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(prompt.num_cached_tokens for prompt in prompts)},
            **({"completion_tokens_details": reasoning} if self._splits_reasoning else {}),
        }
