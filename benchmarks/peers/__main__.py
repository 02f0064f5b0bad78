"""Runs workloads on one peer, in process, and prints a JSON list of its tokens per second.

usage: python -m benchmarks.peers PEER PRECISION MODEL SEED WORKLOAD...
"""

import importlib
import json
import sys
import time
from pathlib import Path

from benchmarks.workloads import WARM_UP, WORKLOADS, checkpoint, make_requests

peer, precision, model, seed, *names = sys.argv[1:]
cache = Path(sys.prefix, "converted", Path(model).name, f"{peer}-{precision}")  # it goes when the peers are upgraded
cache.parent.mkdir(parents=True, exist_ok=True)
run = importlib.import_module(f"benchmarks.peers.{peer}").load(checkpoint(model), precision, cache)
run([WARM_UP], 1)
rates = []
for name in names:
    requests = make_requests(name, int(seed))
    start = time.perf_counter()
    run(requests, WORKLOADS[name].clients)
    rates.append(sum(count for _, count in requests) / (time.perf_counter() - start))
print(json.dumps(rates))
