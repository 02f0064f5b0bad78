import numpy as np
from numpy.typing import NDArray

from rollserve.engine.runners.architecture import NetworkShape
from rollserve.engine.runners.native.adapters import PackedAdapter
from rollserve.engine.runners.native.arithmetic import Arithmetic
from rollserve.engine.runners.native.packing import Matrix
from rollserve.engine.runners.native.weights import PackedWeights

def instruction_sets() -> list[str]:
    """Those that this processor has, best first."""

def has_bfloat16(instruction_set: str, /) -> bool:
    """Whether those kernels can multiply in bfloat16 on this processor."""

def quantize(source: Matrix, target: Matrix, first_strip: int, instruction_set: str, /) -> None:
    """Writes the codes and scales for `source` into `target`, from that strip on, without the GIL."""

class Network:
    def __new__(
        cls,
        architecture: NetworkShape,
        weights: PackedWeights,
        arithmetic: Arithmetic,
        num_threads: int,
        /,
    ) -> Network: ...
    def forward(
        self,
        chunks: NDArray[np.int32],
        token_ids: NDArray[np.int32],
        block_tables: NDArray[np.int32],
        cache: NDArray[np.uint8],
        logits: NDArray[np.float32],
        adapters: tuple[Adapter | None, ...] = (),
        /,
        *media: NDArray[np.generic] | int,
    ) -> None:
        """Runs one step without the GIL. Each row of `chunks` is a Chunk of csrc/network.h, and may have an adapter.

        `media` are the fields of that file's Media.
        """

class Adapter:
    def __new__(cls, network: Network, packed: PackedAdapter, /) -> Adapter: ...
