"""Writes a reply as plain HTTP. The subclasses in sagemaker.py wrap it as the SageMaker runtime does."""

from aiohttp import web

from rollserve.frontend.http.middleware import REQUEST_CONTEXT, UntypedResponse, UntypedStream


class ResponseWriter:
    def __init__(self, request: web.Request) -> None:
        self.request = request
        self.context = request[REQUEST_CONTEXT]
        self.stream: web.StreamResponse | None = None  # once it has been opened

    def whole(self, body: bytes, headers: dict[str, str], status: int = 200, reason: str | None = None) -> web.Response:
        kind = web.Response if _has_type(headers) else UntypedResponse
        return kind(body=body, status=status, reason=reason, headers=headers)

    async def open(self, headers: dict[str, str], status: int = 200, reason: str | None = None) -> None:
        kind = web.StreamResponse if _has_type(headers) else UntypedStream
        self.stream = kind(status=status, reason=reason, headers=headers)
        await self.stream.prepare(self.request)

    async def write(self, data: bytes) -> None:
        assert self.stream is not None
        await self.stream.write(data)

    async def close(self, data: bytes, *, failure: int | None = None) -> web.StreamResponse:
        """If `failure` gives a status, `data` is the error in the stream's dialect."""
        assert self.stream is not None
        if failure:
            self.context.late_status, self.context.late_error = failure, data
        await self.stream.write_eof(data)
        return self.stream


def _has_type(headers: dict[str, str]) -> bool:
    return "content-type" in map(str.lower, headers)
