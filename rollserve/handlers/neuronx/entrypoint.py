"""Plans and loads a model on the neuronx entrypoint."""

import logging
import os
from pathlib import Path

import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from rollserve.config.model import ModelConfig, ModelSettings
from rollserve.errors import StartupError
from rollserve.handlers.backend import BackendPlan, GenerationBackend, LoadContext
from rollserve.handlers.checkpoint.files import Checkpoint
from rollserve.handlers.neuronx.compiled import REMEDY, CompiledModel, Shape
from rollserve.handlers.neuronx.nxdi import NxdiModel
from rollserve.handlers.neuronx.slots import SlotEngine
from rollserve.handlers.neuronx.tnx import TnxModel
from rollserve.handlers.vendor.model import check_decoder, limits_for, vendor_plan
from rollserve.host import NEURON_PREFIX

logger = logging.getLogger(__name__)

_Loader = type[CompiledModel]
_LOADERS: dict[str, _Loader] = {"nxdi": NxdiModel, "tnx": TnxModel}  # in order of preference
_DEFAULT_WINDOW = 2048  # Every slot holds a whole window, so the model's full window rarely fits.
_SMALLEST_BUCKET = 128
_INT8 = ("int8", "bitsandbytes8")  # The second is DJL 0.25's name for static_int8.


def plan_backend(model: Checkpoint, context: LoadContext) -> BackendPlan:
    _configure_compiler(context.model)
    settings = context.model.settings
    loaders = _installed_loaders(settings)
    settings.require_quantize_in(*_INT8)
    if settings.pipeline_parallel_degree > 1:
        problem = "Neuron splits a model by option.tensor_parallel_degree alone."
        raise settings.refusal("pipeline_parallel_degree", problem)
    loader = _choose_loader(loaders, model, settings)
    check_decoder(model, settings, "neuronx")
    num_cores = sum(name.startswith(NEURON_PREFIX) for name in context.placement.gpus)
    if not num_cores:
        raise StartupError(
            "The neuronx entrypoint needs Neuron cores, and neuron-ls lists none. Run on an Inf2 or Trn1 instance, "
            "and give a container its /dev/neuron* devices; or use option.entryPoint=huggingface."
        )
    limits = limits_for(model.config, settings, default_window=_DEFAULT_WINDOW)
    shape = Shape(
        num_cores,
        num_slots=settings.max_sequences,
        buckets=_buckets(settings, limits.max_total_tokens),
        dtype=_dtype(model, settings),
        int8=_wants_int8(settings),
        fuse_qkv=settings.fuse_qkv,
        group_query_attention=settings.group_query_attention,
    )

    def load() -> GenerationBackend:
        compiled = loader(model.fetch_folder(), model.config, shape, context)
        sizes = f"{shape.num_slots} slots, buckets of {', '.join(map(str, shape.buckets))} tokens"
        logger.info("%s on %d Neuron cores, in %s: %s", loader.library.label, num_cores, shape.dtype, sizes)
        return model.served_by(SlotEngine(compiled, shape, limits, settings.max_prefill_tokens))

    return vendor_plan(model, load)


def _installed_loaders(settings: ModelSettings) -> list[_Loader]:
    loaders, problems = [], []
    for name, loader in _LOADERS.items():
        if settings.model_loader in ("auto", name):
            try:
                loader.library.load()
                loaders.append(loader)
            except StartupError as error:
                problems.append(str(error).removesuffix(REMEDY))
    if not loaders:
        raise StartupError("".join([*problems, REMEDY]))
    return loaders


def _choose_loader(loaders: list[_Loader], model: Checkpoint, settings: ModelSettings) -> _Loader:
    """Reads the raw config.json, since these libraries pin a transformers that may not know the model type."""
    model_type = str(model.raw_config.get("model_type"))
    able = [loader for loader in loaders if model_type in loader.model_types()]
    if not able:
        lists = "; ".join(f"{loader.library.label} serves {', '.join(loader.model_types())}" for loader in loaders)
        elsewhere = (
            "The huggingface entrypoint serves it on a CPU or a GPU, and vllm, trtllm and openvino may."
            if model_type in CONFIG_MAPPING
            else f"The installed transformers {transformers.__version__} does not know it either."
        )
        raise StartupError(
            f"{model.name} has model_type {model_type!r}, which cannot be served on Neuron with a rolling batch: "
            f"{lists}. {elsewhere}"
        )
    needs_tnx = {
        settings.quantization_field if settings.quantization else "dtype": _wants_int8(settings),
        "group_query_attention": settings.group_query_attention,
    }
    field = next(filter(needs_tnx.get, needs_tnx), None)
    if field and TnxModel not in able:
        label = able[0].library.label
        raise settings.refusal(field, f"this needs transformers-neuronx, and {label} serves. Remove it.")
    return TnxModel if field else able[0]


def _wants_int8(settings: ModelSettings) -> bool:
    return settings.quantization in _INT8 or settings.dtype == "int8"


def _dtype(model: Checkpoint, settings: ModelSettings) -> str:
    if settings.dtype not in ("auto", "int8"):
        return settings.dtype
    return {"float16": "fp16", "bfloat16": "bf16"}.get(model.saved_dtype, "fp32")


def _buckets(settings: ModelSettings, window: int) -> tuple[int, ...]:
    """The last bucket is the window, so every admitted prompt has a bucket."""
    if settings.buckets and settings.buckets[-1] > window:
        raise settings.refusal("buckets", f"expected no more than the window of {window} (option.n_positions).")
    lengths = settings.buckets or (_SMALLEST_BUCKET << shift for shift in range(window.bit_length()))
    return (*(length for length in lengths if length < window), window)


def _configure_compiler(model: ModelConfig) -> None:
    settings = model.settings
    flags = {
        f"-O{settings.optimize_level}": settings.optimize_level,
        "--enable-mixed-precision-accumulation": settings.mixed_accumulation,
        "--enable-saturate-infinity": settings.saturate_infinity,
    }
    present = os.environ.get("NEURON_CC_FLAGS", "").split()
    if added := [flag for flag, is_wanted in flags.items() if is_wanted and flag not in present]:
        os.environ["NEURON_CC_FLAGS"] = " ".join([*present, *added])
    if path := settings.compiled_graph_path:
        url = path if "://" in path else str(Path(model.folder or ".", path).resolve())
        os.environ["NEURON_COMPILE_CACHE_URL"] = url
