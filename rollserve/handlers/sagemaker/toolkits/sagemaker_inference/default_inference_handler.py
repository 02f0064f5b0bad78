"""The class whose default hooks a script calls or overrides."""

from typing import Any

from . import decoder, encoder, errors, utils


class DefaultInferenceHandler:
    def default_model_fn(self, model_dir: str, context: Any = None) -> Any:
        raise NotImplementedError("This class loads no model. Write a model_fn.")

    def default_input_fn(self, input_data: Any, content_type: str, context: Any = None) -> Any:
        return decoder.decode(input_data, content_type)

    def default_predict_fn(self, data: Any, model: Any, context: Any = None) -> Any:
        raise NotImplementedError("This class makes no prediction. Write a predict_fn.")

    def default_output_fn(self, prediction: Any, accept: str, context: Any = None) -> tuple[str | bytes, str]:
        writable = [name for name in utils.parse_accept(accept) if name in encoder.SUPPORTED_CONTENT_TYPES]
        if not writable:
            raise errors.UnsupportedFormatError(accept)
        return encoder.encode(prediction, writable[0]), writable[0]
