"""Which task a model does."""

from pathlib import Path

from transformers import PretrainedConfig
from transformers.models.auto import modeling_auto

from rollserve.config.model import ModelSettings
from rollserve.errors import StartupError

GENERATION = ("text-generation", "text2text-generation")
EMBEDDING = "text-embedding"
RERANKING = "text-ranking"
SPEECH = "automatic-speech-recognition"

_ALIASES = {
    "conversational": "text-generation",
    "sentiment-analysis": "text-classification",
    "ner": "token-classification",
    "rerank": RERANKING,
    "reranking": RERANKING,
    "embedding": EMBEDDING,
}
_BY_SUFFIX = {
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
    "ForAudioClassification": "audio-classification",
    "ForCTC": SPEECH,
}


def choose_task(folder: Path, config: PretrainedConfig, settings: ModelSettings, name: str) -> str:
    if settings.reranking:
        return RERANKING
    if settings.task:
        task = (
            settings.task.lower()
            if settings.task.startswith("translation_")
            else settings.task.lower().replace("_", "-")
        )
        return _ALIASES.get(task, task)
    architecture = (config.architectures or [""])[0]
    task = next((task for suffix, task in _BY_SUFFIX.items() if architecture.endswith(suffix)), "")
    if task == "text-classification":
        is_cross_encoder = hasattr(config, "sbert_ce_default_activation_function") or hasattr(
            config, "sentence_transformers"
        )
        return RERANKING if is_cross_encoder and config.num_labels == 1 else task
    if (folder / "modules.json").is_file():  # sentence-transformers' own description of a model
        return EMBEDDING
    if task == "text2text-generation" and config.model_type in modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES:
        return SPEECH
    if not task:
        raise StartupError(
            f"The task of {name} does not follow from its architecture ({architecture or 'none is given'}). "
            f"Set option.task to one of: {', '.join(dict.fromkeys([*_BY_SUFFIX.values(), EMBEDDING, RERANKING]))}."
        )
    return task
