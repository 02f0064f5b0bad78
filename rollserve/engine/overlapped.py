"""The rolling batch on a device, which computes the next step while the host finishes this one."""

import time

from rollserve.engine.interface import Delta, Limits
from rollserve.engine.rolling import PAUSE_S, REQUEST_ERRORS, LiveRequest, RollingBatchEngine, failure
from rollserve.engine.runners.base import DeviceRunner
from rollserve.engine.sampler import Draw, Drawn, require_finite
from rollserve.engine.scheduler import Scheduler
from rollserve.engine.sequence import Chunk


class OverlappedEngine(RollingBatchEngine):
    """A call of step() queues the draws of the step under way, queues the next step, and only then waits.

    The next step is therefore scheduled before its tokens are known. Each has a placeholder, which the device fills in.
    A draw is described only after the token before it is known, so penalties and grammars work as they do on the host.
    A sequence that turns out to have stopped wastes one row of the next step.
    """

    def __init__(self, runner: DeviceRunner, scheduler: Scheduler, limits: Limits) -> None:
        super().__init__(runner, scheduler, limits)
        self._device = runner
        self._started: list[Chunk] = []

    def abort(self, rid: int) -> None:
        super().abort(rid)
        if not self._requests:
            self._started = []

    def step(self) -> list[Delta]:
        if not (chunks := self._started or self._start()):
            time.sleep(PAUSE_S)
            return []
        deltas, draws = self._describe_draws(chunks)
        requests = [request for request, _ in draws.values()]
        wait = self._device.draw(list(draws), [draw for _, draw in draws.values()]) if draws else list
        finished = self._retire(deltas)
        for placeholder, request in enumerate(requests, start=-len(requests)):
            if self._num_left(request.sequence) > 1:
                request.sequence.token_ids.append(placeholder)
            else:  # Whatever is drawn is its last token, so another sequence can have its place in the next step.
                self.abort(request.sequence.rid)
        self._started = self._start()
        return finished + self._retire([self._take_drawn(*pair) for pair in zip(requests, wait(), strict=True)])

    def _start(self) -> list[Chunk]:
        if chunks := self._schedule():
            self._device.start(chunks)
        return chunks

    def _describe_draws(self, chunks: list[Chunk]) -> tuple[list[Delta | None], dict[int, tuple[LiveRequest, Draw]]]:
        """Returns the deltas of the chunks that only the host can finish, and the others' draws by row of logits."""
        deltas, draws, end = [], {}, 0
        for chunk in chunks:
            sequence, end = chunk.sequence, end + chunk.num_logits
            request = self._requests.get(sequence.rid)
            if not chunk.num_logits or request is None or request.sequence is not sequence:
                continue
            is_due = chunk.num_logits == 1 and not sequence.num_pending  # Otherwise prompt tokens need scores.
            try:
                if is_due and request.must_wait:
                    self.scheduler.take_back_last_token(sequence)
                elif is_due and (draw := request.sampler.as_draw(position=chunk.end)):
                    draws[end - 1] = request, draw
                else:
                    deltas.append(self._commit(chunk, self._device.read_logits(slice(end - chunk.num_logits, end))))
            except REQUEST_ERRORS as error:
                deltas.append(failure(sequence, error))
        return deltas, draws

    def _take_drawn(self, request: LiveRequest, drawn: Drawn) -> Delta:
        sequence = request.sequence
        position = sequence.num_known
        del sequence.token_ids[position:]
        try:
            require_finite(drawn.best_logit)
            request.sampler.accept(drawn.token)
        except REQUEST_ERRORS as error:
            return failure(sequence, error)
        delta = self._extend(request, drawn.token, drawn.score)
        if sequence.num_computed > position:  # The next step has this token, and its block waited for it.
            self.scheduler.blocks.publish(sequence, position, position + 1)
        return delta
