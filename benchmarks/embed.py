"""Texts embedded a second: rollserve over HTTP, against ONNX Runtime and OpenVINO in process."""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import sys
import time

import aiohttp
import msgspec
import uvloop

from benchmarks import serving
from benchmarks.embedding_workloads import WORKLOADS, folder, make_requests

_SETTINGS = {"fp32": {}, "int8": {"OPTION_QUANTIZE": "int8"}}


async def measure(port: int, requests: list[list[str]], num_clients: int) -> float:
    pending = iter(requests)
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", raise_for_status=True) as http:

        async def client() -> None:
            for texts in pending:
                async with http.post("/v1/embeddings", json={"input": texts, "encoding_format": "base64"}) as reply:
                    if len(msgspec.json.decode(await reply.read())["data"]) != len(texts):
                        raise RuntimeError("a reply does not have one vector for each text")

        start = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(num_clients)))
        return sum(map(len, requests)) / (time.perf_counter() - start)


def _our_rates(precision: str, seed: int) -> list[float]:
    loads = [(make_requests(name, seed), workload.clients) for name, workload in WORKLOADS.items()]
    with serving.rollserve(str(folder()), _SETTINGS[precision]) as server:
        uvloop.run(measure(server.port, make_requests("query", seed + 1)[:60], 1))  # to warm up
        return [uvloop.run(measure(server.port, *load)) for load in loads]


def _peers_rates(python: str, runtime: str, precision: str, seed: int) -> list[float]:
    command = [python, "-m", "benchmarks.peers.encoders", runtime, precision, str(seed)]
    output = subprocess.check_output(
        command, env={**os.environ, "OPENVINO_TELEMETRY_OPTOUT": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    )
    return json.loads(output.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--openvino", metavar="PYTHON", help="an interpreter that has OpenVINO")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    peers = {"ONNX Runtime": (sys.executable, "onnxruntime")}
    peers |= {"OpenVINO": (options.openvino, "openvino")} if options.openvino else {}
    print(f"| Texts/s | {' | '.join(WORKLOADS)} |\n|---|{'---|' * len(WORKLOADS)}")
    for precision in _SETTINGS:
        rounds = [
            [*(_peers_rates(*peer, precision, seed) for peer in peers.values()), _our_rates(precision, seed)]
            for seed in range(options.rounds)
        ]
        *theirs, ours = (
            [statistics.median(rates) for rates in zip(*runs, strict=True)] for runs in zip(*rounds, strict=True)
        )
        for name, rates in zip(peers, theirs, strict=True):
            print(f"| {name}, {precision} | {' | '.join(f'{rate:.0f}' for rate in rates)} |")
        cells = (f"{rate:.0f} ({rate / max(others):.2f}x)" for rate, *others in zip(ours, *theirs, strict=True))
        print(f"| rollserve, {precision} | {' | '.join(cells)} |", flush=True)
    if not options.openvino:
        print("\nThe peer OpenVINO is missing, so the ratios may be too high. Name its Python with --openvino.")


if __name__ == "__main__":
    main()
