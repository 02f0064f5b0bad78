"""What speculative decoding gains or costs. A server with it and one without take turns, and must write the same text.

usage: python -m benchmarks.speculation MODEL DRAFT CASE... where DRAFT is a model or [ngram]
"""

import argparse
import asyncio
import json
import statistics
import time
import urllib.request
from pathlib import Path

from benchmarks import serving
from benchmarks.load import measure
from benchmarks.workloads import WORKLOADS

_WORDS = Path(__file__).with_name("prose.txt").read_text().split()
_PASSAGES = [" ".join(_WORDS[start : start + 130]) for start in range(0, 800, 200)]
_TOPICS = ["how rivers shape a landscape", "a lighthouse keeper's last winter", "why cities grow", "learning to bake"]
PROMPTS = {
    "repeat": [f"Repeat this passage word for word:\n\n{passage}" for passage in _PASSAGES],
    "prose": [f"Write a few paragraphs about {topic}." for topic in _TOPICS],
}


def chat(port: int, prompt: str, temperature: float) -> tuple[float, str]:
    """Output tokens per second, prefill included, and the text."""
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 150, "temperature": temperature, "seed": 1}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"http://127.0.0.1:{port}/v1/chat/completions", json.dumps(body).encode(), headers)
    start = time.perf_counter()
    with urllib.request.urlopen(request) as response:
        reply = json.load(response)
    return reply["usage"]["completion_tokens"] / (time.perf_counter() - start), reply["choices"][0]["message"][
        "content"
    ]


def one_round(ports: list[int], case: str, index: int, temperature: float) -> list[float]:
    if case in WORKLOADS:
        seed = time.time_ns()
        return [asyncio.run(measure(port, case, seed)).tokens_per_s for port in ports]
    rates, texts = zip(*(chat(port, PROMPTS[case][index], temperature) for port in ports), strict=True)
    if texts[0] != texts[1]:
        raise RuntimeError(f"speculation changed the text: {texts}")
    return list(rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("draft")
    parser.add_argument("cases", nargs="+", choices=[*PROMPTS, *WORKLOADS])
    parser.add_argument("--rounds", type=int, choices=range(1, 5), default=4)
    parser.add_argument("--temperature", type=float, default=0)
    options = parser.parse_args()
    with (
        serving.rollserve(options.model) as plain,
        serving.rollserve(options.model, {"OPTION_SPECULATIVE_MODEL": options.draft}) as speculating,
    ):
        for case in options.cases:
            rounds = [
                one_round([plain.port, speculating.port], case, i, options.temperature) for i in range(options.rounds)
            ]
            without, with_it = map(statistics.median, zip(*rounds, strict=True))
            ratios = sorted(faster / slower for slower, faster in rounds)
            spread = f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
            print(f"{case}: {without:.1f} tokens/s without, {with_it:.1f} with; {spread}", flush=True)


if __name__ == "__main__":
    main()
