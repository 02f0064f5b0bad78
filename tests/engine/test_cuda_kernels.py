"""The Triton kernels against attention in float64: in the interpreter, and on a GPU where there is one."""

import json
import os
import random
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from rollserve.engine.runners.cuda.attention import KernelBatch
from rollserve.engine.runners.cuda.step import Layout, Step
from rollserve.engine.runners.paged_attention import PagedCache, Variant
from rollserve.engine.sequence import BLOCK_SIZE, Chunk, Sequence, blocks_for
from tests.support.gpu import ON_A_GPU, interpreted

# (start, end): decodes at a first token, at a block's edge and over several splits; whole and continued prompts
SPANS = ((0, 1), (0, 37), (16, 17), (120, 155), (199, 200), (3, 5))


@dataclass
class Layer:
    num_heads: int = 4
    num_kv_heads: int = 2
    key_size: int = 16
    value_size: int = 16
    dtype: torch.dtype = torch.float32
    window: int | None = None
    softcap: float | None = None
    sinks: bool = False
    spans: tuple = SPANS


LAYERS = {
    "grouped": Layer(),
    "ungrouped": Layer(num_heads=2),
    "groups of seven": Layer(num_heads=7, num_kv_heads=1),
    "a group wider than a tile": Layer(num_heads=17, num_kv_heads=1, key_size=256, spans=((20, 23), (40, 41))),
    "odd and unequal sizes": Layer(key_size=24, value_size=10),
    "float16": Layer(dtype=torch.float16),
    "a window of one": Layer(window=1),
    "a window wider than a tile": Layer(window=70),
    "a chunk of several spans": Layer(num_heads=2, num_kv_heads=1, spans=((30, 330),)),
    "a window over whole tiles": Layer(num_heads=2, num_kv_heads=1, window=230, spans=((250, 330), (279, 280))),
    "softcap": Layer(softcap=1.5),
    "sinks": Layer(sinks=True),
    "everything": Layer(num_heads=6, window=21, softcap=3.0, sinks=True),
}
REAL_LAYERS = {
    "llama": Layer(32, 8, 128, 128, torch.bfloat16),
    "gemma2": Layer(16, 8, 256, 256, torch.bfloat16, window=70, softcap=1.5),
    "gpt-oss": Layer(64, 8, 64, 64, torch.bfloat16, window=128, sinks=True),
    "deepseek": Layer(16, 16, 192, 128, torch.float16),
}


def exact_attention(queries, keys, values, start, variant):
    group = queries.shape[1] // keys.shape[1]
    keys, values = (tensor.double().repeat_interleave(group, dim=1) for tensor in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", queries.double(), keys) * variant.scale
    if variant.softcap:
        scores = variant.softcap * torch.tanh(scores / variant.softcap)
    visible = torch.ones(scores.shape[1:], dtype=torch.bool).tril(start).triu(start + 1 - (variant.window or 10**6))
    weights = scores.exp() * visible
    sinks = 0 if variant.sinks is None else variant.sinks.cpu().double().exp()[:, None, None]
    return torch.einsum("hqk,khd->qhd", weights / (weights.sum(-1, keepdim=True) + sinks), values)


def check(layer, device, split_budget):
    """Blocks are scattered, and every slot that no sequence has written holds NaN."""
    torch.manual_seed(0)
    sinks = torch.randn(layer.num_heads).add(2).to(device, layer.dtype) if layer.sinks else None
    variant = Variant(1.3 * layer.key_size**-0.5, layer.window, layer.softcap, sinks)
    shapes = (layer.num_kv_heads, layer.key_size), (layer.num_kv_heads, layer.value_size)
    stored = [torch.full((40 * BLOCK_SIZE, *shape), torch.nan, dtype=layer.dtype) for shape in shapes]
    blocks = random.Random(0).sample(range(40), 40)
    chunks, inputs, expected = [], [], []
    for start, end in layer.spans:
        table = [blocks.pop() for _ in range(blocks_for(end))]
        chunks.append(Chunk(Sequence(0, [0] * end, end, 0, block_table=table), start, end, 0))
        queries = torch.randn(end - start, layer.num_heads, layer.key_size).to(layer.dtype)
        keys, values = (torch.randn(end, *shape).to(layer.dtype) for shape in shapes)
        earlier = [table[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE for position in range(start)]
        stored[0][earlier], stored[1][earlier] = keys[:start], values[:start]
        inputs.append((queries, keys[start:], values[start:]))
        expected.append(exact_attention(queries, keys, values, start, variant))
    cache = PagedCache(40)
    cache.layers.append(tuple(tensor.to(device) for tensor in stored))
    packed = (torch.cat(tensors).to(device) for tensors in zip(*inputs, strict=True))
    layout = Layout(chunks, split_budget)
    actual = KernelBatch(cache, Step(layout.pack(), layout.shape)).attend(0, *packed, variant)
    tolerance = max(2 * torch.finfo(layer.dtype).eps, 1e-5)
    torch.testing.assert_close(actual.cpu().double(), torch.cat(expected), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("layer", LAYERS)
def test_attention_in_the_interpreter(layer):
    with interpreted():
        check(LAYERS[layer], "cpu", split_budget=4)


@pytest.mark.parametrize("layer", [pytest.param(name, marks=ON_A_GPU) for name in LAYERS | REAL_LAYERS])
def test_attention_on_a_gpu(layer):
    for split_budget in (1, 66):
        check((LAYERS | REAL_LAYERS)[layer], "cuda", split_budget)


@pytest.mark.parametrize("model", ["80:gemma2:256", "90:llama:128"])
def test_kernels_compile_for_ampere_and_hopper_and_no_later_step_needs_another(tmp_path, model):
    pytest.importorskip("triton")
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.support.compile_kernels", *model.split(":")],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_CACHE_DIR": str(tmp_path)},
    )
    kernels = [json.loads(line) for line in output.splitlines()]
    products = {"_attend", "_shrink", "_expand"}
    assert {kernel["name"] for kernel in kernels} == products | {
        "_merge",
        "_normalize",
        "_rotate",
        "_activate",
        "_draw",
    }
    assert {kernel["name"] for kernel in kernels if kernel["mma"]} == products
    assert {kernel["step"] for kernel in kernels} == {0}
    assert all(kernel["cubin_bytes"] and kernel["shared_bytes"] <= 99 << 10 for kernel in kernels)
