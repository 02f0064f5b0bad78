"""The parts of a step, in process: the native kernels by shape, the sampler, and the scheduler.

usage: python -m benchmarks.steps [MODEL]
"""

import sys
import timeit
from collections.abc import Callable

from transformers import AutoConfig, AutoTokenizer

from benchmarks.quality import PROSE
from benchmarks.workloads import DEFAULT_MODEL, checkpoint
from rollserve.engine.blocks import BlockPool
from rollserve.engine.precision import EXACT, Precision
from rollserve.engine.runners.native.runner import NativeRunner
from rollserve.engine.sampler import Sampler
from rollserve.engine.scheduler import Scheduler
from rollserve.engine.sequence import Chunk, Sequence, blocks_for
from rollserve.engine.weights.files import read_weights
from rollserve.host import usable_cpus
from rollserve.sampling import Sampling

# Sequences, the tokens that each has already, and its new ones.
SHAPES = [(1, 128, 1), (2, 1536, 1), (8, 128, 1), (16, 128, 1), (1, 0, 128), (1, 1408, 128)]
SAMPLINGS = {"greedy": {}, "top-p 0.9": {"temperature": 1.0, "top_p": 0.9}}


def best_ms(work: Callable[[], object], repeats: int) -> float:
    """On a shared machine, only the best time is repeatable."""
    return 1000 * min(timeit.repeat(work, number=1, repeat=repeats))


def chunks_of(token_ids: list[int], num_sequences: int, start: int, num_new: int) -> list[Chunk]:
    end, size = start + num_new, blocks_for(start + num_new)
    tables = [list(range(index * size, (index + 1) * size)) for index in range(num_sequences)]
    return [Chunk(Sequence(0, token_ids, end, 0, block_table=table), start, end, 1) for table in tables]


def scheduling_ms(num_waiting: int) -> float:
    scheduler = Scheduler(BlockPool(100_000, 0), max_sequences=32, max_prefill_tokens=1 << 20)
    for rid in range(32 + num_waiting):
        scheduler.add(Sequence(rid, [rid] * 64, 64, 63))

    def step() -> None:
        for chunk in scheduler.schedule():
            chunk.sequence.token_ids.append(0)

    return best_ms(step, 500)


def main(model: str = DEFAULT_MODEL) -> None:
    folder = checkpoint(model)
    token_ids = AutoTokenizer.from_pretrained(folder).encode(PROSE.read_text()) * 2
    for precision in (Precision(weights="int4"), Precision(weights="int8"), Precision(compute="bf16"), EXACT):
        config = AutoConfig.from_pretrained(folder)
        runner = NativeRunner(config, read_weights(folder, {}), num_threads=usable_cpus(), precision=precision)
        runner.allocate(200)
        runner.forward([Chunk(Sequence(0, [0] * 16, 16, 0, block_table=[block]), 0, 16, 0) for block in range(200)])
        print(runner.description)
        for shape in SHAPES:
            chunks = chunks_of(token_ids, *shape)
            time_ms = best_ms(lambda runner=runner, chunks=chunks: runner.forward(chunks), 15 if shape[2] > 1 else 201)
            print("  {} x {} old and {} new tokens: {:.1f} ms".format(*shape, time_ms))

    rows = runner.forward([Chunk(chunks_of(token_ids, 1, 0, 128)[0].sequence, 0, 128, 128)])
    for name, options in SAMPLINGS.items():
        sampler = Sampler(Sampling(max_new_tokens=1, **options), ())
        time_ms = best_ms(lambda sampler=sampler: [sampler.sample(row, 0) for row in rows], 5) / len(rows)
        print(f"choosing a token, {name}: {time_ms:.3f} ms")
    for num_waiting in (100, 1000):
        print(f"scheduling 32 sequences with {num_waiting} waiting: {scheduling_ms(num_waiting):.3f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
