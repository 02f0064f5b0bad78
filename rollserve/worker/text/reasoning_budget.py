"""Ends a model's reasoning once it has taken as many tokens as its request allows."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from rollserve.engine.interface import Delta, Score, flat_token_ids
from rollserve.worker.text.grammars import Lead


@dataclass
class ReasoningBudget:
    """Reasoning comes first in a reply, so the budget is spent at a fixed place in the output."""

    num_tokens: int
    lead: Lead
    ending_ids: list[int]
    decode: Callable[[list[int]], str]
    token_ids: list[int]  # the output so far
    is_settled: bool = False

    def overrule(self, delta: Delta) -> Delta | None:
        """Returns a delta that ends the reasoning if this one overspends. The engine must then go on from token_ids."""
        if self.is_settled:
            return None
        num_before = len(self.token_ids)
        self.token_ids += flat_token_ids(delta.token_ids)
        self.is_settled = len(self.token_ids) > self.num_tokens
        if not (self.is_settled and self._is_reasoning(self.decode(self.token_ids[: self.num_tokens]))):
            return None
        self.token_ids[self.num_tokens :] = self.ending_ids
        if not (added := self.token_ids[num_before:]):  # A worker that died had already ended it.
            return None
        scores = [*delta.scores[: max(0, self.num_tokens - num_before)], *[Score(0.0)] * len(added)]
        return replace(delta, token_ids=added, scores=scores[: len(added)] if delta.scores else (), finish=None)

    def _is_reasoning(self, text: str) -> bool:
        return text.lstrip().startswith(self.lead.start) and self.lead.end not in text
