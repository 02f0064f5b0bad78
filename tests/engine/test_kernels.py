"""Builds and runs the program in kernels/: here under sanitizers, and for Arm under an emulator."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from rollserve.engine.runners import native
from rollserve.engine.runners.native import _kernels

SOURCES = Path(native.__file__).with_name("csrc")
ARM_TOOLS = ("aarch64-linux-gnu-gcc", "qemu-aarch64")


def build(folder, compiler, *options):
    sources = [*Path(__file__).with_name("kernels").glob("*.c"), *SOURCES.glob("isa_*.c")]
    command = [compiler, "-std=gnu11", "-Wall", "-Werror", "-ffp-contract=off", *options, "-I", SOURCES, *sources]
    subprocess.run([*command, "-lm", "-o", folder / "check"], check=True)
    return folder / "check"


def checked(*command):
    result = subprocess.run(command, capture_output=True, text=True, env={"ASAN_OPTIONS": "detect_leaks=0"})
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.split()


def test_the_kernels_under_sanitizers(tmp_path):
    program = build(tmp_path, "cc", "-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
    assert checked(program) == [name + "+bf16" * _kernels.has_bfloat16(name) for name in _kernels.instruction_sets()]


@pytest.mark.skipif(platform.machine() == "aarch64" or not all(map(shutil.which, ARM_TOOLS)), reason=f"{ARM_TOOLS}")
def test_the_kernels_for_arm(tmp_path):
    program, qemu = build(tmp_path, ARM_TOOLS[0], "-O2", "-static"), shutil.which(ARM_TOOLS[1])
    assert checked(qemu, "-cpu", "max", program) == ["neon+bf16", "portable"]
    assert checked(qemu, "-cpu", "neoverse-n1", program) == ["neon", "portable"]
    assert checked(qemu, "-cpu", "cortex-a72", program) == ["portable"]
