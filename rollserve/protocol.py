"""The messages between the front-end and a worker, on their Unix socket.

A frame is a big-endian 4-byte length and one MessagePack map, whose "type" names the message. The front-end sends
Load, then any number of Generate, Invoke and Cancel with ids that it chooses, and closes the socket to end the worker.
The worker answers Load with Progress and then Ready or LoadFailed. It then works at its own pace, and sends one Step
for the whole batch after each step. It answers a Ping with a Pong as soon as it could start another job.

There are two kinds of work. Generate is answered with Updates of tokens, which the front-end renders in the caller's
dialect. Invoke is bytes in and bytes out, and is answered with Replies. Each gets exactly one terminal event.

ChangeAdapter is answered with AdapterChanged. A worker is given only one such change at a time.

A large body travels ahead of its Invoke or Reply, in BodyParts, so that no frame holds up the front-end for long.
"""

import struct
from collections.abc import Iterator
from typing import Any, ClassVar, Generic, Literal, TypeVar

import msgspec

from rollserve.config.adapters import Adapter
from rollserve.config.model import ModelConfig
from rollserve.sampling import Sampling

MAX_FRAME_BYTES = 2**30 + 2**20
_PART_BYTES = 1 << 20
_MANY_TOKENS = 4096
_LENGTH = struct.Struct(">I")

FinishReason = Literal["eos_token", "length", "stop_sequence", "abort"]


class ProtocolError(Exception):
    """The other process broke the protocol, so the connection is unusable."""


class _Message(msgspec.Struct, tag=True, omit_defaults=True):
    pass


class BodyPart(_Message):
    id: int
    data: bytes


# From the front-end


class Placement(msgspec.Struct, frozen=True):
    """A worker's share of the machine."""

    gpus: tuple[str, ...]
    num_threads: int
    memory_share: float


class Load(_Message):
    model: ModelConfig
    placement: Placement
    finds_adapters: bool = True  # A model's later workers are told of its adapters instead.
    weights_file: int | None = None  # an inherited descriptor, through which a model's workers share packed weights


class Media(msgspec.Struct, frozen=True, omit_defaults=True):
    """An image or a sound in a chat. A worker fetches the URL, if its settings allow that."""

    kind: Literal["image", "audio"]
    data: bytes = b""
    url: str = ""


class Chat(msgspec.Struct, frozen=True, omit_defaults=True):
    messages: list[dict[str, Any]]
    functions: list[dict[str, Any]] = []  # the tools that may be called
    is_call_forced: bool = False
    allows_parallel_calls: bool = True
    template_options: dict[str, Any] = {}  # keywords of apply_chat_template
    streams_arguments: bool = False  # of tool calls, even without option.tool_call_parser
    reasoning_budget: int | None = None  # the most tokens of reasoning
    media: list[Media] = []  # in the order of their parts. Only a message with such a part has a list as its content.


class Grammar(msgspec.Struct, frozen=True):
    kind: Literal["json", "regex", "choice", "tool"]
    source: str  # a JSON schema, an expression, a JSON list of strings, or Lark


AS_MANY_AS_FIT = -1  # a Generation.truncate that leaves room for max_new_tokens


