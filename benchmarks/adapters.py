"""What LoRA adapters cost: random ones of rank 16 in float32, on all linear layers.

usage: python -m benchmarks.adapters [--model MODEL] [--rounds N]

The server inherits variables such as OPTION_QUANTIZE. The cases take turns, and the ratios are medians over the rounds.
"""

import argparse
import asyncio
import json
import re
import statistics
import tempfile
import time
import urllib.request
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from benchmarks import serving
from benchmarks.load import measure
from benchmarks.workloads import DEFAULT_MODEL, checkpoint

RANK, NUM_IN_BATCH, NUM_REGISTERED = 16, 16, 500
BASE = "lmi"
_DECODER_PROJECTION = re.compile(r"(?!.*vision).*_proj\.weight")


def write_adapter(model: Path, folder: Path, seed: int, scale: float = 0.01) -> Path:
    """It changes every linear layer of the decoder."""
    random, tensors = np.random.default_rng(seed), {}
    for path in model.glob("*.safetensors"):
        with safe_open(path, "np") as file:
            for name in filter(_DECODER_PROJECTION.fullmatch, file.keys()):
                outputs, inputs = file.get_slice(name).get_shape()
                for part, shape in (("A", (RANK, inputs)), ("B", (outputs, RANK))):
                    values = random.standard_normal(shape, np.float32) * scale
                    tensors[f"base_model.model.{name.removesuffix('.weight')}.lora_{part}.weight"] = values
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}))
    return folder


def register(port: int, name: str, folder: Path) -> float:
    """Returns the seconds that it took."""
    body, start = json.dumps({"name": name, "src": str(folder)}).encode(), time.perf_counter()
    urllib.request.urlopen(f"http://127.0.0.1:{port}/adapters", body).close()
    return time.perf_counter() - start


def compare(label: str, workload: str, cases: list[tuple[int, list[str]]], rounds: int) -> None:
    """Each of the two cases is a port, and the values of `model` that its requests take in turn."""
    rates = [
        [asyncio.run(measure(port, workload, time.time_ns(), models=names)).tokens_per_s for port, names in cases]
        for _ in range(rounds)
    ]
    ratios, (first, second) = sorted(b / a for a, b in rates), map(statistics.median, zip(*rates, strict=True))
    spread = f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    print(f"{workload}, {label}: {second:.1f} tokens/s against {first:.1f}; {spread}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--registered", type=int, default=NUM_REGISTERED, help="adapters in the last case")
    options, settings = parser.parse_args(), {"OPTION_ENABLE_LORA": "true"}
    model = checkpoint(options.model)
    with (
        tempfile.TemporaryDirectory() as scratch,
        serving.rollserve(options.model, settings) as few,
        serving.rollserve(options.model, settings) as many,
    ):
        names = [f"a{index}" for index in range(max(NUM_IN_BATCH, options.registered))]
        folders = [write_adapter(model, Path(scratch, str(i)), i) for i in range(NUM_IN_BATCH)]
        seconds = [register(many.port, name, folders[index % NUM_IN_BATCH]) for index, name in enumerate(names)]
        print(f"registering: {statistics.median(seconds):.2f} s, and at most {max(seconds):.2f} s")
        print(f"with {len(names)} registered, the server holds {many.resident_mb:.0f} MB", flush=True)
        register(few.port, names[0], folders[0])
        base, one = (few.port, [BASE]), (few.port, names[:1])
        compare("one adapter against none", "single", [base, one], options.rounds)
        compare(f"{len(names)} registered against one", "single", [one, (many.port, names[:1])], options.rounds)
        compare("one adapter against none", "batch", [base, one], options.rounds)
        different = many.port, names[-NUM_IN_BATCH:]
        compare(f"{NUM_IN_BATCH} adapters against none", "batch", [base, different], options.rounds)


if __name__ == "__main__":
    main()
