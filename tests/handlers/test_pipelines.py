"""Each task on a real small model, against transformers called directly."""

import base64
import io
import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import soxr
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from djl_python.streaming_utils import StreamingUtils
from rollserve.errors import InvalidRequestError, StartupError
from rollserve.handlers.huggingface import costs
from rollserve.handlers.huggingface.parameters import PIPELINES, check_parameters
from rollserve.protocol import Invocation
from rollserve.worker.services.backends import example_for
from rollserve.worker.services.predictions import Predictions
from tests.support import models
from tests.support.deploy import write
from tests.support.loading import context_for, load_backend

TEXTS = ["I love it", "My name is Wolfgang, I live in Berlin, and the weather there was truly awful this year."]
ODD_TEXTS = [*TEXTS, "", " ", "Меня зовут Вольфганг. 我住在柏林。🙂"]
SPEECH = Path(__file__).parents[1] / "data/hello.flac"  # made by espeak-ng


class Served:
    def __init__(self, source, **environ):
        self.folder = source if isinstance(source, Path) else models.download(source)
        context = context_for(self.folder, **environ)
        self.backend = load_backend(context)
        self.handle = Predictions(self.backend, context.model.settings).handle

    def raw(self, body, content_type, **headers):
        return self.handle([Invocation(body, {"Content-Type": content_type, **headers})])[0]

    def batch(self, *bodies):
        return [
            json.loads(response.body) for response in self.handle([Invocation(json.dumps(b).encode()) for b in bodies])
        ]

    def example_reply(self):
        """To the body that the console offers."""
        return self.batch(json.loads(example_for(self.backend)))[0]

    def direct(self, *arguments, **options):
        return transformers.pipeline(self.backend.task, str(self.folder))(*arguments, **options)


def close(actual, expected):
    if isinstance(expected, dict):
        return actual.keys() == expected.keys() and all(close(actual[key], expected[key]) for key in expected)
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(map(close, actual, expected))
    return actual == (
        pytest.approx(float(expected), abs=1e-4) if isinstance(expected, float | np.floating) else expected
    )


@pytest.fixture(scope="module")
def sentiment():
    return Served(models.SST2)


def test_every_label(sentiment):
    ways = ({"top_k": None}, {"return_all_scores": True}, {"top_k": "2"}, {"top_k": 1.5})
    by_score, by_id, quoted, fraction = sentiment.batch(*({"inputs": TEXTS[0], "parameters": way} for way in ways))
    assert close(by_score, sentiment.direct(TEXTS[:1], top_k=None))
    assert [label["label"] for label in by_score[0]] == ["POSITIVE", "NEGATIVE"]
    assert close(by_id, [by_score[0][::-1]])
    assert close(quoted, by_score)
    assert "parameters.top_k: expected int, got float" in fraction["error"]


def test_only_listed_and_bounded_parameters_reach_the_library(sentiment):
    ways = [
        {"padding": "max_length", "max_length": 16, "truncation": True, "pad_to_multiple_of": 8, "batch_size": 9},
        {"wait_for_model": True, "return_overflowing_tokens": True, "stride": 2**40},
        {"padding": True, "pad_to_multiple_of": 2**40},
        {"padding": "max_length", "max_length": 2**31 - 1},
        {"num_workers": 9},
    ]
    harmless, unknown, *refused = sentiment.batch(*({"inputs": TEXTS[0], "parameters": way} for way in ways))
    assert close([harmless, unknown], [sentiment.direct(TEXTS[:1])] * 2)
    messages = ("pad_to_multiple_of: expected int <= 4096", "max_length pads to more than", "num_workers cannot be set")
    assert all(message in reply["error"] for message, reply in zip(messages, refused, strict=True))


def test_every_task_of_the_library_has_its_parameters_listed():
    kinds = {task["impl"] for task in transformers.pipelines.PIPELINE_REGISTRY.supported_tasks.values()}
    names = {kind.rpartition(":")[2].rpartition(".")[2] if isinstance(kind, str) else kind.__name__ for kind in kinds}
    assert names - PIPELINES.keys() == {"DecisionPipeline"}  # It has no parameters.


