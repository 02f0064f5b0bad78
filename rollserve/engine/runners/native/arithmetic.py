"""What the user's precision means on one processor."""

from dataclasses import dataclass

from rollserve.engine.precision import Precision
from rollserve.engine.runners.native import formats
from rollserve.engine.runners.native.formats import Type, WeightFormat


@dataclass(frozen=True)
class Arithmetic:
    instruction_set: str
    narrow_to: WeightFormat | None  # for float weights that are wider
    activations: Type  # what the weights are multiplied with
    cache: Type
    attends_in_bfloat16: bool

    @classmethod
    def choose(cls, precision: Precision, instruction_set: str | None = None) -> "Arithmetic":
        from rollserve.engine.runners.native import _kernels  # It may not have been built.

        instruction_set = instruction_set or _kernels.instruction_sets()[0]
        in_bfloat16 = _kernels.has_bfloat16(instruction_set) and precision.is_narrow and precision.compute != "fp32"
        fastest = "bf16" if in_bfloat16 else "fp16" if precision.is_narrow else "fp32"
        cache = formats.BY_SETTING[fastest if precision.cache == "auto" else precision.cache].type
        activations = Type.INTEGER if precision.quantizes else Type.BFLOAT16 if in_bfloat16 else Type.FLOAT32
        narrow_to = formats.BY_SETTING.get(precision.weights)
        return cls(instruction_set, narrow_to, activations, cache, in_bfloat16 and cache == Type.BFLOAT16)

    def format_for(self, stored: Type, *, is_vocabulary: bool = False) -> WeightFormat:
        """The output layer decides the logits directly, so 4 bits are too few for it and for the embedding."""
        if self.activations == Type.BFLOAT16:
            return formats.BFLOAT16
        if is_vocabulary and self.narrow_to == formats.INT4:
            return formats.INT6
        own = formats.BY_TYPE[stored]
        return self.narrow_to if self.narrow_to and self.narrow_to.bits < own.bits else own

    def weight_bytes(self, stored_bytes: int) -> float:
        """Of one weight, without its share of the scales."""
        return self.format_for(Type.FLOAT32 if stored_bytes > 2 else Type.FLOAT16).bits / 8

    def bytes_per_head(self, head_dim: int) -> int:
        """Of one token's key and value. In int8, each has a float32 scale."""
        return 2 * (head_dim * formats.BY_TYPE[self.cache].bits // 8 + (4 if self.cache == Type.INTEGER else 0))

    def describe(self, weights: WeightFormat) -> str:
        activations, cache = (formats.BY_TYPE[each].name for each in (self.activations, self.cache))
        return f"{weights.name} weights, {activations} activations, {cache} KV cache, {self.instruction_set} kernels"
