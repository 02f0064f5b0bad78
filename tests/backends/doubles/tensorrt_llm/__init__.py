"""A double of TensorRT-LLM 1.2.1."""

import asyncio
import queue
import subprocess
import sys
import threading
from dataclasses import dataclass, field

from rollserve.sampling import Sampling
from tensorrt_llm.executor.utils import RequestError
from tests.backends.device import Decoding, Llama

__version__ = "1.2.1"

_RANK = [sys.executable, "-Sc", "import time; time.sleep(600)", "-m", "mpi4py.futures.server"]
_KEYWORDS = {
    *("skip_tokenizer_init", "trust_remote_code", "tensor_parallel_size", "pipeline_parallel_size", "dtype"),
    *("max_batch_size", "max_seq_len", "max_num_tokens", "enable_chunked_prefill", "gather_generation_logits"),
    *("kv_cache_config", "scheduler_config", "lora_config"),
}
_TOKENS_PER_RESPONSE = (1, 0, 3, 1, 2)


@dataclass(kw_only=True)
class SamplingParams:
    max_tokens: int = 32
    end_id: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    min_tokens: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    stop_token_ids: list | None = None
    logprobs: int | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    detokenize: bool = True

    def __post_init__(self):
        if not 0 <= (self.top_p or 0) <= 1 or (self.top_k or 0) < 0 or (self.temperature or 0) < 0:
            raise ValueError("require 0 <= top_p <= 1, top_k >= 0 and temperature >= 0")


@dataclass
class CompletionOutput:
    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    finish_reason: str | None = None


class RequestOutput:
    def __init__(self, params, decoding):
        self.params, self.decoding = params, decoding
        self.outputs, self.finished, self.is_aborted = [CompletionOutput()], False, False
        self.num_responses = 0
        try:
            self._loop, self._responses = asyncio.get_running_loop(), asyncio.Queue()
        except RuntimeError:
            self._loop = None

    def abort(self):
        self.is_aborted = True

    def deliver(self, response):
        if self._loop and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._responses.put_nowait, response)

    def __aiter__(self):
        return self

    async def __anext__(self):
        """Trap: nothing changes but here, and each turn yields the same object."""
        assert self._loop, "Trap: no event loop was running when this was made"
        if self.finished:
            raise StopAsyncIteration
        response, (output,) = await self._responses.get(), self.outputs
        if isinstance(response, Exception):
            raise response
        tokens, logprobs, output.finish_reason = response
        output.token_ids += tokens
        output.logprobs += logprobs
        self.finished = output.finish_reason is not None
        has_matched = tokens and tokens[-1] in (self.params.stop_token_ids or ())
        if has_matched and not self.params.include_stop_str_in_output:
            del output.token_ids[-1]  # Trap
        return self


class LLM:
    instances = []
    keeps_end_id = False  # which of the two the real one does is not known
    _extra_keywords = {"sampler_type"}

    def __init__(self, model, **keywords):
        if unknown := set(keywords) - _KEYWORDS - self._extra_keywords:
            raise ValueError(f"LLM got invalid argument: {unknown}")
        self.keywords, self.running, self.is_shut_down = keywords, [], False
        self.fault = lambda request: None  # may raise RequestError, or anything else for the whole executor
        self._model, self._with_adapters = self._load(model), {}
        self._arrivals = queue.SimpleQueue()
        # As under MPI, the ranks are in sessions of their own. The time limit is for a test that fails.
        self.ranks = [
            subprocess.Popen(_RANK, start_new_session=True)
            for _ in range(keywords.get("tensor_parallel_size", 1) * keywords.get("pipeline_parallel_size", 1))
        ]
        threading.Thread(target=self._execute, daemon=True).start()
        LLM.instances.append(self)

    def generate_async(self, inputs, sampling_params=None, *, streaming=False, lora_request=None, cache_salt=None):
        params, prompt = sampling_params, inputs["prompt_token_ids"]
        assert streaming
        if self.is_shut_down:
            raise RuntimeError("LLM is shutting down")
        if self.keywords.get("skip_tokenizer_init") and params.end_id is None:
            raise ValueError("tokenizer is required to reset end_id if it is None")
        if not self.keywords.get("enable_chunked_prefill") and len(prompt) > self.keywords.get("max_num_tokens", 8192):
            raise RequestError("The prompt length should not exceed max_num_tokens")
        request = RequestOutput(params, Decoding(self._adapted(lora_request), prompt, self._sampling(params)))
        self._arrivals.put(request)
        return request

    def shutdown(self):
        self.is_shut_down = True
        self._arrivals.put(None)
        for rank in self.ranks:
            rank.kill()
            rank.wait()

    def _load(self, folder):
        return Llama(folder)

    def _adapted(self, request):
        if request is None:
            return self._model
        if not self.keywords["lora_config"].lora_target_modules:
            raise RequestError("Trap: the layers must be named when no adapter is given at start-up")
        if request.lora_int_id not in self._with_adapters:  # Trap: a known id is never read again.
            self._with_adapters[request.lora_int_id] = self._model.with_adapter(request.lora_path)
        return self._with_adapters[request.lora_int_id]

    def _samples_in_full(self):
        return self.keywords.get("sampler_type") == "TRTLLMSampler"

    def _logprob_entry(self, request):
        return request.decoding.table(0)

    def _sampling(self, params):
        filters = {name: getattr(params, name) for name in ("temperature", "top_k", "top_p", "min_p")}
        is_greedy = (params.temperature, params.top_k, params.top_p) == (None, None, None) or params.top_p == 0
        given = {} if is_greedy else {"temperature": 1.0} | {k: v for k, v in filters.items() if v is not None}
        if self._samples_in_full():  # Trap: the default sampler ignores these
            names = ("repetition_penalty", "presence_penalty", "frequency_penalty", "seed")
            given |= {name: value for name in names if (value := getattr(params, name)) is not None}
        return Sampling(
            max_new_tokens=params.max_tokens,
            min_new_tokens=params.min_tokens or 0,
            stop_token_ids=frozenset([] if params.ignore_eos else [params.end_id]),
            **given,
        )

    def _execute(self):
        while not self.is_shut_down:
            while not self.running or not self._arrivals.empty():
                if (request := self._arrivals.get()) is None:
                    return
                self.running.append(request)
            for request in self.running[: self.keywords["max_batch_size"]]:
                try:
                    self.fault(request)
                    response = self._respond(request)
                except RequestError as error:
                    response = error
                except Exception as error:
                    self.is_shut_down, response = True, error
                if isinstance(response, Exception) or response[2]:
                    self.running.remove(request)
                request.deliver(response)

    def _respond(self, request):
        params, tokens, logprobs = request.params, [], []
        request.num_responses += 1
        for _ in range(_TOKENS_PER_RESPONSE[request.num_responses % len(_TOKENS_PER_RESPONSE)]):
            token = request.decoding.advance()
            is_end = token == params.end_id and not params.ignore_eos
            if self.keeps_end_id or not is_end:
                tokens.append(token)
                logprobs += [self._logprob_entry(request)] if params.logprobs else []
            # Trap: once end_id is given, the checkpoint's other end-of-text ids are not added.
            if is_end or token in (params.stop_token_ids or ()):
                return tokens, logprobs, "stop"
            if len(request.decoding.tokens) == params.max_tokens:
                return tokens, logprobs, "length"
        return tokens, logprobs, "cancelled" if request.is_aborted else None
