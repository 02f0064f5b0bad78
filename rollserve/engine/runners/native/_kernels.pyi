import numpy as np
from numpy.typing import NDArray

from rollserve.engine.runners.native.packing import Matrix
from rollserve.engine.runners.native.weights import Layer

def instruction_sets() -> list[str]:
    """Those that this processor has, best first."""

class Decoder:
    def __new__(
        cls,
        *,
        vocab_size: int,
        hidden_size: int,
        intermediate_size: int,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        num_frequencies: int,
        epsilon: float,
        embedding_scale: float,
        rotary_scale: float,
        gelu: bool,
        frequencies: NDArray[np.float32],
        embedding: Matrix,
        layers: list[Layer],
        final_norm: NDArray[np.float32],
        head: Matrix,
        instruction_set: str,
        num_threads: int,
    ) -> Decoder: ...
    def forward(
        self,
        chunks: NDArray[np.int32],
        token_ids: NDArray[np.int32],
        block_tables: NDArray[np.int32],
        cache: NDArray[np.uint8],
        logits: NDArray[np.float32],
        /,
    ) -> None:
        """Runs one step without the GIL. Each row of `chunks` is a Chunk of csrc/decoder.h."""
