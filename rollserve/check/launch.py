"""Runs the probe where a worker would run: under the model's interpreter, with its environment and its devices."""

import contextlib
import os
import subprocess
import sys
import tempfile
from typing import IO

import msgspec

from rollserve import reaper
from rollserve.check.findings import END, Finding, ProbeRequest, Recorder
from rollserve.frontend.fleet.process import worker_environment

_TIMEOUT_S = 120

_LAST_LINE_BYTES = 2000


def run_probe(request: ProbeRequest) -> list[Finding]:
    """Findings are written to a file as they are made, so a probe that dies leaves those that it had."""
    settings = request.model.settings
    python = settings.python_executable or sys.executable
    timeout_s = settings.loading_timeout_s if request.may_install else min(settings.loading_timeout_s, _TIMEOUT_S)
    findings: list[Finding] = []
    notes = Recorder(findings.append)
    with tempfile.TemporaryFile() as results, tempfile.TemporaryFile() as output:
        try:
            code = _run(python, request, results, output, timeout_s)
        except OSError as error:
            refusal = settings.refusal("python_executable", f"cannot run {python}: {error.strerror}. Check the path.")
            notes.add("blocker", "worker", str(refusal))
            return findings
        results.seek(0)
        lines = results.read().splitlines()
        findings += (msgspec.json.decode(line, type=Finding) for line in lines if line != END)
        if END in lines:
            return findings
        if code is None:
            notes.add(
                "unchecked",
                "worker",
                f"The remaining checks did not finish in {timeout_s:g} s. If the model's code loads weights when it "
                "is imported, move that into model_fn or handle; otherwise check the network.",
            )
        else:
            ending = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
            remedy = "Look at what the model's code does when it is imported."
            remedy = remedy if findings else "Install this version of rollserve for that interpreter."
            notes.add("blocker", "worker", f"{python} {ending}{_last_line(output)}. {remedy}")
    return findings


def _run(python: str, request: ProbeRequest, results: IO[bytes], output: IO[bytes], timeout_s: float) -> int | None:
    """The exit code, or None if it ran out of time."""
    tag = reaper.new_tag()
    with (
        reaper.guarded(),
        subprocess.Popen(
            [python, "-P", "-m", "rollserve.check.probe", str(results.fileno())],
            pass_fds=[results.fileno()],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=worker_environment(request.model.settings, request.placement) | {reaper.VARIABLE: tag},
            start_new_session=True,
        ) as probe,
    ):
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                probe.communicate(msgspec.msgpack.encode(request), timeout_s)
            return probe.returncode
        finally:
            probe.kill()
            reaper.end(tag)  # whatever the model's code started


def _last_line(output: IO[bytes]) -> str:
    output.seek(max(0, output.seek(0, os.SEEK_END) - _LAST_LINE_BYTES))
    line = output.read().decode(errors="replace").strip().rpartition("\n")[2]
    return f" ({line})" if line else ""
