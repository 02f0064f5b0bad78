"""An entrypoint's context, its plan, and the three kinds of back-end."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from rollserve import limits
from rollserve.bodies.payloads import JSON, to_json
from rollserve.config.model import ModelConfig
from rollserve.config.secrets import hide_secrets_in
from rollserve.engine.interface import AdapterLoader, Engine, MemoryEstimate, WeightsFile
from rollserve.errors import InvalidRequestError, RequestError
from rollserve.handlers.steps import Steps, run
from rollserve.notes import Notes
from rollserve.protocol import Invocation, Placement, Reply

logger = logging.getLogger(__name__)

# What the system, torch's allocators, CUDA, cuBLAS and C++ say when they raise an error of a general type.
_OUT_OF_MEMORY = re.compile(r"(Cannot|can't) allocate memory|CUDA error: out of memory|_ALLOC_FAILED|std::bad_alloc")


@dataclass(frozen=True)
class LoadContext:
    model: ModelConfig
    placement: Placement
    report: Callable[[str], None]  # shows progress in the log and in /ping, and restarts the loading timeout
    notes: Notes = field(default_factory=Notes)
    # An engine that runs in other processes adds a check, which raises once they have died. That ends the worker.
    health_checks: list[Callable[[], None]] = field(default_factory=list, kw_only=True)
    # Turns a location such as option.model_id into an absolute folder, which it may fetch. A Hub id stays as it is.
    locate: Callable[[str], str] = field(default=str, kw_only=True)
    finds_adapters: bool = field(default=True, kw_only=True)  # those of start-up
    # Why the config and the tokenizer must be transformers' own, if they must. An encoder then runs in torch, too.
    needs_transformers: str = field(default="", kw_only=True)
    shared_weights: WeightsFile = field(default_factory=WeightsFile, kw_only=True)
    # A worker sees the memory that others have taken. `rollserve check` sets these for workers that have not started.
    num_workers: int = 1
    reserved_bytes: int = 0


@dataclass
class Response:
    body: bytes | Iterator[bytes] = b""
    status: int = 200
    reason: str = ""
    headers: dict[str, str] = field(default_factory=dict)
    finalize: Callable[[], object] | None = None  # runs once the body has been sent

    @classmethod
    def error(cls, text: str, status: int = 424, message: str = "invoke handler failure") -> "Response":
        body = {"code": status, "message": message, "error": hide_secrets_in(text)}
        return cls(to_json(body), status, headers={"Content-Type": JSON})

    @classmethod
    def for_exception(cls, error: BaseException, *, invalid: int = 424, failed: int = 424) -> "Response":
        """A RequestError explains itself. Any other error's traceback goes only to the log.

        DJL has one status for bad input and for a fault of the model. Other dialects name their own two.
        """
        if isinstance(error, RequestError):
            return cls.error(str(error), invalid if isinstance(error, InvalidRequestError) else error.status)
        logger.error("the handler failed", exc_info=error)
        text = str(error) if str(error) and not isinstance(error, KeyError) else f"{type(error).__name__}: {error}"
        return cls.error(text, 507 if is_out_of_memory(error) else failed)

    def reply(self, rid: int) -> Reply:
        """Builds the first Reply, which holds the whole body unless it is a stream."""
        body = self.body if isinstance(self.body, bytes) else b""
        if len(body) > limits.MAX_RESPONSE_BYTES:
            problem = f"The response is larger than the limit of {limits.MAX_RESPONSE_BYTES} bytes."
            return Response.error(f"{problem} Split the request, or stream the response.").reply(rid)
        return Reply(rid, body, True, self.status, self.reason, self.headers)


Handle = Callable[[list[Invocation]], list[Response]]  # It answers every invocation and never raises.


class MediaItem(NamedTuple):
    """An image or a sound that is ready to be encoded."""

    text: str  # It takes the place of the item's placeholder, and has all of its tokens.
    content: Any  # in the reader's own form


class MediaPrompt(NamedTuple):
    text: str  # with a placeholder for each item
    token_ids: list[int]  # with all the tokens of each item
    items: list[MediaItem]


class MediaReader(Protocol):
    """Any thread may call it, but only one at a time."""

    kind: str  # "image" or "audio"
    placeholder: str  # what the chat template writes for an item

    def read(self, files: list[bytes]) -> Iterator[MediaItem]:
        """Checks all the files' headers, and then decodes each only when it is asked for."""

    def encode(self, prompt: MediaPrompt, pause: Callable[[], None]) -> Any:
        """Returns the media in the engine's own form. If that takes long, it often calls `pause`."""


@dataclass(frozen=True)
class GenerationBackend:
    engine: Engine
    tokenizer: Any  # a PlainTokenizer, or transformers' own
    eos_token_ids: frozenset[int]
    originals: Callable[[], tuple[Any, Any]] | None = None  # transformers' tokenizer and config
    revision: str | None = None  # the commit on the Hub
    generation_defaults: dict[str, Any] = field(default_factory=dict)  # for requests
    adapters: AdapterLoader | None = None
    media: MediaReader | None = None

    def for_user_code(self) -> tuple[Any, Any]:
        """The tokenizer and the config. This may have to import transformers."""
        return self.originals() if self.originals else (self.tokenizer, None)


@dataclass(frozen=True)
class PipelineBackend:
    task: str
    pipeline: Any  # a transformers pipeline
    steps: Callable[[list[Any], dict[str, Any]], Steps[list[Any]]]  # (inputs, parameters) -> one result per input
    time_limit: Callable[[], AbstractContextManager[None]] = nullcontext  # for the predictions in its block
    facts: dict[str, Any] = field(default_factory=dict)  # for TEI's /info
    step_tokens: int = 0  # Unless it is 0, requests share steps of about this size.

    def predict(self, inputs: list[Any], parameters: dict[str, Any]) -> list[Any]:
        return run(self.steps(inputs, parameters))


@dataclass(frozen=True)
class HandlerBackend:
    handle: Handle
    steps: Callable[[Invocation], Steps[Response]] | None = None  # if requests may share steps
    step_tokens: int = 0
    example: str | None = None  # a request's body, if one is known to work


Backend = GenerationBackend | PipelineBackend | HandlerBackend


@dataclass(frozen=True, kw_only=True)
class BackendPlan:
    """What an entrypoint has decided about a model, and the function that loads it."""

    load: Callable[[], Backend]
    model_type: str | None = None  # None if the user's model_fn loads the model
    task: str = "text-generation"
    tokenizer: Any = None  # only with a rolling batch
    runner: str | None = None  # None if a vendor's library computes the model
    reasons: tuple[str, ...] = ()  # why each faster runner was passed over
    needs_transformers: str = ""  # why the worker imports torch and transformers, if it does
    are_shapes_checked: bool = False  # whether the tensors are known to fit config.json
    memory: MemoryEstimate | None = None
    stored_bytes: int = 0  # the size of the weights, given for a vendor's library in place of `memory`
    # If requests may have adapters, this reads the header of one, and raises AdapterError unless it fits.
    open_adapter: Callable[[Path], Any] | None = None


def as_bytes(body: Any) -> bytes:
    if isinstance(body, bytes | bytearray):
        return bytes(body)
    return body.encode() if isinstance(body, str) else to_json(body)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether this error, or the one that it explains, says that memory ran out."""
    return any(
        any(kind.__name__ in ("MemoryError", "OutOfMemoryError") for kind in type(each).__mro__)
        or (isinstance(each, RuntimeError | OSError) and _OUT_OF_MEMORY.search(str(each)))
        for each in (error, error.__cause__)
    )
