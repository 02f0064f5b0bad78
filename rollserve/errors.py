"""Errors whose messages name the cause and, if there is one, the remedy."""

from collections.abc import Iterator
from contextlib import contextmanager


class StartupError(Exception):
    """The server, or one of its models, cannot start. Shown once, without a traceback."""


class OutOfMemoryError(StartupError):
    """A model did not fit in memory. SageMaker then unloads another."""


class RequestError(Exception):
    """One request cannot be answered. A dialect may replace the HTTP `status` with its own."""

    status = 500


class InvalidRequestError(RequestError):
    """The body asks for something malformed or impossible."""

    status = 400


class EmptyInputError(InvalidRequestError):
    """TEI has a status of its own for this."""


class UnknownAdapterError(InvalidRequestError):
    """An inference names an adapter that is not registered."""

    status = 404


class BadRequestError(RequestError):
    """The request's routing, headers or management fields are wrong, not its input to the model."""

    status = 400


class UnauthorizedError(RequestError):
    status = 401


class ForbiddenError(RequestError):
    status = 403


class RouteNotFoundError(RequestError):
    status = 404


class ModelNotFoundError(RequestError):
    status = 404


class AdapterNotFoundError(RequestError):
    status = 404


class MethodNotAllowedError(RequestError):
    status = 405


class BodyTimeoutError(RequestError):
    status = 408


class SlowClientError(RequestError):
    status = 408

    def __init__(self, limit: int) -> None:
        super().__init__(f"Over {limit} bytes of the reply waited for the client (max_unread_bytes). Read faster.")


class ConflictError(RequestError):
    status = 409


class BodyTooLargeError(RequestError):
    status = 413


class UnsupportedMediaTypeError(RequestError):
    status = 415


class AdapterError(RequestError):
    """An adapter cannot be registered or loaded. A handler's hook may choose the status."""

    def __init__(self, message: str, status: int = 424) -> None:
        super().__init__(message)
        self.status = status


class GenerationError(RequestError):
    """The model failed on this request, and goes on serving the others."""

    status = 500


class UnavailableError(RequestError):
    """No worker can take the request, or the one that had it is gone."""

    status = 503


class OverloadedError(RequestError):
    status = 503


class DeadlineError(RequestError):
    status = 504


class InsufficientMemoryError(RequestError):
    status = 507


@contextmanager
def panics_as_errors() -> Iterator[None]:
    """Turns whatever is not an Exception into one, so that it fails a single request and not the worker.

    A panic in a Rust library, such as tokenizers, is of that kind. Only a deliberate sys.exit() passes.
    """
    try:
        yield
    except (Exception, SystemExit):
        raise
    except BaseException as error:
        raise RuntimeError(f"{type(error).__name__}: {error}") from error


class NeedsTransformersError(Exception):
    """Says why only transformers can read a model's config or tokenizer."""
