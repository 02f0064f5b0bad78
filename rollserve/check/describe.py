"""A plan's back-end, as findings. Only an adapter's values and code can still block the start here."""

from importlib import metadata
from pathlib import Path
from typing import Any

from rollserve.check.findings import Recorder
from rollserve.config.adapters import files_of
from rollserve.engine.interface import MemoryEstimate
from rollserve.errors import AdapterError
from rollserve.handlers.backend import LoadContext
from rollserve.sources.outline import is_outline
from rollserve.worker.djl.adapter_code import formatters_of
from rollserve.worker.plan import Plan
from rollserve.worker.text.replies.formats import PLAIN, Formats


def describe(plan: Plan, notes: Recorder) -> None:
    backend, settings = plan.backend, plan.context.model.settings
    if plan.adapters:
        _describe_adapters(plan, notes)
    if not (backend and backend.model_type):
        return
    if backend.needs_transformers:
        versions = " and ".join(f"{name} {metadata.version(name)}" for name in ("transformers", "torch"))
        notes.add("ok", "model", f"{backend.model_type}, with {versions}, because {backend.needs_transformers}")
    else:
        notes.add("ok", "model", f"{backend.model_type}, without torch and transformers")
    if backend.tokenizer is not None:
        _describe_chat(backend.tokenizer, Formats.of(settings), notes)
    if not backend.runner:
        _describe_vendors_memory(backend.stored_bytes, plan.context, notes)
        return
    if not backend.are_shapes_checked:
        notes.add("unchecked", "weights", "Only loading them can tell whether they fit config.json.")
    batches = f"dynamic batches of up to {settings.batch_size}"
    batches = batches if backend.tokenizer is None else f"a rolling batch of up to {settings.max_sequences}"
    if backend.runner == "native" and backend.tokenizer is None:
        batches = "steps that requests share"
    notes.add("ok", "runner", "; ".join([f"{backend.runner}, for {backend.task} in {batches}", *backend.reasons]))
    if backend.memory:
        _describe_memory(backend.memory, plan.context.num_workers, notes)
    else:
        notes.add("unchecked", "memory", "The Hub does not say how large the weights are. Check a local copy.")


def _describe_adapters(plan: Plan, notes: Recorder) -> None:
    """Planning has compared their shapes with the base's. Their values are read here, as they would be in loading."""
    if not (open_adapter := plan.backend and plan.backend.open_adapter):
        notes.add("unchecked", "adapters", f"The model's code loads its {len(plan.adapters)} adapters.")
        return
    from rollserve.engine.adapters.update import check_values

    for adapter in plan.adapters:
        if any(map(is_outline, files_of(Path(adapter.folder)))):
            notes.add("unchecked", "adapters", f"The weights of {adapter.name} were not fetched. Check a local copy.")
            continue
        try:
            check_values(lora := open_adapter(Path(adapter.folder)))
            if adapter.has_code:
                formatters_of(adapter, plan.context.model.settings)
        except AdapterError as error:
            notes.add("blocker", "adapters", adapter.refusal(error))
        else:
            notes.add("ok", "adapters", f"{adapter.name} fits: rank {lora.rank}, in {len(lora.changes)} layers")


def _describe_memory(memory: MemoryEstimate, num_workers: int, notes: Recorder) -> None:
    text = f"{memory.weights >> 20} MB of weights"
    if memory.window:
        text += f" and {memory.window_bytes >> 20} MB of KV cache for a window of {memory.window} tokens"
    sharing = ". They share the weights" if memory.is_shared else ""
    text += f", in each of {num_workers} workers{sharing}" if num_workers > 1 else ""
    notes.add(
        "ok", "memory", f"{text}; {memory.free >> 20} MB of {memory.place} are free", memory.weights_of(num_workers)
    )
    if memory.remedy:
        cut = f"room for about {memory.fitted_window} tokens, so the context window will be cut to that"
        notes.add("warning", "memory", f"The KV cache has {cut}. {memory.remedy} to have all of it.")


def _describe_vendors_memory(size: int, context: LoadContext, notes: Recorder) -> None:
    """A vendor's library converts weights and sizes its cache in its own way, so this can only warn."""
    import torch

    from rollserve.engine.sizing import free_memory

    if not size or (context.placement.gpus and not torch.cuda.is_available()):
        notes.add("unchecked", "memory", "Only the entrypoint's library can tell what fits. Start the server to see.")
        return
    place, free = free_memory(context.placement.gpus, context.model.settings.gpu_memory_utilization)
    text = f"The weights are {size >> 20} MB as stored, and {free >> 20} MB of {place} are free"
    if size <= free:
        notes.add("ok", "memory", f"{text}; the library sizes the KV cache", size)
    else:
        notes.add("warning", "memory", f"{text}. Raise option.tensor_parallel_degree, or set option.quantize.")


def _describe_chat(tokenizer: Any, formats: Formats, notes: Recorder) -> None:
    from rollserve.worker.text import chat  # It imports numpy, which the model's requirements may pin.

    if problem := chat.why_chat_fails(tokenizer):
        notes.add("warning", "chat", problem)
    else:
        can_choose = formats.calls_for(tokenizer.get_chat_template(tools=[])) is not PLAIN
        notes.add("ok", "chat", f"the template works; tool calls {'are read' if can_choose else 'must be forced'}")
