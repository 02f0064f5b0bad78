"""gpt-oss's harmony: a reply is a series of messages, each with a header that names its channel and its recipient."""

import re

from rollserve.worker.text.replies.json_calls import read_arguments
from rollserve.worker.text.replies.parts import Parts
from rollserve.worker.text.replies.reader import Reader, Reading

START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
MARKERS = (START, CHANNEL, MESSAGE, END, "<|constrain|>", "<|call|>", "<|return|>")
ANSWER = f"{CHANNEL}final{MESSAGE}"
CALL_OPENERS = (f"{CHANNEL}commentary", " to=functions.")

_ENDS = (END, "<|call|>", "<|return|>")
_FUNCTION = re.compile(r"to=functions\.([\w.-]+)")


def read_messages(reader: Reader, parts: Parts) -> Reading[None]:
    while True:
        yield from reader.blanks()
        has_header = yield from reader.is_at(START, CHANNEL, "to=")
        if (header := (yield from reader.text_until(MESSAGE)) if has_header else "") is None:
            return
        function = _FUNCTION.search(header) if parts.schemas else None
        parts.switch(is_reasoning=not function and (f"{CHANNEL}analysis" in header or "to=" in header))
        reader.mark()
        if function and not (yield from read_arguments(reader, parts, function[1])):
            parts.say(reader.mark())
        end = yield from reader.until(_ENDS, parts.say)
        if end != END:
            parts.is_done |= bool(end)
            return
        yield from reader.skip(END)
