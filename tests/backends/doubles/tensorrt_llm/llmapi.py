import enum
from dataclasses import dataclass

CapacitySchedulerPolicy = enum.Enum("CapacitySchedulerPolicy", "MAX_UTILIZATION GUARANTEED_NO_EVICT STATIC_BATCH")


@dataclass(kw_only=True)
class KvCacheConfig:
    free_gpu_memory_fraction: float = 0.9
    tokens_per_block: int = 32
    enable_block_reuse: bool = True


@dataclass(kw_only=True)
class SchedulerConfig:
    capacity_scheduler_policy: CapacitySchedulerPolicy = CapacitySchedulerPolicy.GUARANTEED_NO_EVICT
