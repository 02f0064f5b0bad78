"""`python -m benchmarks.stress` sends 100,000 requests to tiny models. `--real --requests 1000` uses real ones."""

import argparse
import statistics
import time

from benchmarks.stress.models import KINDS
from benchmarks.stress.run import PING_LIMIT_MS, run_stress


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--first", type=int, default=0, help="the number of the first request")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--real", action="store_true")
    parser.add_argument("--refusals", action="store_true", help="list the messages of the refusals")
    options, start = parser.parse_args(), time.perf_counter()
    kinds = [kind for kind, (model_id, tiny, _) in KINDS.items() if options.real or tiny or not model_id]
    numbers = range(options.first, options.first + options.requests)
    report = run_stress(numbers, kinds, is_real=options.real, seed=options.seed)

    print(f"{report.outcomes.total()} requests in {time.perf_counter() - start:.0f} s")
    for outcome, count in report.outcomes.most_common():
        print(f"  {outcome}: {count}")
    print(f"{report.num_streams} streams ran beside them")
    num_slow = sum(ms > PING_LIMIT_MS for ms in report.ping_ms)
    print(
        f"{len(report.ping_ms)} pings: median {statistics.median(report.ping_ms):.1f} ms, "
        f"slowest {max(report.ping_ms):.0f} ms, {num_slow} over {PING_LIMIT_MS} ms"
    )
    print("peak MB:", ", ".join(f"{name} {megabytes:.0f}" for name, megabytes in report.peak_mb.items()))
    for message, count in sorted(report.refusals.items()) if options.refusals else ():
        print(f"  {count} x {message}")
    print(f"{len(report.faults)} other faults")
    return bool(report.faults or num_slow)


if __name__ == "__main__":
    raise SystemExit(main())
