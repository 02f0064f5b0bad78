"""Times the engine on one device against transformers' `generate`, and against the limit that memory bandwidth sets.

The model has random weights and the shape of a real one, so nothing is downloaded. Both run in this process, on a
batch of distinct prompts that start together.
"""

import argparse
import functools
import gc
import logging
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch
from transformers import PreTrainedModel

from benchmarks.adapters import NUM_IN_BATCH, write_adapter
from benchmarks.random_model import SHAPES, random_model
from rollserve.config.adapters import Adapter
from rollserve.engine.build import build_engine
from rollserve.engine.interface import Engine, LoadedAdapter, Request
from rollserve.engine.plan import AdapterOptions, EngineOptions, plan_engine
from rollserve.engine.weights.files import read_weights
from rollserve.host import usable_cpus
from rollserve.sampling import Sampling

_PREFILL_TOKENS = 2048  # a step's worth, as on a GPU by default
_CACHES = {"compiled": "static", "eager": None}  # With a static cache, `generate` decodes with a compiled CUDA graph.
_SAMPLED = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1}

Generate = Callable[[torch.Tensor], list[float]]  # from prompts to the times by which each has had 1, 2, ... tokens


class Rates(NamedTuple):
    """In tokens a second, for the whole batch."""

    prefill: float
    decode: float


def bytes_per_step(model: PreTrainedModel, num_context_tokens: int) -> int:
    """What a decode step must read: every weight but the input embeddings, and all the batch's keys and values."""
    config = model.config
    weights = model.num_parameters() - model.get_input_embeddings().weight.numel()
    per_token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return (weights + per_token * num_context_tokens) * model.dtype.itemsize


def read_bandwidth(device: torch.device) -> float:
    """Bytes a second, at best, in summing an array much larger than the caches."""
    array = torch.ones(1 << (29 if device.type == "cuda" else 26), device=device)
    durations = []
    for _ in range(5):
        start = time.perf_counter()
        array.sum().item()
        durations.append(time.perf_counter() - start)
    return array.nbytes / min(durations)


def with_transformers(model: PreTrainedModel, options: argparse.Namespace, prompts: torch.Tensor) -> list[float]:
    times: list[float] = []

    class Clock:
        def put(self, tokens: torch.Tensor) -> None:  # on the host, so the device has finished
            times.append(time.perf_counter())

        def end(self) -> None: ...

    ids = prompts.to(model.device)
    settings = {"max_new_tokens": options.new_tokens, "cache_implementation": _CACHES[options.peer]}
    model.generate(ids, attention_mask=torch.ones_like(ids), streamer=Clock(), **settings)
    return times[1:]  # the first call hands over the prompts


def with_engine(
    engine: Engine,
    options: argparse.Namespace,
    prompts: torch.Tensor,
    *,
    settings: Mapping[str, float] = {},
    adapters: Sequence[LoadedAdapter | None] = (None,),
) -> list[float]:
    """The first prompts decode while the last are computed. They go on, so that every step timed has a full batch."""
    counts = [0] * len(prompts)
    num_tokens = engine.limits.max_total_tokens - options.prompt_tokens
    for rid, prompt in enumerate(prompts.tolist()):
        sampling = Sampling(max_new_tokens=num_tokens, seed=rid, **settings)
        engine.add(Request(rid, prompt, sampling, adapter=adapters[rid % len(adapters)]))
    times: list[float] = []
    while len(times) < options.new_tokens:
        for delta in engine.step():
            if delta.finish:
                raise SystemExit(delta.error or "The batch does not fit the KV cache. Lower --batch-sizes.")
            counts[delta.rid] += 1
        if min(counts) > len(times):
            times.append(time.perf_counter())
    for rid in range(len(prompts)):
        engine.abort(rid)
    return times


