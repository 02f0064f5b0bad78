"""The engine that a GPU gets, on the stand-in of tests/support/gpu.py and, where there is one, on a GPU."""

import sys

import pytest
import torch
from msgspec.structs import replace

from benchmarks import gpu as benchmark
from rollserve.engine.precision import Precision
from rollserve.engine.runners import cuda
from rollserve.engine.runners.cuda.attention import KernelBatch
from rollserve.engine.runners.cuda.decoder import FusedDecoder
from rollserve.engine.runners.cuda.graphs import Graphs, batch_sizes, graph_shapes
from rollserve.engine.runners.cuda.step import Layout
from rollserve.engine.sequence import BLOCK_SIZE, Chunk, Sequence, blocks_for
from rollserve.errors import OutOfMemoryError
from rollserve.sampling import Sampling
from tests.support import models
from tests.support.engines import engine_for, run, tokens
from tests.support.gpu import StandInGpu, engine_on, interpreted

MB = 1 << 20
PROMPTS = [list(range(10, 40)), [*range(10, 26), 99, 98], [7]]  # the first two share a block
GREEDY = Sampling(max_new_tokens=4)
SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1}  # the interpreter takes its time over each head
FAMILIES = {
    "llama": {},
    "gemma2": {"sliding_window": 21, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 21},
}


@pytest.fixture
def interpreter():
    with interpreted():
        yield


@pytest.fixture
def without_triton(monkeypatch):
    monkeypatch.delattr(cuda, "kernels", raising=False)
    for name in [name for name in sys.modules if name.startswith(f"{cuda.__name__}.kernels")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "triton", None)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return models.save_tiny(tmp_path_factory.mktemp("tiny"), "llama", **SMALL, num_hidden_layers=1)


def assert_exact(engine, folder, prompts=PROMPTS[:1], sampling=GREEDY):
    model = models.reference_model(folder)
    results = run(engine, [(prompt, sampling) for prompt in prompts], steps_between=1)
    assert tokens(results) == [models.greedy(model, prompt, sampling.max_new_tokens) for prompt in prompts]


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_tokens_equal_generate(interpreter, tmp_path, family):
    folder, gpu = models.save_tiny(tmp_path, family, **SMALL, **FAMILIES[family]), StandInGpu()
    engine = engine_on(gpu, folder, kv_cache_mb=0.1, max_sequences=4, max_prefill_tokens=24)
    gpu.num_replays = 0
    assert_exact(engine, folder, PROMPTS)
    assert engine.runner.uses_kernels
    assert engine.runner.is_fused == (family != "gpt_oss")
    assert gpu.num_replays == 7 or family == "gpt_oss"  # Routing to experts may wait for the device.


@pytest.mark.hardware
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
class TestOnAGpu:
    @pytest.mark.parametrize("family", FAMILIES)
    def test_greedy_tokens_equal_generate(self, tmp_path, family):
        folder = models.save_tiny(tmp_path, family, **FAMILIES[family])
        engine = engine_for(folder, num_gpus=1, max_prefill_tokens=24, kv_cache_mb=64)
        assert_exact(engine, folder, PROMPTS * 7, Sampling(max_new_tokens=40))
        assert engine.runner.uses_kernels
        assert engine.runner.uses_graphs or family == "gpt_oss"

    @pytest.mark.parametrize("dtype", ["bf16", "fp16"])
    def test_a_full_batch_stays_within_gpu_memory_utilization(self, tmp_path, dtype):
        with torch.device("cuda"):
            benchmark.random_model("smollm-135m", torch.bfloat16).save_pretrained(tmp_path)
        options = {"max_sequences": 256, "max_model_len": 8192, "gpu_memory_utilization": 0.5}
        engine = engine_for(tmp_path, num_gpus=1, precision=Precision(weights=dtype), **options)
        sampling = Sampling(max_new_tokens=32, temperature=1.0, top_p=0.9, logprobs=True)
        results = run(engine, [([index + 10] * 500, sampling) for index in range(256)])
        free, total = torch.cuda.mem_get_info()
        assert engine.runner.uses_graphs
        assert engine.runner.is_fused
        assert {deltas[-1].finish for deltas in results} == {"length"}
        assert free >= total / 2


