"""The rolling batch: a step is schedule, draft, run, commit."""

import contextlib
import time
from dataclasses import dataclass, field, replace

from rollserve.engine.interface import AdapterLoader, Constraint, Delta, Limits, LoadedAdapter, Request, Score, Usage
from rollserve.engine.runners.base import Runner
from rollserve.engine.sampler import Floats, Sampler, score
from rollserve.engine.scheduler import Scheduler
from rollserve.engine.sequence import Chunk, Sequence
from rollserve.engine.speculation.speculator import Speculator
from rollserve.errors import GenerationError, InvalidRequestError
from rollserve.sampling import Sampling

PAUSE_S = 0.001
REQUEST_ERRORS = (GenerationError, InvalidRequestError)  # These end one request, and not the step.


@dataclass(slots=True)
class LiveRequest:
    sequence: Sequence
    sampling: Sampling
    sampler: Sampler
    constraint: Constraint | None
    prompt_scores: list[Score] = field(default_factory=list)

    @property
    def must_wait(self) -> bool:
        return self.constraint is not None and not self.constraint.is_ready()


class RollingBatchEngine:
    def __init__(
        self, runner: Runner, scheduler: Scheduler, limits: Limits, speculator: Speculator | None = None
    ) -> None:
        self.runner = runner
        self.scheduler = scheduler
        self.limits = replace(limits, can_resume=True)
        self.adapters: AdapterLoader | None = None  # if requests may have adapters
        self.own_adapter: LoadedAdapter | None = None  # the model's own, which every request has
        self._speculator = speculator
        self._requests: dict[int, LiveRequest] = {}

    def add(self, request: Request) -> None:
        rid, prompt_ids, sampling, constraint = request.rid, request.prompt_ids, request.sampling, request.constraint
        if sampling.prompt_logprobs and not self.limits.continues_prompt:
            raise InvalidRequestError(
                "An encoder-decoder model gives no probabilities for its input; leave out decoder_input_details."
            )
        num_prompt_tokens = len(prompt_ids) - sampling.num_resumed
        first_logits_position = 0 if sampling.prompt_logprobs else len(prompt_ids) - 1
        sequence = Sequence(rid, list(prompt_ids), num_prompt_tokens, first_logits_position)
        sequence.adapter, sequence.cache_salt = request.adapter or self.own_adapter, request.cache_salt
        sequence.media = request.media
        sampler = Sampler(sampling, prompt_ids[:num_prompt_tokens] if self.limits.continues_prompt else (), constraint)
        for token in prompt_ids[num_prompt_tokens:]:
            sampler.accept(token)
        self._requests[rid] = LiveRequest(sequence, sampling, sampler, constraint)
        self.scheduler.add(sequence)

    def abort(self, rid: int) -> None:
        if request := self._requests.pop(rid, None):
            self.scheduler.remove(request.sequence)

    def step(self) -> list[Delta]:
        if not (chunks := self._schedule()):
            time.sleep(PAUSE_S)
            return []
        if self._speculator:
            self._speculator.extend(chunks, self._num_left)
        logits, row, deltas = self.runner.forward(chunks), 0, []
        for chunk in chunks:
            if chunk.num_logits:
                deltas.append(self._commit(chunk, logits[row : (row := row + chunk.num_logits)]))
        return self._retire(deltas)

    def usage(self) -> Usage:
        scheduler, blocks, speculator = self.scheduler, self.scheduler.blocks, self._speculator
        drafts = (speculator.num_drafted, speculator.num_accepted) if speculator else (0, 0)
        held = 1 - blocks.num_free / blocks.num_blocks
        return Usage(len(scheduler.running), held, scheduler.num_preemptions, *drafts)

    def close(self) -> None:
        for rid in list(self._requests):
            self.abort(rid)

    def _num_left(self, sequence: Sequence) -> int:
        return self._requests[sequence.rid].sampling.max_new_tokens - sequence.num_generated

    def _schedule(self) -> list[Chunk]:
        for request in self._requests.values():
            request.sequence.is_paused = request.must_wait
        chunks = self.scheduler.schedule()
        if self.adapters:
            # Neighbours read their adapter together. Chunks that share blocks have the same one, and stay in order.
            chunks.sort(key=lambda chunk: chunk.sequence.adapter.id if chunk.sequence.adapter else 0)
        return chunks

    def _retire(self, deltas: list[Delta | None]) -> list[Delta]:
        """Drops the requests that these deltas finish, and returns the deltas."""
        for delta in deltas:
            if delta and delta.finish:
                self.abort(delta.rid)
        return [delta for delta in deltas if delta]

    def _commit(self, chunk: Chunk, logits: Floats) -> Delta | None:
        request = self._requests[chunk.sequence.rid]
        try:
            return (self._verify_draft if chunk.draft_ids else self._take_logits)(request, chunk, logits)
        except REQUEST_ERRORS as error:
            return failure(chunk.sequence, error)

    def _take_logits(self, request: LiveRequest, chunk: Chunk, logits: Floats) -> Delta | None:
        """Each row of `logits` predicts the token after its own: a prompt token to score, or a new one to choose."""
        sequence, sampling = request.sequence, request.sampling
        known_ids = sequence.token_ids[chunk.end - chunk.num_logits + 1 : chunk.end + 1]
        for row, token in zip(logits, known_ids, strict=False):
            request.prompt_scores.append(score(row, token, sampling.num_top_logprobs))
        return None if sequence.num_pending else self._sample(request, logits[-1])

    def _verify_draft(self, request: LiveRequest, chunk: Chunk, logits: Floats) -> Delta:
        """Samples as it would without a draft, and goes on to the next row for as long as the draft had that token."""
        deltas = [self._sample(request, logits[0])]
        # After an error the tokens so far are sent, and the next step meets that error again.
        with contextlib.suppress(*REQUEST_ERRORS):
            for drafted, row in zip(chunk.draft_ids, logits[1:], strict=True):
                if deltas[-1].finish or request.sequence.token_ids[-1] != drafted or request.must_wait:
                    break
                deltas.append(self._sample(request, row))
                self.scheduler.accept_draft_token(request.sequence)
        assert self._speculator
        self._speculator.record(chunk, num_accepted=len(deltas) - 1)
        token_ids = [delta.token_ids[0] for delta in deltas]
        scores = [each for delta in deltas for each in delta.scores]
        return Delta(request.sequence.rid, token_ids, scores, deltas[-1].finish)

    def _sample(self, request: LiveRequest, logits: Floats) -> Delta:
        sampling = request.sampling
        token = request.sampler.sample(logits, position=len(request.sequence.token_ids))
        token_score = score(logits, token, sampling.num_top_logprobs) if sampling.logprobs else None
        return self._extend(request, token, token_score)

    @staticmethod
    def _extend(request: LiveRequest, token: int, token_score: Score | None) -> Delta:
        sequence, sampling = request.sequence, request.sampling
        sequence.token_ids.append(token)
        delta = Delta(sequence.rid, [token])
        if token_score is not None:
            delta.scores = [token_score]
        if sequence.num_generated == 1:
            delta.num_cached_tokens, delta.prompt_scores = sequence.num_cached_tokens, request.prompt_scores
        if token in sampling.stop_token_ids:
            delta.finish = "eos"
        elif sequence.num_generated >= sampling.max_new_tokens:
            delta.finish = "length"
        return delta


def failure(sequence: Sequence, error: Exception) -> Delta:
    return Delta(sequence.rid, finish="error", error=str(error), is_invalid=isinstance(error, InvalidRequestError))
