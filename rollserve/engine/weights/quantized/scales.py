"""Scales for a whole tensor, for each output, for groups of inputs, or for blocks of both."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any

import msgspec
import numpy as np

from rollserve.engine.weights.quantized.layer import Layer, count
from rollserve.engine.weights.tensor import Factor, Plain, require_finite

Size = Annotated[int, msgspec.Meta(ge=1)]
Block = tuple[int, int]  # the outputs and the inputs that share a scale


class BlockScales:
    """Takes a layer's scales. Their shape tells which of `blocks` they belong to."""

    def __init__(self, layer: Layer, suffix: str, shape: tuple[int, int], blocks: list[Block]) -> None:
        def grid_of(block: Block) -> tuple[int, int]:
            return count(shape[0], block[0]), count(shape[1], block[1])

        stored = layer[suffix]
        block = next((each for each in blocks if stored.shape in spellings(grid_of(each))), blocks[0])
        self.grid, self._outputs, self.span = grid_of(block), block[0], min(block[1], shape[1])
        if stored.dtype in ("U8", "F8_E8M0"):
            self._tensor = _as_powers_of_two(layer.take(suffix, [stored.dtype], *spellings(self.grid)))
            layer.add_check(lambda: require_finite(stored.name, self._tensor.read()))
        else:
            self._tensor = layer.take_scales(suffix, *spellings(self.grid))

    def indices(self, rows: slice) -> Any:
        """The row of the grid for each of these outputs."""
        return np.arange(rows.start, rows.stop) // self._outputs

    def open(self) -> Callable[[slice], Factor]:
        values = self._tensor.read().reshape(self.grid)
        return lambda rows: Factor(values[self.indices(rows)], self.span)


def spellings(grid: tuple[int, int]) -> list[tuple[int, ...]]:
    """Writers may leave out the dimensions of size 1 at the end."""
    return [grid, *([grid[:1]] if grid[1] == 1 else []), *([()] if math.prod(grid) == 1 else [])]


def _as_powers_of_two(exponents: Plain) -> Plain:
    """A byte is a float32's exponent, and so 255 gives infinity."""
    return replace(exponents, read=lambda: (exponents.read().reshape(-1).astype(np.uint32) << 23).view(np.float32))
