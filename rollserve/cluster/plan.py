"""What every replica is to serve, and how much of a node it gets. Nothing here needs Ray."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rollserve.config.deployment import Flags, load_deployment
from rollserve.config.environment import BUILT_IN_FALLBACKS, MODEL_FALLBACKS, REFUSED
from rollserve.config.kinds import Address
from rollserve.errors import StartupError

# Only these variables go to replicas. Others, such as PATH, HF_HOME and AWS's keys, belong to each node.
_PREFIXES = ("OPTION_", "ARGS_", "SERVING_", "OTEL_", "SAGEMAKER_", "HF_MODEL_", "LMCACHE_")
_NAMES = {
    *(name for name, _ in (*MODEL_FALLBACKS, *BUILT_IN_FALLBACKS)),
    *REFUSED,
    "ALLOW_REQUEST_HANDLER_OVERRIDE",
    "ENABLE_CUDA_GRAPHS",
    "HF_API_TOKEN",
    "HF_REVISION",
    "HF_TOKEN",
    "HUGGING_FACE_HUB_TOKEN",
    "MAX_CONCURRENT_REQUESTS",
    "MODEL_FORMAT",
    "MODEL_ID",
    "MODEL_SERVER_HOME",
    "TRUST_INSECURE_MODEL_FILES",
}


@dataclass(frozen=True)
class ClusterPlan:
    address: Address  # of Ray's proxy on each node
    flags: Flags
    variables: Mapping[str, str] = field(repr=False)  # may hold secrets
    working_folder: str  # the base of relative paths


@dataclass(frozen=True)
class Scale:
    min_replicas: int
    max_replicas: int
    target_requests: int
    num_cpus: int | None = None
    num_gpus: int | None = None


@dataclass(frozen=True)
class Resources:
    num_cpus: int
    num_gpus: int


def plan_cluster(flags: Flags, environ: Mapping[str, str]) -> ClusterPlan:
    """Reads the configuration here too, so that a mistake is refused once and not by every replica."""
    deployment = load_deployment(flags, environ)
    if not deployment.models:
        raise StartupError(
            "Replicas need their models from the start, since one registered later would reach only one of them. "
            "Name a model, and unset multi_model and load_models=NONE."
        )
    if deployment.server.certificate_file:
        raise deployment.server.refusal(
            "certificate_file", "Ray takes the connections, not the replicas. Unset it, and end TLS in a load balancer."
        )
    address = deployment.server.inference_address
    if address.path or not address.port:
        raise StartupError(f"Ray cannot listen on {address}: every node needs the same TCP port. Give one with --port.")
    variables = {name: value for name, value in environ.items() if name in _NAMES or name.startswith(_PREFIXES)}
    return ClusterPlan(address, replace(flags, host=None, port=None), variables, str(Path.cwd()))


def replica_share(scale: Scale, nodes: Sequence[Resources]) -> Resources:
    """Unless `scale` sets the amounts, divides the smallest node equally so that max_replicas would fit."""
    usable = [node for node in nodes if node.num_cpus]  # a head node often has none
    if scale.num_gpus != 0:
        usable = [node for node in usable if node.num_gpus] or usable
    per_node = math.ceil(scale.max_replicas / max(1, len(usable)))

    def divide(unit: str, flag: str, amount: int) -> int:
        if amount < per_node:
            raise StartupError(
                f"{scale.max_replicas} replicas need {per_node} {unit} on each of {len(usable)} nodes, and one has "
                f"{amount}. Lower --replicas or add nodes; or, if nodes will join later, give {flag}."
            )
        return amount // per_node

    fewest_cpus = min((node.num_cpus for node in usable), default=0)
    fewest_gpus = min((node.num_gpus for node in usable), default=0)
    num_gpus = scale.num_gpus
    if num_gpus is None:
        num_gpus = divide("GPUs", "--gpus", fewest_gpus) if fewest_gpus else 0
    return Resources(scale.num_cpus or divide("CPUs", "--cpus", fewest_cpus), num_gpus)