def test_device_and_host_sampling_share_a_batch_and_equal_the_cpu(device, tiny):
    sampled = Sampling(max_new_tokens=12, temperature=1.5, top_p=0.9, seed=3, logprobs=True)
    requests = [
        (PROMPTS[0], sampled),
        (PROMPTS[1], replace(sampled, repetition_penalty=1.5)),
        (PROMPTS[0][:25], replace(sampled, prompt_logprobs=True)),  # its last chunk is one token
        (PROMPTS[2], replace(sampled, num_top_logprobs=2)),
        (PROMPTS[1], replace(sampled, min_new_tokens=5, stop_token_ids=frozenset(range(100)))),
        (PROMPTS[0], replace(sampled, num_resumed=6)),
        (PROMPTS[2], replace(sampled, typical_p=0.5)),
    ]
    options = {"num_gpus": 1, "max_prefill_tokens": 8, "max_sequences": 8, "kv_cache_mb": 1}
    on_device = engine_for(tiny, **options) if device.type == "cuda" else engine_on(StandInGpu(), tiny, **options)
    engines = (on_device, engine_for(tiny, runner="torch", num_threads=1))
    actual, expected = (run(engine, requests, steps_between=2) for engine in engines)
    assert tokens(actual) == tokens(expected)
    actual, expected = (
        [score for deltas in results for delta in deltas for score in (*delta.prompt_scores, *delta.scores)]
        for results in (actual, expected)
    )
    assert [score.logprob for score in actual] == pytest.approx([score.logprob for score in expected], abs=1e-4)
    assert [len(score.top) for score in actual] == [len(score.top) for score in expected]


def test_numbers_that_overflow_fail_only_their_own_request(interpreter, tiny):
    def damage(model):
        model.get_input_embeddings().weight.data[210] = torch.inf

    gpu = StandInGpu(free=357 * MB, total=1000 * MB)
    engine = engine_on(gpu, tiny, prepare=damage, max_sequences=2, max_model_len=48)
    assert engine.runner.uses_graphs  # recorded once to measure them, and again over the real cache
    broken, healthy = run(engine, [([210, 4], GREEDY), (PROMPTS[0], GREEDY)])
    assert [delta.finish for delta in broken] == ["error"]
    assert tokens([healthy]) == [models.greedy(models.reference_model(tiny), PROMPTS[0], 4)]


def test_without_triton_torch_attends_and_the_log_says_why(without_triton, tiny, caplog):
    assert_exact(engine_on(StandInGpu(), tiny), tiny)
    assert "Serving with torch's attention" in caplog.text
    assert "triton" in caplog.text


@pytest.mark.parametrize("factor", [1.01, torch.nan])
def test_kernels_that_get_one_token_wrong_are_left_out(interpreter, tiny, monkeypatch, caplog, factor):
    attend = KernelBatch.attend

    def faulty(*args):
        output = attend(*args)
        output[-1] *= factor
        return output

    monkeypatch.setattr(KernelBatch, "attend", faulty)
    engine = engine_on(StandInGpu(), tiny)
    assert "layer 0 differs from torch's attention" in caplog.text
    assert not engine.runner.uses_graphs
    assert_exact(engine, tiny)


@pytest.mark.parametrize(
    ("hook", "reason"),
    [
        (lambda module, inputs, output: output + 0 * inputs[0].max().item(), "waits for the device"),
        (lambda module, inputs, output: torch.from_numpy(output.detach().numpy().copy()), "a replay does not give"),
    ],
    ids=["waits for the device", "computes on the host"],
)
def test_a_model_that_a_graph_cannot_hold_decodes_without(interpreter, tiny, caplog, hook, reason):
    def prepare(model):
        model.get_input_embeddings().register_forward_hook(hook)

    engine = engine_on(StandInGpu(), tiny, prepare=prepare, kv_cache_mb=0.1, max_sequences=1)
    assert "Serving without CUDA graphs" in caplog.text
    assert reason in caplog.text
    assert engine.runner.uses_kernels
    assert_exact(engine, tiny)


def test_fused_kernels_that_give_other_logits_are_left_out(interpreter, tiny, monkeypatch, caplog):
    compute = FusedDecoder.__call__
    monkeypatch.setattr(FusedDecoder, "__call__", lambda *args: compute(*args) * 1.05)
    engine = engine_on(StandInGpu(), tiny, kv_cache_mb=0.1, max_sequences=1, max_prefill_tokens=31)
    assert "do not give the model's own logits" in caplog.text
    assert not engine.runner.is_fused
    assert engine.runner.uses_graphs
    assert_exact(engine, tiny)


