"""Structured output: compiles a request's grammar with llguidance into a constraint on its tokens."""

import json
import logging
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import llguidance
import numpy as np
from numpy.typing import NDArray

from rollserve import limits
from rollserve.errors import GenerationError, InvalidRequestError
from rollserve.protocol import Grammar

logger = logging.getLogger(__name__)

# Free whitespace lets a model pad for ever, and a lenient compiler would skip what it cannot enforce.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# llguidance recurses along $refs, and a long chain overflows an ordinary stack. The longest chain within
# MAX_GRAMMAR_LENGTH takes under 64 MB.
_STACK_BYTES = 256 << 20


def json_rule(schema: Any) -> str:
    """Returns the right-hand side of a Lark rule for one JSON value. The schema stays a root, so its $refs hold."""
    patterns: set[str] = set()
    for node in _objects(schema):
        if isinstance(node.get("properties"), dict) and len(node["properties"]) > limits.MAX_SCHEMA_PROPERTIES:
            raise InvalidRequestError(
                f"An object in the schema has more properties than the limit of {limits.MAX_SCHEMA_PROPERTIES}. "
                "Group them in nested objects."
            )
        if isinstance(node.get("pattern"), str):
            patterns.add(node["pattern"])
        if isinstance(node.get("patternProperties"), dict):
            patterns.update(node["patternProperties"])
    _check_pattern_length(sum(map(len, patterns)))
    return f"%json {json.dumps(schema | {'x-guidance': _JSON_OPTIONS})}"


class Matcher:
    def __init__(self, matcher: llguidance.LLMatcher, vocab_size: int, stop_token_ids: frozenset[int]) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size
        self._stop_token_ids = list(stop_token_ids)

    def allowed(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise GenerationError(f"The grammar is too costly to follow: {_reason(self._matcher)}. Simplify it.")
        allowed = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)
        allowed[self._stop_token_ids] = self._matcher.is_accepting()
        return allowed

    def advance(self, token: int) -> None:
        if token not in self._stop_token_ids:
            self._matcher.consume_token(token)


class Grammars:
    def __init__(self, tokenizer: Any, vocab_size: int, eos_token_ids: frozenset[int]) -> None:
        """Indexes the vocabulary now: that holds the GIL for up to seconds, which no running stream should wait for."""
        self._vocab_size = vocab_size
        self._eos_token_ids = eos_token_ids
        self._tokenizer: llguidance.LLTokenizer | None = None
        try:
            size = max(vocab_size, len(tokenizer))
            self._tokenizer = llguidance.LLTokenizer(tokenizer.backend_tokenizer.to_str(), size, sorted(eos_token_ids))
        except (AttributeError, ValueError) as error:
            logger.info("structured output is not available with this tokenizer: %s", str(error)[:100])

    def compile(self, grammar: Grammar) -> Matcher:
        """This is slow, but mostly releases the GIL."""
        if self._tokenizer is None:
            raise InvalidRequestError(
                "This model's tokenizer cannot be held to a grammar, which needs one that can spell every byte. "
                "Leave out the format, or the forced tool choice."
            )
        with ThreadPoolExecutor(1, "grammar") as thread:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                compiled = thread.submit(llguidance.LLMatcher, self._tokenizer, _source(grammar), log_level=0)
            finally:
                threading.stack_size(usual)
        matcher = compiled.result()
        matcher.compute_bitmask()  # The first mask is the slowest, so it is computed here.
        if matcher.is_error():
            raise InvalidRequestError(f"The {grammar.kind} grammar cannot be enforced: {_reason(matcher)}.")
        return Matcher(matcher, self._vocab_size, self._eos_token_ids)


def _source(grammar: Grammar) -> str:
    if grammar.kind == "regex":
        _check_pattern_length(len(grammar.source))
        return llguidance.LLMatcher.grammar_from_regex(grammar.source)
    if grammar.kind == "json":
        return f"start: {json_rule(json.loads(grammar.source))}"
    if grammar.kind == "choice":
        return "start: " + " | ".join(json.dumps(choice, ensure_ascii=False) for choice in json.loads(grammar.source))
    return grammar.source


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    pending = [value]
    while pending:
        if isinstance(item := pending.pop(), dict):
            yield item
            pending += item.values()
        elif isinstance(item, list):
            pending += item


def _check_pattern_length(length: int) -> None:
    if length > limits.MAX_PATTERN_LENGTH:
        raise InvalidRequestError(
            f"The grammar has {length} characters of regular expressions, and the limit is "
            f"{limits.MAX_PATTERN_LENGTH}. Shorten them, or list the choices in an enum."
        )


def _reason(matcher: llguidance.LLMatcher) -> str:
    """Returns llguidance's error without the lines that quote our wrapper grammar."""
    lines = (line.strip() for line in matcher.get_error().partition("<state>")[0].splitlines())
    kept = [line for line in lines if line.strip("^ ") and " | " not in line[:8]]
    return " ".join(kept).split("): ", 1)[-1][:500].rstrip(".")
