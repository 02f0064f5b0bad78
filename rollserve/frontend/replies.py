"""Runs a call on a pool and writes its reply, whole or as a stream."""

from aiohttp import web

from rollserve.errors import RequestError
from rollserve.frontend.dialects.call import Call, Transcript
from rollserve.frontend.pool import Pool
from rollserve.frontend.wire import Wire
from rollserve.protocol import Update

# X-Accel-Buffering stops nginx, the usual ingress, from collecting the stream.
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


async def answer(wire: Wire, call: Call, pool: Pool) -> web.StreamResponse:
    """If the client goes away, aiohttp cancels this coroutine, and that cancels the generation."""
    transcripts, framing = [Transcript() for _ in call.generations], call.framing
    unfinished = len(transcripts)
    try:
        with pool.submit(call.generations, wire.terms) as ticket:
            while unfinished:
                index, update = await ticket.next()
                assert isinstance(update, Update)
                transcripts[index].record(update)
                unfinished -= update.is_terminal
                if framing and wire.stream is None:  # not before the first update, so that a refusal can set the status
                    await wire.open({"Content-Type": framing.content_type, **_STREAM_HEADERS})
                if framing and (data := framing.encode(call.chunks(index, update, transcripts[index]))):
                    await wire.write(data)
    except RequestError as error:
        if framing is None or wire.stream is None:
            raise
        return await wire.close(framing.encode([call.error_chunk(error)]) + framing.terminator, failure=error.status)
    if framing is None:
        return wire.whole(call.body(transcripts), {"Content-Type": call.content_type})
    return await wire.close(framing.encode(call.last_chunks(transcripts)) + framing.terminator)
