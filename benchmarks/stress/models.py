"""The models under stress: tiny ones with random weights, or small real ones."""

import shutil
from pathlib import Path

from benchmarks.workloads import DEFAULT_MODEL, checkpoint

_BERT_LABELS = "BertForSequenceClassification"
_ONE_TILE = 'option.mm_processor_kwargs={"do_image_splitting": false}'
# Each kind has a real model, the class of its tiny stand-in, and its settings.
KINDS = {
    "generation": (DEFAULT_MODEL, "LlamaForCausalLM", ""),
    "embedding": ("sentence-transformers/all-MiniLM-L6-v2", "BertModel", "option.task=text-embedding"),
    "classification": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", _BERT_LABELS, ""),
    "ranking": ("cross-encoder/ms-marco-MiniLM-L6-v2", _BERT_LABELS, "reranking=true"),
    "entities": ("dslim/bert-base-NER", "BertForTokenClassification", ""),
    "answers": ("distilbert/distilbert-base-cased-distilled-squad", "BertForQuestionAnswering", ""),
    "masks": ("distilbert/distilbert-base-uncased", "BertForMaskedLM", ""),
    "labels": ("cross-encoder/nli-MiniLM2-L6-H768", _BERT_LABELS, "option.task=zero-shot-classification"),
    "text2text": ("google/flan-t5-small", "T5ForConditionalGeneration", "option.rolling_batch=disable"),
    "image": ("microsoft/resnet-50", "ResNetForImageClassification", ""),
    "vision": ("HuggingFaceTB/SmolVLM-256M-Instruct", "Idefics3ForConditionalGeneration", _ONE_TILE),
    "speech": ("openai/whisper-tiny", None, ""),
    "handler": (None, None, ""),
}

_HANDLER = """from djl_python import Output

def handle(inputs):
    return None if inputs.is_empty() else Output().add(len(inputs.get_content().keys))
"""
_ENCODER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_SHAPES = {
    # The native runner needs heads of 16. On the others, a stream's text may depend on its neighbours.
    "Llama": {**_ENCODER, "hidden_size": 32, "vocab_size": 49152, "max_position_embeddings": 256},
    "Bert": {**_ENCODER, "vocab_size": 30522},
    "T5": {"d_model": 16, "d_ff": 32, "d_kv": 8, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0},
    "Idefics3": {
        "text_config": {
            **_ENCODER,
            "hidden_size": 32,
            "vocab_size": 49280,
            "max_position_embeddings": 512,
            "pad_token_id": 2,
        },
        "vision_config": {**_ENCODER, "image_size": 512, "patch_size": 16},
        "scale_factor": 4,
        "image_token_id": 49190,
    },
    "ResNet": {"embedding_size": 4, "hidden_sizes": [4], "depths": [1]},
}


def save_model(kind: str, folder: Path, *, is_real: bool) -> None:
    model_id, class_name, setting = KINDS[kind]
    folder.mkdir()
    if model_id is None:
        (folder / "model.py").write_text(_HANDLER)
    elif is_real:
        setting += f"\noption.model_id={checkpoint(model_id)}"
    else:
        _save_tiny(class_name, folder, checkpoint(KINDS["masks"][0] if class_name.startswith("Bert") else model_id))
    (folder / "serving.properties").write_text(setting)


def _save_tiny(class_name: str, folder: Path, real: Path) -> None:
    import torch
    import transformers

    torch.manual_seed(0)
    model_class = getattr(transformers, class_name)
    shape = next(shape for family, shape in _SHAPES.items() if class_name.startswith(family))
    model_class(model_class.config_class(**shape)).save_pretrained(folder)
    for name in (
        "tokenizer.json",
        "tokenizer_config.json",
        "preprocessor_config.json",
        "processor_config.json",
        "chat_template.json",
    ):
        if (real / name).exists():
            shutil.copy(real / name, folder)
