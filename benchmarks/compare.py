"""Runs the workloads on rollserve, over HTTP, and on its peers, in process, and prints a table.

Run nothing beside it, and quote ratios. A shared machine's speed drifts within minutes, so the servers take turns for
several rounds, and the table has the medians.
"""

import argparse
import asyncio
import json
import statistics
import subprocess
import sys
import time

from benchmarks import serving
from benchmarks.load import measure
from benchmarks.workloads import DEFAULT_MODEL, WORKLOADS, checkpoint

EXACT, INT8 = "rollserve", "rollserve, int8"
MODES = {EXACT: {}, INT8: {"OPTION_QUANTIZE": "int8"}}
PEERS = {
    "transformers, fp32": ("transformers", "float32"),
    "llama.cpp, f16": ("llama_cpp", "F16"),
    "OpenVINO, fp16": ("openvino", "fp16"),
    "llama.cpp, Q8_0": ("llama_cpp", "Q8_0"),
    "OpenVINO, int8": ("openvino", "int8"),
}
QUANTIZED = ("llama.cpp, Q8_0", "OpenVINO, int8")  # which the exact mode is not held to

Rates = dict[str, list[float]]  # by server, in the order of the workloads


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peers", metavar="PYTHON", help="has llama.cpp and OpenVINO; without it, only transformers")
    parser.add_argument("--without", nargs="+", default=[], choices=dict(PEERS.values()), help="peers to leave out")
    parser.add_argument("--plot", metavar="FILE", help="where to draw the table; needs matplotlib")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    checkpoint(options.model)  # so that no download counts as starting
    rounds = [_round(options, seed=time.time_ns()) for _ in range(options.rounds)]
    medians = {
        label: [statistics.median(column) for column in zip(*(rates[label] for rates in rounds), strict=True)]
        for label in rounds[0]
    }
    _print_table(medians, options.workloads)
    print()
    for label in MODES:
        columns = zip(*(_ratios(label, rates) for rates in rounds), strict=True)
        print(f"{label}, ratios in single rounds: {', '.join(f'{min(c):.2f} to {max(c):.2f}' for c in columns)}")
    if options.plot:
        _plot(medians, options.workloads, options.plot)


def _round(options: argparse.Namespace, seed: int) -> Rates:
    rates: Rates = {}
    for label, (peer, precision) in PEERS.items():
        python = sys.executable if peer == "transformers" else options.peers
        if python and peer not in options.without:
            command = [python, "-m", "benchmarks.peers", peer, precision, options.model, str(seed), *options.workloads]
            rates[label] = json.loads(subprocess.check_output(command).splitlines()[-1])
            print(f"{label}: {', '.join(f'{rate:.1f}' for rate in rates[label])} tokens/s", flush=True)
    return rates | {label: _ours(label, options.model, options.workloads, seed) for label in MODES}


def _ours(label: str, model: str, workloads: list[str], seed: int) -> list[float]:
    rates = []
    with serving.rollserve(model, MODES[label]) as server:
        print(f"{label}: ready in {server.start_s:.1f} s", flush=True)
        for name in workloads:
            result = asyncio.run(measure(server.port, name, seed))
            rates.append(result.tokens_per_s)
            print(f"{label}, {name}: {result}; then {server.resident_mb:.0f} MB", flush=True)
    return rates


def _ratios(mode: str, rates: Rates) -> list[float]:
    """To the best of the peers that this mode is held to. Alone, it is its own best."""
    rivals = [row for label, row in rates.items() if label in PEERS and (mode == INT8 or label not in QUANTIZED)]
    return [rate / max(others, default=rate) for rate, *others in zip(rates[mode], *rivals, strict=True)]


def _print_table(rates: Rates, workloads: list[str]) -> None:
    print(f"\n| Output tokens/s | {' | '.join(workloads)} |\n|---|{'---|' * len(workloads)}")
    for label, row in rates.items():
        cells = [f"{rate:.1f}" for rate in row]
        if label in MODES:
            cells = [f"{cell} ({ratio:.2f}x)" for cell, ratio in zip(cells, _ratios(label, rates), strict=True)]
        print(f"| {label} | {' | '.join(cells)} |")


def _plot(rates: Rates, workloads: list[str], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(2 + 2 * len(workloads), 2.6), layout="constrained")
    figure.supxlabel("output tokens per second", fontsize="medium")
    colors = ["#1f6feb" if label in MODES else "#afb8c1" for label in rates]
    for index, axes in enumerate(figure.subplots(1, len(workloads), sharey=True, squeeze=False)[0]):
        axes.bar_label(axes.barh(list(rates), [row[index] for row in rates.values()], color=colors), fmt=" %.1f")
        axes.set(title=workloads[index], xticks=[], xmargin=0.35)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main()
