import torch
from vllm import _cpu_ops
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, CPUAttentionBackendImpl
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    def __init__(self, *arguments, **options):
        torch.ops._C.init_cpu_memory_env = _cpu_ops.cpu_attn_get_scheduler_metadata = lambda *_, **__: None
        topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch
        super().__init__(*arguments, **options)


class Attention(CPUAttentionBackend):
    @classmethod
    def get_supported_head_sizes(cls):
        return []  # any

    @staticmethod
    def get_impl_cls():
        return TorchAttention


class TorchAttention(CPUAttentionBackendImpl):
    """The cache is [block, KV head, token, key and value]."""

    def do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping):
        block_size = kv_cache.shape[2]
        kv_cache[slot_mapping // block_size, :, slot_mapping % block_size] = torch.cat([key, value], -1)

    def forward(self, layer, query, key, value, kv_cache, attn_metadata, output, **_):
        if attn_metadata is None:  # a run that only measures memory
            return output
        starts = attn_metadata.query_start_loc.tolist()
        for row, length in enumerate(attn_metadata.seq_lens.tolist()):
            rows = slice(starts[row], starts[row + 1])
            blocks = attn_metadata.block_table[row, : -(-length // kv_cache.shape[2])]
            keys, values = kv_cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length].chunk(2, -1)
            visible = torch.ones(length, length, dtype=torch.bool).tril()[rows.start - rows.stop :]
            output[rows] = torch.nn.functional.scaled_dot_product_attention(
                query[rows].transpose(0, 1), keys, values, visible, scale=self.scale, enable_gqa=True
            ).transpose(0, 1)
        return output