def test_a_users_own_pipeline_gets_its_own_parameters(sentiment):
    class Own(transformers.TextClassificationPipeline):
        def _sanitize_parameters(self, **parameters):
            return super()._sanitize_parameters(**parameters)

    own = transformers.pipeline("text-classification", str(sentiment.folder), pipeline_class=Own)
    assert check_parameters({"mine": [1], "top_k": 2}, own) == {"mine": [1], "top_k": 2}
    with pytest.raises(InvalidRequestError, match="pad_to_multiple_of"):
        check_parameters({"pad_to_multiple_of": 2**40}, own)


def test_a_long_input_is_refused_before_the_model_runs(sentiment):
    tokens, characters = sentiment.batch({"inputs": ["a " * 5000, "b"]}, {"inputs": "a" * 3_000_000})
    assert "5002 tokens, and this model takes at most 512" in tokens["error"]
    assert "the limit is 2097152" in characters["error"]


def test_a_request_that_takes_too_long_fails_and_its_neighbours_do_not(sentiment, monkeypatch):
    clock = SimpleNamespace(monotonic=itertools.count(step=10).__next__)  # Each pass of the model takes ten seconds.
    monkeypatch.setattr(costs, "time", clock)
    slow, good = sentiment.batch({"inputs": ["a"] * 1000}, {"inputs": TEXTS[0]})
    assert (slow["code"], "longer than 240 s (option.predict_timeout)" in slow["error"]) == (503, True)
    assert close(good, sentiment.direct(TEXTS[:1]))


@pytest.mark.parametrize(("error", "status"), [(RuntimeError, 500), (BaseException, 500), (InvalidRequestError, 400)])
def test_a_fault_in_an_embedding_model_is_not_blamed_on_the_client(deploy, error, status):
    source = f"""
        from types import SimpleNamespace
        from rollserve.errors import InvalidRequestError
        from rollserve.handlers.backend import PipelineBackend

        def predict(inputs, parameters):
            raise {error.__name__}("no vector")

        def load_backend(context):
            return PipelineBackend("text-embedding", SimpleNamespace(as_text=str, results=predict), predict)
    """
    model = deploy({"model.py": source})
    reply = model.server.post("/v1/embeddings", {"model": model.name, "input": "a"})
    assert (reply.status, "no vector" in reply.json["error"]["message"]) == (status, True)


def test_a_batch_with_differing_parameters_and_a_bad_request(sentiment):
    both = {"inputs": TEXTS[0], "parameters": {"top_k": 2}}
    *good, long, wrong = sentiment.batch(
        {"inputs": TEXTS[0]}, both, {"inputs": TEXTS}, {"inputs": "a " * 600}, {"inputs": 5}
    )
    expected = sentiment.direct(TEXTS)
    assert close(good, [expected[:1], sentiment.direct(TEXTS[:1], top_k=2), expected])
    assert "602 tokens, and this model takes at most 512" in long["error"]
    assert wrong["code"] == 424


def test_json_lines_and_csv(sentiment):
    lines = b'{"inputs": "good"}\r\n\r\n{"inputs": ["bad", "great"]}\r\n"awful"'
    replies = map(json.loads, sentiment.raw(lines, "application/jsonlines").body.splitlines())
    assert [[item["label"][0] for item in reply] for reply in replies] == [["P"], ["N", "P"], ["N"]]
    assert b"Line 2 is not valid JSON" in sentiment.raw(b'"a"\n{', "application/jsonlines").body
    table = sentiment.raw(b"inputs\ngood\nbad\n", "text/csv", Accept="text/csv").body.decode()
    assert [row.partition(",")[0] for row in table.splitlines()] == ["label", "POSITIVE", "NEGATIVE"]
    assert sentiment.raw(b"<a/>", "application/xml").status == 415


