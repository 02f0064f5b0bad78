"""A model's workers pack its weights once, into memory that outlives each of them."""

import os
import shutil
import signal

import psutil
import pytest

from rollserve import host
from rollserve.engine.interface import WeightsFile
from rollserve.engine.runners.native.shared_weights import next_region, packed_bytes
from tests.support import models
from tests.support.quantizers import edit_tensors
from tests.support.server import eventually

ONE_THREAD = {"OMP_NUM_THREADS": 1}


def embed(server):
    reply = server.post("/invocations", {"inputs": ["The weights are shared."]})
    assert reply.status == 200, reply.body
    return reply.json


def shared_bytes(pid):
    return sum(each.size for each in psutil.Process(pid).memory_maps() if "rollserve-weights" in each.path)


def replace_worker(server):
    count = len(server.worker_pids)
    os.kill(server.worker_pids[-1], signal.SIGKILL)
    eventually(lambda: len(server.worker_pids) > count)


@pytest.fixture
def file():
    with host.memory_file("test") as descriptor:
        yield descriptor


def test_two_workers_hold_one_copy(start):
    server = start(models.download(models.SMOLLM), env=ONE_THREAD | {"SERVING_MIN_WORKERS": 2})
    first, second = eventually(lambda: len(server.worker_pids) == 2 and server.worker_pids)
    weights = (models.download(models.SMOLLM) / "model.safetensors").stat().st_size
    assert shared_bytes(first) == shared_bytes(second) >= weights
    assert all(
        psutil.Process(pid).memory_info().rss - psutil.Process(pid).memory_info().shared < 200e6
        for pid in (first, second)
    )
    calls = [server.begin("The capital of France is", max_new_tokens=20) for _ in range(4)]
    assert len({call.finish().body for call in calls}) == 1


def test_a_new_worker_finds_the_weights_unless_the_files_have_changed(start, tmp_path):
    folder = shutil.copytree(models.download(models.MINILM), tmp_path / "model")
    server = start(folder, env=ONE_THREAD)
    before = embed(server)
    replace_worker(server)
    assert embed(server) == before
    assert shared_bytes(server.worker_pids[-1])

    def negate(tensors):
        tensors["encoder.layer.0.intermediate.dense.weight"] *= -1

    edit_tensors(folder, negate)
    replace_worker(server)
    assert "files have changed" in server.log
    assert before != embed(server) == embed(start(folder, env=ONE_THREAD))


def test_a_limit_on_file_sizes_only_prevents_sharing(start):
    server = start(models.download(models.MINILM), env=ONE_THREAD, prefix=["prlimit", "--fsize=1000000"])
    assert len(embed(server)[0]) == 384
    assert not shared_bytes(server.worker_pids[0])


def test_later_workers_find_each_region_full(file):
    for is_first in (True, False):
        shared = WeightsFile(file)
        for value, key in enumerate(("model", "draft"), 1):
            with next_region(shared, key) as region:
                assert region.is_full is not is_first
                part = region.reserve(100)
                if is_first:
                    part[:100] = value
            assert set(part[:100]) == {value}


def test_what_a_dead_worker_half_packed_is_forgotten(file):
    with next_region(WeightsFile(file), "model") as region:
        region.reserve(100)[:] = 7
    os.pwrite(file, bytes(32), 0)  # The worker died before it wrote the digest.
    with next_region(WeightsFile(file), "model") as region:
        assert not region.is_full
        assert not region.reserve(100).any()


def test_a_load_that_fails_frees_its_memory(file):
    def fail():
        with next_region(WeightsFile(file), "model") as region:
            region.reserve(100)[:] = 7
            raise MemoryError

    with pytest.raises(MemoryError):
        fail()
    assert packed_bytes(WeightsFile(file)) == 0


def test_an_encoders_request_runs_again_after_a_crash(start):
    server = start(models.download(models.MINILM), env=ONE_THREAD)
    expected = embed(server)
    os.kill(server.worker_pids[0], signal.SIGSTOP)
    call = server.send("/invocations", {"inputs": ["The weights are shared."]})
    eventually(lambda: server.metric("batch_size"))
    replace_worker(server)
    assert call.finish().json == expected
