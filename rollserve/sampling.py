"""What a request asks of an engine. The front-end fills it in, and it reaches the engine through the worker."""

import msgspec

UNTIL_THE_WINDOW_IS_FULL = 2**31 - 1  # max_new_tokens, if the request names no limit


class Sampling(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How to choose one sequence's tokens, and when to stop. The defaults change nothing and are greedy."""

    max_new_tokens: int
    min_new_tokens: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    # The number of trailing prompt tokens that a crashed worker generated. It needs Limits.can_resume.
    num_resumed: int = 0

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    seed: int = 0

    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    no_repeat_ngram_size: int = 0
    logit_bias: dict[int, float] = {}

    # Log-probabilities are the model's own, before bias, penalties and temperature.
    logprobs: bool = False
    prompt_logprobs: bool = False
    num_top_logprobs: int = 0
