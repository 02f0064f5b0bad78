"""Runs a call on a pool and writes its reply, whole or as a stream."""

import asyncio

import msgspec
from aiohttp import web

from rollserve.dialects import adapters
from rollserve.dialects.call import Call, Framing, PipelineCall
from rollserve.dialects.errors import openai_error
from rollserve.dialects.transcript import ReplySize, Transcript
from rollserve.errors import GenerationError, InvalidRequestError, RequestError, UnavailableError
from rollserve.frontend.fleet.pool import Pool
from rollserve.frontend.http.writer import ResponseWriter
from rollserve.protocol import Reply, Update

# X-Accel-Buffering stops nginx, the usual ingress, from collecting the stream.
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_QUICK_TOKENS = 256  # of a prompt that is sent back
_QUICK_VECTOR_BYTES = 1 << 17
_PIPELINE_ERRORS = {400: InvalidRequestError, 503: UnavailableError}


def named_adapter(request: web.Request) -> str | None:
    return request.headers.get(adapters.HEADER) or (request.query.get(adapters.FIELD) if request.query_string else None)


async def answer(writer: ResponseWriter, call: Call, pool: Pool) -> web.StreamResponse:
    """If the client goes away, aiohttp cancels this coroutine, and that cancels the generation.

    A large reply is written on a thread. That is done item by item, so the event loop keeps getting the GIL.
    """
    transcripts, framing = [Transcript() for _ in call.generations], call.framing
    size, unfinished = ReplySize(call.generations, pool.abilities.max_total_tokens), len(transcripts)
    chosen = adapters.choose(call.generations, named_adapter(writer.request), pool.adapters.table.adapters, pool.model)
    try:
        with pool.submit(call.generations, writer.context, is_batch=call.is_batch, adapters=chosen) as handle:
            while unfinished:
                index, update = await handle.next()
                assert isinstance(update, Update)
                size.add(update)
                transcripts[index].record(update)
                unfinished -= update.is_terminal
                if framing and writer.stream is None:  # Opening only now lets a refusal set the status.
                    await writer.open({"Content-Type": framing.content_type, **_STREAM_HEADERS})
                if framing and (data := await _chunks(call, framing, index, update, transcripts[index])):
                    await writer.write(data)
    except RequestError as error:
        if framing is None or writer.stream is None:
            raise
        return await writer.close(framing.encode([call.error_chunk(error)]) + framing.terminator, failure=error.status)
    if framing is None:
        body = await asyncio.to_thread(call.body, transcripts) if size.is_large else call.body(transcripts)
        return writer.whole(body, {"Content-Type": call.content_type})
    return await writer.close(framing.encode(call.last_chunks(transcripts)) + framing.terminator)


async def predict(writer: ResponseWriter, call: PipelineCall, pool: Pool) -> web.StreamResponse:
    pieces, framing, is_finished = list[bytes](), call.framing, False
    try:
        with pool.submit([call.invocation], writer.context) as handle:
            while not is_finished:
                _, reply = await handle.next()
                assert isinstance(reply, Reply)
                if reply.status != 200:  # Only a first reply is JSON.
                    message = reply.body.decode().strip() if pieces else msgspec.json.decode(reply.body)["error"]
                    raise _PIPELINE_ERRORS.get(reply.status, GenerationError)(message)
                is_finished = reply.is_terminal
                pieces += [reply.body] if reply.body else []
                if framing and writer.stream is None:
                    await writer.open({"Content-Type": framing.content_type, **_STREAM_HEADERS})
                if framing and reply.body and (data := framing.encode(call.chunks(reply.body))):
                    await writer.write(data)
    except RequestError as error:
        if framing is None or writer.stream is None:
            raise
        return await writer.close(framing.encode([openai_error(error)[1]]) + framing.terminator, failure=error.status)
    if framing:
        return await writer.close(framing.encode(call.last_chunks(pieces)) + framing.terminator)
    is_quick = sum(map(len, pieces)) <= _QUICK_VECTOR_BYTES
    body = call.body(pieces) if is_quick else await asyncio.to_thread(call.body, pieces)
    return writer.whole(body, {"Content-Type": call.content_type})


async def _chunks(call: Call, framing: Framing, index: int, update: Update, transcript: Transcript) -> bytes:
    def encode() -> bytes:
        return framing.encode(call.chunks(index, update, transcript))

    return await asyncio.to_thread(encode) if update.prompt and len(update.prompt.tokens) > _QUICK_TOKENS else encode()