def test_graphs_pad_into_the_spare_block_and_keep_nothing_of_the_last_step():
    written = torch.zeros(100 * BLOCK_SIZE, dtype=torch.bool)

    def forward(step):
        written.index_fill_(0, step.slots, True)
        spans = torch.cat([step.prefills, step.splits]).view(-1, 6)
        first_blocks = (step.tables[spans[:, 3]] * (spans[:, 2] > 0)).sum().expand(len(step.slots))
        return torch.stack([step.token_ids, step.positions, first_blocks], dim=1)[step.logit_rows]

    def layout_of(spans):
        tables = [list(range(4 * row, 4 * row + blocks_for(end))) for row, (_, end) in enumerate(spans)]
        sequences = [Sequence(row, [row + 5] * 50, 1, 0, block_table=table) for row, table in enumerate(tables)]
        slots = {4 * row * BLOCK_SIZE + position for row, span in enumerate(spans) for position in range(*span)}
        return Layout([Chunk(each, *span, 1) for each, span in zip(sequences, spans, strict=True)], 2), slots

    shapes, cpu = graph_shapes(max_sequences=11, max_prefill_tokens=40, split_budget=2), torch.device("cpu")
    graphs = Graphs(forward, StandInGpu().recorder(), shapes, device=cpu, max_length=50, spare_block=99)
    decodes = [
        [(end - 1, end) for end in ends] for ends in ([50] * 11, [3, 49, 17], [1], [16, 17, 32, 33, 2], [20] * 9)
    ]
    for spans in (*decodes, [(48, 50)] * 8 + [(49, 50)] * 3, [(0, 50), (3, 4)], [(0, 2)], decodes[1]):
        layout, slots = layout_of(spans)
        written.zero_()
        first_blocks = sum(4 * row for row in range(len(spans)))
        assert graphs.run(layout)[: len(spans)].tolist() == [
            [row + 5, end - 1, first_blocks] for row, (_, end) in enumerate(spans)
        ]
        assert set(written.nonzero().flatten().tolist()) - {99 * BLOCK_SIZE} == slots
    for spans in ([(0, 1)] * 12, [(0, 2)] * 9, [(0, 50), (0, 15)]):
        assert graphs.run(layout_of(spans)[0]) is None


def test_graph_sizes_end_at_the_largest_batch():
    assert batch_sizes(1) == [1]
    assert batch_sizes(40) == [1, 2, 4, 8, 16, 32, 40]
    assert batch_sizes(10_000)[-2:] == [480, 512]


@pytest.mark.parametrize(("share", "expected_mb"), [(1.0, 1000 - 256 - 52), (0.5, 500 - 256 - 52)])
def test_the_cache_gets_what_the_heaviest_step_leaves(without_triton, tiny, share, expected_mb):
    gpu = StandInGpu(free=2000 * MB, total=4000 * MB)

    def take_a_megabyte_for_each_row_of_logits(module, inputs, output):
        gpu.taken = max(gpu.taken, output.shape[1] * MB)

    engine = engine_on(
        gpu,
        tiny,
        prepare=lambda model: model.lm_head.register_forward_hook(take_a_megabyte_for_each_row_of_logits),
        gpu_memory_utilization=0.75,
        memory_share=share,
        max_sequences=4,
        max_prefill_tokens=48,
    )
    assert engine.scheduler.blocks.num_blocks * BLOCK_SIZE * engine.runner.bytes_per_token == expected_mb * MB


def test_a_full_gpu_is_refused_with_the_remedy(without_triton, tiny):
    def run_out(module, inputs, output):
        if output.shape[1] > 100:
            raise torch.OutOfMemoryError

    with pytest.raises(OutOfMemoryError, match=r"room for 0 tokens.*Raise option\.gpu_memory_utilization"):
        engine_on(StandInGpu(free=1100 * MB, total=10_000 * MB), tiny)
    with pytest.raises(
        OutOfMemoryError, match=r"too little memory left for one step\. Lower option\.max_rolling_batch"
    ):
        engine_on(StandInGpu(), tiny, prepare=lambda model: model.lm_head.register_forward_hook(run_out))


def test_a_model_on_several_devices_gets_an_index_that_belongs_to_none(without_triton, tiny):
    def split(model):
        model.lm_head.elsewhere = torch.nn.Parameter(torch.empty(0, device="meta"))
        model.register_forward_pre_hook(lambda _, __, options: seen.append(options), with_kwargs=True)

    seen = []
    assert_exact(engine_on(StandInGpu(), tiny, prepare=split, kv_cache_mb=0.1), tiny, PROMPTS)
    assert {type(options["logits_to_keep"]) for options in seen if "paged_batch" in options} == {list}


def test_the_benchmark_runs_on_a_cpu(capsys, monkeypatch):
    monkeypatch.setattr(benchmark, "usable_cpus", lambda: 1)
    benchmark.main(["--device=cpu", "--shape=tiny", "--batch-sizes", "1", "3", "--prompt-tokens=20", "--new-tokens=5"])
    rows = [line.strip("|").split("|") for line in capsys.readouterr().out.splitlines() if line.startswith("| ")][1:]
    assert [int(row[0]) for row in rows] == [1, 3]
    assert all(float(cell.split()[0].rstrip("%")) >= 0 for row in rows for cell in row)


def test_the_benchmarks_limit_counts_what_a_step_reads():
    with torch.device("meta"):
        model = benchmark.random_model("llama-8b", torch.bfloat16)
    assert model.num_parameters() == 8_030_261_248
    assert benchmark.bytes_per_step(model, 1000) == 2 * (8_030_261_248 - 128_256 * 4096) + 1000 * 131_072
