from vllm.platforms.cpu import CpuPlatform


class InterpretedCpu(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        """The build has none for a CPU."""

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = "interpreted_cpu.worker.Worker"
        vllm_config.scheduler_config.async_scheduling = False
        vllm_config.compilation_config.mode = 0  # no compilation
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
        vllm_config.cache_config.kv_cache_memory_bytes = vllm_config.cache_config.kv_cache_memory_bytes or 256 << 20

    @classmethod
    def get_attn_backend_cls(cls, *_, **__):
        return "interpreted_cpu.worker.Attention"
