"""Every dialect in one table. The HTTP routes, the OpenAPI document and the shape of each error follow from it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from rollserve import limits
from rollserve.bodies.payloads import Payload
from rollserve.config.model import ModelConfig
from rollserve.config.server import ServerSettings
from rollserve.dialects import anthropic, errors, invocations, lmi, rerank, responses, tei, tgi, transcriptions
from rollserve.dialects.call import Call, PipelineCall
from rollserve.dialects.chat import ChatCall, ChatRequest
from rollserve.dialects.completions import CompletionCall, CompletionRequest
from rollserve.dialects.embeddings import EmbeddingCall, EmbeddingRequest
from rollserve.errors import RequestError
from rollserve.protocol import Ready

Parser = Callable[[dict[str, Any], ModelConfig], Call | PipelineCall]


@dataclass(frozen=True)
class Operation:
    """A POST route. The schemas are the types that its JSON body may have."""

    path: str
    summary: str
    parse: Parser
    schemas: tuple[type, ...]
    task: str | None = None  # the pipeline task that it needs, or None for generation in a rolling batch
    read_body: Callable[[Payload], dict[str, Any]] = invocations.read_object

    def read(self, payload: Payload, model: ModelConfig) -> Call | PipelineCall:
        return self.parse(self.read_body(payload), model)

    def read_model_name(self, payload: Payload) -> str | None:
        name = self.read_body(payload).get("model")
        return name[: limits.MAX_NAME_LENGTH] if isinstance(name, str) else None

    def suits(self, abilities: Ready) -> bool:
        return abilities.task == self.task if self.task else abilities.generates


@dataclass(frozen=True)
class Dialect:
    error: Callable[[RequestError, ServerSettings], tuple[int, object]]  # gives an error's status and body
    operations: tuple[Operation, ...]
    other_paths: tuple[str, ...] = ()  # Errors under these paths have its shape too.


_INVOCATION = invocations.for_body, (lmi.LmiRequest, ChatRequest, CompletionRequest)
_TGI = (tgi.TgiRequest,)
_MESSAGES = (anthropic.MessagesRequest,)
_EMBEDDING, _RANKING, _SPEECH = "text-embedding", "text-ranking", "automatic-speech-recognition"
_RERANK = rerank.RerankCall, (rerank.RerankRequest,), _RANKING
_SCORE = rerank.ScoreCall, (rerank.ScoreRequest,), _RANKING
_TRANSCRIPTION = transcriptions.TranscriptionCall, (), _SPEECH, transcriptions.read_form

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
        Operation("/v1/embeddings", "OpenAI's embeddings", EmbeddingCall, (EmbeddingRequest,), _EMBEDDING),
        Operation("/v1/responses", "OpenAI's Responses", responses.ResponsesCall, (responses.ResponsesRequest,)),
        Operation("/v1/audio/transcriptions", "OpenAI's speech to text, from a multipart form", *_TRANSCRIPTION),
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
ANTHROPIC = Dialect(
    lambda error, _: errors.anthropic_error(error),
    (
        Operation("/v1/messages", "Anthropic's Messages", anthropic.MessagesCall, _MESSAGES),
        Operation("/v1/messages/count_tokens", "The length of such a prompt", anthropic.CountTokensCall, _MESSAGES),
    ),
    other_paths=("/v1/messages",),
)
RERANK = Dialect(
    lambda error, _: errors.rerank_error(error),
    (
        Operation("/v1/rerank", "Cohere's and vLLM's reranking", *_RERANK),
        Operation("/v2/rerank", "The same, at Cohere's newer path", *_RERANK),
        Operation("/score", "vLLM's scores of pairs", *_SCORE),
        Operation("/v1/score", "The same", *_SCORE),
    ),
)
TEI = Dialect(
    lambda error, _: errors.tei_error(error),
    (
        Operation("/embed", "TEI's embeddings", tei.EmbedCall, (tei.EmbedRequest,), _EMBEDDING),
        Operation("/rerank", "TEI's or vLLM's reranking", tei.parse_rerank, (tei.TextsRequest, *_RERANK[1]), _RANKING),
    ),
)
DIALECTS = (DJL, ANTHROPIC, OPENAI, TGI, RERANK, TEI)


def operation_for(operation: Operation, abilities: Ready) -> Operation:
    """At the root, TEI does whatever its model is for. huggingface_hub's client and LangChain rely on that."""
    at_root = (each for each in TEI.operations if operation.path == "/" and each.suits(abilities))
    return next(at_root, operation)


def paths_for(abilities: Ready) -> list[str]:
    """The routes that a model can serve, beside DJL's."""
    return [each.path for dialect in DIALECTS[1:] for each in dialect.operations if each.suits(abilities)]


def dialect_of(path: str, body: bytes = b"") -> Dialect:
    """An exact route wins over a prefix in `other_paths`. Any other path is DJL's."""
    if path == "/rerank" and b'"documents"' in body and b'"texts"' not in body:  # It may not even be valid JSON.
        return RERANK
    by_route = (dialect for dialect in DIALECTS if any(operation.path == path for operation in dialect.operations))
    by_prefix = (dialect for dialect in DIALECTS for other in dialect.other_paths if f"{path}/".startswith(f"{other}/"))
    return next(by_route, None) or next(by_prefix, DJL)
