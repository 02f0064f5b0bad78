"""How far option.quantize=int8 strays from transformers in float32, on prose that a language model wrote for this.

usage: python -m benchmarks.quality [MODEL]
"""

import sys
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.workloads import DEFAULT_MODEL, checkpoint
from rollserve.engine.runners.native.runner import NativeRunner
from rollserve.engine.sequence import Chunk, Sequence, blocks_for
from rollserve.host import usable_cpus

PROSE = Path(__file__).with_name("prose.txt")


def divergence(reference: NDArray[np.float32], logits: NDArray[np.float32]) -> tuple[float, float]:
    """The mean KL divergence from `reference` in nats, and the share of positions with the same likeliest token."""
    p, q = (torch.from_numpy(rows).log_softmax(-1) for rows in (reference, logits))
    return (p.exp() * (p - q)).sum(-1).mean().item(), (p.argmax(-1) == q.argmax(-1)).float().mean().item()


def main(model_id: str = DEFAULT_MODEL) -> None:
    folder = checkpoint(model_id)
    ids = AutoTokenizer.from_pretrained(folder).encode(PROSE.read_text())
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        reference = model(torch.tensor([ids])).logits[0].numpy()
    sequence = Sequence(0, ids, len(ids), 0, block_table=list(range(blocks_for(len(ids)))))
    for narrow_to in (None, torch.int8):
        runner = NativeRunner(folder, model.config, num_threads=usable_cpus(), narrow_to=narrow_to)
        runner.allocate(len(sequence.block_table))
        mean_kl, agreement = divergence(reference, runner.forward([Chunk(sequence, 0, len(ids), len(ids))]))
        print(f"{runner.description}: mean KL {mean_kl:.4f}, top-1 agreement {agreement:.1%}, {len(ids)} tokens")


if __name__ == "__main__":
    main(*sys.argv[1:])
