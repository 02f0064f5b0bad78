"""How narrow the user wants weights, arithmetic and the KV cache to be."""

from dataclasses import dataclass

QUANTIZED = ("int8", "int4")


@dataclass(frozen=True, kw_only=True)
class Precision:
    """The values are spelled as in the settings."""

    weights: str = "auto"  # fp32, fp16, bf16, int8 or int4
    compute: str = "auto"  # fp32 or bf16
    cache: str = "auto"  # fp32, fp16, bf16 or int8
    adapters: str = "auto"  # fp32, fp16 or bf16

    @property
    def quantizes(self) -> bool:
        return self.weights in QUANTIZED

    @property
    def is_narrow(self) -> bool:
        """Whether the user has given up exact results for speed."""
        return self.quantizes or self.compute == "bf16"


EXACT = Precision()
