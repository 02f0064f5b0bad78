"""Opens a model's files as the kind of checkpoint that they are."""

from rollserve.handlers.backend import LoadContext
from rollserve.handlers.checkpoint.files import Checkpoint
from rollserve.handlers.checkpoint.hub import ModelSource


def open_checkpoint(context: LoadContext) -> Checkpoint:
    source = ModelSource(context)
    folder = source.fetch_config()
    if not source.gguf_files:
        return Checkpoint(context, source, folder)
    from rollserve.handlers.checkpoint.gguf import GgufCheckpoint  # Other models are spared its imports.

    return GgufCheckpoint(context, source, folder)
