"""Lays an adapter out as the kernels read it; csrc/change.h describes the layouts."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from rollserve.engine.adapters.layers import BaseLayers, Kind, Layer
from rollserve.engine.adapters.lora import Lora
from rollserve.engine.adapters.update import Update, read_update
from rollserve.engine.runners.architecture import Architecture
from rollserve.engine.runners.memory import Arena
from rollserve.engine.runners.native import formats
from rollserve.engine.runners.native.arithmetic import Arithmetic, Role
from rollserve.engine.runners.native.formats import Type
from rollserve.engine.runners.native.linear import Linear, Source
from rollserve.engine.runners.native.packing import Matrix, Packer, interleave, round_up
from rollserve.engine.runners.native.weights import EMBEDDING, HEAD, PackedWeights, expected_shapes, packed_norm
from rollserve.engine.weights.files import Weights
from rollserve.engine.weights.tensor import Array, Floats, Plain, Tensor, rows_of, to_float32

PANEL = 16
SPLITS = 4

_RESERVATION = 64 << 20


@dataclass(frozen=True, kw_only=True)
class MatrixChange:
    """csrc/adapter.c reads these fields by name, as it does those of the other classes here."""

    base: Matrix
    type: Type = Type.FLOAT32
    rank: int = 0
    second_half: int = 0
    shrink: Array | None = None
    expand: Array | None = None
    scales: Floats | None = None
    gain: Floats | None = None
    shift: Floats | None = None
    replacement: Matrix | None = None


@dataclass(frozen=True, kw_only=True)
class EmbeddingChange:
    rank: int = 0
    shrunk: Floats | None = None
    expand: Floats | None = None
    gain: Floats | None = None
    replacement: Matrix | None = None


@dataclass(frozen=True)
class NormChange:
    base: Floats
    replacement: Floats


@dataclass(frozen=True)
class PackedAdapter:
    embedding: EmbeddingChange
    matrices: list[MatrixChange]
    norms: list[NormChange]

    @property
    def num_bytes(self) -> int:
        fields = (field for change in (self.embedding, *self.matrices, *self.norms) for field in vars(change).items())
        own = [value.strips if isinstance(value, Matrix) else value for name, value in fields if name != "base"]
        return sum(array.nbytes for array in own if isinstance(array, np.ndarray))


def native_layers(architecture: Architecture) -> BaseLayers:
    shapes, layers = dict(expected_shapes(architecture)), {}
    for name in (name.removesuffix(".weight") for name in shapes if name.endswith(".weight")):
        shape = shapes[f"{name}.weight"]
        kind = Kind.EMBEDDING if name == EMBEDDING else Kind.LINEAR if len(shape) == 2 else Kind.OTHER
        layers[name] = Layer(kind, shape, f"{name}.bias" in shapes, is_transposed=name == EMBEDDING)
    return BaseLayers(layers, EMBEDDING, HEAD, architecture.tied)


class AdapterPacker:
    def __init__(
        self, architecture: Architecture, stored: Weights, packed: PackedWeights, arithmetic: Arithmetic
    ) -> None:
        self.layers = native_layers(architecture)
        self._architecture, self._packed = architecture, packed
        self._tensors = stored.tensors or {}
        self._as_stored = replace(arithmetic, narrow_to=None, activations=Type.FLOAT32, has_bfloat16=False)

    def pack(self, lora: Lora, narrow: Callable[[Array], Array]) -> PackedAdapter:
        def update_of(name: str) -> Update:
            if not (change := lora.changes.get(name)):
                return Update()
            return read_update(change, self.layers.layers[name], self._weight(name), self._bias(name), narrow)

        # The arena holds the adapter in the order of its use, and goes back to the system when that is dropped.
        arena = Arena(_RESERVATION)
        changed = (each for each in self._packed.matrices if any(part.name in lora.changes for part in each.sources))
        matrices = [self._matrix(each, [update_of(part.name) for part in each.sources], arena) for each in changed]
        norms = ((name, update_of(name).weight) for name in self._packed.norms)
        return PackedAdapter(
            self._embedding(update_of(EMBEDDING)),
            matrices,
            [
                NormChange(self._packed.norms[name], packed_norm(self._architecture, name, weight))
                for name, weight in norms
                if weight is not None
            ],
        )

    def _weight(self, name: str) -> Tensor:
        return self._tensors.get(f"{name}.weight") or self._tensors[f"{EMBEDDING}.weight"]

    def _bias(self, name: str) -> Floats | None:
        return to_float32(self._tensors[f"{name}.bias"].read()) if self.layers.layers[name].has_bias else None

    def _embedding(self, update: Update) -> EmbeddingChange:
        assert self._packed.embedding
        change = EmbeddingChange(gain=update.gain, replacement=self._replacement(self._packed.embedding, [update]))
        if update.a is None or update.b is None:
            return change
        shrunk, expand = to_float32(update.a.T) * np.float32(update.scale), to_float32(update.b.T)
        return replace(change, rank=len(expand), shrunk=shrunk.copy("C"), expand=expand.copy("C"))

    def _matrix(self, matrix: Matrix, updates: list[Update], arena: Arena) -> MatrixChange:
        """`updates` has one for each of the matrix's sources."""
        sources = matrix.sources
        shifts = (update.shift(self._bias(source.name)) for source, update in zip(sources, updates, strict=True))
        change = MatrixChange(
            base=matrix,
            gain=_by_output(sources, [update.gain for update in updates], 1),
            shift=_by_output(sources, list(shifts), 0),
            replacement=self._replacement(matrix, updates),
        )
        return _with_low_rank(change, updates, arena) if any(each.a is not None for each in updates) else change

    def _replacement(self, matrix: Matrix, updates: list[Update]) -> Matrix | None:
        if all(update.weight is None for update in updates):
            return None
        wholes = [
            self._weight(source.name).read() if update.weight is None else update.weight
            for source, update in zip(matrix.sources, updates, strict=True)
        ]
        common = _common_type(wholes)
        parts = []
        for source, whole in zip(matrix.sources, wholes, strict=True):
            floats = Plain(source.name, common.name, whole.shape, partial(formats.convert, whole, common))
            parts.append(Linear(rows_of(floats, source.rows.start, source.rows.stop), source=source))
        with Packer(self._as_stored, 1, reservation=0) as packer:
            return packer.pack(*parts, role=Role.GATE if matrix.is_gate else Role.LAYER)


