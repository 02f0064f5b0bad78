"""Opens a model's files as the kind of checkpoint that they are."""

from importlib.util import find_spec

from rollserve.config.adapters import CONFIG_FILE, WEIGHT_FILES
from rollserve.engine.adapters.lora import read_lora
from rollserve.engine.weights.files import weight_files
from rollserve.errors import StartupError
from rollserve.handlers.backend import LoadContext
from rollserve.handlers.checkpoint.adapted import AdaptedCheckpoint, base_context, refusing
from rollserve.handlers.checkpoint.files import Checkpoint
from rollserve.handlers.checkpoint.hub import ModelSource


def open_checkpoint(context: LoadContext) -> Checkpoint:
    model = _open_files(context)
    if model.source.gguf_files or not (model.folder / CONFIG_FILE).is_file():
        return model
    model.source.fetch_weights(*WEIGHT_FILES)
    is_beside_base = _has_weights(model)
    try:
        with refusing(model.name):
            lora = read_lora(model.folder)
    except StartupError as error:
        if not (is_beside_base and find_spec("peft")):
            raise
        model.adapter_refusal = error  # With peft, transformers applies any kind of adapter to a pipeline's model.
        return model
    try:
        base = model if is_beside_base else _open_files(base_context(context, model, lora))
    except StartupError as error:
        raise StartupError(
            f"{model.name} is an adapter for {lora.config.base_model_name_or_path} (base_model_name_or_path in "
            f"{CONFIG_FILE}), which cannot be opened. {error}"
        ) from error
    if base is not model and not base.source.gguf_files and (base.folder / CONFIG_FILE).is_file():
        raise StartupError(f"The base of the adapter {model.name} has an adapter too. Merge that one first, with PEFT.")
    context.notes.ok(f"{model.name} is a LoRA adapter for {'the weights beside it' if is_beside_base else base.name}")
    return AdaptedCheckpoint(context, model, base, lora)


def _open_files(context: LoadContext) -> Checkpoint:
    source = ModelSource(context)
    folder = source.fetch_config()
    if not source.gguf_files:
        return Checkpoint(context, source, folder)
    from rollserve.handlers.checkpoint.gguf import GgufCheckpoint  # Other models are spared its imports.

    return GgufCheckpoint(context, source, folder)


def _has_weights(model: Checkpoint) -> bool:
    try:
        return bool(weight_files(model.folder, model.raw_config, model.source.hub_sizes))
    except StartupError:
        return False
