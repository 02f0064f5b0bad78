"""Reranking in the shape that Cohere, Jina and vLLM share, and vLLM's scores of pairs."""

import time
import uuid
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from rollserve import limits
from rollserve.config.model import ModelConfig
from rollserve.dialects.call import PipelineCall
from rollserve.dialects.embeddings import truncation_parameters
from rollserve.dialects.openai import HARMLESS
from rollserve.dialects.parameters import Count, NonNegative, read
from rollserve.errors import InvalidRequestError
from rollserve.protocol import RANK, Invocation, Scores
from rollserve.unsupported import names

_ALIASES = {"text_1": "queries", "text_2": "documents", "truncate_prompt_tokens": "truncate_prompt_tokens"}
_UNSUPPORTED = {
    **names("mm_processor_kwargs", "chat_template", "instruction"),
    **names("max_chunks_per_doc", neutral=(1,)),
}

_LIST = Meta(min_length=1, max_length=limits.MAX_RANKED_TEXTS)
Texts = Annotated[list[str], _LIST]


class ScoringOptions(msgspec.Struct, kw_only=True):
    model: str = ""
    use_activation: bool | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None
    truncation_side: Literal["left", "right"] | None = None
    max_tokens_per_doc: Count | None = None


class RerankRequest(ScoringOptions, kw_only=True):
    query: str
    documents: Annotated[list[str | dict[str, Any]], _LIST]
    top_n: NonNegative = 0  # 0 means all
    return_documents: bool = True
    rank_fields: Annotated[list[str], Meta(min_length=1, max_length=limits.MAX_FIELDS)] = msgspec.field(
        default_factory=lambda: ["text"]
    )


class ScoreRequest(ScoringOptions, kw_only=True):
    """`text_1` and `text_2` are other names for the two fields."""

    queries: str | Texts
    documents: str | Texts


def ranking(queries: list[str], texts: list[str], parameters: dict[str, Any]) -> Invocation:
    """One query is paired with every text."""
    if len(queries) not in (1, len(texts)):
        raise InvalidRequestError(
            f"There are {len(queries)} queries for {len(texts)} texts. Send one, or one for each."
        )
    return Invocation(
        msgspec.json.encode({"queries": queries, "texts": texts, "parameters": parameters}), function=RANK
    )


def read_scores(pieces: list[bytes]) -> Scores:
    return msgspec.msgpack.decode(pieces[0], type=Scores)


def best_first(scores: list[float]) -> list[tuple[int, float]]:
    return sorted(enumerate(scores), key=lambda pair: -pair[1])


class RerankCall(PipelineCall):
    def __init__(self, body: dict[str, Any], model: ModelConfig) -> None:
        request = self._request = read(
            body, RerankRequest, aliases=_ALIASES, unsupported=_UNSUPPORTED, harmless=HARMLESS
        )
        texts = [_text_of(each, index, request.rank_fields) for index, each in enumerate(request.documents)]
        self.invocation = ranking([request.query], texts, _parameters(request))
        self._model = request.model or model.label

    def body(self, pieces: list[bytes]) -> bytes:
        request, scored, results = self._request, read_scores(pieces), list[dict[str, Any]]()
        for index, score in best_first(scored.scores)[: request.top_n or None]:
            results.append({"index": index, "relevance_score": score})
            if request.return_documents:
                document = request.documents[index]
                results[-1]["document"] = {"text": document} if isinstance(document, str) else {"text": ""} | document
        envelope = {"id": f"rerank-{uuid.uuid4().hex}", "model": self._model, "usage": _usage(scored)}
        return msgspec.json.encode(
            envelope | {"results": results, "meta": {"tokens": {"input_tokens": scored.num_tokens}}}
        )


class ScoreCall(PipelineCall):
    def __init__(self, body: dict[str, Any], model: ModelConfig) -> None:
        request = read(body, ScoreRequest, aliases=_ALIASES, unsupported=_UNSUPPORTED, harmless=HARMLESS)
        queries, texts = ([each] if isinstance(each, str) else each for each in (request.queries, request.documents))
        self.invocation = ranking(queries, texts, _parameters(request))
        self._model = request.model or model.label

    def body(self, pieces: list[bytes]) -> bytes:
        scored = read_scores(pieces)
        data = [{"index": index, "object": "score", "score": score} for index, score in enumerate(scored.scores)]
        envelope = {"id": f"score-{uuid.uuid4().hex}", "object": "list", "created": int(time.time())}
        return msgspec.json.encode(envelope | {"model": self._model, "data": data, "usage": _usage(scored)})


def _parameters(request: ScoringOptions) -> dict[str, Any]:
    given = {
        "sigmoid": request.use_activation,
        "truncation_direction": request.truncation_side,
        "max_tokens_per_doc": request.max_tokens_per_doc,
    }
    own = {name: value for name, value in given.items() if value is not None}
    return own | truncation_parameters(request.truncate_prompt_tokens)


def _text_of(document: str | dict[str, Any], index: int, fields: list[str]) -> str:
    if isinstance(document, str):
        return document
    if missing := next((name for name in fields if not isinstance(document.get(name), str)), None):
        raise InvalidRequestError(f"documents[{index}] has no text in {missing[:64]!r}. Add it, or set rank_fields.")
    return (
        "\n".join(f"{name}: {document[name]}" for name in dict.fromkeys(fields)) if fields[1:] else document[fields[0]]
    )


def _usage(scored: Scores) -> dict[str, int]:
    return {"prompt_tokens": scored.num_tokens, "total_tokens": scored.num_tokens}
