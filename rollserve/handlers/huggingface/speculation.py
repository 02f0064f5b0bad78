"""Plans speculative decoding. It changes no text, so whatever stands in its way draws a warning and nothing more."""

import contextlib
import logging
import os
from dataclasses import replace

from rollserve.config import gguf
from rollserve.config.specs import is_hub_id
from rollserve.config.speculation import DRAFT_MODEL, NGRAM, Speculation
from rollserve.engine.interface import MemoryEstimate
from rollserve.engine.plan import DraftPlan, EnginePlan, SpeculationPlan, plan_engine, require_paged
from rollserve.engine.precision import EXACT, Precision
from rollserve.engine.sizing import estimate_memory
from rollserve.engine.speculation.speculator import MAX_COST
from rollserve.errors import StartupError
from rollserve.handlers.backend import LoadContext
from rollserve.handlers.checkpoint.files import Checkpoint
from rollserve.handlers.checkpoint.opening import open_checkpoint
from rollserve.notes import Notes

logger = logging.getLogger(__name__)

_DETAILS = ("draft_length", "ngram_min", "ngram_max")


def plan_speculation(
    model: Checkpoint, engine: EnginePlan, memory: MemoryEstimate | None, context: LoadContext
) -> SpeculationPlan | None:
    settings = context.model.settings
    context.notes.begin("speculation")
    try:
        if (asked := settings.speculation()) is None:
            if settings.draft_length != "0" and (entry := next(filter(None, map(settings.given.get, _DETAILS)), None)):
                logger.warning("%s: %s has no effect without option.speculative_model", entry.source, entry.shown)
            return None
        plan = _plan(asked, model, engine, memory, context)
    except StartupError as error:
        entry = settings.given[settings.speculation_field]
        logger.warning("%s: %s: serving without speculation. %s", entry.source, entry.key, error)
        return None
    context.notes.ok(f"up to {plan.length} tokens a step, from {'a draft model' if plan.draft else 'n-grams'}")
    return plan


def _plan(
    asked: Speculation, model: Checkpoint, engine: EnginePlan, memory: MemoryEstimate | None, context: LoadContext
) -> SpeculationPlan:
    if asked.implied_method not in (NGRAM, DRAFT_MODEL):
        raise StartupError(f"Only vLLM has the method {asked.method!r}. Use {NGRAM} or {DRAFT_MODEL}.")
    if engine.options.num_gpus:
        raise StartupError("On a GPU only vLLM speculates. Install it, and set option.entryPoint=vllm.")
    require_paged(engine.runner, "The model")
    if asked.implied_method == NGRAM:
        return SpeculationPlan(asked.length, ngram_sizes=asked.ngram_sizes)
    draft = _open_draft(asked, context)
    _check_vocabulary(draft, model)
    plan = _plan_draft(draft, engine)
    if draft.needs_transformers or plan.runner != "native":
        model.require_transformers("the draft model needs them")
    cost = 0.0
    if memory and plan.weights.counts:
        free = memory.free - memory.weights_of(context.num_workers)
        size = estimate_memory(replace(plan, window=0), memory.place, free, context.num_workers).weights
        cost = size / memory.weights
    if cost > MAX_COST:
        raise StartupError(
            f"{draft.name} takes {cost:.0%} of the model's memory, and would be too slow. Use a smaller one."
        )
    return SpeculationPlan(asked.length, draft=DraftPlan(lambda: draft.fetched(plan), cost))


def _open_draft(asked: Speculation, context: LoadContext) -> Checkpoint:
    if not asked.model:
        raise StartupError(f'The method {DRAFT_MODEL} needs a "model". Name one.')
    location = context.locate(asked.model)
    if not (is_hub_id(location) or gguf.on_hub(location) or os.path.exists(location)):  # noqa: PTH110
        raise StartupError(
            "There is no such draft model. Give a folder, a GGUF file, an archive, an s3:// URL or a Hub id."
        )
    model = context.model.with_settings(model_id=location, revision=asked.revision, chat_template=None, quantize=None)
    return open_checkpoint(replace(context, model=model, notes=Notes()))


def _check_vocabulary(draft: Checkpoint, model: Checkpoint) -> None:
    """Models of one family often differ in their added tokens, which does no harm."""
    drafts, own = (each.light_tokenizer for each in (draft, model))
    added = drafts.added_tokens_decoder.keys() | own.added_tokens_decoder.keys()
    if any(token_id not in added for _, token_id in drafts.get_vocab().items() ^ own.get_vocab().items()):
        raise StartupError(f"{draft.name} has another vocabulary than {model.name}. Use a draft of the same family.")


def _plan_draft(draft: Checkpoint, engine: EnginePlan) -> EnginePlan:
    """A draft need not be exact, so it is quantized where the native runner can compute it."""
    draft.check_quantization()
    options = replace(
        engine.options, runner="auto", precision=EXACT, bitsandbytes_bits=0, max_model_len=None, adapters=None
    )
    with contextlib.suppress(StartupError):
        return plan_engine(*draft.decoder, replace(options, precision=Precision(weights="int8")))
    plan = plan_engine(*draft.decoder, options)
    require_paged(plan.runner, draft.name)
    draft.check_tensors()
    return plan
