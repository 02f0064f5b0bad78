"""The CPUs, memory and devices that this process may use, within a container's limits."""

import ctypes
import json
import math
import os
import re
import resource
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path("/")
NEURON_PREFIX = "nc"  # Neuron cores are named nc0, nc1 and so on, as in load_on_devices
CAN_SHARE_WEIGHTS = sys.platform == "linux"

_MFD_CLOEXEC = 1
_LARGEST_WEIGHTS = 1 << 42


@dataclass(frozen=True)
class Host:
    num_cpus: int
    gpus: tuple[str, ...] = ()  # as CUDA_VISIBLE_DEVICES names them
    neuron_cores: tuple[str, ...] = ()

    @classmethod
    def detect(cls, environ: Mapping[str, str]) -> "Host":
        return cls(usable_cpus(), visible_gpus(environ), visible_neuron_cores(environ))


def usable_cpus(root: Path = ROOT) -> int:
    """The CPUs that this process may use. A cgroup's quota is rounded down, since waiting threads spin."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _cgroups("cpu", root):
        match _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"):
            case [quota, period] if quota > 0:
                counts.append(max(1, math.floor(quota / period)))
    return min(counts)


def available_memory(root: Path = ROOT) -> int:
    """Bytes that can still be used before the machine, or the cgroup, runs out. File cache counts as free."""
    amounts = [int(psutil.virtual_memory().available)]
    for group in _cgroups("memory", root):
        version_2 = _numbers(group / "memory.max", group / "memory.current")
        match version_2 or _numbers(group / "memory.limit_in_bytes", group / "memory.usage_in_bytes"):
            case [limit, used]:
                amounts.append(max(0, limit - used + _file_cache(group)))
    return min(amounts)


def visible_gpus(environ: Mapping[str, str]) -> tuple[str, ...]:
    """Asks the NVIDIA driver, since the front-end never imports torch."""
    command = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    try:
        installed = subprocess.run(command, env=environ, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ()
    if "CUDA_VISIBLE_DEVICES" not in environ:
        return tuple(installed.split())
    chosen = environ["CUDA_VISIBLE_DEVICES"].replace(",", " ").split()
    return tuple(gpu for gpu in chosen if gpu in installed.split() or gpu.startswith(("GPU-", "MIG-")))


def visible_neuron_cores(environ: Mapping[str, str]) -> tuple[str, ...]:
    """The cores in NEURON_RT_VISIBLE_CORES or, without it, the driver's cores up to NEURON_RT_NUM_CORES."""
    ranges = re.findall(r"([0-9]{1,4})(?:-([0-9]{1,4}))?", environ.get("NEURON_RT_VISIBLE_CORES", ""))
    cores = [core for first, last in ranges for core in range(int(first), int(last or first) + 1)]
    if not cores:
        most = environ.get("NEURON_RT_NUM_CORES", "")
        cores = list(range(_num_neuron_cores(environ)))[: int(most) if most.isdecimal() else None]
    return tuple(f"{NEURON_PREFIX}{core}" for core in cores)


def _num_neuron_cores(environ: Mapping[str, str]) -> int:
    command = [shutil.which("neuron-ls", path=environ.get("PATH")) or "/opt/aws/neuron/bin/neuron-ls", "--json-output"]
    try:
        listing = subprocess.run(command, env=environ, capture_output=True, timeout=30, check=True).stdout
        return sum(device["nc_count"] for device in json.loads(listing))
    except (OSError, subprocess.SubprocessError, ValueError, LookupError, TypeError):
        return 0


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """This process's cgroup folder and its ancestors, in version 1 and 2. Some may not be visible in a container."""
    for line in _read(root / "proc/self/cgroup").strip().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _file_cache(group: Path) -> int:
    stats = dict(line.split() for line in _read(group / "memory.stat").splitlines())
    return sum(int(stats.get(f"total_{key}", stats.get(key, 0))) for key in ("active_file", "inactive_file"))


def _numbers(*paths: Path) -> list[int]:
    """The integers in these files; none if one says "max"."""
    try:
        return [int(word) for path in paths for word in _read(path).split()]
    except ValueError:
        return []


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


@contextmanager
def memory_file(name: str) -> Iterator[int | None]:
    """Gives the descriptor of an empty file in memory, or None where the system allows no large one."""
    # Many builds of Python lack os.memfd_create.
    file = ctypes.CDLL(None).memfd_create(name.encode(), _MFD_CLOEXEC) if CAN_SHARE_WEIGHTS else -1
    is_limited = 0 <= resource.getrlimit(resource.RLIMIT_FSIZE)[0] < _LARGEST_WEIGHTS
    try:
        yield None if file < 0 or is_limited else file
    finally:
        if file >= 0:
            os.close(file)
