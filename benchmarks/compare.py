"""Runs the workloads on rollserve, over HTTP, and on transformers' `generate`, and prints a table.

Run nothing beside it, and quote ratios: machines differ more than the servers do.
"""

import argparse
import asyncio
import time

from benchmarks import serving
from benchmarks.load import measure
from benchmarks.workloads import DEFAULT_MODEL, WORKLOADS

MODES = {"rollserve": {}, "rollserve, `option.quantize=int8`": {"OPTION_QUANTIZE": "int8"}}
PEER = "transformers `generate`, float32"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    options, seed = parser.parse_args(), time.time_ns()

    rates: dict[str, list[float]] = {label: [] for label in (PEER, *MODES)}
    for label, environ in MODES.items():
        with serving.rollserve(options.model, environ) as port:
            for name in options.workloads:
                result = asyncio.run(measure(port, name, seed))
                rates[label].append(result.tokens_per_s)
                print(f"{label}, {name}: {result}", flush=True)

    from benchmarks.transformers_peer import TransformersPeer  # late, so that its threads never run beside the server

    peer = TransformersPeer(options.model)
    rates[PEER] = [peer.tokens_per_s(name, seed) for name in options.workloads]

    print(f"\n| Output tokens/s | {' | '.join(options.workloads)} |\n|---|{'---|' * len(options.workloads)}")
    for label, row in rates.items():
        ratios = [
            "" if label == PEER else f" ({rate / base:.1f}x)" for rate, base in zip(row, rates[PEER], strict=True)
        ]
        print(f"| {label} | {' | '.join(f'{rate:.1f}{ratio}' for rate, ratio in zip(row, ratios, strict=True))} |")


if __name__ == "__main__":
    main()
