"""Bounds the memory and the time that a request can make a pipeline take."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from rollserve import limits
from rollserve.bodies.payloads import check_num_inputs
from rollserve.errors import InvalidRequestError, UnavailableError
from rollserve.handlers.huggingface import generating
from rollserve.handlers.huggingface.parameters import STOPS, TOKEN_IDS

_MOST_IN_A_BATCH = 16
BATCH_CHARACTERS = 1 << 17
_GENERATION_BATCH_CHARACTERS = 1 << 14  # T5's attention takes memory in the square of the length.
_PREDICTION_CHARACTERS = 256  # what a fill-mask prediction costs besides its copy of the text
_REPORT_INTERVAL_S = 0.25
_ADDED_TEXT = ("prefix", "text_pair", "tools", "documents")  # parameters that become part of each input
_NO_STATED_LENGTH = 1 << 24  # A tokenizer without a limit gives a huge number.
_SHORT_SOUND_SAMPLES = 1 << 13  # Models that read samples begin with convolutions, which span fewer than these.
_TRUNCATES = {  # the parameters with which each kind of pipeline cuts a long text
    "TextClassificationPipeline": '{{"truncation": true, "max_length": {0}}}',
    "FillMaskPipeline": '{{"tokenizer_kwargs": {{"truncation": true, "max_length": {0}}}}}',
    "FeatureExtractionPipeline": '{{"tokenize_kwargs": {{"truncation": true, "max_length": {0}}}}}',
    "TextGenerationPipeline": '{{"handle_long_generation": "hole"}}',
    **dict.fromkeys(("TextToText", "Text2TextGenerationPipeline"), '{{"truncation": true}}'),
}


def check_costs(inputs: list[Any], options: dict[str, Any], model: Any, tokenizer: Any) -> None:
    """Refuses what can be seen to cost too much without tokenizing it."""
    longest = _longest_input(inputs, options)
    if longest > limits.MAX_INPUT_LENGTH:
        raise InvalidRequestError(
            f"An input has {longest} characters, and the limit is {limits.MAX_INPUT_LENGTH}. Split the text."
        )
    labels = options.get("candidate_labels") or ""
    check_num_inputs(len(inputs) * (labels.count(",") + 1 if isinstance(labels, str) else len(labels)))
    window = longest_sequence(model, tokenizer)
    for group in _groups(options):
        _check_generation(group, model, window, len(inputs))
    check_beams(generating.stated(model) | generating.flattened(options), window)
    if isinstance(stride := options.get("stride"), int) and tokenizer is not None:
        length = tokenizer.model_max_length
        check_windows(longest, length, length - tokenizer.num_special_tokens_to_add() - stride, "stride")
    if getattr(tokenizer, "mask_token", None) and type(model).__name__.endswith("MaskedLM"):
        top_k = min(options.get("top_k") or 5, len(tokenizer))
        _check_predictions([text for text in inputs if isinstance(text, str)], top_k, tokenizer.mask_token)


def check_beams(options: dict[str, Any], window: int) -> None:
    """Beam search allocates the whole length at the start."""
    if (candidates := num_candidates(options)) > 1:
        _check_candidate_tokens(candidates * _num_new_tokens(options), window)


def check_one_batch(inputs: list[Any]) -> None:
    """For a stream, whose inputs are all padded to the longest and computed together."""
    if len(inputs) > 1 and len(inputs) * max(map(text_length, inputs)) > limits.MAX_CANDIDATE_TOKENS:
        raise InvalidRequestError(
            f"The inputs of a stream, padded to the longest, have more characters than the limit of "
            f"{limits.MAX_CANDIDATE_TOKENS}. Split the request."
        )
    if len(inputs) > limits.MAX_CANDIDATES:
        raise InvalidRequestError(f"A stream has more inputs than the limit of {limits.MAX_CANDIDATES}. Split it.")


def check_windows(num_tokens: int, length: int, advance: int, name: str) -> None:
    """For a text that is read in windows of `length` tokens, each of which starts `advance` after the last."""
    if advance <= 0 or (num_tokens // advance + 1) * length > limits.MAX_WINDOWED_TOKENS:
        raise InvalidRequestError(
            f"With this {name}, the text's overlapping windows would have more tokens than the limit of "
            f"{limits.MAX_WINDOWED_TOKENS}. Lower parameters.{name}, or split the text."
        )


def check_reply_numbers(count: int) -> None:
    if count > limits.MAX_REPLY_NUMBERS:
        raise InvalidRequestError(
            f"The reply would have more numbers than the limit of {limits.MAX_REPLY_NUMBERS}. Split the request."
        )


def text_length(value: Any) -> int:
    """The characters of all the strings in an input. Any other item of a list counts as one."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return len(value) if len(value) > limits.MAX_INPUT_LENGTH else sum(max(1, text_length(item)) for item in value)
    return len(value) if isinstance(value, str) else 0