def measure(generate: Generate, batch_size: int, options: argparse.Namespace) -> Rates:
    """The median of the runs after a warm-up. Each has new prompts, so that no prefix is cached."""
    runs = []
    for _ in range(1 + options.runs):
        prompts = torch.randint(SHAPES[options.shape]["vocab_size"], (batch_size, options.prompt_tokens))
        if options.device == "cuda":
            torch.cuda.synchronize()  # The engine may have started one more step for the last run.
        start = time.perf_counter()
        first, *rest = generate(prompts)
        runs.append(Rates(prompts.numel() / (first - start), batch_size * len(rest) / (rest[-1] - first)))
    return Rates(*map(statistics.median, zip(*runs[1:], strict=True)))


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="CUDA_VISIBLE_DEVICES picks the GPU")
    parser.add_argument("--shape", choices=SHAPES, default="llama-8b")
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16", help="on CPU, always float32")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--peer", choices=[*_CACHES, "none"], default="compiled", help="how `generate` runs")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no GPU. To try the benchmark, use --device cpu --shape tiny.")
    if min(*options.batch_sizes, options.prompt_tokens, options.new_tokens - 1, options.runs) < 1:
        parser.error("--new-tokens must be 2 or more, and every other number 1 or more.")
    return options


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    device, sizes, on_gpu = torch.device(options.device), options.batch_sizes, options.device == "cuda"
    torch.set_num_threads(usable_cpus())
    bandwidth = read_bandwidth(device)
    with device:
        model = random_model(options.shape, getattr(torch, options.dtype) if on_gpu else torch.float32)
    mean_length = options.prompt_tokens + options.new_tokens // 2
    limits = [size * bandwidth / bytes_per_step(model, size * mean_length) for size in sizes]
    generate = functools.partial(with_transformers, model, options)
    peer = [None if options.peer == "none" else measure(generate, size, options) for size in sizes]

    with tempfile.TemporaryDirectory() as folder:  # the engine is built from a checkpoint, as it is in a server
        model.save_pretrained(folder)
        config = model.config
        del model, generate
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
        num_prefill_steps = -(-max(sizes) * options.prompt_tokens // _PREFILL_TOKENS)
        engine_options = EngineOptions(
            runner="torch",
            num_gpus=int(on_gpu),
            num_threads=usable_cpus(),
            adapters=AdapterOptions(),
            max_sequences=max(sizes),
            max_prefill_tokens=_PREFILL_TOKENS,
            max_model_len=options.prompt_tokens + num_prefill_steps + options.new_tokens + 1,
        )
        plan = plan_engine(config, read_weights(Path(folder), vars(config)), engine_options)
        engine = build_engine(plan)
        folders = [write_adapter(Path(folder), Path(folder, str(i)), i) for i in range(min(NUM_IN_BATCH, max(sizes)))]
        adapters = [
            engine.adapters.load(msgspec.structs.replace(Adapter.at("random", "", each), id=index))
            for index, each in enumerate(folders, start=1)
        ]
    greedy, sampled, adapted = (
        [measure(functools.partial(with_engine, engine, options, **case), size, options) for size in sizes]
        for case in ({}, {"settings": _SAMPLED}, {"adapters": adapters})
    )

    name = torch.cuda.get_device_name() if on_gpu else "CPU"
    print(f"\n{options.shape}, {engine.runner.description}. {name}, reading {bandwidth / 1e9:.0f} GB/s. Tokens/s:\n")
    print("| Batch | Prefill, `generate` | Prefill | Decode, `generate` | Decode | Of the limit | Sampled | Adapters |")
    print("|---" * 8 + "|")
    for size, theirs, own, limit, *others in zip(sizes, peer, greedy, limits, sampled, adapted, strict=True):
        phases = [
            f"{theirs[phase]:.0f} | {rate:.0f} ({rate / theirs[phase]:.1f}x)" if theirs else f"| {rate:.0f}"
            for phase, rate in enumerate(own)
        ]
        variants = [f"{other.decode:.0f} ({other.decode / own.decode:.2f}x)" for other in others]
        print(f"| {size} | {' | '.join(phases)} | {own.decode / limit:.0%} | {' | '.join(variants)} |")


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("rollserve").setLevel(logging.INFO)  # it says which fast paths are in use
    main()
