"""What the restored pipelines share."""

from functools import cached_property
from typing import Any

from transformers import Pipeline

from rollserve.handlers.huggingface import costs, generating, padding

_NEW_TOKENS = 256


class WholePipeline(Pipeline):  # type: ignore[misc]
    """Does all of its work in __call__, where it can batch."""

    _load_tokenizer = True
    _load_processor = _load_image_processor = _load_video_processor = _load_feature_extractor = False

    def _sanitize_parameters(self, **parameters: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        return {}, parameters, {}

    def preprocess(self, *_: Any, **__: Any) -> Any:
        raise TypeError("call the pipeline itself")

    _forward = postprocess = preprocess

    @cached_property
    def _can_pad(self) -> bool:
        return padding.is_harmless(self.model, self.tokenizer)

    def _options(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """The call's parameters, over those that the pipeline was created with."""
        options = generating.flattened(self._forward_params) | generating.flattened(parameters)
        return {name: value for name, value in options.items() if value is not None}

    def _with_defaults(self, options: dict[str, Any], preset: dict[str, Any], num_beams: int = 1) -> dict[str, Any]:
        """The call outranks the checkpoint's preset for this task, and that outranks its generation_config.json."""
        if "generation_config" in options:
            return options
        checkpoint = generating.stated(self.model) | preset
        length = generating.length_default(options, checkpoint, _NEW_TOKENS)
        arguments = preset | {"num_beams": checkpoint.get("num_beams", num_beams)} | options | length
        costs.check_beams(arguments, costs.longest_sequence(self.model, self.tokenizer))
        return arguments
