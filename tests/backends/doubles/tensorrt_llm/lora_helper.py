from dataclasses import dataclass, field


@dataclass(kw_only=True)
class LoraConfig:
    max_lora_rank: int = 64
    lora_target_modules: list = field(default_factory=list)
    max_loras: int | None = None
    max_cpu_loras: int | None = None
