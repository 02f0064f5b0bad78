"""Everything that needs a CUDA driver. The rest of this package also runs on a CPU, and is tested there."""

import gc
from collections.abc import Callable
from typing import NamedTuple

import torch

Work = Callable[[], None]


class Memory(NamedTuple):
    free: int
    total: int
    reserved: int  # by this process's torch, which keeps what it frees until `trim`

    def spare(self, utilization: float) -> float:
        """The bytes that can still be taken before the device is `utilization` full."""
        return self.free - self.total * (1 - utilization)


class Gpu:
    def num_processors(self, device: torch.device) -> int:
        return int(torch.cuda.get_device_properties(device).multi_processor_count)

    def memory(self, device: torch.device) -> Memory:
        return Memory(*torch.cuda.mem_get_info(device), torch.cuda.memory_reserved(device))

    def trim(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()

    def recorder(self) -> Callable[[Work], Work]:
        """Returns a function that records work as a CUDA graph and returns its replay.

        One recorder's graphs share their scratch memory, so they must not run at the same time.
        """
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

        def record(work: Work) -> Work:
            graph = torch.cuda.CUDAGraph()
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                work()  # Libraries initialize at their first call on a stream, which cannot be recorded.
                _run_without_waiting(work)
                with torch.cuda.graph(graph, pool=pool, stream=stream):
                    work()
            return graph.replay

        return record


def _run_without_waiting(work: Work) -> None:
    """Raises if the work makes the host wait for the device, as routing to experts often does.

    Recording would fail too, but a recording that fails can leave torch's allocator unusable.
    """
    previous = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        work()
    finally:
        torch.cuda.set_sync_debug_mode(previous)
        torch.cuda.synchronize()