def _common_type(arrays: Iterable[Array]) -> Type:
    types = set(map(Type.of, arrays))
    return types.pop() if len(types) == 1 else Type.FLOAT32


def _by_output(sources: tuple[Source, ...], vectors: list[Floats | None], neutral: float) -> Floats | None:
    if all(vector is None for vector in vectors):
        return None
    pairs = zip(sources, vectors, strict=True)
    parts = [np.full(source.size, neutral, np.float32) if each is None else each[source.rows] for source, each in pairs]
    return interleave([part[:, None] for part in parts], 1).copy()


def _with_low_rank(change: MatrixChange, updates: list[Update], arena: Arena) -> MatrixChange:
    """A gate and what it multiplies have a half of each strip each, and may have their own ranks."""
    matrix, sources = change.base, change.base.sources
    common = _common_type(each for update in updates for each in (update.a, update.b) if each is not None)
    dtype = formats.convert(np.zeros(0, np.float32), common).dtype
    rank = max(len(update.a) for update in updates if update.a is not None)
    second_half = rank if sources[0].name != sources[-1].name else 0
    a = np.zeros((round_up(rank + second_half, PANEL), matrix.width), dtype)
    scales, b = np.zeros(len(a), np.float32), []
    for first, source, update in zip((0, second_half), sources, updates, strict=False):
        if update.a is None or update.b is None:
            b.append(np.zeros((source.size, rank), dtype))
            continue
        a[first : first + len(update.a), : matrix.num_inputs] = formats.convert(update.a, common)
        scales[first : first + rank] = update.scale
        b.append(formats.convert(update.b[source.rows], common))
    shrink = arena.copy(a.reshape(-1, PANEL, SPLITS, matrix.width // SPLITS).transpose(2, 0, 3, 1))
    expand = arena.copy(interleave(b, rank).reshape(-1, PANEL, rank).transpose(0, 2, 1))
    return replace(change, type=common, rank=rank, second_half=second_half, shrink=shrink, expand=expand, scales=scales)
