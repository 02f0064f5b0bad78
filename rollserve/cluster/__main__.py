"""`python -m rollserve.cluster`: serves one configuration as replicas on a Ray cluster, until it is stopped."""

import argparse
import importlib.util
import logging
import os
import re
import sys
from collections.abc import Sequence

from rollserve import logs
from rollserve.cli import add_deployment_arguments, flags_of
from rollserve.cluster.plan import Scale, plan_cluster
from rollserve.errors import StartupError

logger = logging.getLogger("rollserve.cluster")


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    logs.install(logs.TextFormatter())
    fewest, most = options.replicas
    try:
        plan = plan_cluster(flags_of(options), os.environ)
        if not importlib.util.find_spec("ray"):
            raise StartupError("Ray is not installed. Install rollserve with its extra: pip install '.[ray]'.")
        from rollserve.cluster.application import run

        run(plan, Scale(fewest, most, options.target_requests, options.cpus, options.gpus), options.ray_address)
    except StartupError as error:
        logger.error("%s", error)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m rollserve.cluster",
        description="Serves what `rollserve serve` would, as replicas on the Ray cluster that this machine is part of.",
    )
    add_deployment_arguments(parser)
    parser.add_argument(
        "--replicas", type=_bounds, default=(1, 1), metavar="N|MIN:MAX", help="a range scales with load (default: 1)"
    )
    parser.add_argument(
        "--target-requests",
        type=_positive,
        default=16,
        metavar="N",
        help="requests in progress for each replica that scaling aims at (default: 16)",
    )
    parser.add_argument("--cpus", type=_positive, metavar="N", help="cores for each replica (default: an equal share)")
    parser.add_argument("--gpus", type=_count, metavar="N", help="GPUs for each replica (default: an equal share)")
    parser.add_argument("--ray-address", metavar="HOST:PORT", help="the head node (default: as `ray start` left it)")
    return parser


def _count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,6}", text):
        raise argparse.ArgumentTypeError("expected a whole number")
    return int(text)


def _positive(text: str) -> int:
    if not _count(text):
        raise argparse.ArgumentTypeError("expected a number from 1")
    return int(text)


def _bounds(text: str) -> tuple[int, int]:
    bounds = [_positive(part) for part in text.split(":", 1)]
    if bounds[0] > bounds[-1]:
        raise argparse.ArgumentTypeError("MAX must be at least MIN")
    return bounds[0], bounds[-1]


if __name__ == "__main__":
    sys.exit(main())
