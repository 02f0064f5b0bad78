"""Structured output: compiles a request's grammar with llguidance into a constraint on its tokens."""

import json
import logging
import math
import re
import threading
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from typing import Any, NamedTuple

import llguidance
import numpy as np
from numpy.typing import NDArray
from packaging.version import Version

from rollserve import limits
from rollserve.errors import InvalidRequestError
from rollserve.protocol import Grammar
from rollserve.worker.text.preparer import run_into
from rollserve.worker.text.vocabulary import added_ids_of

logger = logging.getLogger(__name__)

# Free whitespace lets a model pad for ever, and a lenient compiler would skip what it cannot enforce.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# llguidance recurses along $refs, and a long chain overflows an ordinary stack. The longest chain within
# MAX_GRAMMAR_LENGTH takes under 64 MB.
_STACK_BYTES = 256 << 20
_STACK_LOCK = threading.Lock()  # The stack size of new threads is a setting of the whole process.
# An object's optional properties take four items each, so llguidance's defaults fail well within our limits.
_PARSER_LIMITS = llguidance.LLParserLimits(max_items_in_row=5 * limits.MAX_SCHEMA_PROPERTIES, step_lexer_fuel=1_000_000)
_OPTIONAL = re.compile(r"(?<![(\\])[?*]|\{0?[,}]")
_COMBINING = {"$ref", "anyOf", "oneOf"}
_SLOW_MASK_S = 0.01
_SPECIAL = re.compile(r"<\[\d+\]>")  # a special token, in Lark
_TOKEN_SHAPED = re.compile(r"(<[^<>]+>|\[[^][]+\])")

Mask = NDArray[np.bool_]


class Calls(NamedTuple):
    """How a model may begin tool calls in place of an answer that is held to a grammar. The calls are then free."""

    openers: tuple[str, ...] = ()
    tokens: tuple[str, ...] = ()  # the markers within calls, which may be special tokens
    schema: dict[str, Any] | None = None  # of a call that is plain JSON, with no opener


class Lead(NamedTuple):
    """What may come before an answer that is held to a grammar: reasoning between two markers, or tool calls."""

    start: str = ""  # empty if the prompt has begun the reasoning, which must then be ended
    end: str = ""  # empty if there is no reasoning
    after: str = ""  # follows the end
    prefix: str = ""  # comes before the answer, with or without reasoning
    calls: Calls = Calls()


def forcing_grammar(functions: list[dict[str, Any]], arguments_key: str) -> Grammar:
    """Allows one call to any of the functions, with arguments that fit its schema."""
    calls, rules = [], []
    for index, function in enumerate(functions):
        opening = f'{{"name": {json.dumps(function["name"])}, "{arguments_key}": '
        calls.append(f'{json.dumps(opening)} arguments{index} "}}"')
        schema = function.get("parameters") or {"additionalProperties": False}
        rules.append(f"arguments{index}: {json_rule({'type': 'object'} | schema)}")
    return Grammar("tool", "\n".join([f"start: {' | '.join(calls)}", *rules]))


def json_rule(schema: Any) -> str:
    """Returns the right-hand side of a Lark rule for one JSON value. The schema stays a root, so its $refs hold."""
    nodes, patterns = list(_objects(schema)), set[str]()
    for node in nodes:
        if isinstance(node.get("properties"), dict) and len(node["properties"]) > limits.MAX_SCHEMA_PROPERTIES:
            raise InvalidRequestError(
                f"An object in the schema has more properties than the limit of {limits.MAX_SCHEMA_PROPERTIES}. "
                "Group them in nested objects."
            )
        if isinstance(node.get("pattern"), str):
            patterns.add(node["pattern"])
        if isinstance(node.get("patternProperties"), dict):
            patterns.update(node["patternProperties"])
    _check_patterns(patterns)
    _check_multiples(nodes)
    return f"%json {json.dumps(schema | {'x-guidance': _JSON_OPTIONS})}"


@dataclass
class CompiledGrammar:
    """All of a request's sequences share this."""

    start: llguidance.LLMatcher
    vocab_size: int
    stop_token_ids: list[int]
    is_slow: bool = False  # One of its masks has taken long enough to hold up a step.


