from rollserve.worker.djl.api.decorators import output_formatter
from rollserve.worker.djl.api.request_io import RequestOutput, TextGenerationOutput, Token

__all__ = ["RequestOutput", "TextGenerationOutput", "Token", "output_formatter"]
