"""The arguments of transformers' `generate`: what a request, LMI's defaults and the checkpoint each contribute."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rollserve.errors import InvalidRequestError

_LMI_ONLY = ("details", "stream", "output_formatter")
_LMI_NEW_TOKENS = 30
_STOPS = ("stop", "stop_sequence", "stop_sequences", "stop_strings")
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")
_LIBRARY_MAX_LENGTH = 20  # Older checkpoints wrote this default into their files.


def stated(model: Any) -> dict[str, Any]:
    """What the checkpoint's generation_config.json sets."""
    config = getattr(model, "generation_config", None)
    options: dict[str, Any] = config.to_diff_dict() if config else {}
    if options.get("max_length") == _LIBRARY_MAX_LENGTH:
        del options["max_length"]
    return options


def flattened(parameters: dict[str, Any]) -> dict[str, Any]:
    """Clients put `generate`'s arguments either among the parameters or in their `generate_kwargs`."""
    options = parameters | (parameters.get("generate_kwargs") or {})
    return {name: value for name, value in options.items() if name != "generate_kwargs"}


def translated(parameters: dict[str, Any], tokenizer: Any) -> dict[str, Any]:
    """Turns LMI's names and values into `generate`'s."""
    options = {name: value for name, value in flattened(parameters).items() if name not in _LMI_ONLY}
    given = (options.pop(name, None) or () for name in _STOPS)
    if stops := [stop for each in given for stop in ([each] if isinstance(each, str) else each) if stop]:
        options |= {"stop_strings": stops, "tokenizer": tokenizer}
    if options.get("temperature") == 0:
        options = {name: value for name, value in options.items() if name not in _SAMPLING} | {"do_sample": False}
    return options


def with_lmi_defaults(parameters: dict[str, Any], model: Any) -> dict[str, Any]:
    """Replaces the defaults of transformers' pipelines, which sample or search beams, and go on for 256 tokens."""
    options, checkpoint = flattened(parameters), stated(model)
    implies_sampling = any(name in options for name in _SAMPLING) and not options.get("penalty_alpha")
    defaults = {
        "do_sample": implies_sampling or checkpoint.get("do_sample", False),
        "num_beams": checkpoint.get("num_beams", 1),
    }
    if options.get("do_sample", defaults["do_sample"]):
        defaults["temperature"] = checkpoint.get("temperature", 1.0)
    return defaults | length_default(options, checkpoint, _LMI_NEW_TOKENS) | options


def length_default(options: dict[str, Any], checkpoint: dict[str, Any], num_new_tokens: int) -> dict[str, Any]:
    """A length may be given in two ways, and either way the request's outranks the checkpoint's."""
    for source in (options, checkpoint):
        if source.get("max_new_tokens") is not None:
            return {"max_new_tokens": source["max_new_tokens"]}
        if source.get("max_length") is not None:
            return {"max_new_tokens": None, "max_length": source["max_length"]}
    return {"max_new_tokens": num_new_tokens}


@contextmanager
def explained() -> Iterator[None]:
    """transformers advises `trust_remote_code=True` for the searches that it no longer has, which no client can set."""
    try:
        yield
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        raise InvalidRequestError(
            "transformers no longer has contrastive, group or constrained search. Leave out penalty_alpha, "
            "num_beam_groups and force_words_ids, in the parameters and in the model's generation_config.json."
        ) from error


@contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """The draws of later requests do not follow from this one's seed."""
    import torch  # The native runner uses the rest of this module.

    with torch.random.fork_rng(enabled=seed is not None):
        if seed is not None:
            torch.manual_seed(seed)
        yield
