"""Which task a model does."""

from pathlib import Path

from rollserve.config.model import ModelSettings
from rollserve.engine.plain_config import PlainConfig
from rollserve.engine.runners.families import Config
from rollserve.errors import StartupError
from rollserve.handlers.checkpoint.json_files import read_json

GENERATION = ("text-generation", "text2text-generation")
EMBEDDING = "text-embedding"
RERANKING = "text-ranking"
CLASSIFICATION = "text-classification"
TAGGING = "token-classification"
SPEECH = "automatic-speech-recognition"

_ALIASES = {
    "conversational": "text-generation",
    "sentiment-analysis": "text-classification",
    "ner": "token-classification",
    "rerank": RERANKING,
    "reranking": RERANKING,
    "embedding": EMBEDDING,
    "question-answer": "question-answering",
    "vqa": "visual-question-answering",
}
_EMBEDDING_ELSEWHERE = ("feature-extraction", "sentence-similarity")  # on DJL's JVM engines, and on vLLM
_RANKER_KEYS = ("sbert_ce_default_activation_function", "sentence_transformers")  # in config.json
_BY_SUFFIX = {
    **dict.fromkeys(("VisionEncoderDecoderModel", "BlipForConditionalGeneration"), "image-to-text"),
    **dict.fromkeys(("ViltForQuestionAnswering", "BlipForQuestionAnswering"), "visual-question-answering"),
    "TapasForQuestionAnswering": "table-question-answering",
    "ForCausalLM": "text-generation",
    "LMHeadModel": "text-generation",
    "ForConditionalGeneration": "text2text-generation",
    "MTModel": "text2text-generation",
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "ForMaskedLM": "fill-mask",
    "ForImageClassification": "image-classification",
    "ForObjectDetection": "object-detection",
    **dict.fromkeys(("ForSemanticSegmentation", "ForSegmentation"), "image-segmentation"),
    "ForAudioClassification": "audio-classification",
    "ForCTC": SPEECH,
}


def choose_task(folder: Path, config: Config, settings: ModelSettings, name: str) -> str:
    own_tasks = list(getattr(config, "custom_pipelines", None) or ())
    if named := settings.named_task:
        return named if named in own_tasks else _canonical(named, settings)
    if len(own_tasks) == 1 and settings.trust_remote_code:
        return str(own_tasks[0])
    architecture = (config.architectures or [""])[0]
    task = next((task for suffix, task in _BY_SUFFIX.items() if architecture.endswith(suffix)), "")
    is_saved_ranker = read_json(folder / "config_sentence_transformers.json", dict).get("model_type") == "CrossEncoder"
    if task == CLASSIFICATION:
        if _is_listed(config, "MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES"):
            return "audio-classification"
        is_ranker = is_saved_ranker or any(hasattr(config, key) for key in _RANKER_KEYS)
        return RERANKING if is_ranker and config.num_labels == 1 else task
    if (folder / "modules.json").is_file():  # sentence-transformers' own description of a model
        return RERANKING if is_saved_ranker else EMBEDDING
    if task == "text2text-generation" and _is_listed(config, "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES"):
        return SPEECH
    if not (task or settings.has_jvm_engine):  # Those engines take a model with no head for an embedder.
        raise StartupError(
            f"The task of {name} does not follow from its architecture ({architecture or 'none is given'}). "
            f"Set option.task to one of: {', '.join(sorted({*_BY_SUFFIX.values(), EMBEDDING, RERANKING}))}."
        )
    return task or EMBEDDING


def outline(folder: Path) -> Config:
    """What choose_task() reads of a config.json that may be missing, or of a type that transformers does not know."""
    raw = read_json(folder / "config.json", dict)
    known = {key: raw[key] for key in _RANKER_KEYS if key in raw}
    num_labels = len(raw["id2label"]) if isinstance(raw.get("id2label"), dict) else 2
    return PlainConfig(model_type="", architectures=raw.get("architectures"), num_labels=num_labels, **known)


def _is_listed(config: Config, table: str) -> bool:
    """Whether one of transformers' tables of sound models has this type. None has a type whose config we read."""
    if isinstance(config, PlainConfig):
        return False
    from transformers.models.auto import modeling_auto

    return config.model_type in getattr(modeling_auto, table)


def _canonical(named: str, settings: ModelSettings) -> str:
    task = named.lower() if named.startswith("translation_") else named.lower().replace("_", "-")
    if task in _EMBEDDING_ELSEWHERE and (
        settings.has_jvm_engine or (settings.answers_as_vllm and settings.prefers_vllm)
    ):
        return EMBEDDING
    return _ALIASES.get(task, task)
