"""transformers' `generate`, in static batches of one request for each client."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.peers import Run
from benchmarks.workloads import Request
from rollserve.host import usable_cpus


def load(checkpoint: Path, precision: str, cache: Path) -> Run:
    torch.set_num_threads(usable_cpus())
    tokenizer = AutoTokenizer.from_pretrained(checkpoint, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=getattr(torch, precision))

    def run(requests: list[Request], clients: int) -> None:
        for first in range(0, len(requests), clients):
            prompts, counts = zip(*requests[first : first + clients], strict=True)
            inputs = tokenizer(prompts, padding=True, return_tensors="pt")
            output = model.generate(**inputs, do_sample=False, min_new_tokens=max(counts), max_new_tokens=max(counts))
            tokenizer.batch_decode(output[:, -max(counts) :])

    return run
