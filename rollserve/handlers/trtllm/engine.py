"""TensorRT-LLM's LLM as an Engine.

The library has no step: it runs by itself, and each request's responses must be iterated over. An event loop on a
thread of our own does that, and step() hands on what it has collected.
"""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import psutil

from rollserve.engine.interface import Delta, Limits, Request, Score, flat_token_ids
from rollserve.errors import InvalidRequestError
from rollserve.handlers.vendor.requests import choice_keywords, is_greedy, min_new_tokens, refuse_unsupported
from rollserve.sampling import Sampling

_UNSUPPORTED = ("typical_p", "logit_bias", "prompt_logprobs", "num_top_logprobs", "no_repeat_ngram_size")
_RANK_MODULE = "mpi4py.futures.server"  # what each process that holds a GPU runs
_WAIT_S = 0.01  # the longest that a step holds up arrivals and cancellations
_PREBUILT_LOGPROBS = 20  # A prebuilt engine scores only the likeliest tokens, which may not include the chosen one.


@dataclass(eq=False)
class _Request:
    rid: int
    sampling: Sampling
    # These belong to the loop's thread:
    stream: Any = None
    num_sent: int = 0


class TrtllmEngine:
    def __init__(
        self,
        llm: Any,
        limits: Limits,
        *,
        sampling_params: Callable[..., Any],
        request_error: type[Exception],
        is_prebuilt: bool,
        stall_timeout_s: float,
    ) -> None:
        self.limits = limits
        self._llm = llm
        self._sampling_params, self._request_error = sampling_params, request_error
        self._num_logprobs = _PREBUILT_LOGPROBS if is_prebuilt else 1
        self._stall_timeout_s = stall_timeout_s
        self._silent_s = 0.0  # how long steps have waited since the last response, whichever requests they were for
        self._ranks = _ranks()
        self._live: dict[int, _Request] = {}
        self._responses: queue.SimpleQueue[tuple[_Request, Delta | Exception]] = queue.SimpleQueue()
        self._readers: set[asyncio.Task[None]] = set()
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop, self._closing = self._runner.get_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run_loop, name="trtllm", daemon=True)
        self._thread.start()

    def add(self, request: Request) -> None:
        refuse_unsupported("trtllm", request.sampling, request.constraint, *_UNSUPPORTED)
        params = self._params(request.sampling)
        options = {"lora_request": request.adapter and request.adapter.weights, "cache_salt": request.cache_salt}
        given = {name: value for name, value in options.items() if value}
        live = self._live[request.rid] = _Request(request.rid, request.sampling)
        self._loop.call_soon_threadsafe(self._submit, live, list(request.prompt_ids), params, given)

    def abort(self, rid: int) -> None:
        if request := self._live.pop(rid, None):
            self._loop.call_soon_threadsafe(self._cancel, request)

    def step(self) -> list[Delta]:
        deltas = []
        for request, response in self._collect():
            if isinstance(response, Exception):
                raise response
            if self._live.get(request.rid) is request and (response.token_ids or response.finish):
                deltas.append(response)
                if response.finish:
                    del self._live[request.rid]
        return deltas

    def check_health(self) -> None:
        """The library may not notice that a rank was killed."""
        if ended := [rank.pid for rank in self._ranks if not _is_alive(rank)]:
            raise RuntimeError(f"TensorRT-LLM's process {ended[0]} has ended")

    def close(self) -> None:
        if self._thread.is_alive():
            for rid in list(self._live):
                self.abort(rid)
            self._loop.call_soon_threadsafe(self._closing.set)
            self._thread.join()
        self._llm.shutdown()  # This ends the MPI ranks.

    def _params(self, sampling: Sampling) -> Any:
        stop_ids = sorted(sampling.stop_token_ids)
        if sampling.min_new_tokens and len(stop_ids) > 1:
            raise InvalidRequestError(
                f"The trtllm entrypoint supports min_new_tokens only with one stop token, and here there are "
                f"{len(stop_ids)}, counting the model's own. Leave it out, or use ignore_eos."
            )
        try:
            return self._sampling_params(
                **({"temperature": 0.0} if is_greedy(sampling) else {"seed": sampling.seed}),
                **choice_keywords(sampling),
                max_tokens=sampling.max_new_tokens,
                min_tokens=min_new_tokens(sampling) or None,
                # With no tokenizer, the library needs an end_id and knows only the stop tokens given here.
                end_id=stop_ids[0] if stop_ids else 0,
                ignore_eos=not stop_ids,
                stop_token_ids=stop_ids[1:] or None,
                include_stop_str_in_output=True,  # This keeps the stop token in token_ids.
                detokenize=False,
                logprobs=self._num_logprobs if sampling.logprobs else None,
            )
        except ValueError as error:
            raise InvalidRequestError(f"TensorRT-LLM refuses this request: {error}") from error

    def _collect(self) -> list[tuple[_Request, Delta | Exception]]:
        try:
            first = self._responses.get(timeout=_WAIT_S)
        except queue.Empty:
            # Empty steps look like progress to the front-end, so a hung rank must be detected here.
            self._silent_s += _WAIT_S
            if self._silent_s > self._stall_timeout_s:
                raise TimeoutError(
                    f"TensorRT-LLM has not responded for {self._stall_timeout_s:g} s (option.predict_timeout)"
                ) from None
            return []
        self._silent_s = 0.0
        return [first, *(self._responses.get() for _ in range(self._responses.qsize()))]

    # The rest runs on the loop's thread.

    def _run_loop(self) -> None:
        with self._runner:
            self._runner.run(self._closing.wait())

    def _submit(self, request: _Request, prompt_ids: list[int], params: Any, options: dict[str, Any]) -> None:
        """A stream can be iterated over asynchronously only if it was made under a running loop."""
        try:
            request.stream = self._llm.generate_async(
                {"prompt_token_ids": prompt_ids}, params, streaming=True, **options
            )
        except Exception as error:
            self._fail(request, error, is_request_error=isinstance(error, self._request_error | ValueError))
        else:
            reader = self._loop.create_task(self._read(request))
            self._readers.add(reader)
            reader.add_done_callback(self._readers.discard)

    def _cancel(self, request: _Request) -> None:
        """The reader runs until the library confirms the abort, and step() drops its deltas."""
        try:
            if request.stream is not None and not request.stream.finished:
                request.stream.abort()
        except Exception as error:
            self._fail(request, error, is_request_error=False)

    async def _read(self, request: _Request) -> None:
        try:
            async for response in request.stream:
                self._responses.put((request, _delta(request, response.outputs[0], is_last=response.finished)))
        except Exception as error:
            self._fail(request, error, is_request_error=isinstance(error, self._request_error))

    def _fail(self, request: _Request, error: Exception, *, is_request_error: bool) -> None:
        """A request error fails one request. Any other has shut the executor down, so it restarts the worker."""
        failure = Delta(request.rid, finish="error", error=f"TensorRT-LLM failed on this request: {error}")
        self._responses.put((request, failure if is_request_error else error))


