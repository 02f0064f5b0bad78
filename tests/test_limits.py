"""Most inputs here would take gigabytes or minutes if believed, so they are tried in a process that has neither."""

import functools
import gzip
import io
import json
import multiprocessing
import resource
import struct
import tarfile
import zipfile
import zlib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import soundfile
import soxr
from tokenizers import Tokenizer

from djl_python import Input
from djl_python.np_util import from_nd_list, to_nd_list
from rollserve import limits
from rollserve.bodies import arrays, media
from rollserve.bodies.forms import read_fields
from rollserve.bodies.payloads import CSV, FORM, JSON, JSON_LINES, Payload
from rollserve.config.model import ModelConfig, ModelSettings
from rollserve.config.secrets import hide_secrets_in
from rollserve.dialects import invocations
from rollserve.dialects.embeddings import EmbeddingCall
from rollserve.dialects.transcript import ReplySize, Transcript
from rollserve.errors import InvalidRequestError, StartupError
from rollserve.handlers.backend import PipelineBackend
from rollserve.handlers.steps import at_once
from rollserve.protocol import Grammar, Invocation, Token, Update
from rollserve.sources.archives import unpack
from rollserve.sources.fetch import fetch_file
from rollserve.worker.services.predictions import Predictions
from rollserve.worker.text.grammars import Grammars, Matcher
from rollserve.worker.text.replies.formats import HERMES
from rollserve.worker.text.stops import safe_length
from tests.support.mocks import tar_gz, web_server
from tests.support.models import SMOLLM, download
from tests.support.replies import read_reply

MB = 1 << 20
MODEL = ModelConfig("model", None, None, ModelSettings())
HI = {"role": "user", "content": "Hi"}
SEES = SimpleNamespace(task="image-classification", image_processor=True)
HEARS = SimpleNamespace(task="audio-classification", feature_extractor=SimpleNamespace(sampling_rate=16000))


def capped(function, *arguments, spare_mb=400):
    """Calls it in a new process, which may take that much more memory and 15 seconds of CPU."""
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload([__name__])
    with ProcessPoolExecutor(1, processes) as process:
        return process.submit(call_within_caps, spare_mb, function, *arguments).result()


def call_within_caps(spare_mb, function, *arguments):
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + spare_mb * MB,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (15, 15))
    resource.setrlimit(resource.RLIMIT_FSIZE, (64 * MB,) * 2)
    return function(*arguments)


# What reads a request


def generate(body, content_type=JSON):
    return invocations.parse(Payload(as_bytes(body), content_type), None, MODEL).generations


def embed(body):
    return EmbeddingCall(body, MODEL).invocation


def predict(body, content_type=JSON):
    predictions = Predictions(PipelineBackend("text-ranking", None, at_once(lambda inputs, _: inputs)), MODEL.settings)
    (response,) = predictions.handle([Invocation(as_bytes(body), {"Content-Type": content_type})])
    if response.status == 424:
        raise InvalidRequestError(json.loads(response.body)["error"])
    return json.loads(response.body)


def handle(body, content_type):
    request = Input()
    request.properties["Content-Type"] = content_type
    request.content.add("data", bytearray(body))
    return request.get_data()


class Vocabulary:
    """As much of a transformers tokenizer as Grammars uses."""

    def __init__(self, folder):
        self.backend_tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def __len__(self):
        return self.backend_tokenizer.get_vocab_size()


def follow(folder, kind, source):
    vocabulary = Vocabulary(folder)
    matcher = Matcher(Grammars(vocabulary, len(vocabulary), frozenset({2})).compile(Grammar(kind, source)), None)
    return {vocabulary.backend_tokenizer.decode([token]) for token in matcher.allowed().nonzero()[0]}


# Files that claim much and weigh little


def as_bytes(body):
    return body if isinstance(body, bytes) else json.dumps(body).encode()


