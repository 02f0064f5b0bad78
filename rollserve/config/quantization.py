"""What each value of option.quantize means, in DJL, in vLLM or in TGI."""

from typing import NamedTuple


class Meaning(NamedTuple):
    describes: tuple[str, ...] = ()  # the kinds of quantized checkpoint that it may name
    nearest: str | None = None  # our format for a float checkpoint, if the value asks to quantize one as it loads
    bitsandbytes_bits: int = 0  # if it asks that of bitsandbytes


_BITSANDBYTES4 = Meaning(("bitsandbytes4",), "int4", 4)
MEANINGS = {
    **{name: Meaning((name,)) for name in ("awq", "gptq", "compressed-tensors", "fbgemm_fp8", "gguf")},
    **{name: Meaning((name,)) for name in ("marlin", "gptq_marlin_24", "squeezellm")},
    "awq_marlin": Meaning(("awq",)),
    "gptq_marlin": Meaning(("gptq",)),
    "fp8": Meaning(("fp8", "fbgemm_fp8"), "int8"),
    "bitsandbytes": Meaning(("bitsandbytes4", "bitsandbytes8"), "int8", 8),
    "bitsandbytes8": Meaning(("bitsandbytes8",), "int8", 8),
    **dict.fromkeys(("bitsandbytes4", "bitsandbytes-nf4", "bitsandbytes-fp4"), _BITSANDBYTES4),
    **dict.fromkeys(("smoothquant", "dynamic_int8", "deepspeedfp", "eetq"), Meaning(nearest="int8")),
}
