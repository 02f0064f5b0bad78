"""How far each mode strays from transformers in float32, on prose that a language model wrote for this.

usage: python -m benchmarks.quality [MODEL]
"""

import sys
from pathlib import Path

import gguf
import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from benchmarks.workloads import DEFAULT_MODEL, checkpoint
from rollserve.engine.precision import EXACT, Precision
from rollserve.engine.runners.native.runner import NativeRunner
from rollserve.engine.sequence import Chunk, Sequence, blocks_for
from rollserve.engine.weights.files import read_weights
from rollserve.host import usable_cpus

PROSE = Path(__file__).with_name("prose.txt")
MODES = [
    EXACT,
    *(Precision(cache=cache) for cache in ("fp16", "bf16", "int8")),
    Precision(compute="bf16"),
    Precision(weights="int8"),
    Precision(weights="int8", cache="int8"),
    Precision(weights="int4"),
    Precision(weights="int4", cache="int8"),
]


def divergence(reference: NDArray[np.float32], logits: NDArray[np.float32]) -> tuple[float, float]:
    """The mean KL divergence from `reference` in nats, and the share of positions with the same likeliest token."""
    p, q = (torch.from_numpy(rows).log_softmax(-1) for rows in (reference, logits))
    return (p.exp() * (p - q)).sum(-1).mean().item(), (p.argmax(-1) == q.argmax(-1)).float().mean().item()


@torch.no_grad()
def logits_of(model: PreTrainedModel, token_ids: list[int]) -> NDArray[np.float32]:
    return model(torch.tensor([token_ids])).logits[0].numpy()


def round_to_q4_0(model: PreTrainedModel) -> PreTrainedModel:
    """Rounds the layers' weights in place. llama.cpp also rounds the output layer and the activations."""
    kind = gguf.GGMLQuantizationType.Q4_0
    for weight in model.model.layers.parameters():
        if weight.ndim == 2:
            weight.data = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.data.numpy(), kind), kind))
    return model


def main(model_id: str = DEFAULT_MODEL) -> None:
    folder = checkpoint(model_id)
    ids = AutoTokenizer.from_pretrained(folder).encode(PROSE.read_text())
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    reference = logits_of(model, ids)

    def report(label: str, logits: NDArray[np.float32]) -> None:
        print("{}: mean KL {:.5f}, top-1 agreement {:.1%}".format(label, *divergence(reference, logits)), flush=True)

    print(f"{len(ids)} tokens")
    report("Q4_0 weights", logits_of(round_to_q4_0(model), ids))
    sequence = Sequence(0, ids, len(ids), 0, block_table=list(range(blocks_for(len(ids)))))
    for precision in MODES:
        runner = NativeRunner(model.config, read_weights(folder, {}), num_threads=usable_cpus(), precision=precision)
        runner.allocate(len(sequence.block_table))
        report(runner.description, runner.forward([Chunk(sequence, 0, len(ids), len(ids))]))


if __name__ == "__main__":
    main(*sys.argv[1:])
