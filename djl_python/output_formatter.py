"""The decorator that marks a function in model.py as the one that writes replies."""

from djl_python.input_parser import F, mark
from djl_python.request_io import RequestOutput, TextGenerationOutput, Token

__all__ = ["RequestOutput", "TextGenerationOutput", "Token", "output_formatter"]


def output_formatter(function: F) -> F:
    return mark(function, "output_formatter")
