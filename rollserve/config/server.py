"""The server's own settings."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from rollserve.config import kinds
from rollserve.config.entries import Entry, fold
from rollserve.config.kinds import BOOLEAN, HEADER_VALUE, TEXT, Address, integer, positive
from rollserve.config.model import SERVER_WIDE_KEYS
from rollserve.config.schema import Settings, resolve, setting

_STATUS = integer(400, 599)
_BYTES = integer(1, 2**40)


@dataclass(frozen=True, kw_only=True)
class ServerSettings(Settings):
    inference_address: Address = setting("inference_address", kinds.ADDRESS, Address(), "Where to listen")
    model_store: str | None = setting("model_store", TEXT, None, "A model's folder, or a folder of them")
    load_models: str = setting("load_models", TEXT, "ALL", "Models to load: `ALL` in the store, `NONE`, or specs")
    max_request_size: int = setting("max_request_size", integer(1, 2**30), 64 << 20, "Largest body, in bytes")
    max_queued_bytes: int = setting("max_queued_bytes", _BYTES, 512 << 20, "Most body bytes of all unfinished requests")
    max_unread_bytes: int = setting(
        "max_unread_bytes", _BYTES, 64 << 20, "Most bytes of a stream that may wait for its client"
    )
    request_timeout_s: float | None = setting(
        "request_timeout", positive(), None, "Seconds from a request's arrival to its end, queue included"
    )
    connection_timeout_s: float = setting(
        "connection_timeout", positive(), 120.0, "Seconds a client may idle, or stall sending or reading"
    )
    download_dir: str | None = setting(
        "download_dir", TEXT, None, "Cache folder (default: `$DJL_CACHE_DIR` or `~/.cache`)"
    )
    api_key: str | None = setting(
        "api_key", kinds.SECRET, None, "Bearer token that every route but the health checks needs"
    )
    certificate_file: str | None = setting("certificate_file", TEXT, None, "PEM certificate chain; turns TLS on")
    private_key_file: str | None = setting("private_key_file", TEXT, None, "TLS key, if not in `certificate_file`")
    cors_origins: str | None = setting("cors_allowed_origin", HEADER_VALUE, None, "Origins that CORS allows, or `*`")
    cors_methods: str = setting("cors_allowed_methods", HEADER_VALUE, "GET, POST", "Methods that CORS allows")
    cors_headers: str = setting("cors_allowed_headers", HEADER_VALUE, "Authorization, *", "Headers that CORS allows")
    log_format: str = setting("log_format", kinds.choice("text", "json"), "text", "`json` logs one object per line")
    access_log: bool = setting("access_log", BOOLEAN, False, "Log a line for each request")
    tracing: bool = setting("tracing", BOOLEAN, False, "Send OpenTelemetry traces, as the `OTEL_*` variables say")
    request_id_header: str = setting(
        "request_id_header_key", kinds.HEADER_NAME, "x-request-id", "Header that carries a request's id"
    )
    multi_model: bool = setting("multi_model", BOOLEAN, False, "SageMaker's multi-model mode")
    batch_strategy: str = setting(
        "batch_strategy",
        kinds.choice(
            "MULTI_RECORD", "SINGLE_RECORD", aliases={"MultiRecord": "MULTI_RECORD", "SingleRecord": "SINGLE_RECORD"}
        ),
        "MULTI_RECORD",
        "How batch transform fills its requests",
    )
    model_url_pattern: str | None = setting(
        "model_url_pattern", kinds.PATTERN, None, "The remote locations that may be registered over HTTP"
    )
    open_adapter_routes: bool = setting(
        "open_adapter_routes", BOOLEAN, False, "Lets any client but a browser call `/adapters`, as SageMaker must"
    )
    allow_handler_override: bool = setting(
        "allow_request_handler_override", BOOLEAN, False, "Lets the `handler` header pick the function to call"
    )
    bad_request_status: int = setting("bad_request_http_code", _STATUS, 400, "LMI status when no model is named")
    throttle_status: int = setting("throttle_error_http_code", _STATUS, 503, "LMI status when the queue is full")
    unavailable_status: int = setting("wlm_error_http_code", _STATUS, 503, "LMI status when no worker can serve")
    server_error_status: int = setting("server_error_http_code", _STATUS, 500, "LMI status for a fault in the server")

    model_defaults: tuple[Entry, ...] = ()  # model keys that apply to every model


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
    model_keys = set(map(fold, SERVER_WIDE_KEYS))
    own = [entry for entry in entries if fold(entry.key) not in model_keys]
    model_defaults = tuple(entry for entry in entries if fold(entry.key) in model_keys)
    settings = resolve(ServerSettings, own, inert=_INERT, refused=_REFUSED)
    if not settings.certificate_file and (settings.private_key_file or settings.inference_address.is_secure):
        field = "private_key_file" if settings.private_key_file else "inference_address"
        raise settings.refusal(field, "TLS needs a certificate. Set certificate_file and private_key_file.")
    return dataclasses.replace(settings, model_defaults=model_defaults)
