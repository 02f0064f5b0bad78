"""Lays weight matrices out as the kernels read them; csrc/kernels.h describes the layouts."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from rollserve.engine.runners.memory import Arena

PANEL = 16
STRIP = 64
GROUP = 32
FORMATS = (torch.float32, torch.float16, torch.bfloat16, torch.int8)

_SLAB_WEIGHTS = 1 << 20  # Packing a slab at a time keeps working copies small.
_OCTET_LENGTH = 204
_OCTETS = torch.eye(4)[[i // (GROUP // 2) * 2 + i // 2 % 2 for i in range(GROUP)]]  # [input][the octet that has it]


class Matrix(NamedTuple):
    format: int
    panels: NDArray[np.uint8]
    bias: NDArray[np.float32] | None


def pack(weight: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype, arena: Arena) -> Matrix:
    """`weight` is [outputs, inputs]."""
    num_outputs, num_inputs = _round_up(weight.shape[0], STRIP), _round_up(weight.shape[1], 2 * GROUP)
    panel_bytes = PANEL * (num_inputs * dtype.itemsize + (2 * num_inputs // GROUP if dtype == torch.int8 else 0))
    panels = arena.take(num_outputs // PANEL * panel_bytes).view(-1, panel_bytes)
    slab_rows = _round_up(_SLAB_WEIGHTS // num_inputs + 1, STRIP)
    for slab, target in zip(weight.split(slab_rows), panels.split(slab_rows // PANEL), strict=True):
        slab = _pad(slab, len(target) * PANEL, num_inputs)
        target.copy_(_int8_panels(slab) if dtype == torch.int8 else _float_panels(slab.to(dtype)))
    padded_bias = None if bias is None else _pad(bias.float(), num_outputs).numpy()
    return Matrix(FORMATS.index(dtype), panels.numpy(), padded_bias)


def interleave_gate(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """Joins two matrices or biases, so that each strip holds half a strip of gates and then the rows they multiply."""
    half, rest = STRIP // 2, gate.shape[1:]
    halves = [_pad(part, _round_up(len(part), half), *rest).view(-1, half, *rest) for part in (gate, up)]
    return torch.cat(halves, dim=1).view(-1, *rest)


def _float_panels(weight: torch.Tensor) -> torch.Tensor:
    return _transpose_panels(weight.view(torch.int32) if weight.dtype == torch.bfloat16 else weight)


def _int8_panels(weight: torch.Tensor) -> torch.Tensor:
    groups = weight.float().view(len(weight), -1, GROUP)
    longest_octet = (groups.square() @ _OCTETS).amax(dim=-1).sqrt()
    scales = torch.maximum(groups.abs().amax(dim=-1) / 127, longest_octet / _OCTET_LENGTH)
    # Rounding the scale first, and upwards, means that storing it as bfloat16 costs no accuracy.
    scales = (scales * (1 + 2**-8)).clamp(min=1e-30).to(torch.bfloat16)
    levels = ((groups / scales.float().unsqueeze(-1)).round_() + 128).to(torch.uint8).flatten(1)
    return torch.cat([_transpose_panels(levels.view(torch.int32)), _transpose_panels(scales)], dim=1)


def _transpose_panels(rows: torch.Tensor) -> torch.Tensor:
    """[outputs, n] becomes the bytes of [panel][n][output]."""
    return rows.view(-1, PANEL, rows.shape[1]).transpose(1, 2).contiguous().flatten(1).view(torch.uint8)


def _pad(tensor: torch.Tensor, *shape: int) -> torch.Tensor:
    """A contiguous copy, extended with zeros."""
    padded = tensor.new_zeros(shape)
    padded[tuple(map(slice, tensor.shape))] = tensor
    return padded


def _round_up(number: int, multiple: int) -> int:
    return number + -number % multiple
