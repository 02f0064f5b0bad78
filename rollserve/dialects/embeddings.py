"""OpenAI's /v1/embeddings."""

import math
import struct
from typing import Annotated, Any, Literal

import msgspec

from rollserve import limits
from rollserve.config.model import ModelConfig
from rollserve.dialects.call import PipelineCall, json_array
from rollserve.dialects.completions import read_prompts
from rollserve.dialects.openai import HARMLESS
from rollserve.dialects.parameters import Count, read
from rollserve.errors import InvalidRequestError
from rollserve.protocol import EMBED, Embeddings, Invocation
from rollserve.unsupported import names

# vLLM's other fields.
_UNSUPPORTED = {
    **names("messages", "chat_template", "chat_template_kwargs", "mm_processor_kwargs", "media_io_kwargs"),
    **names("add_generation_prompt", "continue_final_message", "additional_data"),
    **names("embed_dtype", neutral=("float32",)),
    **names("endianness", neutral=("native", "little")),
    **names("padding", neutral=("do_not_pad",)),
    **names("input_type"),
}
_ALIASES = {
    "use_activation": "normalize",
    "truncation_side": "truncation_direction",
    "truncate_prompt_tokens": "truncate_prompt_tokens",  # For generation it means `truncate`.
}
PromptName = Annotated[str, msgspec.Meta(max_length=limits.MAX_LABEL_LENGTH)]
_FOR_THE_MODEL = ("normalize", "add_special_tokens", "truncate", "truncation_direction", "prompt_name", "task")


class EmbeddingRequest(msgspec.Struct):
    input: str | Annotated[list[Any], msgspec.Meta(min_length=1)]
    model: str = ""
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None
    truncate_prompt_tokens: Annotated[int, msgspec.Meta(ge=-1, le=2**31 - 1)] | None = None  # -1 is the model's limit
    normalize: bool | None = None
    add_special_tokens: bool | None = None
    truncate: bool | None = None
    truncation_direction: Literal["left", "right", "Left", "Right"] | None = None
    prompt_name: PromptName | None = None
    task: PromptName | None = None


def truncation_parameters(length: int | None) -> dict[str, Any]:
    """What vLLM's truncate_prompt_tokens means for an encoder."""
    if length == 0:
        raise InvalidRequestError("truncate_prompt_tokens must be at least 1, or -1 for the model's limit.")
    return {"truncate": True} | ({"max_length": length} if length > 0 else {}) if length else {}


class EmbeddingCall(PipelineCall):
    def __init__(self, body: dict[str, Any], model: ModelConfig) -> None:
        request = self._request = read(
            body, EmbeddingRequest, aliases=_ALIASES, unsupported=_UNSUPPORTED, harmless=HARMLESS
        )
        inputs = read_prompts(request.input, "input", limits.MAX_EMBEDDING_INPUTS)
        if not all(inputs):
            raise InvalidRequestError("input has an empty item. Leave it out.")
        self._model = request.model or model.label
        parameters = {name: value for name in _FOR_THE_MODEL if (value := getattr(request, name)) is not None}
        parameters |= truncation_parameters(request.truncate_prompt_tokens)
        self.invocation = Invocation(msgspec.json.encode({"inputs": inputs, "parameters": parameters}), function=EMBED)

    def body(self, pieces: list[bytes]) -> bytes:
        result = msgspec.msgpack.decode(pieces[0], type=Embeddings)
        data = json_array(
            {"object": "embedding", "index": index, "embedding": self._vector(vector)}
            for index, vector in enumerate(result.vectors)
        )
        usage = {"prompt_tokens": result.num_tokens, "total_tokens": result.num_tokens}
        return msgspec.json.encode({"object": "list", "model": self._model, "data": data, "usage": usage})

    def _vector(self, packed: bytes) -> list[float] | bytes:
        if self._request.encoding_format == "base64" and not self._request.dimensions:
            return packed
        vector = list(struct.unpack(f"<{len(packed) // 4}f", packed))
        if size := self._request.dimensions:
            if size > len(vector):
                raise InvalidRequestError(f"dimensions is {size}, and this model's vectors have {len(vector)}.")
            scale = math.hypot(*vector) / (math.hypot(*vector[:size]) or 1)  # keeps the vector's norm
            vector = [value * scale for value in vector[:size]]
        # msgspec writes bytes as base64.
        return struct.pack(f"<{len(vector)}f", *vector) if self._request.encoding_format == "base64" else vector
