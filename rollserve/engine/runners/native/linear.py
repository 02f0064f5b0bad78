"""A checkpoint's linear layer, opened for packing."""

from collections.abc import Hashable, Mapping
from itertools import accumulate, pairwise, starmap
from typing import NamedTuple

from rollserve.engine.runners.native.formats import GROUP
from rollserve.engine.weights.tensor import (
    Array,
    Codes,
    Factor,
    Floats,
    Quantized,
    Tensor,
    as_floats,
    rows_of,
    to_float32,
)


def fits_kernels(weight: Quantized) -> bool:
    """A matrix that does not fit is widened to floats."""
    return weight.group % GROUP == 0 or weight.group >= weight.shape[1]


class Source(NamedTuple):
    """Which rows of which of the model's layers."""

    name: str
    rows: slice

    @property
    def size(self) -> int:
        return int(self.rows.stop - self.rows.start)


class Linear:
    def __init__(self, weight: Tensor, bias: Floats | None = None, source: Source | None = None) -> None:
        self.shape, self.dtype, self.bias = weight.shape, weight.dtype, bias
        self.source = source or Source(weight.name, slice(0, weight.shape[0]))
        self._read = weight.open()
        self._widens = isinstance(weight, Quantized) and not fits_kernels(weight)
        self.sample = self.read(slice(0, 1))  # All rows have the same layout.

    def read(self, rows: slice) -> Array | Codes:
        return as_floats(self._read(rows)) if self._widens else self._read(rows)

    @property
    def layout(self) -> Hashable:
        """Layers with the same layout can share a matrix."""
        sample = self.sample
        if not isinstance(sample, Codes):
            return sample.dtype
        arrays = (None if each is None else each.tobytes() for each in (sample.table, sample.order))
        shares_values = sample.offset and sample.offset.values is sample.scale.values
        return sample.bits, sample.zero, _layout_of(sample.scale), _layout_of(sample.offset), shares_values, *arrays


def open_linear(tensors: Mapping[str, Tensor], name: str) -> Linear:
    weight = tensors[f"{name}.weight"]
    return Linear(weight, _bias(tensors, name), Source(name, slice(0, weight.shape[0])))


def open_linears(tensors: Mapping[str, Tensor], names: list[str], sizes: list[int]) -> list[Linear]:
    """If the names are the same, that tensor holds the layers on top of each other."""
    if names[0] != names[1]:
        return [open_linear(tensors, name) for name in names]
    whole, bias = tensors[f"{names[0]}.weight"], _bias(tensors, names[0])
    return [
        Linear(rows_of(whole, rows.start, rows.stop), None if bias is None else bias[rows], Source(names[0], rows))
        for rows in starmap(slice, pairwise([0, *accumulate(sizes)]))
    ]


def _bias(tensors: Mapping[str, Tensor], name: str) -> Floats | None:
    bias = tensors.get(f"{name}.bias")
    return to_float32(bias.read()) if bias else None


def _layout_of(factor: Factor | None) -> Hashable:
    return factor and (factor.values.dtype, factor.span, factor.multiplier_span)
