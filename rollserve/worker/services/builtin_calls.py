"""What the front-end's own routes ask of a pipeline: vectors, scores of pairs, or a transcription."""

from collections.abc import Iterator
from typing import Any

import msgspec

from rollserve.errors import InvalidRequestError
from rollserve.handlers.huggingface.encoders.chains import Result
from rollserve.protocol import Embeddings, Invocation, Passage, Scores, Transcription


def texts_to_embed(embedder: Any, inputs: list[Any], parameters: dict[str, Any]) -> list[str]:
    return [item if isinstance(item, str) else embedder.decode(item, parameters) for item in inputs]


def shortened(ranker: Any, texts: list[str], most_tokens: int | None) -> list[str]:
    if not most_tokens:
        return texts
    if not getattr(ranker.tokenizer, "is_fast", False):
        raise InvalidRequestError("This model's tokenizer cannot cut a document. Leave out max_tokens_per_doc.")
    return [ranker.beginning_of(text, most_tokens) for text in texts]


def embeddings(results: list[Result]) -> bytes:
    vectors = [result.values.astype("<f4", copy=False).tobytes() for result in results]
    return msgspec.msgpack.encode(Embeddings(vectors, sum(result.num_tokens for result in results)))


def scores(results: list[Result]) -> bytes:
    if (count := len(results[0].values)) != 1:
        raise InvalidRequestError(
            f"This model gives a pair {count} scores, and ranking needs one. Send the pairs to /invocations."
        )
    values = [result.values.item() for result in results]
    return msgspec.msgpack.encode(Scores(values, sum(result.num_tokens for result in results)))


def transcription(pipeline: Any, invocation: Invocation) -> Iterator[bytes]:
    from rollserve.handlers.huggingface.whisper import Transcriber

    transcriber = Transcriber(pipeline, msgspec.msgpack.decode(invocation.body, type=Transcription))
    last = msgspec.msgpack.decode(invocation.resumed, type=Passage) if invocation.resumed else None
    return map(msgspec.msgpack.encode, transcriber.passages(after=last))
