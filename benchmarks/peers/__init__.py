"""What rollserve is compared with. Each module has `load(checkpoint, precision, cache)`, which gives a Run."""

from collections.abc import Callable

from benchmarks.workloads import Request

Run = Callable[[list[Request], int], None]  # generates for these requests, with so many clients
