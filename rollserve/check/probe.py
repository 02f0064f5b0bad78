"""`python -m rollserve.check.probe FD`: takes a worker's first steps, up to where that would fetch or load weights.

It reads a Question from its standard input, and writes a line to FD for each finding.
"""

import contextlib
import dataclasses
import importlib
import os
import platform
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

import msgspec

from rollserve import __version__
from rollserve.check.findings import END, BlockedError, Finding, Notes, Question
from rollserve.config.model import BUILT_IN_ENTRYPOINTS
from rollserve.config.specs import needs_fetching
from rollserve.errors import StartupError
from rollserve.handlers import sagemaker
from rollserve.handlers.backend import LoadContext
from rollserve.sources import requirements
from rollserve.sources.outline import outline_folder, too_large
from rollserve.worker.entrypoints import DJL_LAYER, check_script, entrypoint_name, with_local_weights


class Probe:
    def __init__(self, question: Question, notes: Notes) -> None:
        self._question, self._notes = question, notes
        self._context = LoadContext(question.model, question.placement, lambda _: None)
        self._has_weights = True  # or else they are in an archive that was left closed
        self._lacks_packages = False

    def run(self) -> None:
        self._notes.add(
            "ok", "worker", f"rollserve {__version__} on Python {platform.python_version()} ({sys.executable})"
        )
        self._locate_weights()
        if folder := self._context.model.folder:
            self._enter(Path(folder))
        name, hooks = self._judge_code()
        if not self._has_weights:
            return
        if name == "sagemaker" and "model_fn" not in hooks:
            self._context, name = sagemaker.default_model_context(self._context), "huggingface"
        if name == "sagemaker":
            with self._notes.checking("access"):
                sagemaker.check_access(self._context)
        elif name:
            with self._notes.checking("libraries"):
                from rollserve.check.checkpoint import check_checkpoint
            check_checkpoint(name, self._context, self._question, self._notes, is_settled=not self._lacks_packages)

    def _locate_weights(self) -> None:
        model, notes = self._context.model, self._notes
        location = model.settings.model_id
        with notes.checking("access"):
            if location and needs_fetching(location):
                path = Path(model.folder or ".", os.path.expanduser(location))  # noqa: PTH111
                location = str(path) if os.path.exists(path) else location  # noqa: PTH110
                folder = outline_folder(location, Path(self._question.scratch), self._context.report)
                self._has_weights = folder is not None
                if folder:
                    notes.add("ok", "access", f"{location} can be read")
                else:
                    notes.add("unchecked", "access", too_large(location))
                settings = dataclasses.replace(model.settings, model_id=str(folder or self._question.scratch))
                self._context = dataclasses.replace(self._context, model=dataclasses.replace(model, settings=settings))
            self._context = with_local_weights(self._context)

    def _enter(self, folder: Path) -> None:
        os.chdir(folder)
        sys.dont_write_bytecode = True
        for file in filter(Path.is_file, (folder / "requirements.txt", folder / "code" / "requirements.txt")):
            with self._notes.checking("packages"):
                if self._question.may_install or requirements.is_installed(file):
                    requirements.use_requirements(file, folder, self._context.report)
                    self._notes.add("ok", "packages", f"{file} is installed")
                else:
                    self._lacks_packages = True
                    self._notes.add("unchecked", "packages", f"{file} is not installed yet. Add --install to try it.")

    def _judge_code(self) -> tuple[str | None, list[str]]:
        """The built-in entrypoint that loads the model, if one does, and the SageMaker hooks."""
        context, notes = self._context, self._notes
        model, name = context.model, entrypoint_name(context.model)
        is_built_in = model.settings.entrypoint in (None, *BUILT_IN_ENTRYPOINTS)
        module = None
        with notes.checking("code"), self._importing():
            check_script(model)
            if not is_built_in or (model.folder and Path(model.folder, "model.py").is_file()):
                plan = importlib.import_module(DJL_LAYER).plan_service(context)
                if plan.summary:
                    notes.add("ok", "code", plan.summary)
                if plan.role == "handler":
                    return None, []
                if plan.role == "hooks":
                    name, module = "sagemaker", plan.module
            if name != "sagemaker":
                return name, []
            hooks, summary = sagemaker.judge_script(context, module)
            notes.add("ok", "code", summary)
            return name, list(hooks)

    @contextlib.contextmanager
    def _importing(self) -> Iterator[None]:
        """Says where the user's code failed; and does not blame it for what only the check has left out."""
        try:
            yield
        except StartupError:
            raise
        except (Exception, SystemExit) as error:
            folder = self._context.model.folder or os.curdir
            own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith(folder)]
            where = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
            problem = f"Importing the model's code fails{where}: {type(error).__name__}: {str(error).rstrip('.')}."
            if self._lacks_packages and isinstance(error, ImportError):
                self._notes.add("unchecked", "code", f"{problem} Its requirements may provide that; add --install.")
                raise BlockedError from error
            if self._question.is_outline and not isinstance(error, ImportError | SyntaxError):
                self._notes.add(
                    "unchecked", "code", f"{problem} If it reads weights, check a local copy of the folder."
                )
                raise BlockedError from error
            remedy = "Add the package to requirements.txt." if isinstance(error, ModuleNotFoundError) else "Correct it."
            raise StartupError(f"{problem} {remedy}") from error


def main() -> None:
    with os.fdopen(int(sys.argv.pop(1)), "wb", buffering=0) as answers:

        def answer(finding: Finding) -> None:
            answers.write(msgspec.json.encode(finding) + b"\n")

        with contextlib.suppress(BlockedError):
            Probe(msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Question), Notes(answer)).run()
        answers.write(END + b"\n")
    os._exit(0)  # the model's code may have left threads running


if __name__ == "__main__":
    main()
