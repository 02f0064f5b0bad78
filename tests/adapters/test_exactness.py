"""Adapters on our own engine, against the peft library."""

import functools
import itertools
import random

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file

from rollserve.config.adapters import Adapter
from rollserve.engine.build import build_engine
from rollserve.engine.plan import AdapterOptions, DraftPlan, SpeculationPlan
from rollserve.engine.precision import Precision
from rollserve.engine.runners.cuda.adapters import FusedAdapter
from rollserve.engine.runners.native import _kernels
from rollserve.engine.sequence import Chunk
from rollserve.errors import AdapterError
from rollserve.sampling import Sampling
from tests.support import models, quantizers
from tests.support.adapters import KINDS, edit_tensors, save_adapter, with_adapter
from tests.support.engines import engine_for, plan_for, run, tokens
from tests.support.gpu import ON_A_GPU, StandInGpu, engine_on, interpreted
from tests.support.native import loaded_on, logits_with, runner_of, sequence

GREEDY = Sampling(max_new_tokens=10)
PROMPT = random.Random(1).choices(range(3, 200), k=60)
_ids = itertools.count(1)


def engine_with_adapters(folder, **options):
    return engine_for(folder, adapters=AdapterOptions(), **options)


def load(engine, folder):
    return folder and engine.adapters.load(replace(Adapter.at("a", "", folder), id=next(_ids)))


def peft_logits(base, adapter, token_ids=PROMPT):
    with torch.no_grad():
        return with_adapter(base, adapter)(torch.tensor([token_ids])).logits[0].numpy()


def assert_equals_peft(base, adapters, engine, reference=None):
    """Alone, and then all together with the base model, on prompts of several lengths."""
    prompts = [PROMPT[: 60 - 4 * index] for index in range(len(adapters) + 1)]
    cases = list(zip([*adapters, None], prompts, strict=True))
    expected = [models.greedy(with_adapter(reference or base, each), prompt, 10) for each, prompt in cases]
    plain = models.reference_model(reference or base)
    assert all(own != models.greedy(plain, prompt, 10) for own, prompt in zip(expected[:-1], prompts, strict=False))
    for steps_between in (100, 0, 1):
        requests = [(prompt, GREEDY, None, load(engine, each)) for each, prompt in cases]
        assert tokens(run(engine, requests, steps_between=steps_between)) == expected


