"""Decides whether the native runner computes an encoder, and loads it."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from rollserve.engine.plain_config import PlainConfig
from rollserve.engine.precision import QUANTIZED
from rollserve.engine.runners.base import UnsupportedModelError
from rollserve.engine.runners.native.encoder import NativeEncoder, NativeEncoderPlan, Output
from rollserve.handlers.backend import LoadContext
from rollserve.handlers.checkpoint.files import Checkpoint
from rollserve.handlers.huggingface.precision import weight_width

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class NativeSource:
    model: Checkpoint
    output: Output
    context: LoadContext

    @property
    def are_shapes_checked(self) -> bool:
        return self.model.weights.tensors is not None

    def load(self, use: Callable[[NativeEncoder], T], otherwise: Callable[[], T]) -> T:
        """Weights that planning could not list may turn out to need torch."""
        model, context = self.model, self.context
        try:
            plan = NativeEncoderPlan(model.light_config, model.fetch_weights(), self.output)
        except UnsupportedModelError as reason:
            logger.info("%s", passed_over(str(reason), model, context))
            return otherwise()
        threads, shared = context.placement.num_threads, context.shared_weights
        encoder = NativeEncoder(
            plan, num_threads=threads, width=native_width(context), shared=shared, report=context.report
        )
        logger.info("native runner (%s, %d threads)", encoder.description, threads)
        return use(encoder)


def native_width(context: LoadContext) -> str:
    """option.dtype narrows no encoder on a CPU, whichever runner computes it."""
    width = weight_width(context.model.settings)
    return width if width in QUANTIZED else "auto"


def plan_native(model: Checkpoint, output: Output, context: LoadContext) -> NativeSource:
    """Raises UnsupportedModelError with the reason why torch must compute the model."""
    if context.needs_transformers or not isinstance(model.light_config, PlainConfig):
        raise UnsupportedModelError(model.needs_transformers)
    if model.adapter_refusal or model.weights.adapter_stamp:
        raise UnsupportedModelError("the model has an adapter")
    NativeEncoderPlan(model.light_config, model.weights, output)
    return NativeSource(model, output, context)


def passed_over(reason: str, model: Checkpoint, context: LoadContext) -> str:
    """Notes that torch computes the model, and returns the reason as the log gives it."""
    refuse_quantizing(reason, context)
    model.require_transformers(reason)
    return f"not native, because {reason}"


def refuse_quantizing(reason: str, context: LoadContext) -> None:
    """For a model that the native runner does not compute."""
    settings = context.model.settings
    if (width := native_width(context)) in QUANTIZED:
        problem = f"{width} needs the native runner, which does not serve here because {reason}. Remove this."
        raise settings.refusal("quantize" if settings.quantize == width else "dtype", problem)
