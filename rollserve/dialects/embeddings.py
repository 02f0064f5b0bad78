"""OpenAI's /v1/embeddings."""

import math
import struct
from typing import Annotated, Any, Literal

import msgspec

from rollserve import limits
from rollserve.config.model import ModelConfig
from rollserve.dialects.call import json_array
from rollserve.dialects.completions import read_prompts
from rollserve.dialects.openai import HARMLESS
from rollserve.dialects.parameters import Count, read
from rollserve.errors import InvalidRequestError
from rollserve.protocol import EMBED, Embeddings, Invocation


class EmbeddingRequest(msgspec.Struct):
    input: str | Annotated[list[Any], msgspec.Meta(min_length=1)]
    model: str = ""
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None


class EmbeddingCall:
    def __init__(self, body: dict[str, Any], model: ModelConfig) -> None:
        request = self._request = read(body, EmbeddingRequest, harmless=HARMLESS)
        inputs = read_prompts(request.input, "input", limits.MAX_EMBEDDING_INPUTS)
        if not all(inputs):
            raise InvalidRequestError("input has an empty item. Leave it out.")
        self._model = request.model or model.label
        self.invocation = Invocation(msgspec.json.encode(inputs), function=EMBED)

    def body(self, reply: bytes) -> bytes:
        result = msgspec.msgpack.decode(reply, type=Embeddings)
        data = json_array(
            {"object": "embedding", "index": index, "embedding": self._vector(vector)}
            for index, vector in enumerate(result.vectors)
        )
        usage = {"prompt_tokens": result.num_tokens, "total_tokens": result.num_tokens}
        return msgspec.json.encode({"object": "list", "model": self._model, "data": data, "usage": usage})

    def _vector(self, packed: bytes) -> list[float] | bytes:
        vector = list(struct.unpack(f"<{len(packed) // 4}f", packed))
        if size := self._request.dimensions:
            if size > len(vector):
                raise InvalidRequestError(f"dimensions is {size}, and this model's vectors have {len(vector)}.")
            scale = math.hypot(*vector) / (math.hypot(*vector[:size]) or 1)  # keeps the vector's norm
            vector = [value * scale for value in vector[:size]]
        # msgspec writes bytes as base64.
        return struct.pack(f"<{len(vector)}f", *vector) if self._request.encoding_format == "base64" else vector
