"""vLLM's LLMEngine as an Engine. Its core runs in a child process, whose next output step() waits for."""

from typing import Any

from rollserve.engine.interface import Delta, Limits, Request, Score
from rollserve.errors import InvalidRequestError
from rollserve.handlers.vendor.requests import choice_keywords, min_new_tokens, refuse_unsupported
from rollserve.sampling import Sampling

_SEEDS = 2**63  # vLLM stores seeds as signed 64-bit integers.


class VllmEngine:
    def __init__(self, engine: Any, limits: Limits, sampling_module: Any, validation_error: type[Exception]) -> None:
        self.limits = limits
        self._engine = engine
        self._sampling_module, self._validation_error = sampling_module, validation_error
        self._live: dict[int, Sampling] = {}
        self._fatal: Exception | None = None

    def add(self, request: Request) -> None:
        rid, sampling = request.rid, request.sampling
        refuse_unsupported("vllm", sampling, request.constraint, "typical_p", "no_repeat_ngram_size")
        prompt = {"type": "token", "prompt_token_ids": list(request.prompt_ids)}
        if media := request.media:  # Any tokens after the expanded prompt are those of a worker that died.
            prompt = {
                "prompt_token_ids": media.token_ids + request.prompt_ids[media.num_expanded :],
                "multi_modal_data": media.data,
            }
        if request.cache_salt:
            prompt["cache_salt"] = request.cache_salt
        adapter = request.adapter and request.adapter.weights
        try:
            self._engine.add_request(str(rid), prompt, self._params(sampling), lora_request=adapter)
        except (self._validation_error, ValueError) as error:
            raise InvalidRequestError(f"vLLM refuses this request: {error}") from error
        except Exception as error:  # The core has died, and only a failing step() gets the worker replaced.
            self._fatal = error
        self._live[rid] = sampling

    def abort(self, rid: int) -> None:
        if self._live.pop(rid, None) and not self._fatal:
            self._engine.abort_request([str(rid)])

    def step(self) -> list[Delta]:
        if self._fatal:
            raise self._fatal
        deltas = []
        # vLLM's step() would block if it had no requests.
        for output in self._engine.step() if self._engine.has_unfinished_requests() else ():
            if sampling := self._live.get(rid := int(output.request_id)):
                deltas.append(_delta(rid, sampling, output))
                if output.finished:
                    del self._live[rid]
        return deltas

    def check_health(self) -> None:
        """A thread of vLLM's watches the core, which in turn watches the processes that hold the model."""
        self._engine.engine_core.ensure_alive()

    def close(self) -> None:
        self._live.clear()
        self._engine.engine_core.shutdown()

    def _params(self, sampling: Sampling) -> Any:
        return self._sampling_module.SamplingParams(
            **{"temperature": 0.0} | choice_keywords(sampling),
            seed=sampling.seed % _SEEDS if sampling.temperature else None,
            max_tokens=sampling.max_new_tokens,
            min_tokens=min_new_tokens(sampling),
            ignore_eos=True,  # Only stop_token_ids then end the text.
            stop_token_ids=sorted(sampling.stop_token_ids),
            logit_bias=sampling.logit_bias or None,
            logprobs=sampling.num_top_logprobs if sampling.logprobs else None,
            prompt_logprobs=sampling.num_top_logprobs if sampling.prompt_logprobs else None,
            detokenize=False,
            output_kind=self._sampling_module.RequestOutputKind.DELTA,
        )


def _delta(rid: int, sampling: Sampling, output: Any) -> Delta:
    completion, num_top = output.outputs[0], sampling.num_top_logprobs
    delta = Delta(rid, list(completion.token_ids), num_cached_tokens=output.num_cached_tokens or 0)
    if completion.logprobs:
        delta.scores = _scores(completion.token_ids, completion.logprobs, num_top)
    if output.prompt_logprobs:
        delta.prompt_scores = _scores(output.prompt_token_ids[1:], output.prompt_logprobs[1:], num_top)
    if completion.finish_reason == "stop":
        delta.finish = "eos"
    elif completion.finish_reason == "length":
        delta.finish = "length"
    elif output.finished:
        delta.finish, delta.error = "error", f"vLLM ended the request early ({completion.finish_reason})."
    return delta


def _scores(token_ids: list[int], tables: list[dict[int, Any]], num_top: int) -> list[Score]:
    """Each table holds the chosen token and the `num_top` likeliest tokens."""
    scores = []
    for token, table in zip(token_ids, tables, strict=True):
        ranked = sorted(table.items(), key=lambda item: item[1].rank)[:num_top]
        scores.append(Score(table[token].logprob, [(other, entry.logprob) for other, entry in ranked]))
    return scores