@pytest.mark.parametrize(
    ("model", "environ", "inputs", "parameters"),
    [
        (models.NER, {}, TEXTS, {"aggregation_strategy": "simple"}),
        (models.DISTILBERT, {}, ["Paris is the [MASK] of France.", "I [MASK] it"], {"top_k": 2}),
        (models.NLI, {"HF_TASK": "zero-shot-classification"}, TEXTS, {"candidate_labels": ["weather", "love", "tax"]}),
    ],
    ids=["token-classification", "fill-mask", "zero-shot"],
)
def test_text_tasks(model, environ, inputs, parameters):
    served = Served(model, **environ)
    expected = served.direct(inputs, **parameters)
    assert close(
        served.batch(*({"inputs": text, "parameters": parameters} for text in inputs)), [[e] for e in expected]
    )
    assert close(served.batch({"inputs": inputs[1], "parameters": parameters}), [expected[1:]])


def test_empty_foreign_and_long_texts_in_one_batch(sentiment):
    texts = [*ODD_TEXTS, "so good " * 400]
    (together,) = sentiment.batch({"inputs": texts, "parameters": {"truncation": True}})
    direct = transformers.pipeline("text-classification", str(sentiment.folder))
    assert close(together, [direct(text, truncation=True)[0] for text in texts])


@pytest.mark.parametrize(
    ("pad_token", "pad_token_id"), [(None, None), ("<|im_end|>", None), ("<|im_end|>", 0), ("<|im_end|>", 2)]
)
def test_a_decoder_classifies_each_text_as_it_would_alone(tmp_path, pad_token, pad_token_id):
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.download(models.SMOLLM))
    tokenizer.pad_token = pad_token
    tokenizer.save_pretrained(tmp_path)
    sizes = models.TINY | {"vocab_size": len(tokenizer), "pad_token_id": pad_token_id, "initializer_range": 0.2}
    torch.manual_seed(0)
    transformers.LlamaForSequenceClassification(transformers.LlamaConfig(**sizes)).save_pretrained(tmp_path)
    served, texts = Served(tmp_path), [*TEXTS, "No"]
    assert close(served.batch({"inputs": texts}), [served.direct(texts)])


def test_question_answering():
    served = Served(models.SQUAD)
    pair = {"question": "Where does Wolfgang live?", "context": TEXTS[1]}
    far = pair | {"context": "Nothing happened on that day. " * 150 + TEXTS[1]}
    (near,), (distant,), bad = served.batch({"inputs": pair}, far, {"inputs": "Where?"})
    tokenizer, model = served.backend.pipeline.tokenizer, served.backend.pipeline.model
    encoded = tokenizer(pair["question"], pair["context"], return_tensors="pt")
    output = model(**encoded)
    start, end = (int(logits.argmax()) for logits in (output.start_logits, output.end_logits))
    assert near["answer"] == distant["answer"] == tokenizer.decode(encoded["input_ids"][0, start : end + 1]) == "Berlin"
    assert near["score"] == pytest.approx(
        (output.start_logits.softmax(-1).max() * output.end_logits.softmax(-1).max()).item(), abs=0.01
    )
    assert far["context"][distant["start"] : distant["end"]] == "Berlin"
    assert "needs a question and a context" in bad["error"]

    long, too_long = (
        {"question": "so " * count + pair["question"], "context": far["context"][-900:]} for count in (250, 380)
    )
    (answered,), refused = served.batch(long, too_long)
    assert long["context"][answered["start"] : answered["end"]] == answered["answer"] != ""
    assert "leaves no room for the context" in refused["error"]


def hidden_states(folder, text):
    encoded = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")
    with torch.no_grad():
        return transformers.AutoModel.from_pretrained(folder)(**encoded).last_hidden_state[0]


def test_embeddings():
    served = Served(models.MINILM)
    means = [hidden_states(served.folder, text).mean(0) for text in TEXTS]
    several, one, raw = served.batch(
        {"inputs": TEXTS[::-1]}, {"inputs": TEXTS[0]}, {"inputs": TEXTS[0], "normalize": False}
    )
    assert close(several, [(mean / mean.norm()).tolist() for mean in means[::-1]])
    assert close([one, raw], [several[1:], [means[0].tolist()]])


