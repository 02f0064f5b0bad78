"""A model for each feature that a runner must get right, with the runner that it gets on a CPU."""

from dataclasses import dataclass, field

from tests.support import models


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
TINY_CASES = {name: case for name, case in CASES.items() if "/" not in case.source}
