"""The routes of Hugging Face's Text Embeddings Inference."""

import struct
from typing import Annotated, Any, Literal

import msgspec

from rollserve import limits
from rollserve.config.model import ModelConfig
from rollserve.dialects import rerank
from rollserve.dialects.call import PipelineCall, json_array
from rollserve.dialects.completions import read_prompts
from rollserve.dialects.embeddings import PromptName
from rollserve.dialects.parameters import Count, read
from rollserve.errors import EmptyInputError
from rollserve.protocol import EMBED, Embeddings, Invocation, Ready


class Truncation(msgspec.Struct, kw_only=True):
    truncate: bool | None = None
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = None


class EmbedRequest(Truncation, kw_only=True):
    inputs: str | list[Any]
    normalize: bool = True
    dimensions: Count | None = None
    prompt_name: PromptName | None = None


class TextsRequest(Truncation, kw_only=True):
    query: str
    texts: Annotated[list[str], msgspec.Meta(max_length=limits.MAX_RANKED_TEXTS)]
    raw_scores: bool = False
    return_text: bool = False


class EmbedCall(PipelineCall):
    def __init__(self, body: dict[str, Any], model: ModelConfig) -> None:
        request = read(body, EmbedRequest, aliases={"truncate": "truncate"}, unsupported={})
        inputs = read_prompts(request.inputs, "inputs", limits.MAX_EMBEDDING_INPUTS) if request.inputs else [""]
        if not all(inputs):
            raise EmptyInputError("inputs is empty, or has an empty item. Send some text in each.")
        parameters = _given(request, "normalize", "dimensions", "prompt_name")
        self.invocation = Invocation(msgspec.json.encode({"inputs": inputs, "parameters": parameters}), function=EMBED)

    def body(self, pieces: list[bytes]) -> bytes:
        vectors = msgspec.msgpack.decode(pieces[0], type=Embeddings).vectors
        return bytes(json_array(struct.unpack(f"<{len(vector) // 4}f", vector) for vector in vectors))


class TextsCall(PipelineCall):
    def __init__(self, body: dict[str, Any], model: ModelConfig) -> None:
        request = self._request = read(body, TextsRequest, unsupported={})
        if not request.texts:
            raise EmptyInputError("texts is empty. Send at least one.")
        self.invocation = rerank.ranking([request.query], request.texts, _given(request, "raw_scores"))

    def body(self, pieces: list[bytes]) -> bytes:
        texts, ranked = self._request.texts, rerank.best_first(rerank.read_scores(pieces).scores)
        return msgspec.json.encode(
            [
                {"index": index, "score": score, **({"text": texts[index]} if self._request.return_text else {})}
                for index, score in ranked
            ]
        )


def parse_rerank(body: dict[str, Any], model: ModelConfig) -> PipelineCall:
    """TEI and vLLM both have /rerank."""
    return TextsCall(body, model) if "texts" in body else rerank.RerankCall(body, model)


def info(model: ModelConfig, abilities: Ready, num_workers: int) -> dict[str, Any]:
    """TEI's fields of /info, beyond those that TGI has too."""
    window = abilities.facts.get("max_input_length", abilities.max_prompt_tokens)
    most_inputs = max(abilities.capacity, abilities.facts.get("max_client_batch_size", 0))
    return {
        "served_model_name": model.settings.served_model_name or model.label,
        "model_dtype": None,
        "model_type": None,
        "max_input_length": window,
        "max_batch_tokens": window and window * most_inputs,
        "auto_truncate": False,
        "tokenization_workers": num_workers,
        **abilities.facts,
    }


def _given(request: Truncation, *names: str) -> dict[str, Any]:
    fields = (*Truncation.__struct_fields__, *names)
    return {name: value for name in fields if (value := getattr(request, name)) is not None}
