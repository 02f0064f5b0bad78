"""The tables of the formats in which models write tool calls and reasoning."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from rollserve.config.model import ModelSettings
from rollserve.worker.text.replies import harmony, json_calls, python_calls, xml_calls
from rollserve.worker.text.replies.parts import Parts
from rollserve.worker.text.replies.reader import Reader, Reading

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CallFormat:
    names: tuple[str, ...]  # for option.tool_call_parser
    signs: tuple[str, ...]  # A chat template that has all of these writes earlier calls in this format.
    markers: tuple[str, ...]  # what may begin a call
    read: Callable[[Reader, Parts, str], Reading[bool]] = json_calls.read_objects
    closer: str = ""  # what may follow a call
    unmarked: str = ""  # At the start of a reply or after a call, this may begin a call too.
    other_tokens: tuple[str, ...] = ()  # which may be special tokens, and which `read` must see
    # A forced call is one JSON object in every format. The prefix puts it where the model expects one.
    forced_prefix: str = ""
    arguments_key: str = "arguments"

    @property
    def tokens(self) -> tuple[str, ...]:
        return *self.markers, self.closer, *self.other_tokens


@dataclass(frozen=True)
class ReasoningFormat:
    names: tuple[str, ...]  # for option.reasoning_parser
    start: str
    end: str
    ends_at_call: bool = False  # The model may call a tool without ending its reasoning.


HERMES = CallFormat(
    ("hermes", "qwen3_json"), ("<tool_call>",), ("<tool_call>",), closer="</tool_call>", forced_prefix="<tool_call>\n"
)
QWEN_XML = CallFormat(
    ("qwen3_coder", "qwen3_xml"),
    ("<tool_call>", xml_calls.FUNCTION, xml_calls.PARAMETER),
    ("<tool_call>", xml_calls.FUNCTION),
    xml_calls.read_tags,
    closer="</tool_call>",
)
LLAMA3 = CallFormat(
    ("llama3_json", "llama4_json"),
    ("ipython", "<|start_header_id|>"),
    ("<|python_tag|>",),
    closer=";",
    unmarked="{",
    arguments_key="parameters",
)
PYTHONIC = CallFormat(
    ("pythonic", "llama4_pythonic"),
    ("[func_name1(",),
    ("<|python_start|>",),
    python_calls.read_list,
    closer="<|python_end|>",
    unmarked="[",
)
MISTRAL = CallFormat(
    ("mistral",),
    ("[TOOL_CALLS]",),
    ("[TOOL_CALLS]",),
    json_calls.read_mistral,
    other_tokens=("[CALL_ID]", "[ARGS]"),
    forced_prefix="[TOOL_CALLS] [",
)
DEEPSEEK = CallFormat(
    ("deepseek_v3", "deepseek_v31"),
    (json_calls.DEEPSEEK_CALLS,),
    (json_calls.DEEPSEEK_CALLS,),
    json_calls.read_deepseek,
    closer=json_calls.DEEPSEEK_END,
    other_tokens=(json_calls.DEEPSEEK_CALL, json_calls.DEEPSEEK_SEPARATOR, json_calls.DEEPSEEK_CALL_END),
)
HARMONY_CALLS = CallFormat(("openai",), (harmony.CHANNEL, "<|call|>"), (), other_tokens=harmony.MARKERS)
PLAIN = CallFormat((), (), ())  # Any other model can make only forced calls.
CALL_FORMATS = (QWEN_XML, HERMES, MISTRAL, DEEPSEEK, HARMONY_CALLS, LLAMA3, PYTHONIC)  # The first that fits counts.

THINK = ReasoningFormat(("deepseek_r1", "deepseek_v3", "glm45", "kimi_k2"), "<think>", "</think>")
QWEN_THINK = ReasoningFormat(("qwen3",), "<think>", "</think>", ends_at_call=True)
HARMONY = ReasoningFormat(("openai_gptoss",), f"{harmony.CHANNEL}analysis{harmony.MESSAGE}", harmony.END)
REASONING_FORMATS = (THINK, QWEN_THINK, ReasoningFormat(("mistral",), "[THINK]", "[/THINK]"), HARMONY)

_UNREADABLE_CALLS = "<arg_key>"  # GLM's calls begin as Hermes' do.


class Formats(NamedTuple):
    """The formats that the settings name."""

    calls: CallFormat | None = None
    reasoning: ReasoningFormat | None = None

    @classmethod
    def of(cls, settings: ModelSettings) -> "Formats":
        calls = next((each for each in CALL_FORMATS if settings.tool_call_parser in each.names), None)
        return cls(calls, next((each for each in REASONING_FORMATS if settings.reasoning_parser in each.names), None))

    def calls_for(self, template: str) -> CallFormat:
        """A chat template writes earlier calls in the format that the model was trained on."""
        fitting = (each for each in CALL_FORMATS if all(sign in template for sign in each.signs))
        return self.calls or (PLAIN if _UNREADABLE_CALLS in template else next(fitting, PLAIN))

    def reasoning_for(self, template: str) -> ReasoningFormat | None:
        """The format that the setting names, or else the one that a chat template shows."""
        shown = next((each for each in REASONING_FORMATS if each.start.removesuffix(harmony.MESSAGE) in template), None)
        return self.reasoning or (QWEN_THINK if shown is THINK and "<tool_call>" in template else shown)


def advise(settings: ModelSettings, tokenizer: Any) -> None:
    """Warns of a parser that is not known, and of reasoning that would reach clients as text."""
    formats, template = Formats.of(settings), str(tokenizer.chat_template)
    for field, chosen, table, outcome in (
        ("tool_call_parser", formats.calls, CALL_FORMATS, "the chat template decides"),
        ("reasoning_parser", formats.reasoning, REASONING_FORMATS, "reasoning stays in the text"),
    ):
        if (entry := settings.given.get(field)) and not chosen:
            known = ", ".join(name for each in table for name in each.names)
            logger.warning("%s: %s is not one of %s, so %s", entry.source, entry.shown, known, outcome)
    if not settings.reasoning_parser and (shown := formats.reasoning_for(template)):
        logger.warning(
            "the chat template shows that this model reasons. To give clients that apart from the answer, set "
            "option.reasoning_parser=%s",
            shown.names[0],
        )
