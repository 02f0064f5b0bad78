"""The engine's contract, and how it is put together."""

import logging
import sys
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from rollserve import host
from rollserve.engine import plan
from rollserve.engine.interface import Request, flat_token_ids
from rollserve.engine.precision import Precision
from rollserve.engine.runners import hooked, native
from rollserve.engine.runners.base import UnsupportedModelError
from rollserve.engine.runners.memory import reserve
from rollserve.engine.weights.files import unreadable
from rollserve.errors import StartupError
from rollserve.handlers.backend import is_out_of_memory
from rollserve.sampling import Sampling
from tests.support import models
from tests.support.engines import engine_for, run, tokens

PROMPT = list(range(10, 50))
GREEDY = Sampling(max_new_tokens=12)
INT8 = Precision(weights="int8")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return models.save_tiny(tmp_path_factory.mktemp("tiny"), "llama")


def edit_weights(folder, edit):
    weights = load_file(folder / "model.safetensors")
    weights = {name: tensor.clone() for name, tensor in weights.items()}
    edit(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def test_a_stop_token_ends_the_request_and_is_its_last(tiny):
    engine = engine_for(tiny)
    (free,) = tokens(run(engine, [(PROMPT, GREEDY)]))
    results = run(engine, [(PROMPT, Sampling(max_new_tokens=12, stop_token_ids=frozenset({free[4]})))])
    assert tokens(results) == [free[: free.index(free[4]) + 1]]
    assert results[0][-1].finish == "eos"


def test_abort_is_silent_repeatable_and_frees_blocks(tiny):
    engine = engine_for(tiny, max_sequences=2)
    for rid in (1, 2, 3):
        engine.add(Request(rid, PROMPT, GREEDY))
    engine.step()
    for rid in (1, 1, 3, 99):
        engine.abort(rid)
    assert [delta.rid for delta in engine.step()] == [2]
    engine.close()
    assert engine.scheduler.blocks.num_free == engine.scheduler.blocks.num_blocks


def test_a_sampled_sequence_can_be_resumed_in_another_engine(tiny):
    def sample(prompt, count):
        sampling = Sampling(max_new_tokens=count, temperature=1.5, top_p=0.9, repetition_penalty=1.2, seed=42)
        return tokens(run(engine_for(tiny), [(prompt, sampling)]))[0]

    whole = sample(PROMPT, 40)
    assert sample(PROMPT + whole[:13], 27) == whole[13:]


def test_repetition_penalty_equals_transformers(tiny):
    expected = models.greedy(models.reference_model(tiny), PROMPT, 40, repetition_penalty=1.7)
    assert tokens(run(engine_for(tiny), [(PROMPT, Sampling(max_new_tokens=40, repetition_penalty=1.7))])) == [expected]


@pytest.mark.parametrize(
    "options",
    [{}, {"precision": INT8}, {"precision": Precision(weights="int4", cache="int8")}, {"runner": "torch"}],
    ids=str,
)
def test_numbers_that_overflow_fail_only_their_own_request(tmp_path, options):
    folder = models.save_tiny(tmp_path, "llama")
    edit_weights(folder, lambda weights: weights["model.embed_tokens.weight"][210].fill_(torch.inf))
    engine = engine_for(folder, **options)
    expected = tokens(run(engine, [(PROMPT, Sampling(max_new_tokens=3))]))
    broken, healthy = run(engine, [([210, 4], GREEDY), (PROMPT, Sampling(max_new_tokens=3))])
    assert [delta.finish for delta in broken] == ["error"]
    assert tokens([healthy]) == expected


def test_a_tensor_that_native_has_no_use_for_sends_the_model_to_torch(tmp_path, caplog):
    folder = models.save_tiny(tmp_path, "llama")
    edit_weights(folder, lambda weights: weights.update({"model.layers.0.mlp.extra": torch.ones(1)}))
    with caplog.at_level(logging.INFO):
        assert engine_for(folder).runner.name == "torch"
    assert "not native, because it has no use for model.layers.0.mlp.extra" in caplog.text


def test_a_missing_tensor_is_refused_and_not_filled_with_noise(tmp_path):
    folder = models.save_tiny(tmp_path, "llama")
    edit_weights(folder, lambda weights: weights.pop("model.layers.1.mlp.up_proj.weight"))
    with pytest.raises(StartupError, match=r"lacks 1 of the weights .* model\.layers\.1\.mlp\.up_proj\.weight"):
        engine_for(folder)


def test_a_sharded_checkpoint_is_read(tiny, tmp_path):
    models.reference_model(tiny).save_pretrained(tmp_path, max_shard_size="100KB")
    engine = engine_for(tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert engine.runner.name == "native"
    assert tokens(run(engine, [(PROMPT, GREEDY)])) == tokens(run(engine_for(tiny), [(PROMPT, GREEDY)]))


def test_without_the_kernels_torch_serves_and_the_log_says_why(tiny, monkeypatch, caplog):
    monkeypatch.delattr(native, "_kernels", raising=False)
    monkeypatch.setitem(sys.modules, f"{native.__name__}._kernels", None)
    with caplog.at_level(logging.INFO):
        assert engine_for(tiny).runner.name == "torch"
    assert "install a C compiler" in caplog.text


def test_a_trial_that_raises_is_a_warning(tiny, monkeypatch, caplog):
    monkeypatch.setattr(plan, "check_native", mock.Mock(side_effect=UnsupportedModelError))
    monkeypatch.setattr(hooked, "paged_attention", mock.Mock(side_effect=RuntimeError("on another device")))
    assert engine_for(tiny).runner.name == "fallback"
    assert any(record.levelname == "WARNING" and "on another device" in record.message for record in caplog.records)


def test_attention_does_not_run_on_cudnn(tiny):
    torch.backends.cuda.enable_cudnn_sdp(True)
    engine_for(tiny, runner="torch")
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("allocate", [torch.empty, np.empty, reserve])
def test_every_allocators_failure_counts_as_out_of_memory(tiny, allocate):
    with pytest.raises((RuntimeError, MemoryError, OSError)) as failure:
        allocate(1 << 55)
    explained = StartupError("Cannot load the model.")
    assert not is_out_of_memory(explained)
    explained.__cause__ = failure.value
    assert is_out_of_memory(failure.value)
    assert is_out_of_memory(explained)
    assert ("too little memory" in str(unreadable(tiny, failure.value))) == (allocate is reserve)


def test_longrope_is_native_below_its_switch(tmp_path):
    scaling = {"type": "longrope", "short_factor": [1.3] * 8, "long_factor": [4.0] * 8}
    folder = models.save_tiny(
        tmp_path, "phi3", hidden_size=96, head_dim=..., original_max_position_embeddings=64, rope_scaling=scaling
    )
    engine = engine_for(folder, max_model_len=64)
    assert engine.runner.name == "native"
    assert tokens(run(engine, [(PROMPT, GREEDY)])) == [models.greedy(models.reference_model(folder), PROMPT, 12)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": INT8, "runner": "torch"}, "option.quantize=int8 needs the native runner"),
        ({"max_model_len": 257}, "more than the 256 positions"),
        ({"max_model_len": 256, "kv_cache_mb": 0.05}, "room for 96 tokens.*Raise option.kv_cache_mb"),
        ({"kv_cache_mb": 1e9}, "more than the .* MB of memory"),
    ],
)
def test_impossible_options_are_refused(tiny, options, message):
    with pytest.raises(StartupError, match=message):
        engine_for(tiny, **options)


def test_the_cache_is_sized_from_the_containers_memory(tiny, monkeypatch, caplog):
    monkeypatch.setattr(host, "available_memory", lambda: 200_000)
    engine = engine_for(tiny, memory_share=0.5)
    assert engine.scheduler.blocks.num_blocks * 16 * engine.runner.bytes_per_token == 57_344  # 60% of half, in blocks
    assert engine.limits.max_total_tokens == 112
    assert "context window is cut to 112" in caplog.text


@pytest.mark.parametrize("runner", ["native", "torch"])
def test_the_cache_takes_memory_only_as_it_is_used(tiny, runner):
    run(engine_for(tiny, runner=runner), [(PROMPT, GREEDY)])  # imports
    before = psutil.Process().memory_info()
    engine = engine_for(tiny, runner=runner, kv_cache_mb=1000)
    run(engine, [(PROMPT, GREEDY)])
    assert engine.scheduler.blocks.num_blocks * 16 * engine.runner.bytes_per_token == 1000 << 20
    assert psutil.Process().memory_info().rss - before.rss < 100 << 20


@pytest.mark.parametrize(
    ("given", "expected"),
    [(5, [5]), ([5], [5]), ([[5]], [5]), ([], []), ([[[5, 6], [7, 8]]], [5, 6]), (np.array([[5, 6]]), [5, 6])],
)
def test_token_ids_of_any_shape_become_flat(given, expected):
    assert flat_token_ids(given) == expected
    assert flat_token_ids(torch.tensor(given, dtype=torch.long)) == expected
