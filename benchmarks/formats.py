"""What checkpoints cost on the native runner: memory, time to start, the speed of one stream, and accuracy.

usage: python -m benchmarks.formats MODEL...

Each model is a folder or a GGUF file. The first is the one that the others' speed is compared with.
"""

import asyncio
import re
import statistics
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks import serving
from benchmarks.load import measure
from benchmarks.quality import PROSE, divergence
from benchmarks.workloads import DEFAULT_MODEL, checkpoint
from rollserve.config.deployment import Flags, load_deployment
from rollserve.engine.precision import EXACT, Precision
from rollserve.engine.runners.native.runner import NativeRunner
from rollserve.engine.sequence import Chunk, Sequence, blocks_for
from rollserve.handlers.backend import LoadContext
from rollserve.handlers.checkpoint.opening import open_checkpoint
from rollserve.host import usable_cpus
from rollserve.protocol import Placement

MODES = ({}, {"OPTION_QUANTIZE": "int8"})
NUM_TOKENS = 256


def file_mb(model: Path) -> float:
    return sum(file.stat().st_size for file in (model.glob("*.safetensors") if model.is_dir() else [model])) / 1e6


def peak_mb(server: serving.Server) -> float:
    """The sum of the most that each process has had resident."""
    processes = (server.process, *server.process.children(recursive=True))
    statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in processes)
    return sum(int(re.search(r"VmHWM:\s+(\d+)", status)[1]) for status in statuses) * 1024 / 1e6


def narrowing_error(model: Path) -> float:
    """The mean KL divergence between the two modes."""
    (config,) = load_deployment(Flags(model=str(model)), {}).models
    opened, logits = open_checkpoint(LoadContext(config, Placement((), 1, 1.0), print)), []
    token_ids, blocks = opened.tokenizer.encode(PROSE.read_text())[:NUM_TOKENS], list(range(blocks_for(NUM_TOKENS)))
    for precision in (EXACT, Precision(weights="int8")):
        runner = NativeRunner(*opened.decoder, num_threads=usable_cpus(), precision=precision)
        runner.allocate(len(blocks))
        sequence = Sequence(0, token_ids, NUM_TOKENS, 0, block_table=blocks)
        logits.append(np.copy(runner.forward([Chunk(sequence, 0, NUM_TOKENS, NUM_TOKENS)])))
    return divergence(*logits)[0]


def main(models: list[Path]) -> None:
    with serving.rollserve(DEFAULT_MODEL) as server:
        own_mb = peak_mb(server) - file_mb(checkpoint(DEFAULT_MODEL))
    print(f"The server itself takes {own_mb:.0f} MB.\n")
    print(
        "| Model | File | Peak memory over the file | Ready | single, exact | single, int8 | KL |\n" + "|---" * 7 + "|"
    )
    base = None
    for model in models:
        peaks, starts, rates = [], [], []
        for settings in MODES if base else MODES[:1]:
            with serving.rollserve(str(model), settings) as server:
                peaks.append(peak_mb(server))
                starts.append(server.start_s)
                rates.append(asyncio.run(measure(server.port, "single", time.time_ns())).tokens_per_s)
        error, base = f"{narrowing_error(model):.4f}" if base else "", base or rates[0]
        speeds = [f"{rate:.1f} ({rate / base:.2f}x)" for rate in rates] + [""] * (len(MODES) - len(rates))
        memory = f"{file_mb(model):,.0f} MB", f"{(max(peaks) - own_mb) / file_mb(model):.2f}"
        print(
            "|", " | ".join([model.name, *memory, f"{statistics.mean(starts):.0f} s", *speeds, error]), "|", flush=True
        )


if __name__ == "__main__":
    main([Path(argument) for argument in sys.argv[1:]])