@pytest.mark.parametrize(
    ("mode", "pool"),
    [("cls_token", lambda s: s[0]), ("lasttoken", lambda s: s[-1]), ("max_tokens", lambda s: s.amax(0))],
)
def test_embeddings_use_the_models_own_pooling_and_dense_layers(tmp_path, mode, pool):
    shutil.copytree(models.download(models.MINILM), tmp_path, dirs_exist_ok=True)
    modules = [{"path": "1_Pooling", "type": "models.Pooling"}, {"path": "2_Dense", "type": "models.Dense"}]
    dense = {
        "in_features": 384,
        "out_features": 4,
        "bias": False,
        "activation_function": "torch.nn.modules.activation.Tanh",
    }
    files = {
        "modules.json": modules,
        "1_Pooling/config.json": {f"pooling_mode_{mode}": True},
        "2_Dense/config.json": dense,
    }
    write(tmp_path, {name: json.dumps(content) for name, content in files.items()})
    weight = torch.randn(4, 384, generator=torch.Generator().manual_seed(0)) / 20
    save_file({"linear.weight": weight}, tmp_path / "2_Dense/model.safetensors")
    expected = [(weight @ pool(hidden_states(tmp_path, text))).tanh().tolist() for text in TEXTS]
    assert close(Served(tmp_path, ARGS_NORMALIZE="false").batch({"inputs": TEXTS}), [expected])


def test_reranking():
    served = Served(models.RERANKER, ARGS_RERANKING="true")
    query = "Where does Wolfgang live?"
    scores = [
        [result["score"]]
        for result in transformers.pipeline("text-classification", str(served.folder))(
            [{"text": query, "text_pair": t} for t in TEXTS]
        )
    ]
    pairs = [{"key": query, "value": text} for text in TEXTS]
    replies = served.batch({"query": query, "texts": TEXTS}, pairs, {"text": query, "text_pair": TEXTS[1]})
    assert close(replies, [scores, scores, scores[1]])
    assert scores[1] > scores[0]


def test_image_classification(tmp_path):
    served = Served(models.RESNET)
    picture = Image.effect_mandelbrot((300, 200), (-2, -1, 1, 1), 30).convert("RGB")
    picture.save(tmp_path / "a.png")
    data, expected = (tmp_path / "a.png").read_bytes(), [served.direct(picture)]
    assert close(json.loads(served.raw(data, "image/png").body), expected)
    encoded, path, url = served.batch(
        *({"inputs": x} for x in (base64.b64encode(data).decode(), f"{tmp_path}/a.png", "http://127.0.0.1:1/a.png"))
    )
    assert close(encoded, expected)
    assert all("URLs and paths are not opened" in reply["error"] for reply in (path, url))
    assert "label" in served.example_reply()[0][0]
    assert b"image cannot be read" in served.raw(data[:99], "image/png").body


def test_speech_recognition():
    served = Served(models.WHISPER)
    samples, rate = soundfile.read(SPEECH, dtype="float32")
    expected = [served.direct(soxr.resample(samples, rate, 16000))]
    assert "world" in expected[0]["text"]
    soundfile.write(stereo := io.BytesIO(), np.stack([samples, samples], axis=1), rate, format="WAV")
    requests = [
        Invocation(body, {"Content-Type": "audio/x-audio"}) for body in (SPEECH.read_bytes(), stereo.getvalue(), b"no")
    ]
    *good, bad = (json.loads(response.body) for response in served.handle(requests))
    assert good == [expected] * 2
    assert "sound cannot be read" in bad["error"]
    assert "text" in served.example_reply()[0]

    # The speech comes again after Whisper's window of 30 seconds.
    long = np.concatenate([samples, np.zeros(34 * rate - len(samples), np.float32), samples])
    soundfile.write(file := io.BytesIO(), long, rate, format="WAV")
    (reply,) = json.loads(served.raw(file.getvalue(), "audio/wav").body)
    assert reply == {"text": served.direct(soxr.resample(long, rate, 16000), return_timestamps=True)["text"]}
    assert reply["text"].count("world") == 2


