"""Greedy tokens equal transformers' float32 `generate`, whichever runner serves and whatever else is going on."""

import random
from dataclasses import dataclass, field

import pytest
import torch
from transformers import AutoTokenizer

from rollserve.engine.blocks import BlockPool
from rollserve.engine.sequence import BLOCK_SIZE, blocks_for
from rollserve.sampling import Sampling
from tests.support import models
from tests.support.engines import engine_for, run, tokens

NEW_TOKENS = 36
GREEDY = Sampling(max_new_tokens=NEW_TOKENS)
PROSE = (
    "The river rises in the hills north of the town and runs for sixty miles through farmland before it reaches the "
    "sea. In spring, when the snow melts, it often floods the lower meadows, and the farmers move their sheep to "
    "higher ground. A stone bridge, built in 1742, still carries the main road across it, although lorries now take "
    "the bypass and the old toll house has become a small museum of local history with a tea room at the back."
)


@dataclass
class Case:
    source: str  # a Hub id, or the model_type of a tiny random model
    runner: str
    config: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)


LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
PHI3 = {"hidden_size": 96, "head_dim": ...}
LONGROPE = PHI3 | {
    "original_max_position_embeddings": 64,
    "rope_scaling": {"type": "longrope", "short_factor": [1.1] * 8, "long_factor": [1.0 + i for i in range(8)]},
}
GEMMA2 = {
    "sliding_window": 21,
    "attn_logit_softcapping": 2.0,
    "final_logit_softcapping": 5.0,
    "query_pre_attn_scalar": 9,
}
GEMMA3 = {
    "sliding_window": 21,
    "sliding_window_pattern": 2,
    "query_pre_attn_scalar": 9,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.3, "logits_scaling": 4.0}
GRANITE4 = {
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "shared_intermediate_size": 90,
    "position_embedding_type": "rope",
    "mamba_n_heads": 6,
}
QWEN3_MOE = {"num_experts": 70, "num_experts_per_tok": 5, "moe_intermediate_size": 20}
NO_GQA = {"head_dim": ..., "num_key_value_heads": ...}
BART = NO_GQA | {"d_model": 72, "decoder_layers": 2, "encoder_attention_heads": 6, "decoder_attention_heads": 6}

