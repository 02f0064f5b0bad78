"""Plans a model that a script's hooks serve, or the toolkit's defaults."""

import dataclasses
import logging
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import cast

from rollserve.handlers import examples
from rollserve.handlers.backend import BackendPlan, HandlerBackend, LoadContext, PipelineBackend
from rollserve.handlers.sagemaker import toolkits
from rollserve.handlers.sagemaker.context import Context
from rollserve.handlers.sagemaker.hooks import PARAMETERS, Hook, find_hooks
from rollserve.handlers.sagemaker.transform import Transformer
from rollserve.handlers.user_code.importing import import_file
from rollserve.handlers.user_code.remedies import explained

logger = logging.getLogger(__name__)


def plan_backend(
    context: LoadContext, module: ModuleType | None, plan_default: Callable[[LoadContext], BackendPlan]
) -> BackendPlan:
    """Uses the hooks of `module` or of the model's script. Without a model_fn, `plan_default` plans a pipeline."""
    if module is None and (script := context.model.sagemaker_script):
        toolkits.offer()
        with explained(context.model.folder):
            module = import_file(script, Path(context.model.folder or "."))
    hooks = _hooks_of(module, context) if module else {}
    described = f"{', '.join(hooks)} from {module.__file__}" if module and hooks else "the defaults"
    context.notes.ok(f"SageMaker hooks: {described}")
    context.notes.begin("access")
    fetch_weights = _locate_weights(context)
    default = None
    if "model_fn" not in hooks:
        given_model = sorted(hooks.keys() & {"predict_fn", "transform_fn"})
        reason = f"{given_model[0]} is given the model" if given_model else context.needs_transformers
        unbatched = context.model.with_settings(rolling_batch="disable")
        default = plan_default(dataclasses.replace(context, model=unbatched, needs_transformers=reason))

    def load() -> HandlerBackend:
        model_dir = str(fetch_weights())
        hook_context = Context(context, model_dir)
        if default:
            model = cast(PipelineBackend, default.load()).pipeline
        else:
            context.report("calling model_fn")
            with explained(context.model.folder):
                model = hooks["model_fn"](hook_context, model_dir)
        transformer = Transformer(hooks, hook_context, model, context)
        step_tokens = 0 if hooks else getattr(model, "step_tokens", 0)
        example = examples.for_task(default.task, model) if default else None
        return HandlerBackend(transformer.handle, transformer.steps, step_tokens, example)

    return dataclasses.replace(default, load=load) if default else BackendPlan(load=load)


def _hooks_of(module: ModuleType, context: LoadContext) -> dict[str, Hook]:
    """A script without hooks is usually a mistake, but the toolkit served it."""
    if context.model.settings.container.answers_as_pipelines and not vars(module).keys() & PARAMETERS:
        logger.warning("%s has none of the hooks %s, so the defaults serve", module.__file__, ", ".join(PARAMETERS))
        return {}
    return find_hooks(module)


def _locate_weights(context: LoadContext) -> Callable[[], Path]:
    """Checks that model_fn's folder is reachable, and returns the function that fetches it."""
    if not context.model.settings.model_id:
        return lambda: Path(context.model.folder or ".")
    from rollserve.handlers.checkpoint.hub import ModelSource

    source = ModelSource(context, finds_gguf=False)
    source.fetch_config()
    return source.fetch_weights
