"""The parameters that a request may give each pipeline, with their types and bounds. No others reach the library."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from rollserve import limits
from rollserve.bodies.fields import check_num_fields, convert, warn_unknown
from rollserve.errors import InvalidRequestError

Shapes = dict[str, Any]  # Each name has a type, or the Shapes of an object.
_Others = Literal["refused", "ignored", "passed"]  # what becomes of the names that have no shape


def _integer(least: int, most: int) -> Any:
    return Annotated[int, Meta(ge=least, le=most)]


def _number(least: float, most: float) -> Any:
    return Annotated[float, Meta(ge=least, le=most)]


def _text(most: int) -> Any:
    return Annotated[str, Meta(max_length=most)]


def _choice(*names: str) -> Any:
    """In upper or lower case, which Literal would not allow."""
    return Annotated[str, Meta(pattern=f"(?i)^({'|'.join(names)})$")]


def _list(item: Any, most: int) -> Any:
    return Annotated[list[item], Meta(max_length=most)]


def _pair(first: Any, second: Any) -> Any:
    """Keep it out of a union with a bounded number: msgspec 0.23 corrupts memory on such a type."""
    return tuple[first, second]


def _each(shape: Any, *names: str) -> Shapes:
    return dict.fromkeys(names, shape)


_LENGTH = _integer(0, 2**31 - 1)  # costs.py holds lengths to the model's own limits.
_COUNT = _integer(1, 2**31 - 1)
_CANDIDATES = _integer(1, limits.MAX_CANDIDATES)
_FRACTION = _number(0, 1)
_NUMBER = _number(-1e6, 1e6)
_WORD = _text(limits.MAX_LABEL_LENGTH)
_TEXT = _text(limits.MAX_INPUT_LENGTH)
_WORDS = _TEXT | _list(_WORD, limits.MAX_INPUTS)  # As one string, commas separate them.
_STOPS = _text(limits.MAX_STOP_LENGTH) | _list(_text(limits.MAX_STOP_LENGTH), limits.MAX_STOPS)
_IDS = _list(_LENGTH, limits.MAX_TOKEN_IDS)
_PHRASE = _list(_LENGTH, 64)
_PADDING = bool | Literal["longest", "max_length", "do_not_pad"]
_TRUNCATION = bool | Literal["longest_first", "only_first", "only_second", "do_not_truncate"]
# It is a format string, and a field with a width could ask for any amount of memory.
_TEMPLATE = Annotated[str, Meta(max_length=limits.MAX_LABEL_LENGTH, pattern=r"^(?:[^{}]|\{0?\}|\{\{|\}\})*$")]

# These make transformers download or run code, or start processes, so not even a user's own code is handed them.
_NEVER = ("custom_generate", "trust_remote_code", "assistant_model", "generation_config", "num_workers")
TOKEN_IDS: Shapes = {
    **_each(_LENGTH, "bos_token_id", "pad_token_id", "decoder_start_token_id", "forced_bos_token_id"),
    **_each(_LENGTH | _IDS, "eos_token_id", "forced_eos_token_id"),
    **_each(_IDS, "suppress_tokens", "begin_suppress_tokens"),
    **_each(_list(_PHRASE, limits.MAX_TOKEN_IDS), "bad_words_ids", "force_words_ids"),
    "sequence_bias": _list(_pair(_PHRASE, _NUMBER), limits.MAX_TOKEN_IDS),
}
STOPS = _each(_STOPS, "stop", "stop_sequence", "stop_sequences", "stop_strings")
_TOKENIZER: Shapes = {
    **_each(bool, "add_special_tokens", "split_special_tokens", "is_split_into_words", "verbose"),
    **_each(bool, "return_token_type_ids", "return_attention_mask"),
    "padding": _PADDING,
    "padding_side": Literal["left", "right"],
    "pad_to_multiple_of": _integer(1, 4096),
    "truncation": _TRUNCATION,
    "max_length": _COUNT,
}
_GENERATE: Shapes = {
    **TOKEN_IDS,
    **STOPS,
    **_each(_LENGTH, "max_length", "max_new_tokens", "min_length", "min_new_tokens", "top_k"),
    **_each(_integer(0, 1024), "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"),
    **_each(_integer(1, 1024), "prompt_lookup_num_tokens", "max_matching_ngram_size"),
    **_each(_CANDIDATES, "num_beams", "num_beam_groups", "num_return_sequences"),
    **_each(_FRACTION, "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"),
    **_each(_NUMBER, "temperature", "repetition_penalty", "encoder_repetition_penalty", "length_penalty"),
    **_each(_NUMBER, "diversity_penalty", "guidance_scale", "max_time"),
    **_each(bool, "do_sample", "use_cache", "renormalize_logits", "remove_invalid_values", "low_memory"),
    **_each(bool, "return_dict_in_generate", "output_scores", "output_logits", "disable_compile"),
    "early_stopping": bool | Literal["never"],
    "exponential_decay_length_penalty": _pair(_LENGTH, _NUMBER),
    "prefill_chunk_size": _COUNT,
    "cache_implementation": Literal["dynamic"],
}
GENERATE_NAMES = frozenset(_GENERATE)
_LMI: Shapes = {"seed": _integer(-(2**63), 2**63 - 1), "details": bool, "stream": bool, "output_formatter": _WORD}
_DECODING = _each(bool, "return_text", "return_tensors", "return_full_text", "clean_up_tokenization_spaces")
_CHAT = _each(bool, "continue_final_message", "skip_special_tokens")
_GENERATES: Shapes = {**_GENERATE, **_LMI, "generate_kwargs": _GENERATE}
_WHISPER: Shapes = {
    **{name: shape for name, shape in _GENERATE.items() if name not in STOPS},
    **_each(_WORD, "language", "task", "prompt_condition_type"),
    **_each(_NUMBER, "compression_ratio_threshold", "logprob_threshold", "no_speech_threshold"),
    **_each(bool, "condition_on_prev_tokens", "is_multilingual", "force_unique_generate_call"),
    "temperature": _NUMBER | _list(_NUMBER, 16),
    "return_timestamps": bool | Literal["word", "char", "segment"],
}
_LABELS: Shapes = {"top_k": _LENGTH, "function_to_apply": _choice("default", "sigmoid", "softmax", "none")}
_ZERO_SHOT: Shapes = {"candidate_labels": _WORDS, "hypothesis_template": _TEMPLATE}
_ANSWERS: Shapes = {
    **_each(_COUNT, "max_answer_len", "max_seq_len", "max_question_len"),
    **_each(bool, "handle_impossible_answer", "align_to_words"),
    **_each(_integer(1, 1024), "top_k", "topk"),
    "padding": _PADDING,
    "doc_stride": _LENGTH,
}
_ENCODER: Shapes = {
    **_each(bool, "truncate", "add_special_tokens"),
    "truncation_direction": _choice("left", "right"),
    "max_length": _COUNT,
    "prompt": _TEXT,
    "prompt_name": _WORD,
}
_IMAGE: Shapes = {"timeout": _NUMBER}  # It is for URLs, which are never opened.
_SIZE = _each(_integer(1, 4096), "height", "width", "shortest_edge")
_IMAGE_PROCESSOR: Shapes = {
    **_each(bool, "do_resize", "do_rescale", "do_normalize", "do_center_crop", "do_convert_rgb"),
    **_each(_SIZE, "size", "crop_size"),
}


@dataclass(frozen=True)
class _Allowed:
    shapes: Shapes
    ignores_others: bool = False  # as the pipeline itself does


# The key is the name of a pipeline's class, which covers a task's aliases and the pipelines that a model_fn builds.
PIPELINES = {
    "Embedder": _Allowed({**_ENCODER, "normalize": bool, "dimensions": _COUNT, "task": _WORD}),
    "Reranker": _Allowed({**_ENCODER, "sigmoid": bool, "raw_scores": bool}),
    "Classifier": _Allowed(_ENCODER),
    "TextClassificationPipeline": _Allowed(
        {**_TOKENIZER, **_LABELS, "return_all_scores": bool, "text_pair": _TEXT}, ignores_others=True
    ),
    "TokenClassificationPipeline": _Allowed(
        {
            "aggregation_strategy": _choice("none", "simple", "first", "average", "max"),
            "delimiter": _WORD,
            **_each(bool, "is_split_into_words", "grouped_entities", "ignore_subwords"),
            "ignore_labels": _list(_WORD, limits.MAX_INPUTS),
            "stride": _LENGTH,
            "offset_mapping": _list(_list(_pair(_LENGTH, _LENGTH), limits.MAX_INPUTS), limits.MAX_INPUTS),
        }
    ),
    "FillMaskPipeline": _Allowed({"top_k": _LENGTH, "targets": _WORDS, "tokenizer_kwargs": _TOKENIZER}),
    "FeatureExtractionPipeline": _Allowed(
        {"truncation": _TRUNCATION, "return_tensors": bool, "tokenize_kwargs": _TOKENIZER}, ignores_others=True
    ),
    "ZeroShotClassificationPipeline": _Allowed(
        {**_ZERO_SHOT, "multi_label": bool, "multi_class": bool}, ignores_others=True
    ),
    **_each(_Allowed(_ANSWERS, ignores_others=True), "QuestionAnswering", "QuestionAnsweringPipeline"),
    "TableQuestionAnsweringPipeline": _Allowed(
        {"sequential": bool, "padding": _PADDING, "truncation": bool | _WORD}, ignores_others=True
    ),
    "TextGenerationPipeline": _Allowed(
        {
            **(_GENERATES | _DECODING | _CHAT),
            **_each(_list(dict[str, Any], limits.MAX_MESSAGES), "tools", "documents"),
            "add_special_tokens": bool,
            "padding": _PADDING,
            "truncation": _TRUNCATION,
            "prefix": _TEXT,
            "handle_long_generation": Literal["hole"],
            "tokenizer_encode_kwargs": {**_TOKENIZER, "enable_thinking": bool},
        }
    ),
    **_each(
        _Allowed(
            {
                **(_GENERATES | _DECODING),
                **_each(_WORD, "src_lang", "tgt_lang"),
                "truncation": _TRUNCATION,
                "prefix": _TEXT,
            }
        ),
        "TextToText",
        "Text2TextGenerationPipeline",
    ),
    "TextToAudioPipeline": _Allowed({"generate_kwargs": _GENERATE, "forward_params": _GENERATE}),
    "AutomaticSpeechRecognitionPipeline": _Allowed(
        {
            **_WHISPER,
            **_each(bool, "return_language", "ignore_warning"),
            "generate_kwargs": _WHISPER,
            "chunk_length_s": _number(0, limits.MAX_AUDIO_SECONDS),
            "stride_length_s": _number(0, 600) | Annotated[_list(_number(0, 600), 2), Meta(min_length=2)],
            "decoder_kwargs": {"beam_width": _integer(1, 1024), "hotwords": _WORDS, "hotword_weight": _NUMBER},
        }
    ),
    "AudioClassificationPipeline": _Allowed(_LABELS, ignores_others=True),
    "ZeroShotAudioClassificationPipeline": _Allowed(_ZERO_SHOT, ignores_others=True),
    "ImageClassificationPipeline": _Allowed(_IMAGE | _LABELS),
    "ZeroShotImageClassificationPipeline": _Allowed(
        {**_IMAGE, **_ZERO_SHOT, "tokenizer_kwargs": _TOKENIZER}, ignores_others=True
    ),
    "ImageFeatureExtractionPipeline": _Allowed(
        {"pool": bool, "return_tensors": bool, "image_processor_kwargs": _IMAGE_PROCESSOR}, ignores_others=True
    ),
    "ImageSegmentationPipeline": _Allowed(
        {"subtask": _WORD, **_each(_NUMBER, "threshold", "mask_threshold", "overlap_mask_area_threshold")},
        ignores_others=True,
    ),
    "ObjectDetectionPipeline": _Allowed({"threshold": _NUMBER}, ignores_others=True),
    "ZeroShotObjectDetectionPipeline": _Allowed(
        {"candidate_labels": _WORDS, "text_queries": _WORDS, "threshold": _NUMBER, "top_k": _LENGTH},
        ignores_others=True,
    ),
    "DepthEstimationPipeline": _Allowed({}, ignores_others=True),
    "KeypointMatchingPipeline": _Allowed({**_IMAGE, "threshold": _NUMBER}),
    "MaskGenerationPipeline": _Allowed(
        {
            **_each(_NUMBER, "pred_iou_thresh", "stability_score_offset", "stability_score_thresh", "mask_threshold"),
            **_each(_NUMBER, "crops_nms_thresh", "crop_overlap_ratio", "max_hole_area", "max_sprinkle_area"),
            **_each(bool, "output_rle_mask", "output_bboxes_mask"),
            "points_per_batch": _integer(1, 256),
            "points_per_crop": _integer(1, 128),
            "crops_n_layers": _integer(0, 3),
            "crop_n_points_downscale_factor": _integer(1, 16),
        },
        ignores_others=True,
    ),
    "VideoClassificationPipeline": _Allowed(_LABELS | _each(_integer(1, 1024), "num_frames", "frame_sampling_rate")),
    # tesseract_config is left out, because it becomes the arguments of a command.
    "DocumentQuestionAnsweringPipeline": _Allowed(
        {
            **(_IMAGE | _ANSWERS),
            "question": _TEXT,
            "lang": Annotated[str, Meta(pattern=r"^[\w+]{1,64}$")],
            "word_boxes": _list(_pair(_WORD, _list(_LENGTH, 4)), limits.MAX_INPUTS),
        }
    ),
    **_each(
        _Allowed({**_IMAGE, "question": _TEXT, "top_k": _LENGTH, "padding": _PADDING, "truncation": _TRUNCATION}),
        "VisualQuestionAnswering",
        "VisualQuestionAnsweringPipeline",
    ),
    **_each(_Allowed({**_IMAGE, **_GENERATES, "prompt": _TEXT}), "ImageToText", "ImageToTextPipeline"),
    **_each(
        _Allowed({**_IMAGE, **_GENERATES, **_DECODING, **_CHAT, "text": _TEXT | _list(_TEXT, limits.MAX_INPUTS)}),
        "ImageTextToTextPipeline",
        "AnyToAnyPipeline",
    ),
}
_RENAMED = {"multi_class": "multi_label", "text_queries": "candidate_labels"}
_NULL_IS_EVERY_LABEL = ("TextClassificationPipeline", "AudioClassificationPipeline")


def kind_of(pipeline: Any) -> str:
    """The pipeline's key in PIPELINES. It is empty if a user's class reads the inputs or the parameters itself."""
    return "" if _is_overridden(pipeline, "__call__", "_sanitize_parameters", "preprocess") else _listed_base(pipeline)


def check_parameters(parameters: Any, pipeline: Any) -> dict[str, Any]:
    """Returns the parameters to call the pipeline with. The server chooses `batch_size`, so that one is dropped."""
    kind = _listed_base(pipeline)
    allowed, is_users = PIPELINES.get(kind, _Allowed({})), _is_overridden(pipeline, "__call__", "_sanitize_parameters")
    others: _Others = "passed" if is_users else "ignored" if allowed.ignores_others else "refused"
    checked = _check(parameters, {**allowed.shapes, "batch_size": Any}, "parameters", others)
    checked.pop("batch_size", None)
    if is_users:
        return checked
    every_label = {"top_k": None} if kind in _NULL_IS_EVERY_LABEL and "top_k" in checked else {}
    return every_label | _as_the_library_reads(_without_nulls(checked), kind)


def check_generate_arguments(arguments: dict[str, Any], *, from_handler: bool) -> dict[str, Any]:
    """For transformers' `generate`. A handler may add arguments of its own to its client's."""
    return _without_nulls(_check(arguments, _GENERATE | _LMI, "parameters", "passed" if from_handler else "refused"))


def _listed_base(pipeline: Any) -> str:
    return next((base.__name__ for base in type(pipeline).__mro__ if base.__name__ in PIPELINES), "")


def _is_overridden(pipeline: Any, *names: str) -> bool:
    methods = (getattr(type(pipeline), name) for name in names if hasattr(pipeline, name))
    return any(method.__module__.split(".")[0] not in ("transformers", "rollserve") for method in methods)


def _without_nulls(options: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in options.items() if value is not None}
    return {name: _without_nulls(value) if isinstance(value, dict) else value for name, value in given.items()}


def _as_the_library_reads(given: dict[str, Any], kind: str) -> dict[str, Any]:
    """Rewrites the parameters that transformers 5 renamed, and the documented values that it does not understand."""
    options = {_RENAMED[name]: value for name, value in given.items() if name in _RENAMED}
    options |= {name: value for name, value in given.items() if name not in _RENAMED}
    if (function := options.pop("function_to_apply", "default").lower()) != "default":
        options["function_to_apply"] = function
    if options.keys() & {"grouped_entities", "ignore_subwords"}:
        is_grouped, is_by_word = options.pop("grouped_entities", False), options.pop("ignore_subwords", False)
        options["aggregation_strategy"] = "none" if not is_grouped else "first" if is_by_word else "simple"
    if kind.endswith("ClassificationPipeline") and isinstance(labels := options.get("candidate_labels"), str):
        options["candidate_labels"] = [label.strip() for label in labels.split(",") if label.strip()]
    return options


def _check(given: Any, shapes: Shapes, path: str, others: _Others) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise InvalidRequestError(f"{path} must be an object.")
    check_num_fields(given, path)
    checked = {}
    for name, value in given.items():
        if name in shapes:
            checked[name] = _convert(value, shapes[name], f"{path}.{name}", others)
        elif others == "passed" and name not in _NEVER:
            checked[name] = value
        elif others == "ignored" and name not in _NEVER:
            warn_unknown(f"{path}.", name, shapes)
        elif value is not None:
            raise InvalidRequestError(
                f"{path}.{name[:64]} cannot be set by a request. Leave it out. "
                f"This model takes: {', '.join(sorted(shapes))}."
            )
    return checked


def _convert(value: Any, shape: Any, path: str, others: _Others) -> Any:
    if value is None:
        return None
    if isinstance(shape, dict):
        return _check(value, shape, path, others)
    return msgspec.json.decode(msgspec.json.encode(convert(value, shape, path=path)))  # without tuples
