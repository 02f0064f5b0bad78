"""Decides whether inputs may be padded into one batch, since each must get the result that it gets alone."""

from typing import Any

import torch

_SHORT = "A short text."
_LONG = "Beside a text that is as long as this one, with 2 or 3 clauses, the other needs padding."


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


@torch.inference_mode()
def _first_output(model: Any, tokenizer: Any, texts: list[str]) -> torch.Tensor:
    """The logits or the hidden states of the first text."""
    encoded = tokenizer(texts, padding=True, return_tensors="pt").to(model.device)
    output: torch.Tensor = model(**encoded)[0][0]
    return output.float()
