"""OpenVINO GenAI's ContinuousBatchingPipeline as an Engine. OpenVINO builds the inputs and samples."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollserve.engine.interface import Delta, Limits, Request, Score
from rollserve.errors import InvalidRequestError
from rollserve.handlers.vendor.requests import choice_keywords, is_greedy, min_new_tokens, refuse_unsupported
from rollserve.sampling import Sampling

_UNSUPPORTED = ("typical_p", "logit_bias", "prompt_logprobs", "num_top_logprobs", "no_repeat_ngram_size")
_MISAPPLIED = (
    "presence_penalty",
    "frequency_penalty",
)  # OpenVINO adds them to a negative logit, which rewards repeats.


@dataclass(frozen=True)
class _Request:
    handle: Any
    sampling: Sampling


class OpenVinoEngine:
    def __init__(self, genai: Any, runtime: Any, pipeline: Any, limits: Limits) -> None:
        self.limits = limits
        self._genai, self._runtime, self._pipeline = genai, runtime, pipeline
        self._requests: dict[int, _Request] = {}
        self._ids = itertools.count()  # The pipeline keeps a cancelled request's id until its next step.

    def add(self, request: Request) -> None:
        refuse_unsupported("openvino", request.sampling, request.constraint, *_UNSUPPORTED, *_MISAPPLIED)
        ids = self._runtime.Tensor(np.array([request.prompt_ids], np.int64))
        handle = self._pipeline.add_request(next(self._ids), ids, self._config(request.sampling))
        self._requests[request.rid] = _Request(handle, request.sampling)

    def abort(self, rid: int) -> None:
        if request := self._requests.pop(rid, None):
            request.handle.cancel()

    def step(self) -> list[Delta]:
        self._pipeline.step()
        deltas = [self._read(rid, request) for rid, request in self._requests.items()]
        for delta in deltas:
            if delta.finish:
                del self._requests[delta.rid]
        return [delta for delta in deltas if delta.token_ids or delta.finish]

    def close(self) -> None:
        for rid in list(self._requests):
            self.abort(rid)

    def _config(self, sampling: Sampling) -> Any:
        config = self._genai.GenerationConfig()
        for name, value in choice_keywords(sampling).items():
            setattr(config, name, value)
        config.do_sample, config.rng_seed = not is_greedy(sampling), sampling.seed
        config.max_new_tokens, config.min_new_tokens = sampling.max_new_tokens, min_new_tokens(sampling)
        config.logprobs = int(sampling.logprobs)
        # ignore_eos turns off every stop token. Without an eos_token_id, OpenVINO adds the model's own.
        config.ignore_eos = not sampling.stop_token_ids
        if sampling.stop_token_ids:
            config.stop_token_ids, config.eos_token_id = set(sampling.stop_token_ids), min(sampling.stop_token_ids)
        try:
            config.validate()
        except RuntimeError as error:
            reason = str(error).strip().rpartition("\n")[2]  # The earlier lines quote C++.
            raise InvalidRequestError(f"OpenVINO refuses this request: {reason}.") from error
        return config

    def _read(self, rid: int, request: _Request) -> Delta:
        token_ids: list[int] = []
        logprobs: list[float] = []
        while request.handle.can_read():  # read() would block if no output were ready.
            for output in request.handle.read().values():
                token_ids += output.generated_ids
                logprobs += output.generated_log_probs
        delta = Delta(rid, token_ids, list(map(Score, logprobs)) if request.sampling.logprobs else ())
        status = request.handle.get_status()
        if status == self._genai.GenerationStatus.FINISHED:
            delta.finish = "eos" if token_ids and token_ids[-1] in request.sampling.stop_token_ids else "length"
        elif status != self._genai.GenerationStatus.RUNNING:
            delta.finish = "error"
            delta.error = (
                f"OpenVINO dropped the request ({status.name}), as it does when its KV cache is full. Try again with "
                "fewer tokens, or raise option.kv_cache_mb."
            )
        return delta
