"""Classifies an image as DJL's ImageClassificationTranslator does."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from rollserve.bodies import forms, media
from rollserve.bodies.payloads import JSON, Payload, to_json
from rollserve.charsets import to_text
from rollserve.config.model import ModelSettings
from rollserve.errors import StartupError
from rollserve.handlers.backend import Response
from rollserve.handlers.onnx.tensors import run
from rollserve.protocol import Invocation

_IMAGENET_MEAN, _IMAGENET_DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)


class Classifier:
    def __init__(self, folder: Path, settings: ModelSettings) -> None:
        self._settings = settings
        try:
            self._classes = [
                line.strip() for line in to_text((folder / settings.synset_file).read_bytes()).splitlines()
            ]
        except OSError as error:
            raise StartupError(
                f"Cannot read {folder / settings.synset_file}, which names the model's classes, one to a line. "
                "Add it, or set synsetFileName."
            ) from error

    def answer(self, session: Any, invocation: Invocation) -> Response:
        fields = dict(forms.read_fields(Payload(invocation.body, invocation.header("Content-Type"))))
        pixels = self._pixels(media.image(fields.get("data", next(iter(fields.values()), invocation.body))))
        outputs = run(session, {session.get_inputs()[0].name: pixels[None]})
        scores = next(iter(outputs.values())).ravel()
        if len(scores) > len(self._classes):
            raise ValueError(f"The model has {len(scores)} classes, and synsetFileName names {len(self._classes)}.")
        if self._settings.apply_softmax:
            scores = np.exp(scores - np.logaddexp.reduce(scores))
        best = np.argsort(-scores, kind="stable")[: self._settings.top_k]
        classes = [{"className": self._classes[index], "probability": scores[index]} for index in best]
        return Response(to_json(classes), headers={"Content-Type": JSON})

    def _pixels(self, picture: Image.Image) -> Any:
        """Returns [channel, row, column]."""
        settings = self._settings
        if settings.resize != "false":
            sides = [settings.width, settings.height] if settings.resize == "true" else settings.resize.split(",")
            picture = picture.resize((int(sides[0]), int(sides[-1])), Image.Resampling.BILINEAR)
        if settings.center_crop:
            width, height = min(settings.width, picture.width), min(settings.height, picture.height)
            left, top = (picture.width - width) // 2, (picture.height - height) // 2
            picture = picture.crop((left, top, left + width, top + height))
        pixels = np.asarray(picture, np.float32) / 255
        if settings.normalize and "normalize" in settings.given:  # For an image, DJL's default is false.
            pixels = (pixels - _IMAGENET_MEAN) / _IMAGENET_DEVIATION
        return pixels.transpose(2, 0, 1)
