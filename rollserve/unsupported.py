"""Other servers' generation parameters that the rolling batch cannot honour."""

from collections.abc import Mapping

Neutrals = Mapping[str, tuple[object, ...]]  # each name, with the values that leave the output unchanged


def names(*words: str, neutral: tuple[object, ...] = ()) -> Neutrals:
    return dict.fromkeys(words, neutral)


# The options of transformers' `generate`, which a request or a generation_config.json may have.
TRANSFORMERS: Neutrals = {
    **names("bad_words_ids", "begin_suppress_tokens", "sequence_bias", "suppress_tokens"),
    **names("constraints", "force_words_ids", "forced_bos_token_id", "forced_eos_token_id"),
    **names("dola_layers", "exponential_decay_length_penalty", "max_time", "token_healing", "watermarking_config"),
    **names("top_h", "encoder_no_repeat_ngram_size", neutral=(0,)),
    **names("diversity_penalty", "epsilon_cutoff", "eta_cutoff", "penalty_alpha", neutral=(0,)),
    **names("encoder_repetition_penalty", "guidance_scale", "num_beam_groups", "num_beams", neutral=(1,)),
}
VLLM: Neutrals = {
    **names("allowed_token_ids", "bad_words", "logits_processors", "repetition_detection", "use_beam_search"),
    **names("guided_decoding", "guided_grammar", "guided_whitespace_pattern", "structural_tag", "watermarking"),
    **names("extra_args", "vllm_xargs", "ec_transfer_params", "kv_transfer_params", "prompt_embeds"),
    **names("logprob_token_ids", "return_prompt_text", "return_token_ids", "return_weight_versions"),
    **names("return_tokens_as_token_ids", "prompt_logprobs"),
    **names("thinking_token_budget", neutral=(-1,)),
    **names("detokenize", neutral=(True,)),
    **names("length_penalty", neutral=(1,)),
}
DJL_AND_TGI: Neutrals = {
    **names("adapter_id", "adapters", "bad_sequences", "cached_prompt", "watermark"),
    **names("beam_width", neutral=(1,)),
}
UNSUPPORTED: Neutrals = {**TRANSFORMERS, **VLLM, **DJL_AND_TGI}


def is_neutral(value: object, neutrals: tuple[object, ...]) -> bool:
    """An empty value asks for nothing. So does false, unless the parameter is one that is on by default."""
    if value is False:
        return not any(neutral is True for neutral in neutrals)
    return value in (None, "", [], {}, *neutrals)
