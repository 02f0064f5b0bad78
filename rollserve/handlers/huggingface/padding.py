"""Decides whether inputs may be padded into one batch, since each must get the result that it gets alone."""

from typing import Any

import torch

from rollserve.handlers.huggingface import generating

_SHORT = "A short text."
_LONG = "Beside a text that is as long as this one, with 2 or 3 clauses, the other needs padding."
_ONE_STEP = {"max_new_tokens": 1, "max_length": None, "min_length": 0, "num_beams": 1, "num_return_sequences": 1}

# With any other value, these parameters count, read, move or return the padding, or treat a batch as a whole.
_NEEDED: dict[str, object] = {
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("return_tensors", "return_dict_in_generate", "encoder_no_repeat_ngram_size"), False),
    **dict.fromkeys(("return_timestamps", "return_language", "chunk_length_s"), False),
    **dict.fromkeys(("skip_special_tokens", "return_attention_mask"), True),
    **dict.fromkeys(("prompt_lookup_num_tokens", "max_time", "seed", "offset_mapping", "padding_side")),
    **dict.fromkeys(("tokenizer_kwargs", "tokenizer_encode_kwargs")),
}
_NEEDED_BY_DECODERS = dict.fromkeys(("max_length", "min_length", "no_repeat_ngram_size"), 0)


def is_harmless(model: Any, tokenizer: Any) -> bool:
    """Tries a text alone and padded.

    Padding fails where the tokenizer or the config has no pad token, where the two name different ones, where the
    model takes no attention mask, and where padding on the left shifts the positions.
    """
    if tokenizer.pad_token is None:
        return False
    try:
        alone, padded = (_first_output(model, tokenizer, texts) for texts in ([_SHORT], [_SHORT, _LONG]))
    except ValueError:  # A decoder that classifies refuses any batch if its config has no pad_token_id.
        return False
    tolerance = torch.finfo(model.dtype).eps ** 0.5
    return torch.allclose(alone, padded[: len(alone)], rtol=tolerance, atol=tolerance)


def suits(model: Any, options: dict[str, Any]) -> bool:
    """Whether these parameters, with the checkpoint's own, have the same effect on padded inputs."""
    settled = generating.stated(model) | options
    if settled.get("max_new_tokens") is not None:
        settled.pop("max_length", None)
    is_decoder = model.can_generate() and not model.config.is_encoder_decoder
    needed = _NEEDED | _NEEDED_BY_DECODERS if is_decoder else _NEEDED
    return all(settled.get(name) in (None, value) for name, value in needed.items())


@torch.inference_mode()
def _first_output(model: Any, tokenizer: Any, texts: list[str]) -> torch.Tensor:
    """The logits or the hidden states of the first text."""
    encoded = tokenizer(texts, padding=True, return_tensors="pt").to(model.device)
    if model.can_generate():
        prompts = {name: encoded[name] for name in ("input_ids", "attention_mask")}
        outputs = model.generate(**prompts, **_ONE_STEP, output_logits=True, return_dict_in_generate=True).logits
    else:
        outputs = model(**encoded)
    first: torch.Tensor = outputs[0][0]
    return first.float()
