from rollserve.worker.djl.api.decorators import init_handler, input_formatter, prediction_handler

__all__ = ["init_handler", "input_formatter", "prediction_handler"]