def test_summarization_takes_the_parameters_of_transformers_4():
    served = Served(models.FLAN_T5, OPTION_TASK="summarization")
    ways = ({}, {"return_text": True}, {"return_text": True, "return_tensors": False}, {"return_tensors": True})
    limits = {"max_new_tokens": 6, "min_length": 0, "num_beams": 1}
    *texts, (ids,) = served.batch(*({"inputs": TEXTS[1], "parameters": limits | way} for way in ways))
    tokenizer = served.backend.pipeline.tokenizer
    encoded = tokenizer("summarize: " + TEXTS[1], return_tensors="pt")
    (expected,) = models.reference_model(served.folder).generate(**encoded, **limits, no_repeat_ngram_size=3)
    assert ids == {"summary_token_ids": expected.tolist()}
    assert texts == [[{"summary_text": tokenizer.decode(expected, skip_special_tokens=True)}]] * 3


@pytest.mark.parametrize("model_id", [models.DISTILGPT2, models.FLAN_T5])
def test_generation_without_a_rolling_batch(model_id):
    served = Served(model_id, OPTION_ROLLING_BATCH="disable")
    model, tokenizer = models.reference_model(served.folder), transformers.AutoTokenizer.from_pretrained(served.folder)
    prompts = ["Translate to German: The house is big.", "Summarize: " + TEXTS[1]]

    def direct(prompt, **options):
        output = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=6, **options)
        return {"generated_text": tokenizer.decode(output[0], skip_special_tokens=True)}

    plain = [{"inputs": prompt, "parameters": {"max_new_tokens": 6}} for prompt in prompts]
    beams = {"inputs": prompts, "parameters": {"max_new_tokens": 6, "num_beams": 2}}
    seeded = {"inputs": prompts[0], "parameters": {"max_new_tokens": 6, "temperature": 2.0, "seed": 1}}
    hostile = {"inputs": "a", "parameters": {"custom_generate": "org/repo", "trust_remote_code": True}}
    *replies, first, second, refused = served.batch(*plain, beams, seeded, seeded, hostile)
    assert replies == [*([direct(prompt)] for prompt in prompts), [direct(prompt, num_beams=2) for prompt in prompts]]
    assert first == second != replies[0]
    assert "custom_generate cannot be set" in refused["error"]

    steps = StreamingUtils.get_stream_generator("Accelerate")(model, tokenizer, prompts, "cpu", max_new_tokens=6)
    texts = ["".join(pieces) for pieces in zip(*steps, strict=True)]
    assert texts == [direct(prompt)["generated_text"].removeprefix(prompt) for prompt in prompts]


def test_legacy_streaming():
    served = Served(models.DISTILGPT2, OPTION_ENABLE_STREAMING="true")
    body = {"inputs": ["One, two,", "a b c d e"], "parameters": {"max_new_tokens": 2}}
    lines = [json.loads(chunk)["outputs"] for chunk in served.raw(json.dumps(body).encode(), "application/json").body]
    expected = served.direct(body["inputs"], max_new_tokens=2, do_sample=False, return_full_text=False)
    assert [first + second for first, second in zip(*lines, strict=True)] == [e[0]["generated_text"] for e in expected]


def test_a_task_that_the_checkpoint_was_not_trained_for():
    with pytest.raises(StartupError, match=r"lacks \d+ of the weights that DistilBertForSequenceClassification needs"):
        Served(models.DISTILBERT, OPTION_TASK="text-classification")


def test_over_http(deploy):
    model = deploy({"serving.properties": f"option.model_id={models.MINILM}\nbatch_size=4\nmax_batch_delay=60000"})
    replies = model.together([{"inputs": text} for text in TEXTS * 2])
    assert [len(reply.json[0]) for reply in replies] == [384] * 4
    assert close(replies[0].json, replies[2].json)
    assert not close(replies[0].json, replies[1].json)


def test_no_parameters_type_crashes_the_library_that_checks_it():
    """Python's debugging allocator makes such a crash certain."""
    source = """
import contextlib
from rollserve.errors import InvalidRequestError
from rollserve.handlers.huggingface.parameters import PIPELINES, _check
for allowed in PIPELINES.values():
    for name in allowed.shapes:
        with contextlib.suppress(InvalidRequestError):
            print(_check({name: [1, 2]}, allowed.shapes, "", "refused"))
"""
    output = subprocess.check_output([sys.executable, "-X", "dev", "-c", source], text=True)
    assert "{'stride_length_s': [1.0, 2.0]}" in output
