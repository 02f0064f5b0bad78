"""Says what requirements.txt needs when the user's code lacks a package, or was written for an older transformers."""

import importlib.util
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from rollserve.errors import StartupError
from rollserve.handlers.user_code import transformers4
from rollserve.handlers.user_code.importing import is_own_file

# The packages that are published under another name than the one they are imported by.
_DISTRIBUTIONS = {
    "attr": "attrs",
    "awq": "autoawq",
    "bs4": "beautifulsoup4",
    "Crypto": "pycryptodome",
    "cv2": "opencv-python-headless",
    "dateutil": "python-dateutil",
    "docx": "python-docx",
    "dotenv": "python-dotenv",
    "faiss": "faiss-cpu",
    "ffmpeg": "ffmpeg-python",
    "fitz": "pymupdf",
    "imblearn": "imbalanced-learn",
    "jwt": "pyjwt",
    "magic": "python-magic",
    "open_clip": "open-clip-torch",
    "paddle": "paddlepaddle",
    "PIL": "pillow",
    "pptx": "python-pptx",
    "psycopg2": "psycopg2-binary",
    "pyannote": "pyannote.audio",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "ts": "torchserve",
    "umap": "umap-learn",
    "whisper": "openai-whisper",
    "yaml": "pyyaml",
}
_IN_EXTRA = (
    *("cloudpickle", "joblib", "pandas", "peft", "requests", "scipy"),
    *("sentence_transformers", "sklearn", "skops", "xgboost"),
)
IMITATED = ("djl_python", "mms", "sagemaker_huggingface_inference_toolkit", "sagemaker_inference")

# transformers' names that went before version 5, each with the first release that lacks it.
_REMOVED_EARLIER = {
    "AdamW": "4.50",
    **dict.fromkeys(("Conversation", "ConversationalPipeline", "conversational"), "4.42"),
}
# What transformers 5 refuses or ignores, though it is no missing import.
REMOVED_KEYWORDS = ("grouped_entities", "load_in_4bit", "load_in_8bit", "return_all_scores", "use_auth_token")
REMOVED_TASKS = ("conversational", "image-to-image")
REMOVED_METHODS = (
    *("additional_special_tokens", "additional_special_tokens_ids", "as_target_tokenizer", "prepare_seq2seq_batch"),
    *("build_inputs_with_special_tokens", "create_token_type_ids_from_sequences", "prepare_for_model"),
    *("get_extended_attention_mask", "parallelize", "to_bettertransformer"),
)


class PackageError(StartupError):
    """The user's code has failed for lack of a package, or of an older version of one."""


@contextmanager
def explained(folder: str | None) -> Iterator[None]:
    """Goes around the code in a model's folder. An error that has no remedy here passes unchanged."""
    try:
        yield
    except Exception as error:
        if isinstance(error, StartupError) or not (remedy := remedy_for(error)):
            raise
        raise PackageError(f"{described(error, folder)} {remedy}") from error


def described(error: BaseException, folder: str | None) -> str:
    """A sentence with the error, and the last of the user's lines that it passed through."""
    root, frames = Path(folder or ".").resolve(), traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if is_own_file(Path(frame.filename), root)]
    where = f" at {Path(own[-1].filename).relative_to(root)}:{own[-1].lineno}" if own else ""
    return f"The model's code fails{where}: {type(error).__name__}: {str(error).rstrip('.')}."


def remedy_for(error: Exception) -> str | None:
    match error:
        case ModuleNotFoundError(name=str(module)):
            return _module_remedy(module)
        case ImportError(name=str(module)):
            return _name_remedy(module, "".join(re.findall(r"cannot import name '(\w+)'", str(error))))
        case AttributeError(name=str(name), obj=owner):
            return _name_remedy(owner.__name__ if isinstance(owner, ModuleType) else type(owner).__module__, name)
        case TypeError() | ValueError() | KeyError() if _is_from_transformers(error):
            named = re.search(r"(?:unexpected keyword argument|Unknown task|[Tt]he task) ['`]?([\w-]+)", str(error))
            return pin_remedy(named[1]) if named and named[1] in (*REMOVED_KEYWORDS, *REMOVED_TASKS) else None
    return None


def pin_remedy(name: str) -> str | None:
    """The remedy for code that needs this name of transformers', unless the version in use is old enough."""
    release = _REMOVED_EARLIER.get(name, "5")
    if release == "5" and "transformers" in sys.modules and not transformers4.is_version_5():
        return None
    return f"If the code was written for transformers 4, add the line `transformers<{release}` to requirements.txt."


def distribution_of(package: str) -> str:
    return _DISTRIBUTIONS.get(package, package.replace("_", "-"))


def _module_remedy(module: str) -> str | None:
    package, _, inner = module.partition(".")
    if inner and importlib.util.find_spec(package):
        pin = f"If the code was written for another version of {package}, pin that version in requirements.txt."
        return _name_remedy(package, inner) or pin
    if package in sys.stdlib_module_names:
        return "This Python lacks that part of the standard library. Set option.pythonExecutable to one that has it."
    advice = f"Add the package to requirements.txt, as the line `{distribution_of(package)}`"
    if package in _IN_EXTRA:
        return f"{advice}, or install the extra `rollserve[scripts]`."
    return f"{advice}." if package in _DISTRIBUTIONS else f"{advice} if that is the name it is published under."


def _name_remedy(module: str, name: str) -> str | None:
    package = module.partition(".")[0]
    if package in IMITATED:
        return f"rollserve's {package} has only the names that docs/handlers.md lists under Imports."
    return pin_remedy(name) if package == "transformers" else None


def _is_from_transformers(error: Exception) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(name.partition(".")[0] == "transformers" for name in modules)
