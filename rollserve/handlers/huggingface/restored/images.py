"""image-to-text and visual-question-answering."""

from typing import Any

import torch
from transformers.image_utils import load_image

from rollserve.errors import InvalidRequestError
from rollserve.handlers.huggingface.restored.base import WholePipeline


class ImageToText(WholePipeline):
    _load_image_processor = True

    def __call__(self, inputs: Any = None, *, images: Any = None, **parameters: Any) -> Any:
        images = inputs if images is None else images
        options = self._with_defaults(self._options(parameters), {})
        options.pop("batch_size", None)
        if isinstance(images, list):
            return [self._describe(image, **options) for image in images]
        return self._describe(images, **options)

    def _describe(self, image: Any, prompt: str | None = None, timeout: float | None = None, **arguments: Any) -> Any:
        encoded = self._encode(load_image(image, timeout=timeout), prompt).to(self.device)
        ids = self.model.generate(**encoded, **arguments | {"return_dict_in_generate": False})
        return [{"generated_text": text} for text in self.tokenizer.batch_decode(ids, skip_special_tokens=True)]

    def _encode(self, image: Any, prompt: str | None) -> Any:
        """Each family of models takes a prompt in its own way."""
        family = self.model.config.model_type
        header = {"header_text": prompt} if prompt and family == "pix2struct" else {}
        encoded = self.image_processor(images=image, return_tensors="pt", **header).to(self.model.dtype)
        if prompt is None or family == "pix2struct":
            return encoded
        if family == "vision-encoder-decoder":
            raise InvalidRequestError("This model takes no prompt. Leave out parameters.prompt.")
        if family == "git":  # The text goes on from the prompt, which must therefore not end with a separator.
            ids = [self.tokenizer.cls_token_id, *self.tokenizer.encode(prompt, add_special_tokens=False)]
            encoded["input_ids"] = torch.tensor([ids])
        else:
            encoded.update(self.tokenizer(prompt, return_tensors="pt", return_token_type_ids=False))
        return encoded


class VisualQuestionAnswering(WholePipeline):
    _load_image_processor = True

    def __call__(self, image: Any, question: str | list[str] | None = None, **parameters: Any) -> list[Any]:
        """Without a `question`, each image comes in a dict with its own."""
        pairs = _listed(image)
        if question is not None:
            pairs = [{"image": each, "question": text} for text in _listed(question) for each in pairs]
        options = self._options(parameters)
        options.pop("batch_size", None)
        answers = [self._answer(pair, **options) for pair in pairs]
        return answers if isinstance(image, list) or isinstance(question, list) else answers[0]

    @torch.inference_mode()
    def _answer(
        self, pair: Any, top_k: int = 5, timeout: float | None = None, **tokenizer_options: Any
    ) -> list[dict[str, Any]]:
        if not (isinstance(pair, dict) and "image" in pair and isinstance(pair.get("question"), str)):
            raise InvalidRequestError('Each input needs an image and a question: {"image": "...", "question": "Who?"}.')
        image = load_image(pair["image"], timeout=timeout)
        encoded = self.image_processor(images=image, return_tensors="pt").to(self.model.dtype)
        encoded.update(self.tokenizer(pair["question"], return_tensors="pt", **tokenizer_options))
        if self.model.can_generate():
            ids = self.model.generate(**encoded.to(self.device), **self._with_defaults({}, {}))
            return [{"answer": text.strip()} for text in self.tokenizer.batch_decode(ids, skip_special_tokens=True)]
        scores, labels = self.model(**encoded.to(self.device)).logits[0].sigmoid(), self.model.config.id2label
        best = scores.argsort(descending=True)[:top_k].tolist()
        return [{"score": scores[label].item(), "answer": labels[label]} for label in best]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
