"""The host sampler's temperature, top-k, top-p and min-p, for a whole batch on the device.

No random number is made here: a draw brings its own, which depends only on the seed and the position. Weights are
summed as integers, so the order in which a device adds them, which varies with the batch, cannot change a token.
"""

import torch

from rollserve.engine.sampler import Draw, Drawn

_BEST_WEIGHT = float(1 << 40)  # 2**22 tokens of this weight still add up within an int64


def draw_tokens(logits: torch.Tensor, draws: list[Draw]) -> list[Drawn]:
    """Draws a token from each row. The host waits only once, for three numbers per row."""
    logits = logits.float()
    best, tokens = logits.max(dim=1, keepdim=True)
    if any(draw.temperature for draw in draws):
        tokens = _sample(logits, best, tokens, draws)
    logprobs = torch.zeros_like(best)
    if any(draw.wants_logprob for draw in draws):
        logprobs = logits.log_softmax(dim=1).gather(1, tokens)
    rows = torch.cat([tokens.double(), best, logprobs], dim=1).tolist()
    return [Drawn(int(token), best_logit, logprob) for token, best_logit, logprob in rows]


def _sample(logits: torch.Tensor, best: torch.Tensor, best_tokens: torch.Tensor, draws: list[Draw]) -> torch.Tensor:
    vocab_size = logits.shape[1]
    top_ks = [draw.top_k if 0 < draw.top_k < vocab_size else vocab_size for draw in draws]
    rows = [(d.temperature, top_k, d.top_p, d.min_p, d.fraction) for d, top_k in zip(draws, top_ks, strict=True)]
    settings = torch.tensor(rows, dtype=torch.float64).to(logits.device, non_blocking=True)
    temperature, top_k, top_p, min_p, fraction = settings.split(1, dim=1)  # each [row, 1]
    is_greedy = temperature == 0
    divisor = temperature.float().masked_fill(is_greedy, 1)

    def weigh(row_logits: torch.Tensor) -> torch.Tensor:
        weights = (row_logits - best).div_(divisor).exp_().nan_to_num_(0)
        return weights.mul_(_BEST_WEIGHT).long()

    weights = weigh(logits)
    weights *= weights >= (min_p * _BEST_WEIGHT).long()
    if min(top_ks) < vocab_size or any(draw.top_p < 1 for draw in draws):
        ranked = logits.sort(dim=1, descending=True).values
        kth = ranked.gather(1, top_k.long() - 1)
        ends = (weigh(ranked) * (ranked >= kth)).cumsum(dim=1)
        last = torch.searchsorted(ends, (top_p * ends[:, -1:]).ceil().long()).clamp_(max=vocab_size - 1)
        weights *= logits >= torch.where(top_p < 1, torch.maximum(kth, ranked.gather(1, last)), kth)
    ends = weights.cumsum(dim=1)
    total = ends[:, -1:]
    tokens = torch.searchsorted(ends, torch.minimum((fraction * total).long(), total - 1), right=True)
    return torch.where(is_greedy, best_tokens, tokens)
