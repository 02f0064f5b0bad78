"""Every dialect in one table. The HTTP routes, the OpenAPI document and the shape of each error follow from it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from rollserve.bodies.payloads import Payload
from rollserve.config.model import ModelConfig
from rollserve.config.server import ServerSettings
from rollserve.dialects import errors, invocations, lmi, tgi
from rollserve.dialects.call import Call
from rollserve.dialects.chat import ChatCall, ChatRequest
from rollserve.dialects.completions import CompletionCall, CompletionRequest
from rollserve.dialects.embeddings import EmbeddingCall, EmbeddingRequest
from rollserve.errors import RequestError

Parser = Callable[[dict[str, Any], ModelConfig], Call | EmbeddingCall]


@dataclass(frozen=True)
class Operation:
    """A POST route. The schemas are the types that its JSON body may have."""

    path: str
    summary: str
    parse: Parser
    schemas: tuple[type, ...]
    task: str | None = None  # the pipeline task that it needs, or None for generation in a rolling batch

    def read(self, payload: Payload, model: ModelConfig) -> Call | EmbeddingCall:
        return self.parse(invocations.read_object(payload), model)


@dataclass(frozen=True)
class Dialect:
    error: Callable[[RequestError, ServerSettings], tuple[int, object]]  # gives an error's status and body
    operations: tuple[Operation, ...]
    other_paths: tuple[str, ...] = ()  # Errors under these paths have its shape too.


_INVOCATION = invocations.for_body, (lmi.LmiRequest, ChatRequest, CompletionRequest)
_TGI = (tgi.TgiRequest,)

# DJL's routes also take other bodies than JSON, and pass them to a custom handler unread.
DJL = Dialect(
    errors.lmi_error,
    (
        Operation("/invocations", "Inference on the default model", *_INVOCATION),
        Operation("/predictions/{model}", "Inference on a named model", *_INVOCATION),
        Operation("/predictions/{model}/{version}", "Inference on one version of a model", *_INVOCATION),
        Operation("/models/{model}/invoke", "Inference in SageMaker's multi-model mode", *_INVOCATION),
    ),
)
OPENAI = Dialect(
    lambda error, _: errors.openai_error(error),
    (
        Operation("/v1/chat/completions", "OpenAI's chat", ChatCall, (ChatRequest,)),
        Operation("/v1/completions", "OpenAI's completions", CompletionCall, (CompletionRequest,)),
        Operation("/v1/embeddings", "OpenAI's embeddings", EmbeddingCall, (EmbeddingRequest,), task="text-embedding"),
    ),
    other_paths=("/v1",),
)
TGI = Dialect(
    lambda error, _: errors.tgi_error(error),
    (
        Operation("/", "TGI's generation, streamed if the body asks", partial(tgi.TgiCall, stream=None), _TGI),
        Operation("/generate", "TGI's generation", partial(tgi.TgiCall, stream=False), _TGI),
        Operation("/generate_stream", "TGI's generation, as a stream", partial(tgi.TgiCall, stream=True), _TGI),
        Operation("/tokenize", "TGI's tokenization", tgi.TokenizeCall, _TGI),
    ),
    other_paths=("/info", "/health"),
)
DIALECTS = (DJL, OPENAI, TGI)


def dialect_of(path: str) -> Dialect:
    """An exact route wins over a prefix in `other_paths`. Any other path is DJL's."""
    by_route = (dialect for dialect in DIALECTS if any(operation.path == path for operation in dialect.operations))
    by_prefix = (dialect for dialect in DIALECTS for other in dialect.other_paths if f"{path}/".startswith(f"{other}/"))
    return next(by_route, None) or next(by_prefix, DJL)
