"""A platform plug-in with which vLLM's published CUDA build runs on a CPU.

That build has vLLM's Python code for CPUs, but not the kernels. Here Triton's interpreter runs the GPU's kernels for
batching and sampling, and torch computes attention. Everything else is vLLM's own.
"""


def platform():
    return "interpreted_cpu.platform.InterpretedCpu"
