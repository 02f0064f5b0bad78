"""A double of vLLM 0.33.0."""

from dataclasses import dataclass
from types import SimpleNamespace

from rollserve.sampling import Sampling
from tests.backends.device import Decoding, Llama, logprob_table
from vllm.exceptions import EngineDeadError
from vllm.sampling_params import RequestOutputKind

_SAME_NAMES = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")


@dataclass(kw_only=True)
class EngineArgs:
    model: str
    revision: str | None = None
    skip_tokenizer_init: bool = False
    generation_config: str = "auto"
    disable_log_stats: bool = False
    trust_remote_code: bool = False
    dtype: str = "auto"
    quantization: str | None = None
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    distributed_executor_backend: str | None = None
    enforce_eager: bool = False
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    enable_prefix_caching: bool | None = None
    gpu_memory_utilization: float = 0.9
    kv_cache_memory_bytes: int | None = None


class EngineCore:
    is_dead = False

    def shutdown(self):
        self.is_dead = True

    def check(self):
        if self.is_dead:
            raise EngineDeadError("EngineCore encountered an issue.")


class LLMEngine:
    instances = []

    def __init__(self, args):
        self.args, self.engine_core, self.requests = args, EngineCore(), {}
        self._model = Llama(args.model)

    @classmethod
    def from_engine_args(cls, args):
        cls.instances.append(cls(args))
        return cls.instances[-1]

    def add_request(self, request_id, prompt, params):
        if not isinstance(request_id, str):
            raise TypeError(f"request_id must be a string, got {type(request_id)}")
        if (params.seed or 0) >= 2**63:  # Trap: the core keeps it in an int64, and nothing checks beforehand
            self.engine_core.shutdown()
        self.engine_core.check()
        sampling = Sampling(
            max_new_tokens=params.max_tokens,
            min_new_tokens=params.min_tokens,
            stop_token_ids=frozenset([*(params.stop_token_ids or ()), *([] if params.ignore_eos else self._eos_ids())]),
            seed=params.seed or 0,
            logit_bias=params.logit_bias or {},
            **{name: getattr(params, name) for name in _SAME_NAMES},
        )
        self.requests[request_id] = params, Decoding(self._model, prompt["prompt_token_ids"], sampling), []
        return f"{request_id}-internal"

    def abort_request(self, request_ids):
        for request_id in request_ids:  # Trap: a string would be taken for a list of its characters
            self.requests.pop(request_id, None)

    def has_unfinished_requests(self):
        return bool(self.requests)

    def step(self):
        self.engine_core.check()
        assert self.requests, "Trap: the real one would block for ever"
        return [self._advance(request_id) for request_id in list(self.requests)[: self.args.max_num_seqs]]

    def _eos_ids(self):
        return [self._model.config["eos_token_id"]]

    def _advance(self, request_id):
        params, decoding, tables = self.requests[request_id]
        is_stop = decoding.advance() in decoding.sampling.stop_token_ids
        reason = "stop" if is_stop else "length" if len(decoding.tokens) == params.max_tokens else None
        if reason:
            del self.requests[request_id]
        tables.append(decoding.table(params.logprobs or 0))
        prompt_logprobs = None
        if params.prompt_logprobs is not None and decoding.prompt_logits is not None:
            pairs = zip(decoding.prompt_logits, decoding.prompt[1:], strict=True)
            prompt_logprobs = [None, *(logprob_table(*pair, params.prompt_logprobs) for pair in pairs)]
        first = -1 if params.output_kind == RequestOutputKind.DELTA else 0
        completion = SimpleNamespace(
            token_ids=decoding.tokens[first:],
            logprobs=None if params.logprobs is None else tables[first:],
            finish_reason=reason,
        )
        return SimpleNamespace(
            request_id=request_id,
            prompt_token_ids=decoding.prompt,
            prompt_logprobs=prompt_logprobs,
            outputs=[completion],
            finished=bool(reason),
            num_cached_tokens=0,
        )