class Matcher:
    """Follows one sequence through a grammar. A slow grammar's masks are computed by `submit`, on another thread."""

    def __init__(self, grammar: CompiledGrammar, submit: Callable[[Callable[[], Mask]], Future[Mask]]) -> None:
        self._grammar = grammar
        self._submit = submit
        self._matcher = grammar.start.deep_copy()
        self._unread: list[int] = []  # tokens that the matcher has yet to consume
        self._mask: Future[Mask] | None = None

    def is_ready(self) -> bool:
        return self._next_mask().done()

    def allowed(self) -> Mask:
        return self._next_mask().result()

    def advance(self, token: int) -> None:
        self._mask = None
        if token not in self._grammar.stop_token_ids:
            self._unread.append(token)

    def _next_mask(self) -> Future[Mask]:
        if self._mask is None and self._grammar.is_slow:
            self._mask = self._submit(self._compute_mask)
        elif self._mask is None:
            self._mask = Future()
            run_into(self._mask, self._compute_mask)
        return self._mask

    def _compute_mask(self) -> Mask:
        grammar, matcher, began = self._grammar, self._matcher, time.thread_time()
        tokens, self._unread = self._unread, []
        for token in tokens:
            matcher.consume_token(token)
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        grammar.is_slow |= time.thread_time() - began > _SLOW_MASK_S
        if matcher.is_error():
            raise InvalidRequestError(f"The grammar is too costly to follow: {_reason(matcher)}. Simplify it.")
        allowed = np.unpackbits(bits, count=grammar.vocab_size, bitorder="little").view(np.bool_)
        allowed[grammar.stop_token_ids] = matcher.is_accepting()
        if not allowed.any():
            raise InvalidRequestError("No token of this model can continue the grammar. Check that it can be met.")
        return allowed


class Grammars:
    def __init__(self, tokenizer: Any, vocab_size: int, eos_token_ids: frozenset[int]) -> None:
        """Indexes the vocabulary now: that holds the GIL for up to seconds, which no running stream should wait for."""
        self._vocab_size = vocab_size
        self._library = tokenizer
        self._eos_token_ids = eos_token_ids
        self._tokenizer: llguidance.LLTokenizer | None = None
        self._unavailable = (
            "This model's tokenizer cannot be held to a grammar, which needs one that can spell every byte."
        )
        if Version(version("llguidance")) < Version("1.7"):  # TensorRT-LLM pins an older one.
            self._unavailable = "Structured output needs llguidance 1.7 or later, and the worker has an older one."
            return
        try:
            size = max(vocab_size, len(tokenizer))
            self._tokenizer = llguidance.LLTokenizer(tokenizer.backend_tokenizer.to_str(), size, sorted(eos_token_ids))
        except (AttributeError, ValueError) as error:
            logger.info("structured output is not available with this tokenizer: %s", str(error)[:100])

    def compile(self, grammar: Grammar, lead: Lead | None = None) -> CompiledGrammar:
        """This is slow, but mostly releases the GIL."""
        if self._tokenizer is None:
            raise InvalidRequestError(f"{self._unavailable} Leave out the format, or the forced tool choice.")
        source = _source(grammar) if lead is None else self._after(lead, _source(grammar))
        with ThreadPoolExecutor(1, "grammar") as thread, _STACK_LOCK:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                compiled = thread.submit(
                    llguidance.LLMatcher, self._tokenizer, source, log_level=0, limits=_PARSER_LIMITS
                )
            finally:
                threading.stack_size(usual)
        matcher = compiled.result()
        matcher.compute_bitmask()  # The first mask is usually the slowest, so it is computed here.
        if matcher.is_error():
            raise InvalidRequestError(f"The {grammar.kind} grammar cannot be enforced: {_reason(matcher)}.")
        return CompiledGrammar(matcher, self._vocab_size, list(self._eos_token_ids))

    def _after(self, lead: Lead, source: str) -> str:
        """Returns a grammar that allows the lead, and then what `source` allows."""
        rules, reasoning, calls = [source.replace("start:", "answer:", 1)], "", lead.calls
        if end := self._spelled(lead.end):
            rules.append(f"thought{'' if end.startswith('<') else '[lazy]'}: /(?s:.*)/ {end}")
            reasoning = f"thought {self._spelled(lead.after)} /\\n{{1,2}}/?"
            reasoning = f"({self._spelled(lead.start)} {reasoning})?" if lead.start else reasoning
        choices = [f"{self._spelled(lead.prefix)} answer", *(f"{self._spelled(each)} free*" for each in calls.openers)]
        special = (spelled for spelled in map(self._spelled, calls.tokens) if _SPECIAL.fullmatch(spelled))
        rules.append(f"free: {' | '.join(['/(?s:.+)/', *special])}")
        if calls.schema:
            choices.append('call ("; " call)*')
            rules.append(f"call: {json_rule(calls.schema)}")
        return "\n".join([f"start: {reasoning} ({' | '.join(choices)})", *rules])

    @cached_property
    def _added_ids(self) -> dict[str, int]:
        return added_ids_of(self._library)

    def _spelled(self, text: str) -> str:
        """Writes text in Lark, where only its id matches a special token."""
        assert self._tokenizer
        pieces = []
        for piece in filter(None, _TOKEN_SHAPED.split(text)):
            token = self._added_ids.get(piece)
            is_special = token is not None and self._tokenizer.is_special_token(token)
            pieces.append(f"<[{token}]>" if is_special else json.dumps(piece))
        return " ".join(pieces)


