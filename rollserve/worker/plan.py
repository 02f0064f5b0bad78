"""Decides what a model's worker will be. `serve` loads the resulting plan, and `check` prints it."""

import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from rollserve.config.adapters import Adapter
from rollserve.config.model import ModelConfig
from rollserve.errors import StartupError
from rollserve.handlers.backend import BackendPlan, LoadContext
from rollserve.handlers.choice import check_engine, plan_backend
from rollserve.handlers.staging import Staging, with_local_weights
from rollserve.host import NEURON_PREFIX
from rollserve.worker.djl import loader
from rollserve.worker.djl.adapter_hooks import AdapterHooks
from rollserve.worker.djl.formatters import Formatters
from rollserve.worker.djl.tabular import plan_tabular
from rollserve.worker.loop import PrepareChange, Service
from rollserve.worker.startup_adapters import plan_adapters
from rollserve.worker.text.replies.formats import advise


@dataclass(frozen=True)
class Plan:
    context: LoadContext  # Its option.model_id is a local folder or a Hub id.
    code: loader.UserCode | None  # model.py, or the module that option.entryPoint names
    backend: BackendPlan | None  # None if that code loads the model itself
    adapters: list[Adapter]  # to register at start-up

    def load(self) -> Service:
        if self.code:
            return loader.load_service(self.code, self.backend.load if self.backend else None, self.context)
        assert self.backend
        return loader.built_in_service(self.backend.load(), Formatters(), self.context)

    def adapter_changes(self, service: Service) -> PrepareChange:
        if not (self.code and self.code.module) or self.code.role == "backend":
            return service.prepare_change
        return AdapterHooks(self.code.module, service, self.context, is_handler=self.code.loads_model).prepare_change


def make_plan(context: LoadContext, staging: Staging) -> Plan:
    """Raises StartupError for everything that can be known to fail without the weights' values.

    It prepares this process for the model and imports the model's code, but calls none of that code's functions.
    """
    notes = context.notes
    _claim_neuron_cores(context.placement.gpus)
    notes.begin("access")
    context = with_local_weights(context, staging)
    notes.begin("packages")
    if context.model.folder:
        _enter(Path(context.model.folder), context, staging)
    notes.begin("code")
    check_engine(context.model)
    _check_script(context.model)
    code = loader.find_code(context)
    if code and code.summary:
        notes.ok(code.summary)
    backend = _plan_backend(context, code)
    if backend and backend.tokenizer is not None:
        notes.begin("chat")
        advise(context.model.settings, backend.tokenizer)
    return Plan(context, code, backend, plan_adapters(context, backend))


def _plan_backend(context: LoadContext, code: loader.UserCode | None) -> BackendPlan | None:
    if code and code.loads_model:
        return None
    if code and code.role == "tabular":
        return BackendPlan(load=plan_tabular(code.framework, code.module, context))
    if code and code.formatters:
        context = replace(context, needs_transformers="the model's formatters are given its tokenizer")
    return plan_backend(context, hooks=code.module if code and code.role == "hooks" else None)


def _claim_neuron_cores(devices: tuple[str, ...]) -> None:
    """This must come before any handler imports Neuron's runtime, which would otherwise take every core."""
    if cores := [name.removeprefix(NEURON_PREFIX) for name in devices if name.startswith(NEURON_PREFIX)]:
        os.environ["NEURON_RT_VISIBLE_CORES"] = f"{cores[0]}-{cores[-1]}" if len(cores) > 1 else cores[0]
        os.environ.pop("NEURON_RT_NUM_CORES", None)


def _enter(folder: Path, context: LoadContext, staging: Staging) -> None:
    """Handlers are ordinary Python: they open files and import their siblings by bare name."""
    os.chdir(folder)
    sys.dont_write_bytecode = True  # The folder belongs to the user.
    for file in filter(Path.is_file, (folder / "requirements.txt", folder / "code" / "requirements.txt")):
        staging.install(file, folder, context.report)


def _check_script(model: ModelConfig) -> None:
    """SageMaker's SDK always sets SAGEMAKER_PROGRAM, and may put the default there whether or not a script exists."""
    name = os.environ.get("SAGEMAKER_PROGRAM")
    if name and name != "inference.py" and model.settings.entrypoint in (None, "sagemaker") and not model.has_user_code:
        raise StartupError(
            f"SAGEMAKER_PROGRAM={name}: the model's folder has no such file, in code/ or at its top. "
            "Check the name, or unset it to serve with the built-in handler."
        )
