"""Each dialect's statuses and bodies for our errors."""

from typing import Any

from rollserve import errors
from rollserve.config.server import ServerSettings
from rollserve.errors import RequestError

_LMI_TYPES: dict[type[RequestError], str] = {
    errors.BadRequestError: "BadRequestException",
    errors.UnauthorizedError: "UnauthorizedException",
    errors.ForbiddenError: "ForbiddenException",
    errors.BodyTimeoutError: "RequestTimeoutException",
    errors.DeadlineError: "RequestTimeoutException",
    errors.ConflictError: "ConflictStatusException",
    errors.InsufficientMemoryError: "WlmOutOfMemoryException",
    errors.RouteNotFoundError: "ResourceNotFoundException",
    errors.ModelNotFoundError: "ModelNotFoundException",
    errors.AdapterNotFoundError: "ResourceNotFoundException",
    errors.AdapterError: "AdapterException",
    errors.MethodNotAllowedError: "MethodNotAllowedException",
    errors.BodyTooLargeError: "RequestTooLargeException",
    errors.UnsupportedMediaTypeError: "UnsupportedMediaTypeException",
    errors.OverloadedError: "WlmCapacityException",
    errors.UnavailableError: "WlmException",
}
_OPENAI_CODES: dict[type[RequestError], str] = {
    errors.UnauthorizedError: "invalid_api_key",
    errors.ModelNotFoundError: "model_not_found",
    errors.UnknownAdapterError: "model_not_found",
    errors.OverloadedError: "rate_limit_exceeded",
}
_MODEL_ERRORS = (errors.InvalidRequestError, errors.GenerationError)
TOOLKIT_FAULTS = (*_MODEL_ERRORS, errors.UnsupportedMediaTypeError)
_FAILED_DEPENDENCY = 424
_TGI_TYPES: dict[type[RequestError], tuple[int, str]] = {
    errors.InvalidRequestError: (422, "validation"),
    errors.UnknownAdapterError: (422, "validation"),
    errors.GenerationError: (_FAILED_DEPENDENCY, "generation"),
    errors.OverloadedError: (429, "overloaded"),
    errors.UnavailableError: (503, "incomplete_generation"),
}
_TEI_TYPES: dict[type[RequestError], tuple[int, str]] = {
    errors.EmptyInputError: (400, "Empty"),
    errors.InvalidRequestError: (422, "Validation"),
    errors.GenerationError: (_FAILED_DEPENDENCY, "Backend"),
    errors.OverloadedError: (429, "Overloaded"),
    errors.UnavailableError: (503, "Unhealthy"),
}
_ANTHROPIC_OVERLOADED = 529
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    _ANTHROPIC_OVERLOADED: "overloaded_error",
}


def lmi_error(error: RequestError, settings: ServerSettings) -> tuple[int, object]:
    if isinstance(error, _MODEL_ERRORS):
        return _FAILED_DEPENDENCY, lmi_generation_error(error)
    status = {
        errors.BadRequestError: settings.bad_request_status,
        errors.OverloadedError: settings.throttle_status,
        errors.UnavailableError: settings.unavailable_status,
        RequestError: settings.server_error_status,
    }.get(type(error), error.status)
    kind = _LMI_TYPES.get(type(error), "InternalServerException")
    return status, {"code": status, "type": kind, "message": str(error)}


def lmi_generation_error(error: RequestError) -> object:
    return {"code": _FAILED_DEPENDENCY if isinstance(error, _MODEL_ERRORS) else error.status, "error": str(error)}


def toolkit_error(error: RequestError) -> tuple[int, object]:
    """The toolkit has one status for whatever goes wrong in a request."""
    return 400, {"code": 400, "type": "InternalServerException", "message": str(error)}


def openai_error(error: RequestError) -> tuple[int, dict[str, Any]]:
    status = 429 if isinstance(error, errors.OverloadedError) else error.status
    kind = "rate_limit_error" if status == 429 else "server_error" if status >= 500 else "invalid_request_error"
    body = {"message": str(error), "type": kind, "param": None, "code": _OPENAI_CODES.get(type(error))}
    return status, {"error": body}


def tgi_error(error: RequestError) -> tuple[int, object]:
    status, kind = _TGI_TYPES.get(type(error), (error.status, "validation" if error.status < 500 else "generation"))
    return status, {"error": str(error), "error_type": kind}


def tei_error(error: RequestError) -> tuple[int, object]:
    status, kind = _TEI_TYPES.get(type(error), (error.status, "Validation" if error.status < 500 else "Backend"))
    return status, {"error": str(error), "error_type": kind}


def rerank_error(error: RequestError) -> tuple[int, object]:
    """vLLM's clients read `error`, and Cohere's `message`."""
    status, body = openai_error(error)
    return status, body | {"message": str(error)}


def anthropic_error(error: RequestError) -> tuple[int, object]:
    status = _ANTHROPIC_OVERLOADED if isinstance(error, errors.OverloadedError) else error.status
    kind = _ANTHROPIC_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return status, {"type": "error", "error": {"type": kind, "message": str(error)}}
