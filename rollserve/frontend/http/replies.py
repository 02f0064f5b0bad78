"""Runs a call on a pool and writes its reply, whole or as a stream."""

import msgspec
from aiohttp import web

from rollserve.dialects.call import Call, Transcript
from rollserve.dialects.embeddings import EmbeddingCall
from rollserve.errors import InvalidRequestError, RequestError
from rollserve.frontend.fleet.pool import Pool
from rollserve.frontend.http.middleware import json_reply
from rollserve.frontend.http.writer import ResponseWriter
from rollserve.protocol import Reply, Update

# X-Accel-Buffering stops nginx, the usual ingress, from collecting the stream.
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


async def answer(writer: ResponseWriter, call: Call, pool: Pool) -> web.StreamResponse:
    """If the client goes away, aiohttp cancels this coroutine, and that cancels the generation."""
    transcripts, framing = [Transcript() for _ in call.generations], call.framing
    unfinished = len(transcripts)
    try:
        with pool.submit(call.generations, writer.context) as handle:
            while unfinished:
                index, update = await handle.next()
                assert isinstance(update, Update)
                transcripts[index].record(update)
                unfinished -= update.is_terminal
                if framing and writer.stream is None:  # Opening only now lets a refusal set the status.
                    await writer.open({"Content-Type": framing.content_type, **_STREAM_HEADERS})
                if framing and (data := framing.encode(call.chunks(index, update, transcripts[index]))):
                    await writer.write(data)
    except RequestError as error:
        if framing is None or writer.stream is None:
            raise
        return await writer.close(framing.encode([call.error_chunk(error)]) + framing.terminator, failure=error.status)
    if framing is None:
        return writer.whole(call.body(transcripts), {"Content-Type": call.content_type})
    return await writer.close(framing.encode(call.last_chunks(transcripts)) + framing.terminator)


async def embed(writer: ResponseWriter, call: EmbeddingCall, pool: Pool) -> web.StreamResponse:
    with pool.submit([call.invocation], writer.context) as handle:
        _, reply = await handle.next()
    assert isinstance(reply, Reply)
    if reply.status != 200:
        raise InvalidRequestError(msgspec.json.decode(reply.body)["error"])
    return json_reply(call.whole(reply.body))
