"""What OpenAI's completions and chat have in common."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Iterable
from typing import ClassVar

import msgspec

from rollserve.config.model import ModelConfig
from rollserve.dialects.call import OPENAI_SSE, Call
from rollserve.dialects.errors import openai_error
from rollserve.dialects.parameters import NumCandidates, Parameters
from rollserve.dialects.transcript import Transcript
from rollserve.errors import RequestError
from rollserve.protocol import Update

HARMLESS = ("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key")


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class OpenAIParameters(Parameters):
    model: str = ""
    n: NumCandidates = 1
    stream: bool = False
    stream_options: StreamOptions | None = None


class OpenAICall(Call):
    id_prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(self, request: OpenAIParameters, model: ModelConfig, *, candidates_per_prompt: int) -> None:
        self.framing = OPENAI_SSE if request.stream else None
        self._streams_usage = bool(request.stream_options and request.stream_options.include_usage)
        self._candidates_per_prompt = candidates_per_prompt
        self._envelope = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": request.model or model.label,
        }

    @abstractmethod
    def choices(self, transcripts: list[Transcript]) -> list[object]: ...

    @abstractmethod
    def streamed_choice(self, index: int, update: Update, transcript: Transcript) -> object: ...

    def whole(self, transcripts: list[Transcript]) -> object:
        choices = self.choices(transcripts)
        return {**self._envelope, "object": self.whole_kind, "choices": choices, "usage": self._usage(transcripts)}

    def chunks(self, index: int, update: Update, transcript: Transcript) -> Iterable[object]:
        return [self._chunk([self.streamed_choice(index, update, transcript)], None)]

    def last_chunks(self, transcripts: list[Transcript]) -> Iterable[object]:
        return [self._chunk([], self._usage(transcripts))] if self._streams_usage else []

    def error_chunk(self, error: RequestError) -> object:
        return openai_error(error)[1]

    def finish_reason(self, transcript: Transcript) -> str | None:
        return transcript.finish and ("length" if transcript.finish == "length" else "stop")

    def _chunk(self, choices: list[object], usage: object) -> object:
        chunk = {**self._envelope, "object": self.chunk_kind, "choices": choices}
        return chunk | {"usage": usage} if self._streams_usage else chunk

    def _usage(self, transcripts: list[Transcript]) -> object:
        prompts = [transcript.prompt for transcript in transcripts[:: self._candidates_per_prompt]]
        prompt_tokens = sum(prompt.num_tokens for prompt in prompts)
        completion_tokens = sum(len(transcript.tokens) for transcript in transcripts)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(prompt.num_cached_tokens for prompt in prompts)},
        }
