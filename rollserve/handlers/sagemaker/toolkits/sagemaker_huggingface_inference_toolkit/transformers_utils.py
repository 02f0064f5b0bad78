"""Finds a model's task, and loads its pipeline."""

import json
import os
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers

from rollserve.config.kinds import BOOLEAN

HF_API_TOKEN = os.environ.get("HF_API_TOKEN")
HF_MODEL_REVISION = os.environ.get("HF_MODEL_REVISION")
TRUST_REMOTE_CODE = BOOLEAN.parse(os.environ.get("HF_TRUST_REMOTE_CODE") or "false")

ARCHITECTURES_2_TASK = {  # by the end of the architecture's name
    "TapasForQuestionAnswering": "table-question-answering",
    "ForQuestionAnswering": "question-answering",
    "ForTokenClassification": "token-classification",
    "ForSequenceClassification": "text-classification",
    "ForMultipleChoice": "multiple-choice",
    "ForMaskedLM": "fill-mask",
    **dict.fromkeys(("ForCausalLM", "GPT2LMHeadModel"), "text-generation"),
    **dict.fromkeys(
        ("ForConditionalGeneration", "MTModel", "EncoderDecoderModel", "T5WithLMHeadModel"), "text2text-generation"
    ),
}


def get_pipeline(task: str | None, device: int, model_dir: str | Path, **kwargs: Any) -> Any:
    if task is None:
        raise OSError("The model's task is not set. Set HF_TASK.")
    return transformers.pipeline(task, str(model_dir), device=device, trust_remote_code=TRUST_REMOTE_CODE, **kwargs)


def infer_task_from_model_architecture(model_config_path: str, architecture_index: int = 0) -> str:
    name = (json.loads(Path(model_config_path).read_bytes()).get("architectures") or [""])[architecture_index]
    task = next((task for ending, task in ARCHITECTURES_2_TASK.items() if name.endswith(ending)), None)
    return _remember(task, f"the architecture {name!r}")


def infer_task_from_hub(model_id: str, revision: str | None = None, use_auth_token: str | None = None) -> str:
    info = huggingface_hub.model_info(model_id, revision=revision, token=use_auth_token)
    return _remember(info.pipeline_tag, f"the card of {model_id}")


def _is_gpu_available() -> bool:
    return torch.cuda.is_available()


def _remember(task: str | None, source: str) -> str:
    """Scripts read the task from the variable afterwards."""
    if task is None:
        raise ValueError(f"The task does not follow from {source}. Set HF_TASK.")
    os.environ["HF_TASK"] = task
    return task
