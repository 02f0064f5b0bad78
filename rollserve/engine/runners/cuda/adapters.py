"""An adapter as the fused kernels find it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rollserve.engine.runners.adapter_hooks import HookedAdapter, LayerUpdate

GROUP_TOKENS = 16  # the most tokens that read an adapter together
MAX_RANK = 256


class Targets(NamedTuple):
    """The layers that one matrix product computes, side by side."""

    first: int  # Its entry in a directory. Those of the others follow.
    sizes: tuple[int, ...]


class Entry(NamedTuple):
    """What an adapter does to one layer. The kernels read these fields by position. An address of 0 stands for none."""

    rank: int = 0
    a: int = 0  # [rank, input]
    b: int = 0  # [rank, output]
    gain: int = 0
    shift: int = 0


@dataclass(frozen=True)
class FusedAdapter(HookedAdapter):
    directory: Tensor  # [layer, field of Entry]


def fuse(adapter: HookedAdapter, layer_names: list[str], device: torch.device) -> HookedAdapter:
    """Gives the adapter a directory of these layers, if the kernels can compute all that it changes."""
    updates = adapter.updates
    if updates.keys() - set(layer_names) or any(each.weight is not None for each in updates.values()):
        return adapter
    entries = [_entry(updates[name]) if name in updates else Entry() for name in layer_names]
    if max(entry.rank for entry in entries) > MAX_RANK:
        return adapter
    return FusedAdapter(updates, torch.tensor(entries, device=device))


def _entry(update: LayerUpdate) -> Entry:
    tensors = update.a, update.b, update.gain, update.shift
    return Entry(
        0 if update.a is None else len(update.a), *(0 if each is None else each.data_ptr() for each in tensors)
    )
