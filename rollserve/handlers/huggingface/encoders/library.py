"""Hands a whole model to sentence-transformers, if it has a part that is not computed here."""

import importlib.util
from pathlib import Path
from typing import Any

from rollserve.config.tasks import ENCODER_FIELDS
from rollserve.errors import InvalidRequestError, StartupError
from rollserve.handlers.backend import LoadContext
from rollserve.handlers.huggingface.encoders.chains import Result
from rollserve.handlers.huggingface.encoders.tokens import Reading, Row
from rollserve.handlers.steps import Steps, at_once


def check_library(name: str, part: str, context: LoadContext) -> None:
    settings = context.model.settings
    if not importlib.util.find_spec("sentence_transformers"):
        raise StartupError(
            f"{name} has {part}, which only sentence-transformers computes. Run `pip install sentence-transformers`, "
            "or add that package to the model's requirements.txt."
        )
    if field := next(filter(settings.changes, ENCODER_FIELDS), None):
        raise settings.refusal(field, f"sentence-transformers computes this model, for it has {part}. Remove this.")


class LibraryComputer:
    def __init__(self, folder: Path, context: LoadContext, *, ranks: bool) -> None:
        import sentence_transformers
        import torch

        from rollserve.engine.runners.pretrained import DTYPES

        torch.set_num_threads(context.placement.num_threads)
        settings, has_gpu = context.model.settings, bool(context.placement.gpus)
        kind = sentence_transformers.CrossEncoder if ranks else sentence_transformers.SentenceTransformer
        try:
            self._model = kind(
                str(folder),
                device="cuda" if has_gpu else "cpu",
                trust_remote_code=settings.trust_remote_code,
                model_kwargs={"dtype": DTYPES.get(settings.dtype, "auto") if has_gpu else torch.float32},
                local_files_only=not settings.trust_remote_code,  # A model's code may live in another repository.
            )
        except Exception as error:
            raise StartupError(
                f"sentence-transformers cannot load {folder}: {str(error).rstrip('.')}. Check the model's files; "
                "if it comes with code of its own, read that, and set option.trust_remote_code=true."
            ) from error
        self._ranks = ranks
        self.max_length: int | None = getattr(self._model, "max_seq_length", None)
        self.pooling: str | None = None
        self.model, self.tokenizer = self._model.transformers_model, getattr(self._model[0], "tokenizer", None)
        if not ranks:  # The embedder does both of these, as each request asks.
            self._model.truncate_dim = None
            if type(self._model[-1]).__name__ == "Normalize":
                del self._model[-1]

    def compute(self, rows: list[Row], reading: Reading) -> Steps[list[Result]]:
        return at_once(self._compute)(rows, reading)

    def _compute(self, rows: list[Row], reading: Reading) -> list[Result]:
        import torch

        run = self._model.predict if self._ranks else self._model.encode
        options = {"activation_fn": torch.nn.Identity()} if self._ranks else {}
        results: torch.Tensor = run(
            self._inputs(rows), convert_to_tensor=True, show_progress_bar=False, **_arguments(reading), **options
        )
        mask = self._model.preprocess(self._inputs(rows), **_arguments(reading)).get("attention_mask")
        counts = [0] * len(rows) if mask is None else mask.reshape(len(rows), -1).sum(1).tolist()
        return list(map(Result, results.reshape(len(rows), -1).float().cpu().numpy(), counts))

    def decode(self, ids: list[int], reading: Reading) -> str:
        raise InvalidRequestError("This model does not take token ids. Send text.")

    def _inputs(self, rows: list[Row]) -> list[Any]:
        """For a model that also takes media, the library would open a bare text that looks like a URL or a path."""
        takes_media = not {"text", "message"}.issuperset(self._model.modalities)
        marked = [[{"text": text} if takes_media else text for text in row] for row in rows]
        return marked if self._ranks else [text for (text,) in marked]


def _arguments(reading: Reading) -> dict[str, str]:
    if reading != Reading(prompt=reading.prompt, task=reading.task):
        raise InvalidRequestError(
            "This model's length, truncation and special tokens cannot be set by a request. Leave those fields out."
        )
    return {"prompt": reading.prompt} | ({"task": reading.task} if reading.task else {})
