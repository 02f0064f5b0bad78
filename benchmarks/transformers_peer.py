"""The workloads on transformers' `generate`: in process, float32, in static batches of one request per client."""

import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.workloads import WARM_UP, WORKLOADS, Request, checkpoint, make_requests
from rollserve.host import usable_cpus


class TransformersPeer:
    def __init__(self, model: str) -> None:
        torch.set_num_threads(usable_cpus())
        self._tokenizer = AutoTokenizer.from_pretrained(checkpoint(model), padding_side="left")
        self._model = AutoModelForCausalLM.from_pretrained(checkpoint(model), dtype=torch.float32)
        self._generate([WARM_UP])

    def tokens_per_s(self, name: str, seed: int) -> float:
        requests, size = make_requests(name, seed), WORKLOADS[name].clients
        start = time.perf_counter()
        for first in range(0, len(requests), size):
            self._generate(requests[first : first + size])
        return sum(count for _, count in requests) / (time.perf_counter() - start)

    def _generate(self, batch: list[Request]) -> None:
        inputs = self._tokenizer([prompt for prompt, _ in batch], padding=True, return_tensors="pt")
        longest = max(count for _, count in batch)
        output = self._model.generate(**inputs, do_sample=False, min_new_tokens=longest, max_new_tokens=longest)
        self._tokenizer.batch_decode(output[:, -longest:])
