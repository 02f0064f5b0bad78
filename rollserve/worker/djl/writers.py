"""Turns one request's updates into its reply: through the user's formatter, or in the call's own dialect."""

import copy
import json
from abc import ABC, abstractmethod
from typing import Any

import msgspec

from rollserve import protocol
from rollserve.bodies.payloads import JSON_LINES
from rollserve.dialects.call import Call
from rollserve.dialects.transcript import Transcript
from rollserve.handlers.backend import as_bytes
from rollserve.protocol import Update
from rollserve.worker.djl.api.request_io import Sequence, TextGenerationOutput, Token
from rollserve.worker.djl.formatters import OutputFormatter


class Record(dict[str, Any]):
    """A JSON object that async-style formatters can also read as the pydantic model they were written for."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    __setattr__ = dict.__setitem__

    def model_dump(self, **_: Any) -> dict[str, Any]:
        return copy.deepcopy(dict(self))

    def model_dump_json(self, **_: Any) -> str:
        return json.dumps(self)


class Writer(ABC):
    headers: dict[str, str] = {}

    def __init__(self, num_sequences: int) -> None:
        self.transcripts = [Transcript() for _ in range(num_sequences)]

    @property
    def is_finished(self) -> bool:
        return all(transcript.finish for transcript in self.transcripts)

    def write(self, index: int, update: Update) -> bytes:
        self.transcripts[index].record(update)
        return self._render(index, update)

    @abstractmethod
    def _render(self, index: int, update: Update) -> bytes: ...


class DialectWriter(Writer):
    """A response-style `formatter` gets the whole reply as an object, or each chunk of a stream as text."""

    def __init__(self, call: Call, formatter: OutputFormatter | None = None) -> None:
        super().__init__(len(call.generations))
        self.headers = {"Content-Type": call.framing.content_type if call.framing else call.content_type}
        self._call = call
        self._formatter = formatter

    def _render(self, index: int, update: Update) -> bytes:
        call, framing, formatter = self._call, self._call.framing, self._formatter
        if framing is None:
            if not self.is_finished:
                return b""
            if not formatter:
                return call.body(self.transcripts)
            reply = json.loads(msgspec.json.encode(call.whole(self.transcripts)), object_hook=Record)
            return as_bytes(formatter(reply))
        chunks = [framing.encode([item]) for item in call.chunks(index, update, self.transcripts[index])]
        if self.is_finished:
            chunks += [*(framing.encode([item]) for item in call.last_chunks(self.transcripts)), framing.terminator]
        if formatter:
            chunks = [as_bytes(formatter(chunk.decode()) or "") for chunk in chunks if chunk]
        return b"".join(chunk if chunk.endswith(b"\n") else chunk + b"\n" for chunk in chunks if chunk)


class RecordsWriter(Writer):
    """Joins the replies to a body's records in their order, once all are complete. Each ends with a line break."""

    headers = {"Content-Type": JSON_LINES}

    def __init__(self, writers: list[Writer]) -> None:
        self._replies = {writer: bytearray() for writer in writers}
        self._owners = [(writer, index) for writer in writers for index in range(len(writer.transcripts))]
        self.transcripts = [writer.transcripts[index] for writer, index in self._owners]

    def write(self, index: int, update: Update) -> bytes:
        writer, own_index = self._owners[index]
        self._replies[writer] += writer.write(own_index, update)
        return self._render(index, update)

    def _render(self, index: int, update: Update) -> bytes:
        if not self.is_finished:
            return b""
        return b"".join(reply.removesuffix(b"\n") + b"\n" for reply in self._replies.values())


class TokenWriter(Writer):
    """Calls a rolling-batch formatter once for each token, since most formatters read just one. With several
    sequences, the calls wait for the end, when the best one is known."""

    def __init__(self, formatter: OutputFormatter, output: TextGenerationOutput, num_sequences: int = 1) -> None:
        super().__init__(num_sequences)
        self._formatter = formatter
        self._output = output
        self._text = ""
        output.sequences = {index: Sequence() for index in range(num_sequences)}

    def _render(self, index: int, update: Update) -> bytes:
        output, tokens = self._output, update.tokens
        if len(self.transcripts) > 1:
            if not self.is_finished:
                return b""
            index, *others = sorted(output.sequences, key=lambda i: -self.transcripts[i].logprob)
            output.best_sequence_index, output.other_sequences_indices = index, others
            tokens = list(self.transcripts[index].tokens)
            for other in others:
                output.sequences[other].finish_reason = self.transcripts[other].finish
                for token in self.transcripts[other].tokens:
                    self._append(output.sequences[other], token)
        transcript, sequence = self.transcripts[index], output.sequences[index]
        output.prompt_tokens_details = output.prompt_tokens_details or list(map(self._token, transcript.prompt_tokens))
        if transcript.finish and not tokens:
            tokens = [protocol.Token(-1, "", special=True)]
        pieces = []
        for count, token in enumerate(tokens, 1):
            self._append(sequence, token)
            self._text += token.text
            if transcript.finish and count == len(tokens):
                sequence.finish_reason, output.finished = transcript.finish, True
            pieces.append(as_bytes(self._call_formatter(sequence, transcript) or ""))
        return b"".join(pieces)

    def _call_formatter(self, sequence: Sequence, transcript: Transcript) -> Any:
        output = self._output
        if self._formatter.style == "output":
            return self._formatter(output)
        details: dict[str, Any] = {}
        if (parameters := output.input.parameters).get("details"):
            details = {
                "finish_reason": sequence.finish_reason,
                "tokens": output.get_tokens_as_dict(output.best_sequence_index),
                "generated_tokens": len(sequence.tokens),
                "inputs": output.input.input_text,
                "parameters": parameters,
                "prompt_tokens": transcript.prompt.num_tokens,
            }
        prompt = output.input.input_text if parameters.get("return_full_text") else ""
        text = f"{prompt}{self._text}" if output.finished else ""
        is_first = len(sequence.tokens) == 1
        return self._formatter(sequence.tokens[-1], is_first, output.finished, details, text, output.request_id)

    def _append(self, sequence: Sequence, token: protocol.Token) -> None:
        sequence.tokens.append(self._token(token))
        sequence.cumulative_log_prob += token.logprob or 0.0
        if token.top:
            sequence.top_tokens.append(list(map(self._token, token.top)))

    def _token(self, token: protocol.Token) -> Token:
        return Token(token.id, token.text, token.logprob, token.special, request_id=self._output.request_id)
