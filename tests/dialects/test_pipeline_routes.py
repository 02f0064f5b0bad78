"""Reranking, TEI's routes and transcription, with real models and clients."""

import io
import os
import signal
from pathlib import Path

import cohere
import numpy as np
import openai
import pytest
import soundfile
import transformers
from huggingface_hub import InferenceClient
from sentence_transformers import CrossEncoder

from rollserve.bodies import media
from tests.support import models
from tests.support.clients import openai_client
from tests.support.deploy import write
from tests.support.server import Server, eventually

QUERY = "What is the capital of France?"
TEXTS = ["Bananas are yellow.", "Paris is the capital of France.", "France is in Europe."]
SPEECH = Path(__file__).parents[1] / "data" / "hello.flac"
TASKS = {
    "ranker": (models.RERANKER, "text-ranking"),
    "embedder": (models.MINILM, "text-embedding"),
    "whisper": (models.WHISPER, "automatic-speech-recognition"),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    store = tmp_path_factory.mktemp("routes")
    for name, (model, task) in TASKS.items():
        write(store / name, {"serving.properties": f"option.model_id={models.download(model)}\noption.task={task}"})
    with Server(store, "-s", store) as server:
        yield server.wait_until_ready()


@pytest.fixture(scope="module")
def scores():
    logits = CrossEncoder(str(models.download(models.RERANKER))).predict([(QUERY, text) for text in TEXTS])
    return (1 / (1 + np.exp(-logits))).tolist()


def ranked(scores, count=3):
    return [(index, pytest.approx(scores[index], abs=1e-4)) for index in (1, 2, 0)[:count]]


def test_coheres_clients(server, scores):
    options = {"model": "ranker", "query": QUERY}
    first, second = (kind(api_key="none", base_url=server.url) for kind in (cohere.Client, cohere.ClientV2))
    results = second.rerank(documents=TEXTS, top_n=2, **options).results
    assert [(each.index, each.relevance_score) for each in results] == ranked(scores, 2)
    objects = [{"body": text} for text in TEXTS]
    results = first.rerank(documents=objects, rank_fields=["body"], return_documents=True, **options).results
    assert [(each.index, each.relevance_score) for each in results] == ranked(scores)
    assert results[0].document.body == TEXTS[1]
    cut, short = (second.rerank(documents=[text], max_tokens_per_doc=2, **options) for text in (TEXTS[1], "Paris is"))
    assert cut.results == [short.results[0].model_copy(update={"document": {"text": TEXTS[1]}})]
    with pytest.raises(cohere.BadRequestError, match="has no text"):
        first.rerank(documents=objects, **options)


def test_rerank_has_two_shapes(server, scores):
    tei = server.post("/rerank?model_name=ranker", {"query": QUERY, "texts": TEXTS, "return_text": True}).json
    assert [(each["index"], each["score"]) for each in tei] == ranked(scores)
    assert tei[0]["text"] == TEXTS[1]
    vllm = server.post("/rerank", {"model": "ranker", "query": QUERY, "documents": TEXTS, "top_n": 0}).json
    assert [(each["index"], each["relevance_score"]) for each in vllm["results"]] == ranked(scores)
    assert (vllm["results"][0]["document"], vllm["usage"]["total_tokens"]) == ({"text": TEXTS[1]}, 46)
    empty = [server.post("/rerank?model_name=ranker", {"query": "q", name: []}) for name in ("texts", "documents")]
    assert (empty[0].status, empty[0].json["error_type"]) == (400, "Empty")
    assert (empty[1].status, empty[1].json["error"]["type"]) == (400, "invalid_request_error")


def test_score(server, scores):
    for path, body in (
        ("/score", {"text_1": QUERY, "text_2": TEXTS}),
        ("/v1/score", {"queries": [QUERY] * 3, "documents": TEXTS}),
    ):
        data = server.post(path, {"model": "ranker", **body}).json["data"]
        assert [each["score"] for each in data] == pytest.approx(scores, abs=1e-4)
    assert b"2 queries for 3" in server.post("/score", {"model": "ranker", "text_1": ["a", "b"], "text_2": TEXTS}).body


def test_teis_embed_and_info(server):
    def embed(**body):
        return server.post("/embed?model_name=embedder", body)

    with openai_client(server) as client:
        expected = [
            each.embedding
            for each in client.embeddings.create(model="embedder", input=TEXTS, encoding_format="float").data
        ]
    np.testing.assert_allclose(embed(inputs=TEXTS).json, expected, atol=1e-6)
    np.testing.assert_allclose(embed(inputs=TEXTS[0]).json, expected[:1], atol=1e-6)
    for path in ("", "/embed"):
        hub = InferenceClient(f"{server.url}{path}", token="none", headers={"model_name": "embedder"})
        np.testing.assert_allclose(hub.feature_extraction(TEXTS[0], truncate=True), expected[:1], atol=1e-6)
    assert np.linalg.norm(embed(inputs="a", dimensions=8).json) == pytest.approx(1)
    assert np.linalg.norm(embed(inputs="a", normalize=False).json) > 2
    too_long = embed(inputs="a " * 999, truncate=False)
    assert (too_long.status, too_long.json["error_type"], embed(inputs="a " * 999).status) == (422, "Validation", 200)
    embedder, ranker = (server.get(f"/info?model_name={name}").json for name in ("embedder", "ranker"))
    assert (embedder["model_type"], embedder["max_input_length"]) == ({"embedding": {"pooling": "mean"}}, 256)
    assert (ranker["model_type"]["reranker"]["id2label"], ranker["router"]) == ({"0": "LABEL_0"}, "rollserve")


@pytest.fixture(scope="module")
def transcribe(server):
    with openai_client(server) as client:
        yield lambda file=SPEECH, **options: client.audio.transcriptions.create(model="whisper", file=file, **options)


def test_every_format_of_a_transcription(transcribe):
    pipeline = transformers.pipeline(TASKS["whisper"][1], str(models.download(models.WHISPER)))
    text = pipeline(media.sound(SPEECH.read_bytes(), 16_000), generate_kwargs={"num_beams": 1})["text"].strip()
    assert transcribe().text == transcribe(response_format="text", language="en-US").strip() == text
    assert transcribe(response_format="srt").startswith("1\n00:00:00,000 --> 00:00:0")
    assert transcribe(response_format="vtt").startswith("WEBVTT\n\n00:00:00.000 --> 00:00:0")
    verbose = transcribe(response_format="verbose_json", timestamp_granularities=["word", "segment"], prompt="Hi.")
    assert (verbose.language, verbose.duration) == ("english", pytest.approx(soundfile.info(SPEECH).duration, abs=0.01))
    assert [each.word for each in verbose.words] == verbose.text.split()
    assert all(0 <= each.start <= each.end <= verbose.duration for each in (*verbose.words, *verbose.segments))
    assert -2 < verbose.segments[0].avg_logprob < 0 < verbose.segments[0].no_speech_prob < 0.5


def kill_worker_of(server, name):
    (worker,) = next(model for model in server.get("/status").json["models"] if model["name"] == name)["workers"]
    os.kill(worker["pid"], signal.SIGKILL)


def test_a_sound_of_several_windows_whole_and_streamed_through_a_crash(server, transcribe):
    samples, rate = soundfile.read(SPEECH)
    long, file = np.zeros(68 * rate), io.BytesIO()
    for start_s in (0, 29, 62):  # The second one crosses the end of the first window.
        long[start_s * rate :][: len(samples)] = samples
    soundfile.write(file, long, rate, format="WAV")
    file = "long.wav", file.getvalue()
    verbose = transcribe(file, response_format="verbose_json")
    assert verbose.text.count("world") == 3
    assert verbose.segments[-1].end > 62
    first = next(stream := transcribe(file, stream=True))
    kill_worker_of(server, "whisper")
    *deltas, done = first, *stream
    assert server.metric("resumed_total", model="whisper") == 1
    assert (len(deltas) > 1, "".join(each.delta for each in deltas), done.text) == (True, verbose.text, verbose.text)


def test_ranking_outlives_its_worker(server, scores):
    call = server.send("/v2/rerank", {"model": "ranker", "query": QUERY, "documents": TEXTS * 300, "top_n": 1})
    eventually(lambda: server.metric("batch_size", model="ranker"))
    kill_worker_of(server, "ranker")
    assert call.finish().json["results"][0]["relevance_score"] == pytest.approx(scores[1], abs=1e-4)
    assert server.metric("resumed_total", model="ranker") == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"file": ("a.wav", b"no sound")}, "cannot be read"),
        ({"language": "klingon"}, "Send one of af, am"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"timestamp_granularities": ["word"]}, "needs response_format=verbose_json"),
    ],
)
def test_what_cannot_be_transcribed(transcribe, options, message):
    with pytest.raises(openai.BadRequestError, match=message):
        transcribe(**options)
