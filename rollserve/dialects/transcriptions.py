"""OpenAI's /v1/audio/transcriptions."""

import html
from collections.abc import Iterable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from rollserve import limits
from rollserve.bodies import forms
from rollserve.bodies.payloads import JSON, Payload
from rollserve.config.model import ModelConfig
from rollserve.dialects.call import OPENAI_SSE, PipelineCall
from rollserve.dialects.parameters import read
from rollserve.errors import InvalidRequestError
from rollserve.protocol import TRANSCRIBE, Invocation, Passage, Segment, Transcription
from rollserve.unsupported import names

_HARMLESS = ("chunking_strategy", "stream_include_usage", "user")
_UNSUPPORTED = names("include", "known_speaker_names", "known_speaker_references", "to_language")
_CONTENT_TYPES = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}


class TranscriptionFields(msgspec.Struct):
    model: str = ""
    language: Annotated[str, Meta(max_length=64)] | None = None
    prompt: Annotated[str, Meta(max_length=limits.MAX_LABEL_LENGTH)] = ""
    temperature: Annotated[float, Meta(ge=0, le=2)] = 0.0
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = None
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    timestamp_granularities: list[Literal["word", "segment"]] = []
    stream: bool = False


def read_form(payload: Payload) -> dict[str, Any]:
    """`file` stays bytes. A name that ends in [] may be repeated."""
    body: dict[str, Any] = {}
    for given, value in forms.read_fields(payload):
        name = given.removesuffix("[]")
        if name != given or name == "timestamp_granularities":
            earlier = body.get(name)
            body[name] = earlier if isinstance(earlier, list) else []
            body[name].append(Payload(value).text())
        elif value:
            body[name] = value if name == "file" else Payload(value).text()
    return body


class TranscriptionCall(PipelineCall):
    def __init__(self, body: dict[str, Any], model: ModelConfig) -> None:
        if not isinstance(sound := body.pop("file", None), bytes):
            raise InvalidRequestError("Send a multipart form with the sound in `file`, as curl's -F file=@a.wav does.")
        request = self._request = read(body, TranscriptionFields, unsupported=_UNSUPPORTED, harmless=_HARMLESS)
        form = request.response_format
        if request.timestamp_granularities and form != "verbose_json":
            raise InvalidRequestError("timestamp_granularities needs response_format=verbose_json. Set that.")
        if request.stream and form not in ("json", "text"):
            raise InvalidRequestError(f"A stream has only text. Leave out stream, or response_format={form}.")
        self.framing = OPENAI_SSE if request.stream else None
        self.content_type = f"{_CONTENT_TYPES[form]}; charset=utf-8" if form in _CONTENT_TYPES else JSON
        transcription = Transcription(
            sound=sound,
            language=request.language,
            prompt=request.prompt,
            temperature=request.temperature,
            seed=request.seed,
            has_times=form not in ("json", "text"),
            has_words="word" in request.timestamp_granularities,
        )
        self.invocation = Invocation(msgspec.msgpack.encode(transcription), function=TRANSCRIBE)
        self._has_begun = False

    def body(self, pieces: list[bytes]) -> bytes:
        passages, form = list(map(_passage, pieces)), self._request.response_format
        segments, text = [each for passage in passages for each in passage.segments], _text(passages).strip()
        if form in ("srt", "vtt"):
            return "".join(_subtitles(segments, is_vtt=form == "vtt")).encode()
        if form != "verbose_json":
            return f"{text}\n".encode() if form == "text" else msgspec.json.encode({"text": text})
        reply = {"task": "transcribe", "language": passages[0].language, "duration": passages[0].duration, "text": text}
        reply["segments"] = [{"id": index, **msgspec.structs.asdict(each)} for index, each in enumerate(segments)]
        if "word" in self._request.timestamp_granularities:
            reply["words"] = [word for passage in passages for word in passage.words]
        return msgspec.json.encode(reply)

    def chunks(self, piece: bytes) -> Iterable[object]:
        text = _text([_passage(piece)])
        text = text if self._has_begun else text.lstrip()
        self._has_begun |= bool(text)
        return [{"type": "transcript.text.delta", "delta": text}] if text else []

    def last_chunks(self, pieces: list[bytes]) -> Iterable[object]:
        return [{"type": "transcript.text.done", "text": _text(map(_passage, pieces)).strip()}]


def _passage(piece: bytes) -> Passage:
    return msgspec.msgpack.decode(piece, type=Passage)


def _text(passages: Iterable[Passage]) -> str:
    return "".join(segment.text for passage in passages for segment in passage.segments)


def _subtitles(segments: list[Segment], *, is_vtt: bool) -> Iterable[str]:
    def clock(seconds: float) -> str:
        minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
        text = f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
        return text if is_vtt else text.replace(".", ",")

    if is_vtt:
        yield "WEBVTT\n\n"
    for number, segment in enumerate(segments, 1):
        text = " ".join(segment.text.split())  # A blank line would end the cue, and an arrow would begin another.
        text = html.escape(text, quote=False) if is_vtt else text.replace("-->", "->")
        yield ("" if is_vtt else f"{number}\n") + f"{clock(segment.start)} --> {clock(segment.end)}\n{text}\n\n"
