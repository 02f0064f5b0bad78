"""Makes a request for each route and each kind of model."""

import base64
import gzip
import io
import json
import random
import wave
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from PIL import Image

from benchmarks.stress.values import fields, junk, near, shapes_of, text
from rollserve import limits
from rollserve.dialects.anthropic import MessagesRequest
from rollserve.dialects.chat import ChatRequest
from rollserve.dialects.completions import CompletionRequest
from rollserve.dialects.embeddings import EmbeddingRequest
from rollserve.dialects.lmi import LmiParameters
from rollserve.dialects.rerank import RerankRequest, ScoreRequest
from rollserve.dialects.responses import ResponsesRequest
from rollserve.dialects.tei import EmbedRequest, TextsRequest
from rollserve.dialects.tgi import TgiParameters
from rollserve.dialects.transcriptions import TranscriptionFields
from rollserve.handlers.huggingface.parameters import PIPELINES

_LMI, _TGI, _CHAT, _COMPLETION, _EMBEDDING = map(
    shapes_of, (LmiParameters, TgiParameters, ChatRequest, CompletionRequest, EmbeddingRequest)
)
_RESPONSES, _MESSAGES, _RERANK, _SCORE, _EMBED, _TEXTS, _TRANSCRIPTION = map(
    shapes_of,
    (ResponsesRequest, MessagesRequest, RerankRequest, ScoreRequest, EmbedRequest, TextsRequest, TranscriptionFields),
)
# These are in no allow-list.
_FOREIGN = ("pad_to_multiple_of", "stride", "return_overflowing_tokens", "num_workers", "batch_size", "cache_config")
_LARGEST_BODY = 60 << 20


@dataclass
class Request:
    path: str
    body: Any  # bytes, or a value to send as JSON
    headers: dict[str, str] = field(default_factory=dict)


def make_request(rng: random.Random, model: str) -> Request:
    """`model` is both the model's name and its kind. The body of the result is bytes."""
    request = _huge(rng) if rng.random() < 0.0003 else MAKERS[model](rng)
    if not isinstance(request.body, bytes):
        request.body = json.dumps(request.body, ensure_ascii=rng.random() < 0.5).encode()
        request.headers.setdefault("Content-Type", "application/json")
    if rng.random() < 0.05 and len(request.body) < 1 << 20:
        request.body = gzip.compress(request.body, 1)
        request.headers["Content-Encoding"] = "gzip"
    if rng.random() < 0.03:
        at = rng.randrange(len(request.body) + 1)
        request.body = request.body[:at] + rng.choice([b"", b"\xff" + request.body[at + 1 :]])
    if rng.random() < 0.1:
        request.headers["Accept"] = rng.choice(["text/csv", "application/jsonlines;q=0.5, */*;q=0", "a/b", ";q=,"])
    request.headers["model_name"] = model
    return request