@pytest.fixture(scope="module", params=["tied", "untied with biases"])
def every_kind(request, tmp_path_factory):
    options = {"tie_word_embeddings": True} if request.param == "tied" else {"attention_bias": True, "mlp_bias": True}
    base = models.save_tiny(tmp_path_factory.mktemp("base"), "llama", "bfloat16", **options)
    kinds = [*KINDS.values()]
    if request.param == "tied":
        kinds.append({"target_modules": ["embed_tokens"], "ensure_weight_tying": True})
        kinds.append({"target_modules": ["v_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True})
    else:
        kinds += [{"target_modules": ["o_proj"], "bias": bias, "use_dora": True} for bias in ("all", "lora_only")]
    return base, [save_adapter(base, tmp_path_factory.mktemp("kind"), seed, **kind) for seed, kind in enumerate(kinds)]


@pytest.mark.parametrize("runner", ["native", "torch", "fallback"])
def test_every_kind_of_adapter(every_kind, runner):
    base, adapters = every_kind
    assert_equals_peft(base, adapters, engine_with_adapters(base, runner=runner, num_threads=2))


@pytest.mark.parametrize("instruction_set", _kernels.instruction_sets())
def test_logits_on_every_instruction_set(every_kind, instruction_set):
    base, adapters = every_kind
    runner = runner_of(base, instruction_set=instruction_set)
    for adapter in adapters:
        np.testing.assert_allclose(logits_with(runner, adapter, PROMPT), peft_logits(base, adapter), atol=1e-3)


@pytest.mark.parametrize("precision", [Precision(), Precision(weights="int8"), Precision(compute="bf16")], ids=str)
def test_logits_do_not_depend_on_neighbours_or_threads(every_kind, precision):
    base, adapters = every_kind
    one, three = (runner_of(base, count, precision=precision) for count in (1, 3))
    order = random.Random(0).choices([*adapters, None], k=19)
    chunks = [Chunk(sequence(PROMPT[: 1 + 3 * i], 4 * i), 0, 1 + 3 * i, 1 + i % 3) for i in range(len(order))]
    loaded = {adapter: loaded_on(three, adapter) for adapter in order}
    for chunk, adapter in zip(chunks, order, strict=True):
        chunk.sequence.adapter = loaded[adapter]
    alone = [logits_with(one, each, c.token_ids)[-c.num_logits :] for c, each in zip(chunks, order, strict=True)]
    assert np.array_equal(three.forward(chunks), np.concatenate(alone))


ALL = {"target_modules": "all-linear"}
FAMILIES = {
    "phi3": ({}, [ALL | {"use_dora": True}, {"target_modules": ["o_proj"], "modules_to_save": ["qkv_proj", "mlp"]}]),
    "gemma3_text": (
        {"num_attention_heads": 4, "tie_word_embeddings": False},
        [KINDS["dora vocabulary"], KINDS["saved vocabulary"], ALL | {"modules_to_save": ["q_norm", "norm"]}],
    ),
    "granite": ({"logits_scaling": 3.0, "embedding_multiplier": 2.0}, [KINDS["vocabulary"], KINDS["saved layers"]]),
    "olmo2": ({}, [ALL | {"modules_to_save": ["k_norm", "post_feedforward_layernorm"]}]),
    "qwen3_moe": (
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 40},
        [KINDS["plain"] | {"std": 0.3}],
    ),
}


@pytest.mark.parametrize("runner", ["native", "torch"])
@pytest.mark.parametrize("family", FAMILIES)
def test_families(tmp_path, family, runner):
    options, kinds = FAMILIES[family]
    base = models.save_tiny(tmp_path / "base", family, **options)
    adapters = [save_adapter(base, tmp_path / str(seed), seed, **kind) for seed, kind in enumerate(kinds)]
    assert_equals_peft(base, adapters, engine_with_adapters(base, runner=runner))


@pytest.mark.parametrize(
    ("family", "runner", "kinds"),
    [
        ("gpt2", "torch", [ALL | {"use_dora": True}, {"target_modules": ["wte"], "modules_to_save": ["ln_1", "c_fc"]}]),
        ("bloom", "fallback", [ALL, ALL | {"bias": "all"}]),
        ("t5", "fallback", [{"target_modules": ["q", "v", "wo"], "std": 0.5}]),
    ],
)
def test_families_that_only_transformers_knows(tmp_path, family, runner, kinds):
    options = {"num_key_value_heads": ..., "head_dim": ...} | (
        {"decoder_start_token_id": 0, "num_decoder_layers": 2} if family == "t5" else {}
    )
    base = models.save_tiny(tmp_path / "base", family, **options)
    adapters = [save_adapter(base, tmp_path / str(seed), seed, **kind) for seed, kind in enumerate(kinds)]
    engine = engine_with_adapters(base)
    assert engine.runner.name == runner
    assert_equals_peft(base, adapters, engine)


FUSED_KINDS = ("patterns", "high rank", "dora", "lora_bias")


def test_on_the_engine_that_a_gpu_gets(tmp_path):
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
    base = models.save_tiny(tmp_path / "base", "llama", attention_bias=True, **sizes)
    adapters = [save_adapter(base, tmp_path / kind, **KINDS[kind]) for kind in ("saved vocabulary", *FUSED_KINDS[1:])]
    with interpreted():
        gpu, options = StandInGpu(), {"kv_cache_mb": 0.1, "max_sequences": 5, "max_prefill_tokens": 45}
        engine = engine_on(gpu, base, adapters=AdapterOptions(cache_mb=1), **options)
        gpu.num_replays, cases = 0, list(zip([*adapters, None], (2, 4, 4, 4, 5), strict=True))
        requests = [(PROMPT[:9], Sampling(max_new_tokens=count), None, load(engine, each)) for each, count in cases]
        results = tokens(run(engine, requests))
    assert results == [models.greedy(with_adapter(base, each), PROMPT[:9], count) for each, count in cases]
    assert gpu.num_replays == 3  # once the adapter that needs transformers' layers has left


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_logits_of_a_mixed_step_in_the_fused_kernels(device, tmp_path, family):
    base = models.save_tiny(tmp_path / "base", family, intermediate_size=300, num_hidden_layers=1)
    kinds = [KINDS[kind] for kind in FUSED_KINDS] if family == "llama" else FAMILIES[family][1][:1]
    adapters = [None, *(save_adapter(base, tmp_path / str(seed), seed, **kind) for seed, kind in enumerate(kinds))]
    options = {"num_gpus": 1, "kv_cache_mb": 1, "max_sequences": 1, "max_prefill_tokens": 15}
    build = engine_for if device.type == "cuda" else functools.partial(engine_on, StandInGpu())
    engine = build(base, adapters=AdapterOptions(cache_mb=9), **options)
    chunks = [Chunk(sequence(PROMPT[: 19 - 4 * i], 4 * i), 0, 19 - 4 * i, 19 - 4 * i) for i in range(len(adapters))][
        ::-1
    ]
    for chunk, adapter in zip(chunks, adapters, strict=True):
        chunk.sequence.adapter = load(engine, adapter)
    expected = [peft_logits(base, each, chunk.token_ids) for chunk, each in zip(chunks, adapters, strict=True)]
    np.testing.assert_allclose(engine.runner.forward(chunks), np.concatenate(expected), atol=1e-3)
    assert all(isinstance(chunk.sequence.adapter.weights, FusedAdapter) for chunk in chunks[1:])


@pytest.mark.parametrize("runner", [pytest.param(name, marks=ON_A_GPU) for name in ("torch", "fallback")])
def test_every_kind_of_adapter_on_a_gpu(every_kind, runner):
    base, adapters = every_kind
    options = {"runner": runner, "num_gpus": 1, "kv_cache_mb": 64, "precision": Precision(weights="fp32")}
    assert_equals_peft(base, adapters, engine_with_adapters(base, **options))


def test_experts_that_each_have_their_own_weights(tmp_path):
    """transformers 4 gives PEFT a layer for each expert. The reference has the adapter added to its files."""
    base = models.save_tiny(tmp_path / "base", "qwen3_moe", **FAMILIES["qwen3_moe"][0])
    adapter = save_adapter(base, tmp_path / "adapter", **KINDS["plain"])
    chosen = ("experts.0.up_proj", "experts.1.gate_proj", "experts.2.down_proj", "experts.3.up_proj", "mlp.gate")
    weights = {name.removesuffix(".weight"): each for name, each in load_file(base / "model.safetensors").items()}
    pairs = {
        name: (torch.randn(8, each.shape[1]) / 9, torch.randn(len(each), 8) / 3)
        for name, each in weights.items()
        if name.endswith(chosen)
    }

    def put(tensors):
        tensors.clear()
        tensors |= {
            f"base_model.model.{n}.lora_{k}.weight": t for n in pairs for k, t in zip("AB", pairs[n], strict=True)
        }

    edit_tensors(adapter, put)
    engine = engine_with_adapters(base, num_threads=2)
    requests = [(PROMPT, GREEDY, None, load(engine, each)) for each in (adapter, None, adapter)]
    plain = models.greedy(models.reference_model(base), PROMPT, 10)
    results = tokens(run(engine, requests))
    with pytest.raises(AdapterError, match="no such layer"):
        load(engine_with_adapters(base, runner="torch"), adapter)
    quantizers.edit_tensors(base, lambda own: [own[f"{name}.weight"].add_(b @ a) for name, (a, b) in pairs.items()])
    merged = models.greedy(models.reference_model(base), PROMPT, 10)
    assert results == [merged, plain, merged]
    assert merged != plain


@pytest.mark.parametrize(
    ("writer", "runner"),
    [
        (quantizers.gptq(4, 32, sym=False, order_by=str), "native"),
        (quantizers.awq(32), "native"),
        (quantizers.awq(32), "torch"),
        (quantizers.fp8(), "native"),
    ],
)
def test_on_a_quantized_base(tmp_path, writer, runner):
    source = models.save_tiny(tmp_path / "source", "llama", hidden_size=96, intermediate_size=128)
    quantized, reference = quantizers.quantize(source, tmp_path, writer)
    kinds = ("all linear", "dora", "saved layers")
    adapters = [save_adapter(reference, tmp_path / kind, **KINDS[kind]) for kind in kinds]
    assert_equals_peft(quantized, adapters, engine_with_adapters(quantized, runner=runner), reference)


def test_narrow_modes_stay_close(base, three):
    expected = peft_logits(base, three[0])
    effect = np.linalg.norm(expected - peft_logits(base, None))
    for precision in (Precision(weights="int8"), Precision(compute="bf16")):
        error = np.linalg.norm(logits_with(runner_of(base, precision=precision), three[0], PROMPT) - expected)
        assert error < effect / 10


@pytest.mark.parametrize("form", ["float16", "bfloat16", "pickled"])
def test_other_forms_of_the_weights(base, tmp_path, form):
    adapter = save_adapter(base, tmp_path)
    if form == "pickled":
        torch.save(load_file(adapter / "adapter_model.safetensors"), adapter / "adapter_model.bin")
        (adapter / "adapter_model.safetensors").unlink()
    else:
        edit_tensors(adapter, lambda own: own.update({name: own[name].to(getattr(torch, form)) for name in own}))
    np.testing.assert_allclose(logits_with(runner_of(base), adapter, PROMPT), peft_logits(base, adapter), atol=1e-3)


def test_lora_dtype_and_narrow_modes_halve_an_adapter(base, three):
    precisions = (
        Precision(),
        Precision(adapters="fp16"),
        Precision(weights="int8"),
        Precision(weights="int8", adapters="fp32"),
    )
    exact, *others = (load(engine_with_adapters(base, precision=each), three[0]).num_bytes for each in precisions)
    assert [round(size / exact, 1) for size in others] == [0.5, 0.5, 1]


def test_a_saved_embedding_that_is_the_bases_takes_no_memory(base, tmp_path):
    adapter = save_adapter(base, tmp_path, target_modules=["embed_tokens"], r=2)
    stored = sum(tensor.nbytes for tensor in load_file(adapter / "adapter_model.safetensors").values())
    assert load(engine_with_adapters(base), adapter).num_bytes == 4 * 2 * (259 + 72) < stored / 10


def test_the_prefix_cache_never_crosses_adapters_versions_or_salts(base, three):
    engine = engine_with_adapters(base)
    first, again, other = load(engine, three[0]), load(engine, three[0]), load(engine, three[1])
    origins = [(None, ""), (first, ""), (again, ""), (other, ""), (None, "x"), (None, "y"), (first, "x")]
    requests = [(PROMPT, GREEDY, None, *origin) for origin in origins]
    assert [deltas[0].num_cached_tokens for deltas in run(engine, requests)] == [0] * len(origins)
    assert [deltas[0].num_cached_tokens for deltas in run(engine, requests)] == [48] * len(origins)


def test_speculation_changes_nothing(base, three):
    draft = SpeculationPlan(4, draft=DraftPlan(lambda: plan_for(base), 0.1))
    engine = build_engine(plan_for(base, adapters=AdapterOptions()), speculation=draft)
    assert_equals_peft(base, three[:2], engine)
    assert engine.usage().num_drafted > 0
