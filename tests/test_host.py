import os
import subprocess
import sys

import pytest

from rollserve import host

MB = 1 << 20


def fake_root(root, cgroup, files):
    for name, text in {"proc/self/cgroup": cgroup, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("cgroup", "files", "expected"),
    [
        ("0::/", {"cpu.max": "100000 100000"}, 1),
        ("0::/", {"cpu.max": "150000 100000"}, 1),
        ("0::/", {"cpu.max": "20000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/pod/app", {"pod/app/cpu.max": "max 100000", "pod/cpu.max": "400000 100000"}, 4),
        ("3:cpu,cpuacct:/docker/1f", {"cpu/cpu.cfs_quota_us": 300000, "cpu/cpu.cfs_period_us": 100000}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64),
        ("", {}, 64),
    ],
)
def test_cpus_follow_the_quota(tmp_path, monkeypatch, cgroup, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert host.usable_cpus(fake_root(tmp_path, cgroup, files)) == expected


@pytest.mark.parametrize(
    ("cgroup", "files"),
    [
        ("0::/", {"memory.max": 500 * MB, "memory.current": 400 * MB, "memory.stat": f"inactive_file {50 * MB}"}),
        (
            "4:memory:/docker/1f",
            {
                "memory/memory.limit_in_bytes": 500 * MB,
                "memory/memory.usage_in_bytes": 400 * MB,
                "memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {20 * MB}\ntotal_active_file {30 * MB}",
            },
        ),
    ],
)
def test_memory_follows_the_limit_and_file_cache_is_free(tmp_path, cgroup, files):
    assert host.available_memory(fake_root(tmp_path, cgroup, files)) == 150 * MB


def test_memory_without_a_limit_is_the_machines(tmp_path):
    assert host.available_memory(fake_root(tmp_path, "0::/", {"memory.max": "max", "memory.current": 1})) > 150 * MB


@pytest.mark.parametrize(
    ("visible", "expected"),
    [(None, ("0", "1", "2")), ("2,0", ("2", "0")), ("", ()), ("-1", ()), ("GPU-8f6a", ("GPU-8f6a",))],
)
def test_gpus_come_from_the_driver(tmp_path, visible, expected):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\nprintf '0\\n1\\n2\\n'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    environ = {"PATH": str(tmp_path)} | ({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
    assert host.visible_gpus(environ) == expected
    assert host.visible_gpus(environ | {"PATH": str(tmp_path / "no-driver")}) == ()


def test_the_front_end_imports_no_model_code():
    code = "import sys, rollserve.cli; print(sorted({'torch', 'transformers', 'numpy'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
