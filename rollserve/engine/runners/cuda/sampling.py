"""Draws a whole batch's tokens on the device, as the host sampler would, without making the host wait."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollserve.engine.interface import Score
from rollserve.engine.runners.cuda.device import download, upload
from rollserve.engine.sampler import FLOAT_MAX, Adjustments, Draw, Drawn, Edit


class DeviceSampler:
    """Keeps the tokens that it drew last, so that the next step can use them before the host knows them."""

    def __init__(self, vocab_size: int, max_draws: int, device: torch.device) -> None:
        # Every token stands at its own id. The drawn tokens come last, where placeholders, being negative, find them.
        self._tokens = torch.arange(vocab_size + max_draws, device=device)

    def resolve(self, token_ids: Tensor) -> Tensor:
        """Replaces placeholders with the tokens that they stand for."""
        return self._tokens[token_ids]

    def draw(self, logits: Tensor, draws: list[Draw]) -> Callable[[], list[Drawn]]:
        """Starts drawing from each row of float32 logits, which it may change. The function returned waits for that."""
        from rollserve.engine.runners.cuda import kernels

        size, tokens = logits.shape[1], self._tokens[-len(draws) :]
        num_top = max((draw.num_top_logprobs for draw in draws if draw.wants_logprob), default=None)
        logprobs = None if num_top is None else logits.log_softmax(dim=1)
        _adjust(logits, {row: draw.adjustments for row, draw in enumerate(draws) if draw.adjustments})
        _restrict(logits, {row: draw.allowed for row, draw in enumerate(draws) if draw.allowed is not None})
        settings = [(d.temperature, d.top_k if d.top_k < size else 0, d.top_p, d.min_p, d.fraction) for d in draws]
        results = [tokens, kernels.draw(tokens, logits, _upload(np.array(settings, np.float64), logits))]
        if logprobs is not None:
            results.append(logprobs.gather(1, tokens[:, None])[:, 0])
        if logprobs is not None and num_top:
            results += logprobs.topk(min(num_top, size))
        wait = download(results)
        return lambda: [_drawn(*fields) for fields in zip(draws, *(each.tolist() for each in wait()), strict=True)]


def _drawn(
    draw: Draw,
    token: int,
    best_logit: float,
    logprob: float = 0.0,
    top_logprobs: Sequence[float] = (),
    top_tokens: Sequence[int] = (),
) -> Drawn:
    if not draw.wants_logprob:
        return Drawn(token, best_logit, None)
    top = sorted(zip(top_tokens, top_logprobs, strict=True), key=lambda pair: (-pair[1], pair[0]))
    return Drawn(token, best_logit, Score(logprob, top[: draw.num_top_logprobs]))


def _adjust(logits: Tensor, by_row: dict[int, Adjustments]) -> None:
    """Does what Adjustments.apply does, to all rows at once."""
    flat = logits.view(-1)
    for kind in Adjustments._fields:
        edits: dict[int, Edit] = {row: edit for row, each in by_row.items() if (edit := getattr(each, kind))}
        if not edits:
            continue
        places = _upload(np.concatenate([edit.ids + row * logits.shape[1] for row, edit in edits.items()]), logits)
        amounts = np.concatenate([np.broadcast_to(edit.amounts, edit.ids.shape) for edit in edits.values()])
        values, amount = flat[places], _upload(amounts, logits)
        if kind == "repetition":
            values = torch.where(values < 0, values * amount, values / amount).clamp_(-FLOAT_MAX, FLOAT_MAX)
        else:
            values = amount if kind == "bans" else values + amount
        flat[places] = values.float()


def _restrict(logits: Tensor, allowed: dict[int, NDArray[np.bool_]]) -> None:
    if allowed:
        masks = np.zeros((len(allowed), logits.shape[1]), np.bool_)  # A grammar may know fewer tokens than the model.
        for mask, each in zip(masks, allowed.values(), strict=True):
            mask[: len(each)] = each
        rows = _upload(np.array(list(allowed)), logits)
        logits[rows] = logits[rows].where(_upload(masks, logits), -torch.inf)


def _upload(array: NDArray[Any], beside: Tensor) -> Tensor:
    return upload(torch.from_numpy(array), beside.device)
