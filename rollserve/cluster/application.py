"""Deploys the Ray Serve application, and removes it on exit."""

import contextlib
import logging
import re
import signal

import ray
from ray import serve

from rollserve.cluster.plan import ClusterPlan, Resources, Scale, replica_share
from rollserve.cluster.replica import Replica
from rollserve.errors import StartupError
from rollserve.frontend.server import DRAIN_S

logger = logging.getLogger(__name__)

_NAME = "rollserve"
# Ray's default of 5 would starve the batch. Each server has its own queue, and refuses in the caller's dialect.
_MAX_ONGOING_REQUESTS = 100_000
_SCALE_UP_AFTER_S = 10.0
_QUIET = {"log_level": "WARNING", "enable_access_log": False}  # The servers write their own logs.


def run(plan: ClusterPlan, scale: Scale, ray_address: str | None) -> None:
    """Returns after Ctrl-C or SIGTERM, once the replicas have finished their requests."""
    with contextlib.ExitStack() as stack:
        _connect(ray_address)
        stack.callback(ray.shutdown)
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # in place of Ray's, which exits at once
        share = replica_share(scale, _nodes())
        logger.info("each replica gets %d CPUs and %d GPUs", share.num_cpus, share.num_gpus)

        was_running = bool(serve.status().proxies)
        if not was_running:
            serve.start(http_options={"host": plan.address.host, "port": plan.address.port}, logging_config=_QUIET)
            stack.callback(_shut_down_if_unused)
        stack.callback(serve.delete, _NAME)
        _deploy(plan, scale, share)
        logger.info("ready on %s", "the address that Ray Serve already had" if was_running else plan.address)
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                signal.pause()
        logger.info("stopping")


def _connect(address: str | None) -> None:
    try:
        ray.init(address or "auto", logging_level=logging.WARNING)
    except (ConnectionError, ValueError) as error:
        raise StartupError(
            f"Cannot reach a Ray cluster: {str(error).partition('. ')[0]}. Run `ray start --head` on this machine, "
            "or `ray start --address HEAD:6379` to join one."
        ) from error


def _nodes() -> list[Resources]:
    amounts = (node["Resources"] for node in ray.nodes() if node["Alive"])
    return [Resources(int(amount.get("CPU", 0)), int(amount.get("GPU", 0))) for amount in amounts]


def _deploy(plan: ClusterPlan, scale: Scale, share: Resources) -> None:
    deployment = serve.deployment(
        serve.ingress()(Replica),
        ray_actor_options={"num_cpus": share.num_cpus, "num_gpus": share.num_gpus},
        autoscaling_config={
            "min_replicas": scale.min_replicas,
            "max_replicas": scale.max_replicas,
            "target_ongoing_requests": scale.target_requests,
            "look_back_period_s": 2 * _SCALE_UP_AFTER_S,
            "upscale_delay_s": _SCALE_UP_AFTER_S,
        },
        max_ongoing_requests=_MAX_ONGOING_REQUESTS,
        max_constructor_retry_count=1,  # A model that fails to load would only fail again.
        health_check_period_s=2,
        graceful_shutdown_timeout_s=DRAIN_S,
        logging_config=_QUIET,
    )
    try:
        serve.run(deployment.bind(plan, share.num_cpus), name=_NAME)
    except RuntimeError as error:
        raise StartupError(_failure() or str(error)) from error


def _failure() -> str | None:
    """Why a replica refused to start. Ray keeps that only as the text of a traceback."""
    application = serve.status().applications.get(_NAME)
    messages = [deployment.message for deployment in application.deployments.values()] if application else []
    reasons = re.findall(rf"{StartupError.__name__}: (.*)", "\n".join(messages))
    return str(reasons[-1]) if reasons else None


def _shut_down_if_unused() -> None:
    if not serve.status().applications:
        serve.shutdown()
