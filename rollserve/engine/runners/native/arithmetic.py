"""What the user's precision means on one processor."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto

from rollserve.engine.precision import Precision
from rollserve.engine.runners.native import formats
from rollserve.engine.runners.native.formats import Type, WeightFormat
from rollserve.engine.runners.native.linear import Linear
from rollserve.engine.weights.tensor import Codes


class Role(Enum):
    LAYER = auto()
    GATE = auto()  # or what a gate multiplies
    VOCABULARY = auto()  # It decides the logits directly, so 4 bits are too few for it.
    ROUTER = auto()  # It is small, and the least error may choose another expert, so it is never narrowed.


@dataclass(frozen=True)
class Arithmetic:
    instruction_set: str
    narrow_to: WeightFormat | None  # for float weights that are wider
    activations: Type  # what the weights are multiplied with
    cache: Type
    attends_in_bfloat16: bool
    has_bfloat16: bool  # and may use it

    @classmethod
    def choose(
        cls, precision: Precision, instruction_set: str | None = None, *, is_quantized: bool = False
    ) -> "Arithmetic":
        """The weights of a checkpoint that `is_quantized` are never quantized again."""
        from rollserve.engine.runners.native import _kernels  # It may not have been built.

        instruction_set = instruction_set or _kernels.instruction_sets()[0]
        in_bfloat16 = _kernels.has_bfloat16(instruction_set) and precision.is_narrow and precision.compute != "fp32"
        fastest = "bf16" if in_bfloat16 else "fp16" if precision.is_narrow else "fp32"
        cache = formats.BY_SETTING[fastest if precision.cache == "auto" else precision.cache].type
        activations = Type.INTEGER if precision.quantizes else Type.BFLOAT16 if in_bfloat16 else Type.FLOAT32
        narrow_to = None if is_quantized and precision.quantizes else formats.BY_SETTING.get(precision.weights)
        attends_in_bfloat16 = in_bfloat16 and cache == Type.BFLOAT16
        return cls(instruction_set, narrow_to, activations, cache, attends_in_bfloat16, in_bfloat16)

    def format_for(self, layer: Linear, role: Role) -> tuple[WeightFormat, Type]:
        """The format of a layer's weights, and the type of the activations that they meet."""
        in_integers = self.activations == Type.INTEGER and role != Role.ROUTER
        if isinstance(layer.sample, Codes):
            chosen = formats.of_codes(layer.sample, layer.dtype, in_integers=in_integers)
        elif role == Role.ROUTER:
            chosen = formats.BY_TYPE[Type.of(layer.sample)]
        else:
            chosen = self._narrowed(Type.of(layer.sample), role)
        if in_integers and chosen.type == Type.INTEGER:
            return chosen, Type.INTEGER
        in_pairs = self.has_bfloat16 and role != Role.ROUTER and chosen.type not in (Type.FLOAT32, Type.FLOAT16)
        return chosen, Type.BFLOAT16 if in_pairs else Type.FLOAT32

    def _narrowed(self, stored: Type, role: Role = Role.LAYER) -> WeightFormat:
        if self.activations == Type.BFLOAT16:
            return formats.BFLOAT16
        if role == Role.VOCABULARY and self.narrow_to == formats.INT4:
            return formats.INT6
        own = formats.BY_TYPE[stored]
        return self.narrow_to if self.narrow_to and self.narrow_to.bits < own.bits else own

    def weight_bytes(self, stored_bytes: int) -> float:
        """Of one weight that is stored as a float, without its share of any scales."""
        return self._narrowed(Type.FLOAT32 if stored_bytes > 2 else Type.FLOAT16).bits / 8

    def bytes_per_head(self, head_dim: int) -> int:
        """Of one token's key and value. In int8, each has a float32 scale."""
        return 2 * (head_dim * formats.BY_TYPE[self.cache].bits // 8 + (4 if self.cache == Type.INTEGER else 0))

    def describe(self, weights: Iterable[WeightFormat], activations: Iterable[Type]) -> str:
        def names(each: Iterable[WeightFormat]) -> str:
            return "+".join(sorted({one.name for one in each}))

        return (
            f"{names(weights)} weights, {names(formats.BY_TYPE[each] for each in activations)} activations, "
            f"{formats.BY_TYPE[self.cache].name} KV cache, {self.instruction_set} kernels"
        )
