"""Stands in for a GPU: kernels run in Triton's interpreter, and a graph is a tape of operations on fixed tensors."""

import contextlib
import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves

from rollserve.engine.runners import pretrained
from rollserve.engine.runners.cuda import device as devices
from rollserve.engine.runners.cuda.device import Gpu, Memory
from tests.support.engines import engine_for

ON_A_GPU = [pytest.mark.hardware, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
_WAITS_FOR_THE_DEVICE = {"item", "is_nonzero", "_local_scalar_dense", "nonzero"}


@contextlib.contextmanager
def interpreted():
    """What TRITON_INTERPRET=1 does, which works only if nothing in the process has imported Triton yet."""
    triton = pytest.importorskip("triton")
    from triton.runtime import interpreter

    twin = functools.cache(interpreter.InterpretedFunction)

    def launch(kernel, *args, **kwargs):
        def run():
            # Triton's library functions are interpreted too. Setting that up once, not at each call, is much faster.
            scope = interpreter._patch_lang(triton.language.sum.fn)
            try:
                twin(kernel.fn).run(*args, **kwargs)
            finally:
                scope.restore()

        if isinstance(tape := _get_current_dispatch_mode(), _Tape):
            tape.operations.append(run)
        else:
            run()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(triton.JITFunction, "run", launch)
        patch.setattr(triton.JITFunction, "__call__", lambda f, *args, **kwargs: twin(f.fn).rewrite()(*args, **kwargs))
        yield


@pytest.fixture(params=["interpreter", pytest.param("gpu", marks=ON_A_GPU)])
def device(request):
    """Where kernels run."""
    with interpreted() if request.param == "interpreter" else contextlib.nullcontext():
        yield torch.device("cpu" if request.param == "interpreter" else "cuda")


class _Tape(TorchDispatchMode):
    """Like a CUDA graph, a replay runs none of the Python that was recorded, and uses the very same memory."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__ in _WAITS_FOR_THE_DEVICE:
            raise RuntimeError(f"{function} waits for the device")
        call = functools.partial(function, *args, **(kwargs or {}))
        outputs = call()
        self.operations.append(functools.partial(self._repeat, call, outputs))
        return outputs

    @staticmethod
    def _repeat(call, outputs):
        for recorded, new in zip(tree_leaves(outputs), tree_leaves(call()), strict=True):
            if isinstance(recorded, torch.Tensor) and recorded.data_ptr() != new.data_ptr():
                recorded.copy_(new)


class StandInGpu(Gpu):
    def __init__(self, free=8 << 30, total=10 << 30):
        self._free, self._total = free, total
        self.taken = 0  # a test adds to this what it pretends that torch's allocator took
        self.num_replays = 0

    def num_processors(self, device):
        return 1

    def memory(self, device):
        return Memory(self._free - self.taken, self._total, self.taken)

    def trim(self):
        self.taken = 0

    def recorder(self):
        return self._record

    def _record(self, work):
        with _Tape() as tape:
            work()

        def replay():
            self.num_replays += 1
            for operation in tape.operations:
                operation()

        return replay


@contextlib.contextmanager
def standing_in(gpu, prepare=lambda model: None):
    """An engine that is built for one GPU within this block leaves its weights on the CPU."""
    load = pretrained.load_pretrained

    def load_on_cpu(*args, **kwargs):
        model = load(*args, **kwargs | {"num_gpus": 0})
        prepare(model)
        return model

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "Gpu", lambda: gpu)
        patch.setattr(pretrained, "load_pretrained", load_on_cpu)
        yield


def engine_on(gpu, folder, *, prepare=lambda model: None, **options):
    with standing_in(gpu, prepare):
        return engine_for(folder, **{"num_gpus": 1, "num_threads": 1} | options)