def _ranks() -> list[psutil.Process]:
    """Other descendants, such as torch's compilers, may come and go."""
    ranks = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if _RANK_MODULE in process.cmdline():
                ranks.append(process)
    return ranks


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def _delta(request: _Request, output: Any, *, is_last: bool) -> Delta:
    """`output` is one object that the library keeps extending, by any number of tokens at a time."""
    sampling, first = request.sampling, request.num_sent
    token_ids = flat_token_ids(output.token_ids)[first:]
    request.num_sent += len(token_ids)
    delta = Delta(request.rid, token_ids)
    if is_last and output.finish_reason == "stop":
        delta.finish = "eos"
        if not token_ids or token_ids[-1] not in sampling.stop_token_ids:  # The library may have left end_id out.
            token_ids.append(min(sampling.stop_token_ids))
    elif is_last and output.finish_reason == "length":
        delta.finish = "length"
    elif is_last:
        delta.finish, delta.error = "error", f"TensorRT-LLM ended the request early ({output.finish_reason})."
    if sampling.logprobs:
        delta.scores = _scores(token_ids, (output.logprobs or [])[first:])
    return delta


def _scores(token_ids: list[int], entries: list[Any]) -> list[Score]:
    """An entry is a number, or a table by token id. The list ends at the first unscored token."""
    scores = []
    for token, entry in zip(token_ids, entries, strict=False):
        if isinstance(entry, dict) and token not in entry:
            break
        scores.append(Score(float(entry[token].logprob if isinstance(entry, dict) else entry)))
    return scores
