"""Runs the workloads on rollserve and on its peers, width by width, and prints a table.

Run nothing beside it, and quote ratios. A shared machine's speed drifts within minutes, so the servers take turns for
several rounds, and the table has the medians.
"""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks import serving
from benchmarks.load import measure
from benchmarks.peers import llama_server
from benchmarks.workloads import DEFAULT_MODEL, WORKLOADS, checkpoint
from rollserve.engine.runners.native import _kernels


class Width(NamedTuple):
    gguf: str
    openvino: str
    modes: dict[str, dict[str, str]]  # rollserve's, each with its settings
    shares_file: bool = False  # rollserve serves llama-server's GGUF file too.


_HAS_BFLOAT16 = _kernels.has_bfloat16(_kernels.instruction_sets()[0])
_ON_A_FILE = {"exact": {}, "int8 activations": {"OPTION_QUANTIZE": "int8"}}
WIDTHS = {
    "16": Width("BF16" if _HAS_BFLOAT16 else "F16", "fp16", {"exact": {}, "bf16": {"OPTION_COMPUTE_DTYPE": "bf16"}}),
    "8": Width("Q8_0", "int8", {"int8": {"OPTION_QUANTIZE": "int8"}}),
    "4": Width("Q4_0", "int4", {"int4": {"OPTION_QUANTIZE": "int4"}}),
    "Q8_0": Width("Q8_0", "int8", _ON_A_FILE, shares_file=True),
    "Q4_K_M": Width("Q4_K_M", "int4", _ON_A_FILE, shares_file=True),
}
_OURS = "rollserve"

Rates = dict[str, list[float]]  # by server, in the order of the workloads


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--widths", nargs="+", choices=WIDTHS, default=["16", "8", "4"])
    parser.add_argument("--llama-server", type=_program, metavar="PATH", help="with llama-quantize beside it")
    parser.add_argument("--openvino", metavar="PYTHON", help="an interpreter that has OpenVINO")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if not options.llama_server and any(WIDTHS[name].shares_file for name in options.widths):
        parser.error("llama-quantize makes the GGUF files, so those widths need --llama-server")

    checkpoint(options.model)  # so that no download counts as starting
    tables = []
    for name in options.widths:
        rounds = [_round(options, WIDTHS[name], seed=time.time_ns()) for _ in range(options.rounds)]
        tables.append({server: _medians([rates[server] for rates in rounds]) for server in rounds[0]})
    print(f"\n| Output tokens/s | {' | '.join(options.workloads)} |\n|---|{'---|' * len(options.workloads)}")
    print(*(row for rates in tables for row in _rows(rates)), sep="\n")
    if not options.llama_server:
        print("\nThe peer llama-server is missing, so the ratios may be too high. Name it with LLAMA_SERVER=PATH.")
    if not options.openvino:
        print("\nThe peer OpenVINO is missing, so the ratios may be too high. Name its Python with --openvino.")


def _program(text: str) -> Path:
    path = Path(text).resolve()
    for program in (path, path.with_name("llama-quantize")):
        if not (program.is_file() and os.access(program, os.X_OK)):
            raise argparse.ArgumentTypeError(f"{program} is not a program")
    return path


def _round(options: argparse.Namespace, width: Width, seed: int) -> Rates:
    model, workloads, rates = options.model, options.workloads, {}
    if options.llama_server:
        rates[f"llama-server, {width.gguf}"] = llama_server.rates(
            options.llama_server, model, width.gguf, workloads, seed
        )
    if options.openvino:
        command = [options.openvino, "-m", "benchmarks.peers.openvino", model, width.openvino, str(seed), *workloads]
        output = subprocess.check_output(command, env={**os.environ, "OPENVINO_TELEMETRY_OPTOUT": "1"})
        rates[f"OpenVINO, {width.openvino}"] = json.loads(output.splitlines()[-1])
    for server, row in rates.items():
        print(f"{server}: {', '.join(f'{rate:.1f}' for rate in row)} tokens/s", flush=True)
    if width.shares_file:
        model = str(llama_server.gguf_of(model, width.gguf, options.llama_server))
    for mode, settings in width.modes.items():
        rates[f"{_OURS}, {mode}"] = _our_rates(f"{_OURS}, {mode}", model, settings, workloads, seed)
    return rates


def _our_rates(label: str, model: str, settings: dict[str, str], workloads: list[str], seed: int) -> list[float]:
    rates = []
    with serving.rollserve(model, settings) as server:
        print(f"{label}: ready in {server.start_s:.1f} s", flush=True)
        for name in workloads:
            result = asyncio.run(measure(server.port, name, seed))
            rates.append(result.tokens_per_s)
            print(f"{label}, {name}: {result}; then {server.resident_mb:.0f} MB", flush=True)
    return rates


def _medians(rows: list[list[float]]) -> list[float]:
    return [statistics.median(column) for column in zip(*rows, strict=True)]


def _rows(rates: Rates) -> list[str]:
    """Our rates are followed by their ratios to the best peer."""
    peers = [row for server, row in rates.items() if not server.startswith(_OURS)]
    rows = []
    for server, row in rates.items():
        cells = [f"{rate:.1f}" for rate in row]
        if peers and server.startswith(_OURS):
            cells = [f"{rate:.1f} ({rate / max(others):.2f}x)" for rate, *others in zip(row, *peers, strict=True)]
        rows.append(f"| {server} | {' | '.join(cells)} |")
    return rows


if __name__ == "__main__":
    main()