CASES = {
    "smollm2": Case(models.SMOLLM, "native"),
    "distilgpt2": Case(models.DISTILGPT2, "torch"),
    "pythia": Case(models.PYTHIA, "torch"),
    "flan-t5": Case(models.FLAN_T5, "fallback"),
    "llama-llama3-rope": Case("llama", "native", {"rope_scaling": LLAMA3}),
    "llama-yarn": Case("llama", "native", {"rope_scaling": YARN}),
    "llama-linear-rope": Case("llama", "native", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    "llama-dynamic-rope": Case("llama", "native", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}),
    "llama-biases-tied": Case(
        "llama", "native", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
    ),
    "llama-stray-window": Case("llama", "native", {"sliding_window": 256}),
    "llama-relu": Case("llama", "torch", {"hidden_act": "relu"}),
    "llama-small-heads": Case("llama", "torch", {"head_dim": 12}),
    "llama-on-torch": Case("llama", "torch", {"rope_scaling": LLAMA3}, {"runner": "torch"}),
    "llama-on-fallback": Case("llama", "fallback", {}, {"runner": "fallback"}),
    "mistral-sliding": Case("mistral", "native", {"sliding_window": 21}),
    "mistral-sliding-on-torch": Case("mistral", "torch", {"sliding_window": 21}, {"runner": "torch"}),
    "qwen2": Case("qwen2", "native"),
    "qwen2-sliding": Case("qwen2", "native", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3": Case("qwen3", "native"),
    "gemma": Case("gemma", "native"),
    "gemma2": Case("gemma2", "native", GEMMA2),
    "gemma2-on-torch": Case("gemma2", "torch", GEMMA2, {"runner": "torch"}),
    "gemma3": Case("gemma3_text", "native", GEMMA3),
    "smollm3": Case(
        "smollm3", "native", {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 21}
    ),
    "granite": Case("granite", "native", GRANITE | {"attention_bias": True}),
    "granite4": Case("granitemoehybrid", "native", GRANITE | GRANITE4),
    "olmo2": Case("olmo2", "native"),
    "qwen3-moe": Case("qwen3_moe", "native", QWEN3_MOE | {"norm_topk_prob": True}),
    "qwen3-moe-with-a-dense-layer": Case("qwen3_moe", "native", QWEN3_MOE | {"mlp_only_layers": [0]}),
    "phi3": Case("phi3", "native", PHI3 | {"partial_rotary_factor": 0.75, "sliding_window": 40}),
    "phi3-longrope": Case("phi3", "fallback", LONGROPE),
    "mixtral": Case("mixtral", "native", {"num_local_experts": 4, "sliding_window": 21}),
    "mixtral-on-torch": Case("mixtral", "torch", {"num_local_experts": 4}, {"runner": "torch"}),
    "gpt-oss-sinks": Case("gpt_oss", "torch", {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 21}),
    "opt": Case("opt", "torch", NO_GQA | {"ffn_dim": 100, "word_embed_proj_dim": 72}),
    "bloom": Case("bloom", "fallback", NO_GQA),
    "falcon": Case("falcon", "fallback", NO_GQA),
    "mamba": Case("mamba", "fallback", NO_GQA | {"intermediate_size": ...}),
    "bart": Case("bart", "fallback", BART | {"forced_bos_token_id": 5}),
}


@dataclass
class Subject:
    case: Case
    engine: object
    model: object
    prompts: list  # the last two share a prefix of two blocks
    expected: list

    def with_fresh_cache(self, num_blocks=None):
        scheduler = self.engine.scheduler
        num_blocks = num_blocks or 64
        scheduler.blocks = BlockPool(num_blocks, num_blocks, share_prefixes=self.engine.runner.paged)
        scheduler.num_preemptions = 0
        return self.engine


@pytest.fixture(scope="module", params=CASES)
def subject(request, tmp_path_factory):
    case = CASES[request.param]
    if "/" in case.source:
        folder = models.download(case.source)
        text = AutoTokenizer.from_pretrained(folder).encode(PROSE)
    else:
        folder = models.save_tiny(tmp_path_factory.mktemp("tiny"), case.source, **case.config)
        text = random.Random(0).choices(range(3, models.TINY["vocab_size"]), k=90)
    prompts = [text[60:61], text[70:83], text[:75], text[:37] + text[50:55]]
    model = models.reference_model(folder)
    expected = [models.greedy(model, prompt, NEW_TOKENS) for prompt in prompts]
    options = {"max_prefill_tokens": 24, "num_threads": 2 if case.runner == "native" else 1} | case.options
    engine = engine_for(folder, **options)
    torch.set_num_threads(1)  # The native runner has threads of its own.
    return Subject(case, engine, model, prompts, expected)


def test_runner_is_the_fastest_that_is_exact(subject):
    assert subject.engine.runner.name == subject.case.runner


def test_alone(subject):
    actual = [tokens(run(subject.with_fresh_cache(), [(prompt, GREEDY)]))[0] for prompt in subject.prompts]
    assert actual == subject.expected


def test_in_a_batch_that_mixes_prefill_and_decode(subject):
    results = run(subject.with_fresh_cache(), [(prompt, GREEDY) for prompt in subject.prompts], steps_between=3)
    assert tokens(results) == subject.expected


@pytest.mark.parametrize("steps_between", [0, 1000], ids=["still being computed", "finished"])
def test_with_a_cached_prefix(subject, steps_between):
    requests = [(prompt, GREEDY) for prompt in subject.prompts[2:]]
    results = run(subject.with_fresh_cache(), requests, steps_between=steps_between)
    assert tokens(results) == subject.expected[2:]
    assert results[1][0].num_cached_tokens == (2 * BLOCK_SIZE if subject.engine.runner.paged else 0)


def test_after_preemption(subject):
    engine = subject.with_fresh_cache(blocks_for(75 + NEW_TOKENS))
    order = [3, 1, 0, 2]  # the three short prompts fit together, and their outputs do not
    assert tokens(run(engine, [(subject.prompts[i], GREEDY) for i in order])) == [subject.expected[i] for i in order]
    assert engine.scheduler.num_preemptions > 0


def test_log_probabilities(subject):
    if subject.model.config.is_encoder_decoder:
        pytest.skip("an encoder gives its input no probabilities")
    prompt, engine = subject.prompts[3], subject.with_fresh_cache()
    run(engine, [(prompt, Sampling(max_new_tokens=1))])  # a cached prefix must not cost the prompt its scores
    sampling = Sampling(max_new_tokens=1, logprobs=True, prompt_logprobs=True, num_top_logprobs=3)
    ((delta,),) = run(engine, [(prompt, sampling)])
    with torch.no_grad():
        expected = subject.model(torch.tensor([prompt])).logits[0].log_softmax(-1)
    chosen = expected[range(len(prompt)), [*prompt[1:], *delta.token_ids]]
    scores = [*delta.prompt_scores, *delta.scores]
    tolerance = 0.02 if subject.case.source == models.PYTHIA else 1e-3  # its logits are so large that float32 is coarse
    assert [score.logprob for score in scores] == pytest.approx(chosen.tolist(), abs=tolerance)
    assert [token for token, _ in scores[-1].top] == expected[-1].topk(3).indices.tolist()
