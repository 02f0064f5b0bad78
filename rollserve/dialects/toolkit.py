"""The SageMaker Hugging Face toolkit's text generation: the parameters and replies of transformers' pipeline."""

from typing import Any, Literal

import msgspec

from rollserve.bodies.fields import convert
from rollserve.config.model import ModelConfig
from rollserve.dialects.call import Call
from rollserve.dialects.fan_out import check_num_sequences
from rollserve.dialects.messages import to_chat
from rollserve.dialects.parameters import Count, NonNegative, NumCandidates, Parameters, TokenIds, read, with_choices
from rollserve.dialects.transcript import Transcript
from rollserve.errors import InvalidRequestError
from rollserve.protocol import AS_MANY_AS_FIT, Chat, Generation
from rollserve.unsupported import UNSUPPORTED, names

_PIPELINE_DEFAULTS = {"do_sample": True, "temperature": 0.7, "top_k": 50}
_DEFAULT_NEW_TOKENS = 256
_ALIASES = {"min_new_tokens": "min_tokens", "stop_sequence": "stop", "stop_strings": "stop"}
_HARMLESS = (
    *("batch_size", "early_stopping", "length_penalty", "low_memory", "pad_token_id", "padding", "use_cache"),
    *("bos_token_id", "output_scores", "remove_invalid_values", "renormalize_logits", "return_dict_in_generate"),
)
_UNSUPPORTED = {
    **UNSUPPORTED,
    **names("clean_up_tokenization_spaces", "documents", "return_tensors", "return_type", "tools"),
    **names("generation_config", "tokenizer_encode_kwargs"),
}
_REMEDY = "Leave it out, or set option.rolling_batch=disable to serve with transformers' own pipeline."


class ToolkitParameters(Parameters):
    do_sample: bool = False
    max_new_tokens: Count | None = None
    max_length: Count | None = None
    min_length: NonNegative = 0
    num_return_sequences: NumCandidates = 1
    eos_token_id: NonNegative | TokenIds | None = None
    prefix: str = ""
    truncation: bool = False
    handle_long_generation: Literal["hole"] | None = None
    continue_final_message: bool | None = None
    return_full_text: bool = True
    return_text: bool = True
    include_stop_str_in_output: bool = True


class ToolkitCall(Call):
    """`inputs` is a text or a chat, or a list of either. Each gets a list with an entry for each sequence."""

    framing = None

    def __init__(self, body: dict[str, Any], model: ModelConfig) -> None:
        given = with_choices(convert(body.get("parameters") or {}, dict[str, Any], path="parameters"), body)
        p = self._parameters = read(
            given,
            ToolkitParameters,
            path="parameters.",
            aliases=_ALIASES,
            unsupported=_UNSUPPORTED,
            harmless=_HARMLESS,
            defaults=_PIPELINE_DEFAULTS | _unless_overruled(model.generation_defaults, given),
            remedy=_REMEDY,
        )
        if p.num_return_sequences > 1 and not p.do_sample:
            raise InvalidRequestError("parameters.num_return_sequences above 1 needs do_sample to be true.")
        if p.eos_token_id is not None:  # It replaces the model's own.
            p.ignore_eos, p.stop_token_ids = (
                True,
                p.eos_token_id if isinstance(p.eos_token_id, list) else [p.eos_token_id],
            )
        if p.handle_long_generation:
            p.truncate = AS_MANY_AS_FIT
        elif p.truncation:
            p.truncate, p.truncation_side = p.max_length or AS_MANY_AS_FIT, "right"

        inputs = body.get("inputs")
        self._is_list = isinstance(inputs, list) and bool(inputs) and not isinstance(inputs[0], dict)
        self._inputs: list[Any] = inputs if self._is_list else [inputs]  # type: ignore[assignment]
        check_num_sequences(len(self._inputs))
        self._prompts = [
            self._prompt(item, f"inputs[{index}]" if self._is_list else "inputs")
            for index, item in enumerate(self._inputs)
        ]
        self.generations = list(
            map(
                self._with_lengths,
                p.generations(
                    self._prompts,
                    p.num_return_sequences,
                    max_new_tokens=p.max_new_tokens or (None if p.max_length else _DEFAULT_NEW_TOKENS),
                    do_sample=p.do_sample,
                ),
            )
        )

    def whole(self, transcripts: list[Transcript]) -> object:
        size = self._parameters.num_return_sequences
        replies = [
            [
                {"generated_text": self._text(index, each.text)}
                for each in transcripts[index * size : (index + 1) * size]
            ]
            for index in range(len(self._inputs))
        ]
        return replies if self._is_list else replies[0]

    def _prompt(self, item: Any, path: str) -> str | Chat:
        if isinstance(item, str):
            return self._parameters.prefix + item
        if not isinstance(item, list):
            raise InvalidRequestError(f'{path} must be a text or a list of messages, as in {{"inputs": "Hi"}}.')
        chat, continues = to_chat(item, path), self._parameters.continue_final_message
        if chat.messages[-1]["role"] == "assistant" if continues is None else continues:
            return msgspec.structs.replace(chat, template_options={"continue_final_message": True})
        return chat

    def _with_lengths(self, generation: Generation) -> Generation:
        """A number of new tokens overrules a length that counts the prompt too."""
        p = self._parameters
        max_length, min_length = None if p.max_new_tokens else p.max_length, 0 if p.min_tokens else p.min_length
        return msgspec.structs.replace(generation, max_length=max_length, min_length=min_length)

    def _text(self, index: int, text: str) -> object:
        given, prompt = self._inputs[index], self._prompts[index]
        if not self._parameters.return_full_text:
            return text
        if isinstance(prompt, str):
            return given + text
        if prompt.template_options:
            return [*given[:-1], {"role": given[-1]["role"], "content": prompt.messages[-1]["content"] + text}]
        return [*given, {"role": "assistant", "content": text}]


def _unless_overruled(defaults: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """A request's `max_length` is not lost to the checkpoint's `max_new_tokens`."""
    return {name: value for name, value in defaults.items() if name != "max_new_tokens" or not given.get("max_length")}
