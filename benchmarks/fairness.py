"""The time to a short request's first token, alone and behind four prompts of 2,000 tokens.

usage: python -m benchmarks.fairness [MODEL]
"""

import asyncio
import random
import statistics
import sys
import time

import aiohttp

from benchmarks import serving
from benchmarks.workloads import DEFAULT_MODEL


async def first_token_ms(http: aiohttp.ClientSession, prompt: str | list[int]) -> float:
    began = time.perf_counter()
    async with http.post("/v1/completions", json={"prompt": prompt, "max_tokens": 1}, raise_for_status=True) as reply:
        await reply.read()
    return 1000 * (time.perf_counter() - began)


async def measure(port: int) -> None:
    rng = random.Random(0)

    async def short() -> float:
        await asyncio.sleep(rng.uniform(0.2, 0.6))  # so that it arrives at any point of a step
        return await first_token_ms(http, "The capital of France is")

    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as http:
        alone = statistics.median([await short() for _ in range(15)])
        prompts = [rng.choices(range(100, 8000), k=2000) for _ in range(4)]
        long, behind = asyncio.gather(*(first_token_ms(http, prompt) for prompt in prompts)), []
        while not long.done():
            behind.append(await short())
    print(f"alone: {alone:.0f} ms")
    for name, ms in (("median", statistics.median(behind)), ("slowest", max(behind))):
        print(f"behind the long prompts, {name} of {len(behind)}: {ms:.0f} ms ({ms / alone:.1f}x)")
    print("the long prompts finished after", ", ".join(f"{ms / 1000:.1f}" for ms in sorted(long.result())), "s")


if __name__ == "__main__":
    with serving.rollserve(sys.argv[1] if sys.argv[1:] else DEFAULT_MODEL) as server:
        asyncio.run(measure(server.port))
