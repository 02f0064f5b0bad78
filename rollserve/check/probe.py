"""`python -m rollserve.check.probe FD`: makes a worker's plan, and describes it in place of loading it.

It reads a ProbeRequest from its standard input, and writes a line to FD for each finding.
"""

import gc
import os
import platform
import sys
from pathlib import Path

import msgspec

from rollserve import __version__
from rollserve.check.describe import describe
from rollserve.check.findings import END, ProbeRequest, Recorder, UncheckedError
from rollserve.check.imports import check_imports
from rollserve.config.secrets import shown_location
from rollserve.errors import StartupError
from rollserve.handlers.backend import LoadContext
from rollserve.handlers.staging import Staging
from rollserve.handlers.user_code.remedies import PackageError, described
from rollserve.sources import requirements
from rollserve.sources.cache import Report
from rollserve.sources.outline import outline_folder, too_large
from rollserve.worker.plan import make_plan


class Probe(Staging):
    """It fetches no weights and installs no packages, so it must not blame the model for what that leaves missing."""

    def __init__(self, request: ProbeRequest, notes: Recorder) -> None:
        self._request, self._notes = request, notes
        self._lacks_weights = False
        self._pending: list[Path] = []  # the requirements that have not been installed

    def run(self) -> None:
        request, notes = self._request, self._notes
        context = LoadContext(
            request.model, request.placement, lambda _: None, notes, request.num_workers, request.reserved_bytes
        )
        with notes.recording("worker"):
            notes.ok(f"rollserve {__version__} on Python {platform.python_version()} ({sys.executable})")
            try:
                plan = make_plan(context, self)
            except (Exception, SystemExit) as error:
                raise self._explained(error) from None
            check_imports(plan, self._pending, notes)
            describe(plan, notes)

    def fetch(self, location: str, report: Report) -> Path:
        if folder := outline_folder(location, Path(self._request.scratch), report):
            self._notes.ok(f"{shown_location(location)} can be read")
            return folder
        self._notes.add("unchecked", "access", too_large(location))
        self._lacks_weights = True
        return Path(self._request.scratch)

    def install(self, file: Path, model_folder: Path, report: Report) -> None:
        if self._request.may_install or requirements.is_installed(file):
            super().install(file, model_folder, report)
            self._notes.ok(f"{file} is installed")
        else:
            self._notes.add("unchecked", "packages", f"{file} is not installed yet. Add --install to try it.")
            self._pending.append(file)

    def _explained(self, error: BaseException) -> BaseException:
        if self._notes.topic == "model" and self._lacks_weights:
            return UncheckedError("The checkpoint is in the archive that was not opened.")
        if self._notes.topic == "model" and self._pending:
            return UncheckedError(f"{error} The model's requirements may change that; add --install.")
        if isinstance(error, PackageError) and self._pending:
            return UncheckedError(f"{error} Its requirements may provide that already; add --install.")
        if self._notes.topic != "code" or isinstance(error, StartupError):
            return error
        problem = described(error, self._request.model.folder)
        if self._pending and isinstance(error, ImportError):
            return UncheckedError(f"{problem} Its requirements may provide that; add --install.")
        if self._request.is_outline and not isinstance(error, ImportError | SyntaxError):
            return UncheckedError(f"{problem} If it reads weights, check a local copy of the folder.")
        return StartupError(f"{problem} Correct it.")


def main() -> None:
    gc.disable()  # It only slows the imports of this short-lived process.
    with os.fdopen(int(sys.argv.pop(1)), "wb", buffering=0) as results:
        request = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=ProbeRequest)
        Probe(request, Recorder(lambda finding: results.write(msgspec.json.encode(finding) + b"\n"))).run()
        results.write(END + b"\n")
    os._exit(0)  # The model's code may have left threads running.


if __name__ == "__main__":
    main()