def _huge(rng: random.Random) -> Request:
    """A body near the largest, or near a limit on its structure."""
    size = rng.choice([1 << 20, 1 << 23, _LARGEST_BODY])
    makers = [
        lambda: b"{" + b",".join(b'"k%x":0' % index for index in range(size // 13)) + b"}",
        lambda: b'{"inputs": [' + b"[]," * min(size // 3, near(rng, limits.MAX_JSON_CONTAINERS)) + b"0]}",
        lambda: b'{"prompt": [' + b"1," * (size // 8) + b'1], "truncate": 9}',
        lambda: b'{"inputs": "%s", "parameters": {"truncate": 9}}' % ("é ".encode() * (size // 3)),
        lambda: b'{"inputs": "a", "extra": %s}' % (b"[" * (depth := near(rng, limits.MAX_JSON_DEPTH)) + b"]" * depth),
    ]
    path = rng.choice(["/invocations", "/v1/completions", "/generate"])
    return Request(path, rng.choice(makers)(), {"Content-Type": "application/json"})


# Generation


def _schema(rng: random.Random) -> dict[str, Any]:
    if rng.random() < 0.02:
        count = rng.choice([300, 1000, near(rng, limits.MAX_SCHEMA_PROPERTIES)])
        return rng.choice(
            [
                {"type": "object", "properties": {f"p{index}": {"type": "integer"} for index in range(count)}},
                {"enum": [f"item {index}" for index in range(4 * count)]},
                {"type": "array", "items": {"const": 1}, "minItems": 10**7},
            ]
        )
    keyword = rng.choice(["minLength", "maxLength", "minItems", "maximum", "multipleOf", "pattern", "$ref", "format"])
    inner = {"type": rng.choice(["string", "array", "number", "integer"]), keyword: rng.choice([3, 3, junk(rng)])}
    return {"type": "object", "properties": {"a": inner}, "required": ["a"]}


def _regex(rng: random.Random) -> str:
    if rng.random() < 0.05:
        return rng.choice(
            [
                r"\w?" * rng.choice([100, near(rng, limits.MAX_PATTERN_OPTIONALS), 2700]),
                "a" * near(rng, limits.MAX_PATTERN_LENGTH),
                "[ab]((a{1000}){1000}){1000}",
                "[ab]a{40000}",
                ".*a.{30}",
            ]
        )
    return rng.choice(["[ab]{3}", r"\d+", "", "(", "😀|파랑", r"[^\s\S]", r"\x00", r"(?i)\p{Greek}+"])


def _sampling(rng: random.Random, shapes: dict[str, Any]) -> dict[str, Any]:
    chosen, fate = fields(rng, shapes), rng.random()
    if fate < 0.03:
        return chosen | {"guided_json": _schema(rng)}
    if fate < 0.06:
        return chosen | {"guided_regex": _regex(rng)}
    if fate < 0.07:
        return chosen | {"guided_choice": [f"item {index}" for index in range(rng.choice([1, 2, 2001, 9000]))]}
    return chosen


def _messages(rng: random.Random) -> list[dict[str, Any]]:
    if rng.random() < 0.002:
        return [{"role": "user", "content": "a"}] * near(rng, limits.MAX_MESSAGES)
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": json.dumps(junk(rng))}}]}
    earlier = rng.choice([[], [], [{"role": "system", "content": text(rng)}], [call, {"role": "tool", "content": "1"}]])
    return [*earlier, {"role": "user", "content": text(rng)}]


def _response(rng: random.Random, parts: list[dict[str, Any]]) -> Request:
    call = {"type": "function_call", "call_id": text(rng), "name": "f", "arguments": json.dumps(junk(rng))}
    thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": text(rng)}]}
    earlier = rng.choice([[], [], [thought, call, {"type": "function_call_output", "output": text(rng)}], [junk(rng)]])
    content = [*parts, {"type": "input_text", "text": text(rng)}]
    body = {"input": [*earlier, {"role": "user", "content": content}], "max_output_tokens": 4}
    if rng.random() < 0.1:
        body |= {"tools": [{"type": "function", "name": "f", "parameters": _schema(rng)}], "tool_choice": "required"}
    return Request("/v1/responses", body | {"stream": rng.random() < 0.3} | _sampling(rng, _RESPONSES))


def _message(rng: random.Random, blocks: list[dict[str, Any]]) -> Request:
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {"a": junk(rng)}}]}
    earlier = rng.choice([[], [], [call, {"role": "user", "content": [{"type": "tool_result", "content": junk(rng)}]}]])
    last = {
        "role": rng.choice(["user", "user", "assistant"]),
        "content": [*blocks, {"type": "text", "text": text(rng)}],
    }
    body = {"messages": [*earlier, last], "max_tokens": 4, "stream": rng.random() < 0.3}
    if rng.random() < 0.1:
        body |= {"tools": [{"name": "f", "input_schema": _schema(rng)}], "tool_choice": {"type": "any"}}
    return Request(rng.choice(["/v1/messages", "/v1/messages/count_tokens"]), body | _sampling(rng, _MESSAGES))


def _vision(rng: random.Random) -> Request:
    count = rng.choices([0, 1, 2, 17], [2, 20, 3, 1])[0]
    files = [base64.b64encode(_picture(rng)[: rng.choice([None] * 9 + [40])]).decode() for _ in range(count)]
    urls = [f"data:image/png;base64,{file}" if rng.random() < 0.95 else text(rng) for file in files]
    if (fate := rng.random()) < 0.25:
        return _response(rng, [{"type": "input_image", "image_url": url} for url in urls])
    if fate < 0.5:
        return _message(rng, [{"type": "image", "source": {"type": "base64", "data": file}} for file in files])
    content = [*({"type": "image_url", "image_url": {"url": url}} for url in urls), {"type": "text", "text": text(rng)}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 4}
    return Request(rng.choice(["/v1/chat/completions", "/invocations"]), body | _sampling(rng, _CHAT))


def _generation(rng: random.Random) -> Request:
    if rng.random() < 0.2:
        return rng.choice([_response, _message])(rng, [])
    fate, is_streamed = rng.random(), rng.random() < 0.3
    if fate < 0.3:
        body = {"messages": _messages(rng), "max_tokens": 4, "stream": is_streamed}
        if rng.random() < 0.05:
            count = rng.choice([1, 1, 2, near(rng, limits.MAX_TOOLS)])
            parameters = _schema(rng)
            tools = [{"function": {"name": f"f{index}", "parameters": parameters}} for index in range(count)]
            body |= {"tools": tools, "tool_choice": "required"}
        return Request(rng.choice(["/v1/chat/completions", "/invocations"]), body | _sampling(rng, _CHAT))
    if fate < 0.55:
        count = near(rng, rng.choice([32, 1032, limits.MAX_SEQUENCES])) if rng.random() < 0.003 else 2
        prompt = rng.choice([text(rng), text(rng), ["a"] * count, [rng.randrange(49200)] * rng.choice([1, 255, 256])])
        body = {"prompt": prompt, "max_tokens": 4, "stream": is_streamed}
        return Request("/v1/completions", body | _sampling(rng, _COMPLETION))
    if fate < 0.75:
        path = rng.choice(["/", "/generate", "/generate_stream", "/tokenize"])
        return Request(path, {"inputs": text(rng), "parameters": {"max_new_tokens": 4} | _sampling(rng, _TGI)})
    body = {"inputs": text(rng), "parameters": {"max_new_tokens": 4} | _sampling(rng, _LMI), "stream": is_streamed}
    return _on_a_djl_route(rng, "generation", body)


def _on_a_djl_route(rng: random.Random, model: str, body: dict[str, Any]) -> Request:
    paths = ["/invocations", f"/predictions/{model}", f"/models/{model}/invoke", f"/endpoints/{model}/invocations"]
    path, fate = rng.choice([*paths, f"/endpoints/{model}/invocations-response-stream"]), rng.random()
    if fate < 0.04:
        return Request(path, (json.dumps(body) + "\n").encode() * 3, {"Content-Type": "application/jsonlines"})
    if fate < 0.07:
        rows = "a\n" * (near(rng, rng.choice([1000, limits.MAX_INPUTS])) if rng.random() < 0.01 else 2)
        return Request(path, f"inputs\n{rows}".encode(), {"Content-Type": "text/csv"})
    if fate < 0.09:
        return Request(path, text(rng).encode(), {"Content-Type": "text/plain"})
    return Request(path, body)


# Other tasks


def _texts(rng: random.Random, make: Callable[[random.Random], Any] = text) -> Any:
    if (fate := rng.random()) < 0.0005:
        return [make(random.Random(0))] * near(rng, rng.choice([limits.MAX_EMBEDDING_INPUTS, limits.MAX_INPUTS]))
    return junk(rng) if fate < 0.03 else make(rng) if fate < 0.7 else [make(rng) for _ in range(rng.randint(1, 4))]


def _pipeline(model: str, name: str, make: Callable[[random.Random], Any], **usual: Any) -> Any:
    def request(rng: random.Random) -> Request:
        parameters = usual | fields(rng, PIPELINES[name].shapes)
        if rng.random() < 0.05:
            parameters[rng.choice(_FOREIGN)] = junk(rng)
        return _on_a_djl_route(rng, model, {"inputs": _texts(rng, make), "parameters": parameters})

    return request


def _embedding(rng: random.Random) -> Request:
    if rng.random() < 0.3:
        return _pipeline("embedding", "Embedder", text)(rng)
    inputs = _texts(rng) if rng.random() < 0.9 else [rng.choice([0, 5, 30521, 30522])] * rng.choice([1, 600])
    if rng.random() < 0.3:
        return Request(rng.choice(["/embed", "/"]), fields(rng, _EMBED) | {"inputs": inputs})
    return Request("/v1/embeddings", fields(rng, _EMBEDDING) | {"input": inputs})


def _ranking(rng: random.Random) -> Request:
    if (fate := rng.random()) < 0.4:
        return _pipeline("ranking", "Reranker", lambda rng: {"text": text(rng), "text_pair": text(rng)})(rng)
    if fate < 0.55:
        return Request("/rerank", fields(rng, _TEXTS) | {"query": text(rng), "texts": _texts(rng)})
    if fate < 0.7:
        return Request("/score", fields(rng, _SCORE) | {"queries": _texts(rng), "documents": _texts(rng)})
    documents = [rng.choice([text(rng), text(rng), {"text": junk(rng)}]) for _ in range(rng.randint(0, 3))]
    path = rng.choice(["/rerank", "/v1/rerank", "/v2/rerank"])
    return Request(path, fields(rng, _RERANK) | {"query": text(rng), "documents": documents})


def _picture(rng: random.Random) -> bytes:
    sizes = [(1, 1), (32, 20), (300, 200), (60_000, 1), (1, near(rng, limits.MAX_IMAGE_ASPECT))]
    size = rng.choices(sizes, [30, 30, 30, 5, 1])[0]
    size = (10_000, near(rng, 12_000)) if rng.random() < 0.0005 else size
    Image.new(rng.choice(["1", "L", "RGBA", "P"]) if size[0] < 1000 else "1", size).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _image(rng: random.Random) -> Request:
    return _media(rng, "image", "ImageClassificationPipeline", _picture(rng), "image/png")


def _speech(rng: random.Random) -> Request:
    with wave.open(file := io.BytesIO(), "wb") as sound:
        rate = rng.choice([100, 8000, 16000, 192_000])
        sound.setparams((rng.choice([1, 2]), 2, rate, 0, "NONE", ""))
        sound.writeframes(rng.randbytes(4 * int(rate * rng.choice([0, 0.001, 0.5, 0.5, 16]))))
    if rng.random() < 0.5:
        given = {name: str(value).encode(errors="replace") for name, value in fields(rng, _TRANSCRIPTION).items()}
        part = b'--B\r\nContent-Disposition: form-data; name="%s"\r\n\r\n%s\r\n'
        form = b"".join(part % (name.encode(), value) for name, value in (given | {"file": file.getvalue()}).items())
        return Request("/v1/audio/transcriptions", form + b"--B--", {"Content-Type": "multipart/form-data; boundary=B"})
    return _media(rng, "speech", "AutomaticSpeechRecognitionPipeline", file.getvalue(), "audio/wav", max_new_tokens=4)


def _media(rng: random.Random, model: str, name: str, data: bytes, media_type: str, **usual: Any) -> Request:
    if rng.random() < 0.3:
        return Request(f"/predictions/{model}", data, {"Content-Type": media_type})
    parameters = usual | fields(rng, PIPELINES[name].shapes)
    return Request(f"/predictions/{model}", {"inputs": base64.b64encode(data).decode(), "parameters": parameters})


def _form(rng: random.Random) -> Request:
    count = near(rng, limits.MAX_FORM_FIELDS) if rng.random() < 0.0005 else rng.randint(0, 3)
    if rng.random() < 0.3:
        return Request("/invocations", b"a=%ff&" * count, {"Content-Type": "application/x-www-form-urlencoded"})
    name = rng.choice(['name="größe"', "name=a", 'name=""', 'filename="a"', 'name="\\"'])
    part = f"--B\r\nContent-Disposition: form-data; {name}\r\n\r\n{text(rng) if count < 9 else ''}\r\n"
    return Request("/invocations", f"{part * count}--B--".encode(), {"Content-Type": "multipart/form-data; boundary=B"})


MAKERS: dict[str, Callable[[random.Random], Request]] = {
    "generation": _generation,
    "embedding": _embedding,
    "classification": _pipeline("classification", "TextClassificationPipeline", text),
    "ranking": _ranking,
    "entities": _pipeline("entities", "TokenClassificationPipeline", text, aggregation_strategy="simple"),
    "answers": _pipeline("answers", "QuestionAnswering", lambda rng: {"question": text(rng), "context": text(rng)}),
    "masks": _pipeline("masks", "FillMaskPipeline", lambda rng: f"[MASK] {text(rng)}"),
    "labels": _pipeline("labels", "ZeroShotClassificationPipeline", text, candidate_labels=["a", "b"]),
    "text2text": _pipeline("text2text", "TextToText", text, max_new_tokens=3),
    "image": _image,
    "vision": _vision,
    "speech": _speech,
    "handler": _form,
}