def _source(grammar: Grammar) -> str:
    if grammar.kind == "regex":
        _check_patterns([grammar.source])
        return str(json.loads(llguidance.LLMatcher.grammar_from_regex(grammar.source))["grammars"][0]["lark_grammar"])
    if grammar.kind == "json":
        return f"start: {json_rule(json.loads(grammar.source))}"
    if grammar.kind == "choice":
        choices = (json.dumps(choice, ensure_ascii=False) for choice in json.loads(grammar.source))
        return f"start: CHOICE\nCHOICE: {' | '.join(choices)}"  # As one lexeme, any number of them is cheap to follow.
    return grammar.source


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    pending = [value]
    while pending:
        if isinstance(item := pending.pop(), dict):
            yield item
            pending += item.values()
        elif isinstance(item, list):
            pending += item


def _check_patterns(patterns: Collection[str]) -> None:
    if (length := sum(map(len, patterns))) > limits.MAX_PATTERN_LENGTH:
        raise InvalidRequestError(
            f"The grammar has {length} characters of regular expressions, and the limit is "
            f"{limits.MAX_PATTERN_LENGTH}. Shorten them, or list the choices in an enum."
        )
    if sum(len(_OPTIONAL.findall(pattern)) for pattern in patterns) > limits.MAX_PATTERN_OPTIONALS:
        raise InvalidRequestError(
            f"The grammar's regular expressions have more optional parts than the limit of "
            f"{limits.MAX_PATTERN_OPTIONALS}. Write repeats as counts, such as a{{0,100}}."
        )


def _check_multiples(nodes: list[dict[str, Any]]) -> None:
    """Where a schema combines others, one number may have to be a multiple of all the values."""
    having = [node for node in nodes if isinstance(node.get("multipleOf"), int | float)]
    values = {math.ceil(min(abs(node["multipleOf"]), limits.MAX_MULTIPLE_OF + 1)) or 1 for node in having}
    combines = any("allOf" in node for node in nodes) or any(node.keys() & _COMBINING for node in having)
    if (math.lcm(*values) if combines else max(values, default=1)) > limits.MAX_MULTIPLE_OF:
        raise InvalidRequestError(
            f"The schema's multipleOf comes to more than the limit of {limits.MAX_MULTIPLE_OF}. Count in a larger unit."
        )


def _reason(matcher: llguidance.LLMatcher) -> str:
    """Returns llguidance's error without the lines that quote our wrapper grammar."""
    if "NoExtension" in matcher.get_error():
        return "no text matches it"
    lines = (line.strip() for line in matcher.get_error().partition("<state>")[0].splitlines())
    kept = [line for line in lines if line.strip("^ ") and " | " not in line[:8]]
    return " ".join(kept).split("): ", 1)[-1][:500].rstrip(".")
