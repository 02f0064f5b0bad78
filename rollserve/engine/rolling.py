"""The rolling batch: a step is schedule, run, sample."""

from dataclasses import dataclass, field, replace

from rollserve.engine.interface import Constraint, Delta, Limits, Score, Usage
from rollserve.engine.runners.base import Runner
from rollserve.engine.sampler import Floats, Sampler, score
from rollserve.engine.scheduler import Scheduler
from rollserve.engine.sequence import Chunk, Sequence
from rollserve.errors import GenerationError, InvalidRequestError
from rollserve.sampling import Sampling


@dataclass(slots=True)
class _Request:
    sequence: Sequence
    sampling: Sampling
    sampler: Sampler
    prompt_scores: list[Score] = field(default_factory=list)


class RollingBatchEngine:
    def __init__(self, runner: Runner, scheduler: Scheduler, limits: Limits) -> None:
        self.runner = runner
        self.scheduler = scheduler
        self.limits = replace(limits, can_resume=True)
        self._requests: dict[int, _Request] = {}

    def add(self, rid: int, prompt_ids: list[int], sampling: Sampling, constraint: Constraint | None = None) -> None:
        if sampling.prompt_logprobs and not self.limits.continues_prompt:
            raise InvalidRequestError(
                "An encoder-decoder model gives no probabilities for its input; leave out decoder_input_details."
            )
        num_prompt_tokens = len(prompt_ids) - sampling.num_resumed
        first_logits_position = 0 if sampling.prompt_logprobs else len(prompt_ids) - 1
        sequence = Sequence(rid, list(prompt_ids), num_prompt_tokens, first_logits_position)
        sampler = Sampler(sampling, prompt_ids[:num_prompt_tokens] if self.limits.continues_prompt else (), constraint)
        for token in prompt_ids[num_prompt_tokens:]:
            sampler.accept(token)
        self._requests[rid] = _Request(sequence, sampling, sampler)
        self.scheduler.add(sequence)

    def abort(self, rid: int) -> None:
        if request := self._requests.pop(rid, None):
            self.scheduler.remove(request.sequence)

    def step(self) -> list[Delta]:
        chunks = self.scheduler.schedule()
        logits = self.runner.forward(chunks)
        deltas, row = [], 0
        for chunk in chunks:
            if chunk.num_logits and (delta := self._consume(chunk, logits[row : row + chunk.num_logits])):
                deltas.append(delta)
                if delta.finish:
                    self.abort(delta.rid)
            row += chunk.num_logits
        return deltas

    def usage(self) -> Usage:
        scheduler, blocks = self.scheduler, self.scheduler.blocks
        return Usage(len(scheduler.running), 1 - blocks.num_free / blocks.num_blocks, scheduler.num_preemptions)

    def close(self) -> None:
        for rid in list(self._requests):
            self.abort(rid)

    def _consume(self, chunk: Chunk, logits: Floats) -> Delta | None:
        """Each row of `logits` predicts the token after its own: a prompt token to score, or a new one to choose."""
        sequence = chunk.sequence
        request = self._requests[sequence.rid]
        known_ids = sequence.token_ids[chunk.end - chunk.num_logits + 1 : chunk.end + 1]
        for row, token in zip(logits, known_ids, strict=False):
            request.prompt_scores.append(score(row, token, request.sampling.num_top_logprobs))
        if sequence.num_pending:
            return None
        try:
            return self._extend(request, logits[-1])
        except GenerationError as error:
            return Delta(sequence.rid, finish="error", error=str(error))

    @staticmethod
    def _extend(request: _Request, logits: Floats) -> Delta:
        sequence, sampling = request.sequence, request.sampling
        token = request.sampler.sample(logits, position=len(sequence.token_ids))
        sequence.token_ids.append(token)
        delta = Delta(sequence.rid, [token])
        if sampling.logprobs:
            delta.scores = [score(logits, token, sampling.num_top_logprobs)]
        if sequence.num_generated == 1:
            delta.num_cached_tokens, delta.prompt_scores = sequence.num_cached_tokens, request.prompt_scores
        if token in sampling.stop_token_ids:
            delta.finish = "eos"
        elif sequence.num_generated >= sampling.max_new_tokens:
            delta.finish = "length"
        return delta
