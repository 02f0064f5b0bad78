"""Programmatic dependent launch: on Hopper, a kernel starts while those before it are still running.

Such a kernel calls `await_inputs` in every program. Until then it must write nothing, and may read only what no kernel
of the step writes: the weights, and the step's description.
"""

import triton
import triton.language as tl

from rollserve.engine.runners.cuda.device import Chip


def launch_options(chip: Chip) -> dict[str, bool]:
    return {"OVERLAP": True, "launch_pdl": True} if chip.is_hopper else {"OVERLAP": False}


@triton.jit
def start_next(OVERLAP: tl.constexpr) -> None:
    """The next kernel starts once every program has called this or ended."""
    if OVERLAP:
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)
