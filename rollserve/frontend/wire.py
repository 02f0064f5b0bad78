"""How an answer goes out: as plain HTTP here, or as the SageMaker runtime would wrap it in sagemaker.py."""

from aiohttp import web

from rollserve.frontend.middleware import KEEPS_NO_TYPE, LATE_STATUS, TERMS


class Wire:
    def __init__(self, request: web.Request) -> None:
        self._request = request
        self.terms = request[TERMS]
        self.stream: web.StreamResponse | None = None  # once it has been opened

    def whole(self, body: bytes, headers: dict[str, str], status: int = 200, reason: str | None = None) -> web.Response:
        response = web.Response(body=body, status=status, reason=reason, headers=headers)
        if "Content-Type" not in response.headers:
            response[KEEPS_NO_TYPE] = True
        return response

    async def open(self, headers: dict[str, str], status: int = 200, reason: str | None = None) -> None:
        self.stream = web.StreamResponse(status=status, reason=reason, headers=headers)
        self.stream[KEEPS_NO_TYPE] = "Content-Type" not in self.stream.headers
        await self.stream.prepare(self._request)

    async def write(self, data: bytes) -> None:
        assert self.stream is not None
        await self.stream.write(data)

    async def close(self, data: bytes, *, failure: int | None = None) -> web.StreamResponse:
        """With the status of a `failure`, `data` is the error as the stream's own dialect puts it."""
        assert self.stream is not None
        if failure:
            self.stream[LATE_STATUS] = failure
        await self.stream.write_eof(data)
        return self.stream
