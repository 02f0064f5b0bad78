"""Compiles the kernels to machine code with no GPU or driver, exactly as a model's steps would launch them.

usage: python -m tests.support.compile_kernels CAPABILITY MODEL_TYPE HEAD_SIZE

It prints a JSON line for each kernel that is compiled.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from transformers import AutoConfig, AutoModelForCausalLM
from triton.backends.compiler import GPUTarget

from rollserve.engine.runners.cuda.decoder import FusedDecoder
from rollserve.engine.runners.cuda.sampling import DeviceSampler
from rollserve.engine.runners.cuda.step import Layout, Step
from rollserve.engine.runners.paged_attention import PagedCache
from rollserve.engine.sampler import Draw
from rollserve.engine.sequence import Chunk, Sequence

# The lengths of each step's chunks. After the first, none may need another kernel.
STEPS = [[1, 5], [1], [1] * 16, [1] * 3, [16, 1], [33, 2]]
SIZES = {"vocab_size": 512, "hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 2}


def main(capability, model_type, head_size):
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", int(capability), 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: None,
    )
    triton.runtime.driver.set_active(driver)
    compiled, run = {}, triton.JITFunction.run

    def compile_only(kernel, *args, **kwargs):
        compiled.setdefault(run(kernel, *args, **kwargs | {"warmup": True}), index)

    triton.JITFunction.run = compile_only
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": int(head_size)}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SIZES, **heads), dtype=torch.bfloat16)
    decoder, sampler = FusedDecoder(model), DeviceSampler(512, 16, model.device)
    sequence = Sequence(0, [0] * 48, 48, 47, block_table=[0, 1, 2])
    for index, lengths in enumerate(STEPS):  # noqa: B007
        layout = Layout([Chunk(sequence, 0, length, 1) for length in lengths], split_budget=16)
        shape = layout.shape._replace(num_merges=len(lengths), num_groups=len(lengths))
        step = Step(layout.pack(shape), shape)
        sampler.draw(decoder(PagedCache(3), step, step.token_ids).float(), [Draw()] * len(lengths))
    for kernel, index in compiled.items():
        facts = {"step": index, "name": kernel.name, "shared_bytes": kernel.metadata.shared}
        print(json.dumps(facts | {"cubin_bytes": len(kernel.asm["cubin"]), "mma": "mma" in kernel.asm["ptx"]}))


if __name__ == "__main__":
    with torch.inference_mode():
        main(*sys.argv[1:])
