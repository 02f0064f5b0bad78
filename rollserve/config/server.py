"""The server's own settings."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from rollserve.config import kinds
from rollserve.config.entries import Entry, fold
from rollserve.config.kinds import Address
from rollserve.config.model import SERVER_WIDE_KEYS
from rollserve.config.schema import Settings, resolve, setting

_STATUS = kinds.integer(400, 599)
_BYTES = kinds.integer(1, 2**40)


@dataclass(frozen=True, kw_only=True)
class ServerSettings(Settings):
    inference_address: Address = setting("inference_address", kinds.ADDRESS, Address(), "Where to listen")
    model_store: str | None = setting("model_store", kinds.TEXT, None, "A model's folder, or a folder of them")
    load_models: str = setting("load_models", kinds.TEXT, "ALL", "`ALL` (the store), `NONE`, or model specs")
    max_request_size: int = setting("max_request_size", kinds.integer(1, 2**30), 64 << 20, "Largest body, in bytes")
    max_queued_bytes: int = setting(
        "max_queued_bytes", _BYTES, 512 << 20, "The bodies of all unfinished requests together"
    )
    max_unread_bytes: int = setting(
        "max_unread_bytes", _BYTES, 64 << 20, "How far a handler's stream may run ahead of its client"
    )
    request_timeout_s: float | None = setting(
        "request_timeout", kinds.positive(), None, "Seconds from a request's arrival to its end, queue included"
    )
    connection_timeout_s: float = setting(
        "connection_timeout", kinds.positive(), 120.0, "Seconds that a client may be idle, or stall either way"
    )
    download_dir: str | None = setting(
        "download_dir", kinds.TEXT, None, "The cache; unset, `$DJL_CACHE_DIR` or `~/.cache`"
    )
    api_key: str | None = setting(
        "api_key", kinds.FREE_TEXT, None, "Bearer token that every route but the health checks needs"
    )
    certificate_file: str | None = setting("certificate_file", kinds.TEXT, None, "A PEM chain; it turns TLS on")
    private_key_file: str | None = setting("private_key_file", kinds.TEXT, None, "Its key, unless that file has it")
    cors_origins: str | None = setting(
        "cors_allowed_origin", kinds.HEADER_VALUE, None, "The web origins that may call, or `*`; unset, none"
    )
    cors_methods: str = setting("cors_allowed_methods", kinds.HEADER_VALUE, "GET, POST", "... with these methods")
    cors_headers: str = setting("cors_allowed_headers", kinds.HEADER_VALUE, "Authorization, *", "... and these headers")
    log_format: str = setting("log_format", kinds.choice("text", "json"), "text", "`json` is one object a line")
    access_log: bool = setting("access_log", kinds.BOOLEAN, False, "Log a line for each request")
    request_id_header: str = setting(
        "request_id_header_key", kinds.HEADER_NAME, "x-request-id", "Header that carries a request's id"
    )
    multi_model: bool = setting("multi_model", kinds.BOOLEAN, False, "SageMaker's multi-model mode")
    model_url_pattern: str | None = setting(
        "model_url_pattern", kinds.PATTERN, None, "The remote locations that may be registered over HTTP"
    )
    allow_handler_override: bool = setting(
        "allow_request_handler_override", kinds.BOOLEAN, False, "Lets the `handler` header pick the function to call"
    )
    bad_request_status: int = setting("bad_request_http_code", _STATUS, 400, "LMI status when no model is named")
    throttle_status: int = setting("throttle_error_http_code", _STATUS, 503, "LMI status when the queue is full")
    unavailable_status: int = setting("wlm_error_http_code", _STATUS, 503, "LMI status when no worker can serve")
    server_error_status: int = setting("server_error_http_code", _STATUS, 500, "LMI status for a fault in the server")

    model_defaults: tuple[Entry, ...] = ()  # model keys given at this level, for every model


_INERT = (
    "management_address",
    "wait_model_loading",
    "allow_multi_status",
    "chunked_read_timeout",
    "error_rate_wlm",
    "error_rate_server",
    "error_rate_model",
    "error_rate_any",
    "features",
    "fail_fast",
    "health_check_override",
    "prometheus",
)
_REFUSED = {"keystore": "Java keystores are not read. Export it to PEM, and set certificate_file and private_key_file."}


def resolve_server(entries: Sequence[Entry]) -> ServerSettings:
    """`entries` come strongest first."""
    model_keys = set(map(fold, SERVER_WIDE_KEYS))
    own = [entry for entry in entries if fold(entry.key) not in model_keys]
    model_defaults = tuple(entry for entry in entries if fold(entry.key) in model_keys)
    settings = resolve(ServerSettings, own, inert=_INERT, refused=_REFUSED)
    if not settings.certificate_file and (settings.private_key_file or settings.inference_address.is_secure):
        field = "private_key_file" if settings.private_key_file else "inference_address"
        raise settings.refusal(field, "TLS needs a certificate. Set certificate_file and private_key_file.")
    return dataclasses.replace(settings, model_defaults=model_defaults)
