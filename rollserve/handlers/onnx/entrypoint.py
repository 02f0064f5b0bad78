"""Plans and loads an ONNX file that takes tensors, or that classifies images."""

from collections.abc import Callable
from functools import partial
from typing import Any

from rollserve.config.tasks import IMAGES, TENSORS
from rollserve.errors import StartupError
from rollserve.handlers import examples
from rollserve.handlers.backend import BackendPlan, HandlerBackend, LoadContext, Response
from rollserve.handlers.checkpoint.hub import ModelSource
from rollserve.handlers.checkpoint.onnx import choose_onnx_file, open_session, refuse_jvm_formats
from rollserve.handlers.huggingface.translators import jvm_refusal
from rollserve.handlers.onnx import images, tensors
from rollserve.protocol import Invocation


def plan_backend(context: LoadContext) -> BackendPlan:
    settings, notes = context.model.with_settings(engine="OnnxRuntime").settings, context.notes
    notes.begin("access")
    source = ModelSource(context)
    folder = source.fetch_config()
    notes.begin("model")
    files = source.sizes(folder)
    file = choose_onnx_file(files, folder.name, settings)
    if file is None:
        refuse_jvm_formats(files, source.name)
        raise StartupError(f"{source.name} has no ONNX file, and only those take tensors. Export the model to ONNX.")
    task = settings.named_task or TENSORS
    if task not in (TENSORS, IMAGES):
        raise StartupError(f"The onnx entrypoint does not do {task}. Use option.entryPoint=huggingface.")
    settings.refuse_unsupported_arguments()
    settings.require_quantize_in()
    stacks = settings.batchifier == "stack"
    answer: Callable[[Any, Invocation], Response] = partial(tensors.answer, stacks=stacks)
    if task == IMAGES:
        answer = images.Classifier(folder, settings).answer
    notes.ok(f"{file}, for {task} on ONNX Runtime")

    def load() -> HandlerBackend:
        session = open_session(source.fetch_weights(f"{file}*") / file, context.placement)

        def respond(invocation: Invocation) -> Response:
            try:
                return answer(session, invocation)
            except Exception as error:
                return jvm_refusal(error)

        example = tensors.example(session, stacks=stacks) if task == TENSORS else examples.NEEDS_A_FILE
        return HandlerBackend(lambda invocations: list(map(respond, invocations)), example=example)

    return BackendPlan(load=load, task=task)
