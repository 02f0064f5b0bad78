"""Compiles the kernels to machine code with no GPU or driver, exactly as a step would launch them.

usage: python -m tests.support.compile_kernels CAPABILITY:DTYPE:HEADS:KV_HEADS:SIZE[:all] ...

With `all`, the layer has a window, a cap and sinks. It prints a JSON line for each kernel that is compiled.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from rollserve.engine.runners.cuda.attention import KernelBatch
from rollserve.engine.runners.cuda.step import Step
from rollserve.engine.runners.paged_attention import PagedCache, Variant
from rollserve.engine.sequence import Chunk, Sequence

# The lengths of each step's chunks. After the first, none may need another kernel.
STEPS = [[1, 20], [1], [1] * 16, [1] * 3, [16, 1], [33, 2]]


def compile_layer(capability, dtype, num_heads, num_kv_heads, size, has_all):
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,
        get_current_stream=lambda device: None,
    )
    triton.runtime.driver.set_active(driver)
    variant = Variant(0.1, 4096, 50.0, torch.zeros(num_heads, dtype=dtype)) if has_all else Variant(0.1)
    sequence = Sequence(0, [0] * 48, 48, 47, block_table=[0, 1, 2])
    for lengths in STEPS:
        step = Step.pack([Chunk(sequence, 0, length, 1) for length in lengths])
        inputs = (torch.zeros(sum(lengths), heads, size, dtype=dtype) for heads in (num_heads, *[num_kv_heads] * 2))
        KernelBatch(PagedCache(3), step, num_processors=32).attend(0, *inputs, variant)


def main(layers):
    compiled, run = set(), triton.JITFunction.run
    triton.JITFunction.run = lambda kernel, *args, **kwargs: compiled.add(run(kernel, *args, **kwargs | {"warmup": 1}))
    for layer in layers:
        capability, dtype, *shape = layer.removesuffix(":all").split(":")
        compiled.clear()
        compile_layer(int(capability), getattr(torch, dtype), *map(int, shape), layer.endswith(":all"))
        for kernel in compiled:
            facts = {"layer": layer, "name": kernel.name, "shared_bytes": kernel.metadata.shared}
            print(json.dumps(facts | {"cubin_bytes": len(kernel.asm["cubin"]), "mma": "mma" in kernel.asm["ptx"]}))


if __name__ == "__main__":
    main(sys.argv[1:])