class Generation(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One sequence to generate, independent of the dialect."""

    prompt: str | list[int] | Chat
    sampling: Sampling
    stop: tuple[str, ...] = ()
    include_stop: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    add_special_tokens: bool | None = None  # By default a text gets them, and a chat does not.
    truncate: int | None = None  # keep only this many of the prompt's tokens
    truncation_side: Literal["left", "right"] = "left"  # where tokens are dropped
    max_length: int | None = None  # of the prompt and the output together
    min_length: int = 0
    echo: bool = False  # send the prompt's tokens back
    grammar: Grammar | None = None
    only_tokenize: bool = False  # report the prompt's spans, or a chat's length, and generate nothing
    resumed: list[int] | None = None  # the tokens sent by a crashed worker, if it had reported the prompt
    adapter: str = ""  # as the body names it
    model: str = ""  # OpenAI's field, which may name an adapter too
    cache_salt: str = ""

    @property
    def is_constrained(self) -> bool:
        return bool(self.grammar) or (isinstance(self.prompt, Chat) and self.prompt.is_call_forced)

    @property
    def depends_on_text_alone(self) -> bool:
        """Whether generation would continue the same way if its output so far were part of the prompt."""
        sampling = self.sampling
        has_penalty = sampling.presence_penalty or sampling.frequency_penalty
        return not (sampling.temperature or has_penalty or self.is_constrained)


class Generate(_Message):
    id: int
    generation: Generation
    request_id: str = ""
    index: int = 0  # among its request's sequences, whose ids are consecutive
    adapter: Adapter | None = None  # the version that was registered when the request arrived

    @property
    def first_id(self) -> int:
        """Identifies the request, which `request_id` may not: the client chooses that."""
        return self.id - self.index


# Values of Invocation.function, with which the front-end calls a built-in pipeline for one of its own routes:
EMBED = "rollserve:embed"  # JSON with "inputs" and "parameters" in, Embeddings out
RANK = "rollserve:rank"  # likewise for pairs of texts, with Scores out
TRANSCRIBE = "rollserve:transcribe"  # a Transcription in, and a stream of Passages out


class Embeddings(msgspec.Struct):
    vectors: list[bytes]  # of little-endian float32
    num_tokens: int


class Scores(msgspec.Struct):
    scores: list[float]
    num_tokens: int


class Transcription(msgspec.Struct, kw_only=True):
    sound: bytes
    language: str | None
    prompt: str
    temperature: float
    seed: int | None
    has_times: bool
    has_words: bool


class Word(msgspec.Struct):
    word: str
    start: float
    end: float


class Segment(msgspec.Struct, kw_only=True):
    """These are OpenAI's fields. Times are in seconds."""

    seek: int
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class Passage(msgspec.Struct, kw_only=True):
    """What was said in one window of a sound."""

    language: str
    duration: float  # of the whole sound
    next_sample: int  # where the next window begins
    segments: list[Segment]
    words: list[Word]


class Invocation(msgspec.Struct, frozen=True, omit_defaults=True):
    """An HTTP request that the handler parses itself."""

    body: bytes
    headers: dict[str, str] = {}  # in the client's spelling
    query: list[tuple[str, str]] = []
    request_id: str = ""
    function: str | None = None  # a custom handler's function to call instead of the default
    resumed: bytes = b""  # the last piece that a crashed worker sent for a built-in call

    @property
    def is_built_in(self) -> bool:
        """Such a call has no side effects."""
        return self.function in (EMBED, RANK, TRANSCRIBE)

    def header(self, name: str) -> str | None:
        return next((value for key, value in self.headers.items() if key.lower() == name.lower()), None)


def custom_attributes(header: str | None) -> dict[str, str]:
    """The pairs in X-Amzn-SageMaker-Custom-Attributes."""
    pairs = (attribute.partition("=") for attribute in (header or "").split(";"))
    return {key.strip(): value.strip() for key, equals, value in pairs if equals}


class Invoke(_Message):
    id: int
    invocation: Invocation


class Cancel(_Message):
    id: int


class ChangeAdapter(_Message):
    """`restore` registers an adapter that some worker has checked before."""

    action: Literal["register", "restore", "update", "unregister"]
    adapter: Adapter
    alias: str | None = None


class Ping(_Message):
    pass


# From the worker


class Pong(_Message):
    pass


class Progress(_Message):
    text: str


class Ready(_Message):
    capacity: int  # jobs that the worker runs at once
    generates: bool = False
    invokes: bool = False
    # A sequential worker starts jobs in order, each after it has reported earlier ones done. So it can be sent more
    # than its capacity: if it dies, only the oldest `capacity` jobs can have started.
    is_sequential: bool = False
    is_pure: bool = False  # None of its invocations has a side effect, so one may be run again.
    resumes: bool = False  # whether it can continue another worker's generation exactly
    task: str | None = None
    revision: str | None = None
    max_prompt_tokens: int | None = None
    max_total_tokens: int | None = None
    generation_defaults: dict[str, Any] = {}
    facts: dict[str, Any] = {}  # the fields of TEI's /info that only the worker knows
    example: str | None = None  # a request's body, if one is known to work; empty if it takes a file
    warnings: list[str] = []  # that it logged while loading
    adapters: list[Adapter] = []  # that the worker has found, and that are not registered yet


class AdapterChanged(_Message):
    status: int = 200
    message: str = ""


class LoadFailed(_Message):
    message: str
    is_out_of_memory: bool = False


class Token(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """Joining the texts of a sequence's tokens gives the sequence's text."""

    id: int
    text: str
    logprob: float | None = None
    special: bool = False
    top: tuple["Token", ...] = ()  # the likeliest tokens at this position


class PromptReport(msgspec.Struct, omit_defaults=True):
    num_tokens: int
    num_cached_tokens: int = 0
    tokens: list[Token] = []  # with `echo`
    spans: list[tuple[int, int, int]] = []  # with `only_tokenize`: each token's id, start and end in the text


class ReplyPart(msgspec.Struct, array_like=True, omit_defaults=True):
    """A piece of a reply. It continues the piece before it if that is of the same kind, unless it has a name."""

    kind: Literal["text", "reasoning", "call"]
    text: str  # of a call, its arguments in JSON
    name: str = ""  # the function of a call that begins here


class Update(_Message):
    id: int
    tokens: list[Token] = []
    prompt: PromptReport | None = None  # in a request's first update
    finish: FinishReason | None = None
    stop: str = ""  # the stop string that ended it
    parts: list[ReplyPart] | None = None  # the tokens' text, if it may have reasoning or tool calls
    num_reasoning_tokens: int = 0

    @property
    def is_terminal(self) -> bool:
        return self.finish is not None


class Reply(_Message):
    """Part of a response's body. The first part has the status and headers; a later status marks a failure."""

    id: int
    body: bytes = b""
    is_terminal: bool = True
    status: int = 200
    reason: str = ""
    headers: dict[str, str] = {}


class Failure(_Message):
    id: int
    message: str
    is_invalid: bool = False  # whether the request is at fault
    is_terminal: ClassVar[bool] = True


Event = Update | Reply | Failure


class Step(_Message):
    events: list[Event]
    usage: tuple[int, float, int, int, int] | None = None  # the fields of an engine's Usage


Request = Generate | Invoke | Cancel | ChangeAdapter | Ping
ToWorker = Load | Request | BodyPart
FromWorker = Progress | Ready | LoadFailed | Step | AdapterChanged | Pong | BodyPart
M = TypeVar("M", ToWorker, FromWorker)

_encode_into = msgspec.msgpack.Encoder().encode_into


def frame(message: ToWorker | FromWorker) -> bytearray:
    _encode_into(message, data := bytearray(_LENGTH.size), _LENGTH.size)
    _LENGTH.pack_into(data, 0, _checked_length(len(data) - _LENGTH.size))
    return data


def in_parts(message: ToWorker | FromWorker) -> Iterator[ToWorker | FromWorker]:
    """Splits what is large off a message. The receiver puts each body together again."""
    if isinstance(message, Invoke) and len(body := message.invocation.body) > _PART_BYTES:
        yield from _body_parts(message.id, body)
        yield Invoke(message.id, msgspec.structs.replace(message.invocation, body=b""))
    elif isinstance(message, Step) and any(map(_is_large, message.events)):
        for event in message.events:
            if isinstance(event, Reply) and _is_large(event):
                yield from _body_parts(event.id, event.body)
                event = msgspec.structs.replace(event, body=b"")
            yield Step([event], message.usage)
    else:
        yield message


def _body_parts(rid: int, body: bytes) -> Iterator[BodyPart]:
    return (BodyPart(rid, body[start : start + _PART_BYTES]) for start in range(0, len(body), _PART_BYTES))


def _is_large(event: Event) -> bool:
    if isinstance(event, Update):
        return event.prompt is not None and len(event.prompt.tokens) + len(event.prompt.spans) > _MANY_TOKENS
    return isinstance(event, Reply) and len(event.body) > _PART_BYTES


class FrameReader(Generic[M]):
    """Decodes messages from bytes that may be split anywhere."""

    def __init__(self, message_type: Any) -> None:
        self._decoder: msgspec.msgpack.Decoder[M] = msgspec.msgpack.Decoder(message_type)
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[M]:
        self._buffer += data
        while len(self._buffer) >= _LENGTH.size:
            end = _LENGTH.size + _checked_length(_LENGTH.unpack_from(self._buffer)[0])
            if len(self._buffer) < end:
                return
            payload = self._buffer[_LENGTH.size : end]
            del self._buffer[:end]
            try:
                message = self._decoder.decode(payload)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                raise ProtocolError(f"unreadable frame: {error}") from error
            yield message


def _checked_length(length: int) -> int:
    if length > MAX_FRAME_BYTES:
        raise ProtocolError(f"a frame of {length} bytes is over the limit of {MAX_FRAME_BYTES}")
    return length
