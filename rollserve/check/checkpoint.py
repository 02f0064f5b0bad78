"""The probe's checks of a built-in entrypoint and its checkpoint."""

import contextlib
import importlib

import torch
import transformers

from rollserve.check.findings import BlockedError, Notes, Question
from rollserve.errors import InvalidRequestError, StartupError
from rollserve.handlers.backend import LoadContext
from rollserve.handlers.checkpoint import Checkpoint
from rollserve.handlers.forecast import Fit, Forecast, device_room
from rollserve.handlers.pipelines.tasks import choose_task
from rollserve.handlers.weights import WeightFiles
from rollserve.protocol import Chat
from rollserve.worker import tools
from rollserve.worker.chat import render_chat

_MB = 1 << 20
_LIBRARIES = f"transformers {transformers.__version__} and torch {torch.__version__}"


def check_checkpoint(name: str, context: LoadContext, question: Question, notes: Notes, *, is_settled: bool) -> None:
    """Unless `is_settled`, the model's requirements may yet replace the libraries."""
    settings = context.model.settings
    notes.add("ok", "entrypoint", name)
    for problem in settings.problems:
        notes.add("blocker", "settings", problem)
    for entry in settings.unread_by(name):
        notes.add("warning", "settings", f"{entry.source}: {entry.shown} has no effect on the {name} entrypoint")
    with notes.checking("access"):
        model = Checkpoint(context)
    if not model.name.startswith(question.scratch) and not (question.is_outline and not settings.model_id):
        commit = model.source.commit
        notes.add(
            "ok", "access", f"{model.name} is on the Hub, at {commit}" if commit else f"{model.folder} can be read"
        )

    with notes.checking("model"):
        try:
            importlib.import_module(f"rollserve.handlers.{name}").preflight(context)
        except StartupError as error:
            if is_settled:
                raise
            notes.add("unchecked", "model", f"{error} The model's requirements may change that; add --install.")
            raise BlockedError from error
        notes.add("ok", "model", f"{model.raw_config.get('model_type') or 'built ahead'}, with {_LIBRARIES}")

    if name == "huggingface":
        _check_ours(model, context, question, notes)
    else:
        _check_chat(model, notes)
        _check_vendors_memory(model, context, notes)


def _check_ours(model: Checkpoint, context: LoadContext, question: Question, notes: Notes) -> None:
    settings = context.model.settings
    task = choose_task(model.folder, model.config, settings, model.name)
    forecast = Forecast(model, task, context)
    if forecast.uses_engine:
        _check_chat(model, notes)
    with notes.checking("weights"):
        _ = forecast.weights
    with notes.checking("runner"):
        runner, reasons = forecast.runner
    batching = "a rolling batch of" if forecast.uses_engine else "dynamic batches of"
    size = settings.max_sequences if forecast.uses_engine else settings.batch_size
    notes.add("ok", "runner", "; ".join([f"{runner}, for {task} in {batching} up to {size}", *reasons]))
    with notes.checking("memory"):
        fit = forecast.fit(question.num_workers, question.taken_bytes)
    if fit is None:
        notes.add("unchecked", "memory", "The Hub does not say how large the weights are. Check a local copy.")
    else:
        _note_fit(fit, question.num_workers, notes, is_cache_set=bool(settings.kv_cache_mb))


def _note_fit(fit: Fit, num_workers: int, notes: Notes, *, is_cache_set: bool) -> None:
    text = f"{fit.weights // _MB} MB of weights"
    text += f" and {fit.window_bytes // _MB} MB of KV cache for a window of {fit.window} tokens" if fit.window else ""
    text += f", in each of {num_workers} workers" if num_workers > 1 else ""
    notes.add("ok", "memory", f"{text}; {fit.room // _MB} MB of {fit.place} are free", fit.weights * num_workers)
    if fit.is_window_cut:
        remedy = "Raise option.kv_cache_mb" if is_cache_set else "Give the server more memory or fewer workers"
        notes.add(
            "warning",
            "memory",
            f"The KV cache has room for about {fit.num_cached_tokens} tokens, so the context window will be cut to "
            f"that. {remedy} to have all of it.",
        )


def _check_vendors_memory(model: Checkpoint, context: LoadContext, notes: Notes) -> None:
    """Their libraries convert weights and size caches in ways of their own, so this can only warn."""
    try:
        weights = WeightFiles.of(model).measure()
    except StartupError:  # exported or compiled ahead
        weights = None
    if weights is None or (context.placement.gpus and not torch.cuda.is_available()):
        notes.add("unchecked", "memory", "Only the entrypoint's library can tell what fits. Start the server to see.")
        return
    size, (place, room) = weights.num_bytes(), device_room(context)
    text = f"The weights are {size // _MB} MB as stored, and {room // _MB} MB of {place} are free"
    if size <= room:
        notes.add("ok", "memory", f"{text}; the library sizes the KV cache", size)
    else:
        notes.add("warning", "memory", f"{text}. Raise option.tensor_parallel_degree, or set option.quantize.")


def _check_chat(model: Checkpoint, notes: Notes) -> None:
    with contextlib.suppress(BlockedError), notes.checking("chat"):
        tokenizer = model.tokenizer
        if not tokenizer.chat_template:
            notes.add(
                "warning",
                "chat",
                "The model has no chat template, so requests with messages will be refused. If clients send those, "
                "set option.chat_template.",
            )
            return
        try:
            render_chat(Chat([{"role": "user", "content": "Hello"}]), tokenizer)
        except InvalidRequestError as error:
            notes.add("warning", "chat", f"{str(error).rstrip('.')}. Correct it, or set option.chat_template.")
            return
        can_choose = tools.convention_of(tokenizer.get_chat_template(tools=[])) is not tools.PLAIN
        notes.add("ok", "chat", f"the template works; tool calls {'are read' if can_choose else 'must be forced'}")
