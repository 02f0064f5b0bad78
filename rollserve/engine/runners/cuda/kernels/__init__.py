"""Triton kernels, each with the function that launches it. No launch reads the device, so a CUDA graph can record it.

Import this package late, since a model also serves where Triton is not installed.

Triton recompiles for an integer that is 1 or a multiple of 16, and for a pointer with a new alignment. Arguments that
vary between steps opt out of that with `do_not_specialize`, so that no step stalls for the compiler.
"""

from rollserve.engine.runners.cuda.kernels.attention import attend
from rollserve.engine.runners.cuda.kernels.low_rank import expand, shrink
from rollserve.engine.runners.cuda.kernels.rows import activate, normalize, rotate
from rollserve.engine.runners.cuda.kernels.sampling import draw

__all__ = ["activate", "attend", "draw", "expand", "normalize", "rotate", "shrink"]
