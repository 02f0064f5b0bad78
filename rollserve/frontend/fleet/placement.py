"""Shares the machine's GPUs, cores and memory among all the workers of all the models."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence

from rollserve.config import kinds
from rollserve.config.environment import Environment
from rollserve.config.model import ModelSettings
from rollserve.config.schema import parse
from rollserve.host import NEURON_PREFIX, Host
from rollserve.protocol import Placement

logger = logging.getLogger(__name__)

_GPU_ONLY = ("tensor_parallel_degree", "pipeline_parallel_degree", "gpu_memory_utilization")

Devices = tuple[str, ...]  # one worker's GPUs or Neuron cores; none on the CPU


class Placer:
    def __init__(self, host: Host, environ: Mapping[str, str]) -> None:
        self._host = host
        threads = Environment(environ).entry("OMP_NUM_THREADS")
        self._num_threads = parse(threads, kinds.integer(1, 4096)) if threads else None

    def groups(self, settings: ModelSettings) -> list[Devices]:
        return _device_groups(settings, self._host)

    def place(self, gpus: Devices, workers: Sequence[Devices]) -> Placement:
        """Returns one worker's share. `workers` has the devices of every possible worker, including this one.

        Cores are divided and never shared, since a waiting thread spins.
        """
        num_workers = Counter(device for devices in workers for device in devices or (kinds.CPU,))
        num_threads = self._num_threads or max(1, self._host.num_cpus // len(workers))
        return Placement(gpus, num_threads, 1 / max(num_workers[device] for device in gpus or (kinds.CPU,)))


def _device_groups(settings: ModelSettings, host: Host) -> list[Devices]:
    if settings.runs_on_neuron(has_cores=bool(host.neuron_cores)):
        return _neuron_groups(settings, host)
    for name in settings.devices:
        if name.startswith(NEURON_PREFIX):
            raise settings.refusal(
                "devices", "Neuron cores need option.entryPoint=neuronx. Name GPUs, or -1 for the CPU."
            )
        if name != kinds.CPU and int(name) >= len(host.gpus):
            raise settings.refusal(
                "devices", f"there is no GPU {name}; this machine shows {len(host.gpus)}. Use *, or -1 for the CPU."
            )
    gpus = [host.gpus[int(name)] for name in settings.devices if name != kinds.CPU] if settings.devices else host.gpus
    if settings.executor == "ray" and (settings.named_entrypoint == "vllm" or settings.prefers_vllm):
        return [tuple(gpus)]  # one worker drives the whole cluster, where Ray does the placing
    if not gpus or settings.named_entrypoint == "openvino":
        for field in _GPU_ONLY:
            if entry := settings.given.get(field):
                logger.warning("%s: %s is for GPUs, and this model runs on the CPU", entry.source, entry.shown)
        return [()]
    groups = _split(gpus, "GPUs", settings)
    return [*groups, ()] if kinds.CPU in settings.devices else groups


def _neuron_groups(settings: ModelSettings, host: Host) -> list[Devices]:
    if not host.neuron_cores and not settings.devices:
        return [()]  # the entrypoint says what is missing, which may be the library as well
    if unknown := [name for name in settings.devices if name not in host.neuron_cores]:
        shown = ";".join(host.neuron_cores) or "none"
        raise settings.refusal("devices", f"{unknown[0]} is not one of this machine's Neuron cores ({shown}). Use *.")
    groups = _split(settings.devices or host.neuron_cores, "Neuron cores", settings)
    for group in groups:
        numbers = [int(name.removeprefix(NEURON_PREFIX)) for name in group]
        if numbers != list(range(numbers[0], numbers[0] + len(group))):
            raise settings.refusal(
                "devices", f"A worker's Neuron cores must be consecutive, and {';'.join(group)} are not. Choose others."
            )
    return groups


def _split(devices: Sequence[str], noun: str, settings: ModelSettings) -> list[Devices]:
    stages = settings.pipeline_parallel_degree
    is_djls_default = settings.engine == "Python" and "tensor_parallel_degree" not in settings.given
    degree = 0 if is_djls_default and settings.container.uses_every_gpu else settings.tensor_parallel_degree
    size = (degree or max(1, len(devices) // stages)) * stages
    if size > len(devices):
        raise settings.refusal(
            "pipeline_parallel_degree" if stages > len(devices) else "tensor_parallel_degree",
            f"a worker would need {size} {noun}, and there are {len(devices)}. Lower it.",
        )
    return [tuple(devices[first : first + size]) for first in range(0, len(devices) - size + 1, size)]