def png(width, height):
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0))
    rows = chunk(b"IDAT" + zlib.compress(bytes((width // 8 + 2) * height), 1))
    return b"\x89PNG\r\n\x1a\n" + header + rows + chunk(b"IEND")


def sound(samples, rate, file_format="WAV"):
    soundfile.write(file := io.BytesIO(), samples, rate, format=file_format)
    return file.getvalue()


def flac(num_frames, rate, channels):
    data = bytearray(sound(np.zeros((16, channels)), rate, "FLAC"))
    data[22:26] = struct.pack(">I", num_frames)
    return bytes(data)


def npy(shape, dtype="<f4", data=b""):
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), {"descr": dtype, "fortran_order": False, "shape": shape})
    return file.getvalue() + data


def zip_of(count, content=b"", declared_size=None, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        for index in range(count):
            archive.writestr(member := zipfile.ZipInfo(f"{index}.npy"), content, method)
            member.file_size = declared_size or member.file_size
    return file.getvalue()


def tar_of(size, member_type=tarfile.REGTYPE):
    member = tarfile.TarInfo("weights")
    member.size, member.type = size, member_type
    return gzip.compress(member.tobuf(tarfile.GNU_FORMAT)) + gzip.compress(bytes(16 * MB)) * (size // (16 * MB) + 1)


def with_tool_call(arguments):
    return {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]}


DEEP = "[" * 129 + "]" * 129
REQUESTS = {
    "depth": ("128 levels", lambda: generate(b"[" * (60 * MB))),
    "depth, in a line": ("Line 2 .* 128 levels", lambda: generate(f"1\n{DEEP}".encode(), JSON_LINES)),
    "depth, in a schema": ("128 levels", lambda: generate({"prompt": "a", "guided_json": DEEP})),
    "depth, in a past call": ("128 levels", lambda: generate(with_tool_call(DEEP))),
    "depth, for a handler": ("128 levels", lambda: handle(DEEP.encode("utf-16"), JSON)),
    "containers": ("limit of 4194304", lambda: generate(b"[" + b"[]," * (15 * MB) + b"0]")),
    "containers, over lines": ("limit of 4194304", lambda: predict((b"[" + b"[]," * MB + b"0]\n") * 9, JSON_LINES)),
    "lines": ("limit of 2097152", lambda: generate(b"\n" * (60 * MB), JSON_LINES)),
    "rows": ("limit of 2097152", lambda: generate(b"inputs" + b"\r" * (60 * MB), CSV)),
    "cells": ("limit of 8388608", lambda: generate(b"inputs\n" + b"," * (60 * MB), CSV)),
    "records": ("limit of 131072", lambda: predict(b"1\n" * MB, JSON_LINES)),
    "inputs": ("limit of 131072", lambda: predict({"inputs": ["a"] * MB})),
    "texts": ("limit of 131072", lambda: predict({"query": "a", "texts": ["a"] * (4 * MB)})),
    "query x texts": ("limit of 134217728", lambda: predict({"query": "a" * MB, "texts": ["a"] * 10_000})),
    "embeddings": ("limit is 2048", lambda: embed({"input": ["a"] * MB})),
    "n": ("n: .*<= 128", lambda: generate({"prompt": "a", "n": 10**9})),
    "prompts": ("limit is 8192", lambda: generate({"prompt": ["a"] * MB})),
    "prompts x n": ("limit is 8192", lambda: generate({"prompt": ["a"] * 8192, "n": 128})),
    "dialogs": ("limit is 8192", lambda: generate({"inputs": [[HI]] * 100_000})),
    "lines x n": ("limit is 8192", lambda: generate(b'{"prompt": "a", "n": 128}\n' * 8192, JSON_LINES)),
    "prompt size x n": ("limit of 134217728", lambda: generate({"prompt": "a" * (30 * MB), "n": 128})),
    "lines x size x n": (
        "limit of 134217728",
        lambda: generate((as_bytes({"prompt": "a" * 900_000, "n": 128}) + b"\n") * 30, JSON_LINES),
    ),
    "prompts x schema": (
        "limit of 134217728",
        lambda: generate({"prompt": ["a"] * 8192, "guided_json": {"title": "a" * 100_000}}),
    ),
    "prompt size": ("limit of 8388608", lambda: generate({"prompt": "a" * (9 * MB)})),
    "token ids": ("limit of 2097152", lambda: generate({"prompt": [[1] * MB] * 3})),
    "values in a chat": ("limit of 262144", lambda: generate(with_tool_call({"a": [[]] * MB}))),
    "fields": ("limit is 1024", lambda: generate({"inputs": "a", "parameters": dict.fromkeys(range(1025))})),
    "form fields": ("limit of 131072", lambda: read_fields(Payload(b"a=&" * (20 * MB), FORM))),
    "aspect": ("limit of 500 times", lambda: media.prepare([png(60_000, 1)], SEES)),
    "messages": ("<= 16384", lambda: generate({"messages": [HI] * 100_000})),
    "tools": ("<= 128", lambda: generate({"messages": [HI], "tools": [{"function": {"name": "f"}}] * 129})),
    "integers": ("limit of 64 bits", lambda: generate(with_tool_call({"a": 2**64}))),
    "stops": ("<= 64", lambda: generate({"prompt": "a", "stop": ["a"] * MB})),
    "stop length": ("<= 1024", lambda: generate({"prompt": "a", "stop": "a" * MB})),
    "schema": ("limit is 131072", lambda: generate({"prompt": "a", "guided_json": {"title": "a" * MB}})),
    "pixels": ("limit of 120000000", lambda: media.image(png(12_000, 12_000))),
    "pixels, beyond Pillow's limit": ("limit of 120000000", lambda: media.image(png(20_000, 20_000))),
    "pixels, for a handler": ("limit of 120000000", lambda: handle(png(12_000, 12_000), "image/png")),
    "images": ("limit is 1073741824", lambda: media.prepare([png(8000, 8000)] * 100, SEES)),
    "seconds": ("limit of 10800 seconds", lambda: media.prepare([sound(np.zeros(MB), 1)], HEARS)),
    "samples": ("limit of 1073741824", lambda: media.prepare([flac(2**30, 192_000, 8)], HEARS)),
    "sounds": ("limit is 1073741824", lambda: media.prepare([sound(np.zeros(10_000), 1)] * 100, HEARS)),
    "npy": ("limit is 1073741824", lambda: from_nd_list(npy((10**6, 10**6)))),
    "npy, cut short": ("not a whole", lambda: from_nd_list(npy((250_000_000,)))),
    "npy of empty rows": ("limit of 16777216", lambda: predict(npy((10**8, 0)), "application/x-npy")),
    "npy of empty items": ("limit is 1073741824", lambda: from_nd_list(npy((10**12,), "|V0"))),
    "npz": ("limit is 1073741824", lambda: from_nd_list(zip_of(8, npy((2**27,)), 2**29 + 128))),
    "npz members": ("limit of 4096", lambda: from_nd_list(zip_of(4097, npy((0,))))),
    "npz with bzip2": ("not a whole", lambda: from_nd_list(zip_of(1, npy((0,)), method=zipfile.ZIP_BZIP2))),
    "NDList arrays": ("limit of 4096", lambda: from_nd_list(b"\x7f\xff\xff\xff")),
    "NDList of empty rows": ("limit is 1073741824", lambda: from_nd_list(to_nd_list(np.zeros((10**12, 0))))),
}


def run_request(name):
    REQUESTS[name][1]()


@pytest.mark.parametrize("name", REQUESTS)
def test_past_a_limit_the_refusal_names_it(name):
    with pytest.raises(InvalidRequestError, match=REQUESTS[name][0]):
        capped(run_request, name)


def test_short_rows_count_as_the_cells_that_they_become(monkeypatch):
    monkeypatch.setattr(limits, "MAX_CSV_CELLS", 100)
    with pytest.raises(InvalidRequestError, match="more cells than the limit of 100"):
        predict(b"text,a,b,c,d\n" + b"x\n" * 21, CSV)


def test_up_to_a_limit_a_request_is_taken():
    assert len(Payload(DEEP[1:-1].encode()).json()) == 1
    assert len(generate({"prompt": ["a"] * 64, "n": 128, "stop": ["a" * 1024] * 8})) == 8192
    assert len(generate({"messages": [HI] * 16384})[0].prompt.messages) == 16384
    assert len(predict(b"inputs\n" + b"a\n" * 131072, CSV)) == 131072
    assert len(from_nd_list(to_nd_list([np.ones(1)] * 4096))) == 4096
    assert media.open_image(png(12_000, 7000)).size == (12_000, 7000)
    assert arrays.read_arrays(zip_of(2, npy((1,), data=bytes(4)), method=zipfile.ZIP_DEFLATED)) == [0, 0]


def test_a_long_sound_is_resampled_as_if_whole():
    data = sound(np.random.default_rng(0).uniform(-0.5, 0.5, (1_200_000, 2)), 44100)
    whole = soxr.resample(soundfile.read(io.BytesIO(data), dtype="float32")[0].mean(axis=1), 44100, 16000)
    np.testing.assert_allclose(media.prepare([data], HEARS)[0], whole, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "parameters", "message"),
    [
        ("TextGeneration", {"num_return_sequences": 10**6}, "<= 128"),
        ("TextGeneration", {"generate_kwargs": {"num_beams": 10**6}}, "<= 128"),
        ("TextGeneration", {"num_beams": 128, "max_new_tokens": 10**6}, "limit of 65536"),
        ("TextGeneration", {"stop_sequences": ["a"] * 65}, "<= 64"),
        ("TextGeneration", {"stop": "a" * 1025}, "<= 1024"),
        ("TextGeneration", {"stop": ["a" * 1000] * 2}, "limit of 1024"),
        ("TextGeneration", {"bad_words_ids": [[1], [2, 50257]]}, "ids run from 0 to 50256"),
        ("TextGeneration", {"cache_config": {}}, "cannot be set"),
        ("ZeroShotClassification", {"candidate_labels": "a," * 70_000}, "limit of 131072"),
        ("ZeroShotClassification", {"hypothesis_template": "{:>999999999999}"}, "hypothesis_template"),
        ("TokenClassification", {"stride": 510}, "Lower parameters.stride"),
        ("FillMask", {"tokenizer_kwargs": {"stride": 1}}, "tokenizer_kwargs.stride cannot be set"),
    ],
)
def test_a_pipelines_parameters_are_limited_too(name, parameters, message):
    import transformers

    from rollserve.handlers.huggingface.calls import checked_call

    pipeline = object.__new__(getattr(transformers, f"{name}Pipeline"))
    pipeline.task, pipeline.model = "text", SimpleNamespace(config=transformers.GPT2Config())
    pipeline.tokenizer = SimpleNamespace(model_max_length=512, num_special_tokens_to_add=lambda: 2)
    with pytest.raises(InvalidRequestError, match=message), checked_call(pipeline, ["a", "b"], parameters):
        pass


def reply_of(num_sequences, num_tokens, num_top):
    """Records and writes a chat's reply as the front-end does."""
    body = {"messages": [HI], "n": num_sequences, "logprobs": True, "top_logprobs": num_top}
    call = invocations.parse(Payload(as_bytes(body)), None, MODEL)
    size, transcripts = ReplySize(call.generations, None), [Transcript() for _ in range(num_sequences)]
    update = Update(1, [Token(9000, " word", -1 / 3, top=(Token(9000, " word", -1 / 3),) * num_top)])
    for transcript in transcripts:
        for _ in range(num_tokens):
            size.add(update)
            transcript.record(update)
    return len(call.body(transcripts))


@pytest.mark.parametrize(("num_sequences", "num_tokens", "num_top"), [(128, 260, 20), (7, 100_000, 0)])
def test_the_largest_reply_takes_under_250_mb(num_sequences, num_tokens, num_top):
    assert capped(reply_of, num_sequences, num_tokens, num_top, spare_mb=250) > 50 * MB


def test_a_reply_that_grows_past_its_limit_is_refused():
    with pytest.raises(InvalidRequestError, match="limit of 700000"):
        reply_of(1, 33_334, 20)


@pytest.mark.parametrize(
    ("kind", "source", "message"),
    [
        ("regex", "a?" * 60_000, "limit is 8192"),
        ("regex", r"\w?" * 2700, "limit of 1024"),
        ("json", json.dumps({"items": {"pattern": "a?" * 60_000}}), "limit is 8192"),
        ("json", json.dumps({"properties": {f"p{i}": {} for i in range(9000)}}), "limit of 2048"),
        ("json", json.dumps({"type": "integer", "multipleOf": 2**31}), "limit of 1048576"),
        ("json", json.dumps({"allOf": [{"multipleOf": 99991}, {"multipleOf": 99989}]}), "limit of 1048576"),
    ],
    ids=["regex", "optional parts", "pattern", "properties", "multiple", "common multiple"],
)
def test_a_grammar_that_compiles_in_quadratic_time_is_refused(kind, source, message):
    with pytest.raises(InvalidRequestError, match=message):
        capped(follow, download(SMOLLM), kind, source, spare_mb=1000)


@pytest.mark.parametrize(("count", "depth", "first"), [(4200, 0, "7"), (800, 12, "[")])
def test_the_longest_chain_of_references_does_not_overflow_the_stack(count, depth, first):
    def link(index):
        return functools.reduce(lambda inner, _: {"items": inner}, range(depth), {"$ref": f"#/$defs/{index + 1}"})

    schema = {"$ref": "#/$defs/0", "$defs": {**{i: link(i) for i in range(count)}, count: {"type": "integer"}}}
    (generation,) = generate({"prompt": "a", "guided_json": schema})
    assert len(generation.grammar.source) > 0.8 * limits.MAX_GRAMMAR_LENGTH
    try:
        assert first in capped(follow, download(SMOLLM), "json", generation.grammar.source, spare_mb=1000)
    except InvalidRequestError as error:
        assert "too large" in str(error)  # noqa: PT017


def unpack_here(archive):
    unpack(archive, archive.parent, "model", str)


ARCHIVES = {
    "zip": ("limit of 1073741824 bytes", lambda: zip_of(3, declared_size=2**29)),
    "zip members": ("limit of 200000", lambda: zip_of(200_001)),
    "zip with bzip2": ("other than deflate", lambda: zip_of(1, method=zipfile.ZIP_BZIP2)),
    "tar": ("limit of 1073741824 bytes", lambda: tar_of(2**31)),
    "tar header": ("limit of 1048576 bytes", lambda: tar_of(2**30, tarfile.XHDTYPE)),
}


@pytest.mark.parametrize("name", ARCHIVES)
def test_an_archive_past_a_limit_is_refused_before_it_is_unpacked(name, tmp_path):
    (archive := tmp_path / "archive").write_bytes(ARCHIVES[name][1]())
    with pytest.raises(StartupError, match=ARCHIVES[name][0]):
        capped(unpack_here, archive)
    assert list(tmp_path.iterdir()) == [archive]


@pytest.mark.parametrize(
    ("limit", "content", "message"),
    [
        ("MAX_ARCHIVE_MEMBERS", tar_gz(dict.fromkeys("abc", "")), "more members than the limit of 2"),
        ("SMALL_ARCHIVE_BYTES", tar_gz({"a": ""}) + gzip.compress(bytes(MB)), "100 times its own size"),
    ],
    ids=["members", "padding"],
)
def test_a_tar_is_refused_once_it_reaches_a_limit(limit, content, message, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, limit, 2)
    (archive := tmp_path / "archive").write_bytes(content)
    with pytest.raises(StartupError, match=message):
        unpack_here(archive)
    assert not Path(tmp_path, "c").exists()


def test_a_script_from_the_web_is_limited():
    with web_server() as host, pytest.raises(StartupError, match="16777216 bytes"):  # noqa: PT012
        host.pages["/model.py"] = 200, {}, bytes(limits.MAX_SCRIPT_BYTES + 1)
        fetch_file(f"{host.url}/model.py")


# Below the limits: jobs that would take hours in quadratic time


def read_call(opening, piece, count, closing):
    return sum(len(part.text) for part in read_reply([opening, *[piece] * count, closing], calls=HERMES).parts)


def hold_back_stops():
    stops, held = [*(f"ab{i}" * 200 for i in range(63)), "a" * 1023 + "b"], ""
    for _ in range(20_000):
        held = (text := held + "a")[safe_length(text, stops) :]
    return len(held)


LONG_JOBS = {
    "a long call": (1_200_000, lambda: read_call('<tool_call>{"name": "f", "arguments": "', "a}{b", 300_000, '"}')),
    "a call that never ends": (1_200_012, lambda: read_call("<tool_call>[", "[1],", 300_000, "")),
    "blanks before a call": (1_200_002, lambda: read_call("a", "    ", 300_000, "b")),
    "stop strings": (1023, hold_back_stops),
    "a wide CSV": (100_000, lambda: len(predict(b"inputs" + b",a" * 100_000 + b"\nx" * 100_000, CSV))),
    "a URL of question marks": (len("a://?<hidden>"), lambda: len(hide_secrets_in("a://" + "?" * MB))),
}


def run_job(name):
    return LONG_JOBS[name][1]()


@pytest.mark.parametrize("name", LONG_JOBS)
def test_a_long_job_fits_the_same_caps(name):
    assert capped(run_job, name) == LONG_JOBS[name][0]


def test_the_server_refuses_in_each_dialect_and_serves_on(echo):
    body = {"prompt": "a", "inputs": "a", "extra": json.loads(DEEP)}
    for path, status in {"/invocations": 424, "/v1/completions": 400, "/generate": 422}.items():
        reply = echo.post(path, body)
        assert (reply.status, b"128 levels" in reply.body) == (status, True)
    assert echo.text("still here") == "still here"
