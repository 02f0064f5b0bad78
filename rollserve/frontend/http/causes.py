"""The cause of a failed request as the console may show it, which is without the request's own words."""

import json
import re

from rollserve.config.entries import printable
from rollserve.config.secrets import hide_secrets_in

_UNKNOWN = "The reply has the cause."
_MAX_CHARACTERS = 300
_MAX_REPLY_BYTES = 1 << 14
_MAX_REQUEST_BYTES = 1 << 20  # Searching a larger one would hold up other requests.
_TELLING_WORD = re.compile(r"\b(?![a-z]{1,3}\b)\w+|[^\x00-\x7f]")  # any but the likes of "of" and "the"


def cause_of(reply: bytes, request: bytes) -> str:
    """A message may quote the request. So each of its words that the request has is left out, unless it ends a key."""

    def shown(word: re.Match[str]) -> str:
        spellings = word[0].encode(errors="replace"), json.dumps(word[0])[1:-1].encode()
        is_quoted = any(request.count(each) > request.count(b'%s":' % each) for each in spellings)
        return "…" if is_quoted else word[0]

    if len(request) > _MAX_REQUEST_BYTES or not (message := _message(reply[:_MAX_REPLY_BYTES])):
        return _UNKNOWN
    return printable(_TELLING_WORD.sub(shown, hide_secrets_in(message)[:_MAX_CHARACTERS]))


def _message(reply: bytes) -> str | None:
    """From an error in any dialect, whether it is a whole body or the last event of a stream."""
    text = reply.decode(errors="replace")
    try:
        value, _ = json.JSONDecoder().raw_decode(text, text.index("{"))
    except (ValueError, RecursionError):
        return None
    while isinstance(value, dict):
        value = value.get("error") or value.get("message") or value.get("Message")
    return value if isinstance(value, str) else None
