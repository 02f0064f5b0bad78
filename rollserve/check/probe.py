"""`python -m rollserve.check.probe FD`: makes a worker's plan, and describes it in place of loading it.

It reads a ProbeRequest from its standard input, and writes a line to FD for each finding.
"""

import gc
import os
import platform
import sys
import traceback
from pathlib import Path

import msgspec

from rollserve import __version__
from rollserve.check.describe import describe
from rollserve.check.findings import END, ProbeRequest, Recorder, UncheckedError
from rollserve.config.secrets import shown_location
from rollserve.errors import StartupError
from rollserve.handlers.backend import LoadContext
from rollserve.handlers.staging import Staging
from rollserve.sources import requirements
from rollserve.sources.cache import Report
from rollserve.sources.outline import outline_folder, too_large
from rollserve.worker.plan import make_plan


class Probe(Staging):
    """It fetches no weights and installs no packages, so it must not blame the model for what that leaves missing."""

    def __init__(self, request: ProbeRequest, notes: Recorder) -> None:
        self._request, self._notes = request, notes
        self._lacks_weights = self._lacks_packages = False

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
            self._lacks_packages = True

    def _explained(self, error: BaseException) -> BaseException:
        if self._notes.topic == "model" and self._lacks_weights:
            return UncheckedError("The checkpoint is in the archive that was not opened.")
        if self._notes.topic == "model" and self._lacks_packages:
            return UncheckedError(f"{error} The model's requirements may change that; add --install.")
        if self._notes.topic != "code" or isinstance(error, StartupError):
            return error
        folder = self._request.model.folder or os.curdir
        own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith(folder)]
        where = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
        problem = f"Importing the model's code fails{where}: {type(error).__name__}: {str(error).rstrip('.')}."
        if self._lacks_packages and isinstance(error, ImportError):
            return UncheckedError(f"{problem} Its requirements may provide that; add --install.")
        if self._request.is_outline and not isinstance(error, ImportError | SyntaxError):
            return UncheckedError(f"{problem} If it reads weights, check a local copy of the folder.")
        remedy = "Add the package to requirements.txt." if isinstance(error, ModuleNotFoundError) else "Correct it."
        return StartupError(f"{problem} {remedy}")


def main() -> None:
    gc.disable()  # It only slows the imports of this short-lived process.
    with os.fdopen(int(sys.argv.pop(1)), "wb", buffering=0) as results:
        request = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=ProbeRequest)
        Probe(request, Recorder(lambda finding: results.write(msgspec.json.encode(finding) + b"\n"))).run()
        results.write(END + b"\n")
    os._exit(0)  # The model's code may have left threads running.


if __name__ == "__main__":
    main()
