"""Decorators that mark functions in model.py for a built-in handler to use."""

from typing import TypeVar

F = TypeVar("F")


def _mark(function: F, role: str) -> F:
    setattr(function, f"is_{role}", True)
    return function


def input_formatter(function: F) -> F:
    return _mark(function, "input_formatter")


def output_formatter(function: F) -> F:
    return _mark(function, "output_formatter")


def init_handler(function: F) -> F:
    return _mark(function, "init_handler")


def prediction_handler(function: F) -> F:
    return _mark(function, "prediction_handler")
