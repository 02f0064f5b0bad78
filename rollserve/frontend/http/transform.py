"""How SageMaker's batch transform should send its requests. What the job itself sets overrules this."""

from collections.abc import Sequence

from rollserve.config.server import ServerSettings
from rollserve.errors import RouteNotFoundError
from rollserve.frontend.fleet.pool import Pool

_MAX_MB_IN_FLIGHT = 100  # SageMaker's limit on the payload times the concurrency
_USUAL_MB = 6  # SageMaker's default


def execution_parameters(pools: Sequence[Pool], settings: ServerSettings) -> dict[str, object]:
    """The strategy and the payload stay SageMaker's defaults, for which a job's files and scripts were written."""
    given = settings.given.get("max_request_size")
    is_the_jobs = given and given.source == "SAGEMAKER_MAX_PAYLOAD_IN_MB"
    payload_mb = min(settings.max_request_size >> 20, _MAX_MB_IN_FLIGHT if is_the_jobs else _USUAL_MB)
    if not payload_mb:
        raise RouteNotFoundError("max_request_size is below 1 MB, the smallest payload of batch transform. Raise it.")
    is_single = settings.batch_strategy == "SINGLE_RECORD"
    # One body of many records keeps a worker busy, and more would only bring each nearer to its time limit.
    wanted = min(
        (len(pool.supervisors) * (pool.known_abilities.capacity if is_single else 1) for pool in pools), default=1
    )
    return {
        "MaxConcurrentTransforms": max(1, min(wanted, _MAX_MB_IN_FLIGHT // payload_mb)),
        "BatchStrategy": settings.batch_strategy,
        "MaxPayloadInMB": payload_mb,
    }
