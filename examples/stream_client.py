"""Prints a streamed reply as it arrives.

usage: python examples/stream_client.py "Once upon a time" [URL]

Proxies, and SageMaker's PayloadPart events, cut a stream anywhere: in mid-line, even in mid-character. So collect bytes
and parse only whole lines. With boto3, pass `(event["PayloadPart"]["Bytes"] for event in response["Body"])` to texts().
"""

import json
import sys
import urllib.request
from collections.abc import Iterable, Iterator


def texts(parts: Iterable[bytes]) -> Iterator[str]:
    """The text of each token in a jsonlines or sse reply."""
    rest = b""
    for part in parts:
        *lines, rest = (rest + part).split(b"\n")
        for line in filter(None, lines):
            event = json.loads(line.removeprefix(b"data: "))
            if "error" in event:
                raise RuntimeError(event["error"])
            yield event["token"]["text"]


def main(prompt: str, url: str = "http://127.0.0.1:8080/invocations") -> None:
    body = json.dumps({"inputs": prompt, "parameters": {"max_new_tokens": 64}, "stream": True}).encode()
    with urllib.request.urlopen(urllib.request.Request(url, body, {"Content-Type": "application/json"})) as response:
        for text in texts(iter(response.read1, b"")):
            print(text, end="", flush=True)
    print()


if __name__ == "__main__":
    main(*sys.argv[1:])