def batch_size(inputs: list[Any], options: dict[str, Any], *, generates: bool) -> int:
    """Long texts and many beams make a batch smaller."""
    longest = max(1, _longest_input(inputs, options))
    by_length = (_GENERATION_BATCH_CHARACTERS if generates else BATCH_CHARACTERS) // longest
    return max(1, min(len(inputs), by_length, _MOST_IN_A_BATCH) // num_candidates(options))


def num_candidates(options: dict[str, Any]) -> int:
    names = ("num_beams", "num_return_sequences")
    counts = (group.get(name) or 1 for group in _groups(options) for name in names)
    contrasted = (group.get("top_k") or 1 for group in _groups(options) if group.get("penalty_alpha"))
    return int(max(*counts, *contrasted))


def longest_sequence(model: Any, tokenizer: Any) -> int:
    """A model with relative positions takes more tokens than it states, so every model is allowed a few thousand."""
    return max([limits.SHORT_SEQUENCE_TOKENS, *_stated_lengths(model, tokenizer)])


def check_length(num_tokens: int, most_positions: int | None, model: Any, tokenizer: Any, kind: str) -> None:
    """What token_limits() does, for a model that says how many positions it has."""
    window = longest_sequence(model, tokenizer)
    if num_tokens > (most := min(window, most_positions or window)):
        raise _too_long(num_tokens, min([most, *_stated_lengths(model, tokenizer)]), kind)


@contextmanager
def token_limits(model: Any, tokenizer: Any, options: dict[str, Any], *, kind: str = "") -> Iterator[None]:
    """Refuses a sequence that is too long just before the model would compute it, when its length is known.

    A shorter one may still be too long for the model, which shows up as a mismatch of tensors. That is explained too.
    """
    window, candidates = longest_sequence(model, tokenizer), num_candidates(options)
    most = min(_stated_lengths(model, tokenizer), default=window)
    num_tokens, likely_cause = 0, None

    def check(arguments: dict[str, Any]) -> None:
        nonlocal num_tokens, likely_cause
        if (samples := arguments.get("input_values")) is not None:
            likely_cause = _check_samples(samples.shape[-1])
        if (ids := arguments.get("input_ids")) is None:
            return
        if (length := ids.shape[-1]) > window:
            raise _too_long(length, most, kind)
        mask = arguments.get("attention_mask")  # In a later step of a generation, only this has the whole length.
        whole_length = mask.shape[-1] if mask is not None and hasattr(mask, "shape") else length
        likely_cause = _too_long(length, most, kind) if whole_length > most else None
        _check_candidate_tokens(candidates * length, window)
        if kind == "FeatureExtractionPipeline":  # Its reply has the hidden state of every token.
            num_tokens += ids.numel()
            check_reply_numbers(num_tokens * model.config.get_text_config().hidden_size)

    try:
        with _before_each_pass(model, check):
            yield
    except (RuntimeError, IndexError) as error:
        if likely_cause is None:
            raise
        raise likely_cause from error


@contextmanager
def time_limit(model: Any, seconds: float, report: Callable[[str], None]) -> Iterator[None]:
    """Checks the deadline before each pass of the model."""
    check = deadline(seconds, report)
    with _before_each_pass(model, lambda _: check()):
        yield


def deadline(seconds: float, report: Callable[[str], None]) -> Callable[[], None]:
    """Returns a check that fails once the time is up. Until then it reports progress, so the worker is not replaced."""
    began = reported = time.monotonic()

    def check() -> None:
        nonlocal reported
        if (now := time.monotonic()) - reported > _REPORT_INTERVAL_S:
            reported = now
            report("computing")
        if now - began > seconds:
            raise UnavailableError(f"The request takes longer than {seconds:g} s (option.predict_timeout). Split it.")

    return check


def _stated_lengths(model: Any, tokenizer: Any) -> list[int]:
    config = model.config.get_text_config()
    stated = (getattr(config, "max_position_embeddings", None), getattr(tokenizer, "model_max_length", None))
    return [length for length in stated if length and 0 < length < _NO_STATED_LENGTH]


def _too_long(num_tokens: int, most: int, kind: str) -> InvalidRequestError:
    truncation = f', or send "parameters": {_TRUNCATES[kind].format(most)}' if kind in _TRUNCATES else ""
    if num_tokens <= most:
        problem = f"The prompt and its reply would pass this model's {most} tokens. Lower max_new_tokens"
    else:
        problem = f"An input has {num_tokens} tokens, and this model takes at most {most}. Shorten it"
    return InvalidRequestError(f"{problem}{truncation}.")


def _check_samples(count: int) -> InvalidRequestError | None:
    """Refuses a long sound. For a short one, returns the error to give if the model fails."""
    if count > limits.MAX_WHOLE_SAMPLES:
        raise InvalidRequestError(
            f"The sound has more samples than the limit of {limits.MAX_WHOLE_SAMPLES} for one pass of the model. "
            "Split it."
        )
    if count < _SHORT_SOUND_SAMPLES:
        return InvalidRequestError(
            f"The sound has {count} samples, which is too few for this model. Send a longer one."
        )
    return None


@contextmanager
def _before_each_pass(model: Any, check: Callable[[dict[str, Any]], None]) -> Iterator[None]:
    """`generate` calls an encoder directly, so that gets the hook too."""
    modules = [model] if hasattr(model, "register_forward_pre_hook") else []
    if modules and model.config.is_encoder_decoder and hasattr(model, "get_encoder"):
        modules.append(model.get_encoder())
    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(lambda _, __, named: check(named), with_kwargs=True))
        yield


