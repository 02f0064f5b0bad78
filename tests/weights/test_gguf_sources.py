"""Every way of naming a GGUF file, and files that are damaged."""

import os
import random
import re
import struct
import tracemalloc

import boto3
import gguf
import numpy as np
import pytest
from huggingface_hub import constants

from benchmarks.peers.gguf_file import write_gguf
from rollserve import limits
from rollserve.config.deployment import Flags, load_deployment
from rollserve.config.gguf import choose_files
from rollserve.errors import StartupError
from rollserve.handlers.choice import plan_backend
from rollserve.sampling import Sampling
from rollserve.sources.fetch import fetch_folder
from tests.backends.tiny import save_tiny_checkpoint
from tests.support.cases import LLAMA3
from tests.support.engines import run, tokens
from tests.support.loading import context_for, load_backend
from tests.support.mocks import model_hub, web_server

NAMES = [
    *(f"m-{kind}.gguf" for kind in ("Q4_K_M", "Q4_K", "Q4_0", "Q4_0_4_4", "f16", "bf16")),
    *("mmproj-m-f16.gguf", "README.md", "Q8_0/m-Q8_0-00002-of-00002.gguf", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
    "m-Q6_K-00001-of-00002.gguf",
]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    """Its RoPE scaling is a tensor, which a plan that has only the header cannot know."""
    folder = tmp_path_factory.mktemp("gguf")
    checkpoint = save_tiny_checkpoint(folder / "original", hidden_size=96, intermediate_size=64, rope_scaling=LLAMA3)
    write_gguf(checkpoint, folder / "tiny-Q8_0.gguf", "Q8_0")
    return folder / "tiny-Q8_0.gguf"


def generated(backend):
    return tokens(run(backend.engine, [(list(range(3, 90)), Sampling(max_new_tokens=9))]))


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        (None, ["m-Q4_K_M.gguf"]),
        ("q4_k", ["m-Q4_K.gguf"]),
        ("Q4_0", ["m-Q4_0.gguf"]),
        ("F16", ["m-f16.gguf"]),
        ("m-bf16.gguf", ["m-bf16.gguf"]),
        ("Q8_0", ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]),
    ],
)
def test_which_file_a_choice_means(choice, expected):
    assert choose_files(NAMES, choice, "org/m") == expected


@pytest.mark.parametrize(
    ("names", "choice", "message"),
    [
        (NAMES, "Q5_K_M", r"no GGUF file for Q5_K_M.*m-Q4_K_M\.gguf"),
        (NAMES[1:4], None, r"several GGUF files.*option\.model_id.*m-Q4_0\.gguf"),
        (NAMES, "Q6_K", r"lacks m-Q6_K-00002-of-00002\.gguf"),
    ],
)
def test_a_choice_that_is_not_one_whole_model(names, choice, message):
    with pytest.raises(StartupError, match=message):
        choose_files(names, choice, "org/m")


@pytest.mark.parametrize("location", ["org/tiny:q8_0", "org/tiny/Q8/tiny-Q8_0.gguf"])
def test_the_hub_sends_one_file_and_a_plan_needs_only_its_header(file, tmp_path, monkeypatch, location):
    expected = generated(load_backend(context_for(file)))
    monkeypatch.setattr(limits, "MAX_GGUF_HEADER_BYTES", 20_000)
    files = {"Q8/tiny-Q8_0.gguf": file.read_bytes(), "tiny-Q4_K_M.gguf": b"GGUF", "config.json": b"{}"}
    with model_hub("org/tiny", files, tmp_path, monkeypatch):
        plan = plan_backend(context_for(location))
        assert (plan.runner, plan.are_shapes_checked, [*tmp_path.rglob("*.gguf")]) == ("native", True, [])
        assert plan.memory.weights == pytest.approx(file.stat().st_size, rel=0.1)
        assert generated(plan.load()) == expected
    assert [path.name for path in tmp_path.glob("*/snapshots/*/**/*.*")] == ["tiny-Q8_0.gguf"]

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert generated(load_backend(context_for(location))) == expected


@pytest.mark.usefixtures("aws")
def test_a_file_at_a_url_or_on_s3(file, monkeypatch, check):
    monkeypatch.setattr(limits, "MAX_GGUF_HEADER_BYTES", 20_000)
    with web_server() as web:
        web.pages["/a/tiny.gguf"] = 200, {}, file.read_bytes()
        client = boto3.Session().client("s3")
        client.create_bucket(Bucket="ggufs")
        client.upload_file(str(file), "ggufs", "a/tiny.gguf")
        for location in (f"{web.url}/a/tiny.gguf?download=true", "s3://ggufs/a/tiny.gguf", "s3://ggufs/a"):
            assert "ok runner: native" in (findings := check(location)), findings
            assert (fetch_folder(location, len) / "tiny.gguf").read_bytes() == file.read_bytes()


