"""Runs a call on a pool and writes its reply, whole or as a stream."""

import contextlib
from collections.abc import AsyncGenerator

import msgspec
from aiohttp import web

from rollserve.errors import RequestError
from rollserve.frontend.dialects.call import Call, Framing, Transcript
from rollserve.frontend.pool import Pool
from rollserve.protocol import Update


def json_reply(body: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")


async def answer(request: web.Request, call: Call, pool: Pool) -> web.StreamResponse:
    """If the client goes away, aiohttp cancels this coroutine, and that cancels the generation."""
    transcripts = [Transcript() for _ in call.generations]
    async with contextlib.aclosing(_updates(call, pool, transcripts)) as updates:
        if call.framing:
            return await _stream(request, call, call.framing, transcripts, updates)
        async for _ in updates:
            pass
    return web.Response(body=call.body(transcripts), content_type=call.content_type)


async def _updates(call: Call, pool: Pool, transcripts: list[Transcript]) -> AsyncGenerator[tuple[int, Update]]:
    with pool.submit(call.generations) as ticket:
        unfinished = len(transcripts)
        while unfinished:
            index, event = await ticket.next()
            assert isinstance(event, Update)
            transcripts[index].record(event)
            unfinished -= event.finish is not None
            yield index, event


async def _stream(
    request: web.Request,
    call: Call,
    framing: Framing,
    transcripts: list[Transcript],
    updates: AsyncGenerator[tuple[int, Update]],
) -> web.StreamResponse:
    # X-Accel-Buffering stops nginx, the usual ingress, from collecting the stream.
    headers = {"Content-Type": framing.content_type, "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    response = web.StreamResponse(headers=headers)
    with contextlib.suppress(ConnectionError):
        try:
            async for index, update in updates:
                await response.prepare(request)  # not before the first update, so that a refusal can set the status
                if data := framing.encode(call.chunks(index, update, transcripts[index])):
                    await response.write(data)
            ending = framing.encode(call.last_chunks(transcripts))
        except RequestError as error:
            if not response.prepared:
                raise
            ending = framing.encode([call.error_chunk(error)])
        await response.write_eof(ending + framing.terminator)
    return response