def _longest_input(inputs: list[Any], options: dict[str, Any]) -> int:
    return max(map(text_length, inputs), default=0) + sum(text_length(options.get(name)) for name in _ADDED_TEXT)


def _groups(options: dict[str, Any]) -> list[dict[str, Any]]:
    """The parameters, and each object among them."""
    return [options, *(value for value in options.values() if isinstance(value, dict))]


def _check_generation(options: dict[str, Any], model: Any, window: int, num_inputs: int) -> None:
    if sum(text_length(options.get(name)) for name in STOPS) > limits.MAX_STOP_LENGTH:
        # transformers compares each of their characters with every token of the vocabulary.
        raise InvalidRequestError(
            f"The stop strings have more characters in all than the limit of {limits.MAX_STOP_LENGTH}. Shorten them."
        )
    vocab_size = getattr(model.config.get_text_config(decoder=True), "vocab_size", 0)
    for name in TOKEN_IDS.keys() & options.keys():
        if (largest := _largest_id(options[name])) >= vocab_size:
            raise InvalidRequestError(
                f"parameters.{name} has token id {largest}, but this model's ids run from 0 to {vocab_size - 1}."
            )
    if options.get("padding") == "max_length" and (options.get("max_length") or 0) > window:
        raise InvalidRequestError(f"parameters.max_length pads to more than this model's {window} tokens. Lower it.")
    if options.get("return_dict_in_generate") and (options.get("output_scores") or options.get("output_logits")):
        check_reply_numbers(num_inputs * num_candidates(options) * _num_new_tokens(options) * vocab_size)


def _num_new_tokens(options: dict[str, Any]) -> int:
    return options.get("max_new_tokens") or options.get("max_length") or 0


def _check_candidate_tokens(count: int, window: int) -> None:
    if count > (most := max(window, limits.MAX_CANDIDATE_TOKENS)):
        raise InvalidRequestError(
            f"An input's beams or sequences have more tokens in all than the limit of {most}. "
            "Lower num_beams, num_return_sequences or the length."
        )


def _largest_id(value: Any) -> int:
    if isinstance(value, list):
        return max(map(_largest_id, value), default=-1)
    return value if isinstance(value, int) else -1


def _check_predictions(texts: list[str], top_k: int, mask: str) -> None:
    """Each prediction repeats its text."""
    sizes = [text.count(mask) * top_k * (len(text) + _PREDICTION_CHARACTERS) for text in texts]
    if max(sizes, default=0) > limits.MAX_PREDICTION_CHARACTERS or sum(sizes) > 16 * limits.MAX_PREDICTION_CHARACTERS:
        raise InvalidRequestError(
            f"The predictions would have more characters than the limit of {limits.MAX_PREDICTION_CHARACTERS} for a "
            "text, or 16 times that for a request. Lower parameters.top_k, or send fewer masks."
        )