def test_a_store_of_folders_that_each_hold_a_file(file, tmp_path):
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.gguf").symlink_to(file)
    assert [model.name for model in load_deployment(Flags(model_store=str(tmp_path)), {}).models] == ["a", "b"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"OPTION_TASK": "text-embedding"}, "serves only text generation"),
        ({"OPTION_ROLLING_BATCH": "disable"}, "serves only text generation in a rolling batch"),
        ({"OPTION_QUANTIZE": "awq"}, "quantized with gguf, and not with awq"),
    ],
)
def test_settings_that_a_gguf_file_cannot_meet(file, settings, message):
    with pytest.raises(StartupError, match=message):
        plan_backend(context_for(file, **settings))


def after(data, text, offset, value):
    start = data.index(text) + len(text) + offset
    return data[:start] + value + data[start + len(value) :]


def with_infinite_scale(data, path):
    path.write_bytes(data)
    start = next(each.data_offset for each in gguf.GGUFReader(path).tensors if each.name == "blk.1.ffn_up.weight")
    return data[: start + 34] + np.float16("inf").tobytes() + data[start + 36 :]


HUGE = struct.pack("<Q", 1 << 60)
DAMAGE = {
    "empty": (lambda data, _: b"", "not a valid GGUF file"),
    "a pointer of Git LFS": (lambda data, _: b"version https://git-lfs.github.com/spec/v1\n", "not a valid GGUF file"),
    "cut in the header": (lambda data, _: data[:3000], "more than the file has"),
    "cut in the data": (lambda data, _: data[:-5000], r"\.weight ends after the file does"),
    "many tensors": (lambda data, _: after(data, b"GGUF", 4, HUGE), r"claims \d+ tensors"),
    "many keys": (lambda data, _: after(data, b"GGUF", 12, HUGE), r"claims \d+ keys"),
    "a long key": (lambda data, _: after(data, b"GGUF", 20, HUGE), r"claims \d+ bytes"),
    "many tokens": (lambda data, _: after(data, b"ggml.tokens", 8, HUGE), r"claims \d+ items"),
    "many types": (lambda data, _: after(data, b"ggml.token_type", 8, struct.pack("<Q", 1 << 21)), r"claims \d+ bytes"),
    "many dimensions": (lambda data, _: after(data, b"token_embd.weight", 0, b"\xff" * 4), r"claims \d+ bytes"),
    "a huge tensor": (lambda data, _: after(data, b"token_embd.weight", 12, HUGE), r"token_embd\.weight ends after"),
    "a new type": (lambda data, _: after(data, b"token_embd.weight", 20, b"\x63"), r"token_embd\.weight is of type 99"),
    "many layers": (lambda data, _: after(data, b"block_count", 4, b"\xff\xff\xff"), "most of its layers"),
    "another size": (lambda data, _: after(data, b"feed_forward_length", 4, b"\x80"), r"down_proj\.weight has another"),
    "another tensor": (lambda data, _: data.replace(b"blk.1.ffn_up", b"blk.1.ssm_in"), r"know, blk\.1\.ssm_in\.weight"),
    "another architecture": (lambda data, _: data.replace(b"llama", b"mamba"), "its architecture is mamba"),
    "an infinite scale": (with_infinite_scale, r"blk\.1\.ffn_up\.weight has scales that are not finite"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_file_is_refused_by_the_plan_in_little_memory(file, tmp_path, name):
    (damage, message), path = DAMAGE[name], tmp_path / "model.gguf"
    path.write_bytes(damage(file.read_bytes(), path))
    plan_backend(context_for(file, OPTION_RUNNER="torch"))  # so that imports do not count
    tracemalloc.start()
    try:
        with pytest.raises(StartupError, match=message) as refusal:
            plan_backend(context_for(path))
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
    assert re.search(r"\. (Fetch|Serve|Check) ", str(refusal.value))


def test_random_damage_to_a_header_is_refused_or_harmless(file, tmp_path):
    data, header_bytes, outcomes = file.read_bytes(), gguf.GGUFReader(file).data_offset, set()
    vocabulary = range(data.index(b"ggml.tokens") + 60, data.index(b"ggml.merges"))
    places = [place for place in range(header_bytes) if place not in vocabulary or place % 20 == 0]
    for seed in range(int(os.environ.get("FUZZ_EXAMPLES", 150))):
        rng, damaged, path = random.Random(seed), bytearray(data), tmp_path / "model.gguf"
        for place in rng.sample(places, rng.choice([1, 1, 2])):
            damaged[place] = rng.choice([0, 1, 255, 127, damaged[place] ^ 1 << rng.randrange(8)])
        path.write_bytes(damaged)
        try:
            engine = load_backend(context_for(path, OPTION_KV_CACHE_MB="1")).engine
        except StartupError:
            outcomes.add("refused")
        else:
            run(engine, [([3, 4], Sampling(max_new_tokens=1))])
            outcomes.add("served")
    assert outcomes == {"refused", "served"}
