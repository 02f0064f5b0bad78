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

        is_warm = False

        def record(work: Work) -> Work:
            nonlocal is_warm
            graph = torch.cuda.CUDAGraph()
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                if not is_warm:
                    work()  # Libraries initialize at their first call on a stream, and may wait for the device then.
                    is_warm = True
                _run_without_waiting(work)
                graph.capture_begin(pool)  # torch.cuda.graph would also collect garbage, which takes longer than this.
                try:
                    work()
                finally:
                    graph.capture_end()
            return graph.replay

        return record


def staged(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Returns a copy in pinned memory, from which the device can fetch it while the host goes on."""
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return staged(tensor, device).to(device, non_blocking=True)


def download(tensors: list[torch.Tensor]) -> Callable[[], list[torch.Tensor]]:
    """Starts copying to the host. The function returned waits for the copies, but not for work that is queued later."""
    copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
    done = torch.cuda.current_stream(tensors[0].device).record_event() if tensors[0].is_cuda else None

    def wait() -> list[torch.Tensor]:
        if done:
            done.synchronize()
        return copies

    return wait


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
