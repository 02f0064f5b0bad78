"""The settings that say which task a model does, and how its inputs and outputs are processed.

The keys with no prefix are the arguments of DJL's JVM translators.
"""

from dataclasses import dataclass, replace

from rollserve.config.entries import fold
from rollserve.config.kinds import BOOLEAN, FREE_TEXT, TEXT, Kind, choice, integer
from rollserve.config.schema import Settings, built_in, refusal, setting

TENSORS = "tensors"  # the task of a model that takes arrays and returns arrays
IMAGES = "image-classification"

_ENGINE = replace(
    choice("Python", "OnnxRuntime", "Rust", "PyTorch", aliases={"MPI": "Python", "DeepSpeed": "Python"}),
    accepts="one of Python, OnnxRuntime, Rust, PyTorch, MPI, DeepSpeed; "
    "export any other engine's model to ONNX, or load it in a model.py",
)
_TASKS_OF_TRANSLATORS = {
    "TextEmbedding": "text-embedding",
    "TextClassification": "text-classification",
    "TokenClassification": "token-classification",
    "ZeroShotClassification": "zero-shot-classification",
    "QuestionAnswering": "question-answering",
    "FillMask": "fill-mask",
    "ImageClassification": IMAGES,
    "NoopServing": TENSORS,
}
_TRANSLATOR = Kind(
    f"DJL's factory for {', '.join(_TASKS_OF_TRANSLATORS)}; rewrite any other as a model.py",
    lambda name: choice(*_TASKS_OF_TRANSLATORS).parse(name.rpartition(".")[2].removesuffix("TranslatorFactory")),
)
_POOLING = choice(
    *("mean", "cls", "max", "lasttoken", "weightedmean", "mean_sqrt_len_tokens"),
    aliases={"mean_sqrt_len": "mean_sqrt_len_tokens", "last-token": "lasttoken", "last_token": "lasttoken"},
)
_TRUNCATION = choice(
    *("longest_first", "only_first", "only_second", "do_not_truncate"),
    aliases={"true": "longest_first", "false": "do_not_truncate"},
)
_AGGREGATION = choice("none", "simple", "first", "average", "max")
_SIDE = integer(1, 16384)


def _resize(text: str) -> str:
    if text.lower() not in ("true", "false") and len([_SIDE.parse(side.strip()) for side in text.split(",")]) > 2:
        raise ValueError
    return text.lower()


_RESIZE = Kind("true, false, a side, or WIDTH,HEIGHT", _resize)

# DJL's other arguments that would change the output, each with its neutral value and a remedy.
_UNSUPPORTED = {
    "translator": ("", "Java classes do not run here. Rewrite the translator as a model.py, with engine=Python."),
    "sparse": ("false", "sparse embeddings are not supported. Compute them in a model.py, with engine=Python."),
    **dict.fromkeys(
        ("tokenizer", "tokenizerConfigPath"), ("", "save that tokenizer beside the weights, and remove this.")
    ),
    **{
        key: (neutral, "this is not supported. Remove it, or process the data in a model.py, with engine=Python.")
        for neutral, keys in {
            "false": ("detail", "pad", "resizeShort", "centerFit"),
            "true": ("softmax", "toTensor"),
            "color": ("flag",),
            "": ("range", "synset", "synsetUrl"),
        }.items()
        for key in keys
    },
}

# The fields that only rollserve's own encoders read.
ENCODER_FIELDS = (
    *("max_length", "model_max_length", "truncation", "lower_case", "special_tokens", "token_types"),
    *("pooling", "dense", "layer_norm"),
)
INERT_TASK_KEYS = (
    *("int32", "maskToken", "padding", "padToMultipleOf", "stride", "tokenTypeId"),
    *("withOverflowingTokens", "option.mapLocation", "option.optimization", "option.ortDevice", "option.optLevel"),
    *("option.interOpNumThreads", "option.intraOpNumThreads", "option.executionMode", "option.cpuArenaAllocator"),
    *("option.memoryPatternOptimization", "option.disablePerSessionThreads"),
)


@dataclass(frozen=True, kw_only=True)
class TaskSettings(Settings):
    engine: str = setting("engine", _ENGINE, "Python", "A JVM engine's name selects its request and reply shapes")
    task: str | None = built_in("option.task", TEXT, None, "The task (default: from the architecture)", "task")
    translator: str | None = built_in("translatorFactory", _TRANSLATOR, None, "The task, as a JVM engine names it")
    application: str | None = built_in("application", TEXT, None, "The same, such as `nlp/text_embedding`")
    reranking: bool = built_in("reranking", BOOLEAN, False, "Same as `option.task=text-ranking`", "option.reranking")
    model_name: str | None = built_in("option.modelName", TEXT, None, "The ONNX file, with or without `.onnx`")

    # Text, on its way into an embedder, a ranker or a JVM engine's classifier
    default_prompt: str | None = built_in("default_prompt", FREE_TEXT, None, "Text to put before each input")
    default_prompt_name: str | None = built_in("default_prompt_name", TEXT, None, "The same, from the model's prompts")
    max_length: int | None = built_in("maxLength", integer(1), None, "Most tokens of an input (default: the model's)")
    model_max_length: int | None = built_in("modelMaxLength", integer(1), None, "The tokenizer's limit on `maxLength`")
    truncation: str = built_in("truncation", _TRUNCATION, "longest_first", "How a longer input is cut; `false` refuses")
    lower_case: bool | None = built_in("doLowerCase", BOOLEAN, None, "Lower-case each input (default: the model's)")
    special_tokens: bool = built_in("addSpecialTokens", BOOLEAN, True, "Add the tokenizer's special tokens")
    token_types: bool = built_in("includeTokenTypes", BOOLEAN, True, "Tell the model the two texts of a pair apart")

    # Embeddings and scores
    pooling: str | None = built_in("pooling", _POOLING, None, "Replaces the model's own pooling")
    dense: str | None = built_in("dense", TEXT, None, "A Dense module's folder or weights, in place of the model's")
    dense_activation: str | None = built_in(
        "denseActivation", choice("Tanh", "Identity"), None, "Follows `dense`, if that names a file"
    )
    layer_norm: str | None = built_in("layerNorm", TEXT, None, "The same as `dense`, for a LayerNorm module")
    normalize: bool = built_in("normalize", BOOLEAN, True, "Scale embeddings to length 1", "option.normalize")
    sigmoid: bool = built_in("sigmoid", BOOLEAN, True, "Apply a sigmoid to a ranker's scores")

    # A JVM engine's other tasks
    batchifier: str | None = built_in("batchifier", choice("none", "stack"), None, "`stack` adds an axis to tensors")
    top_k: int = built_in("topK", integer(1), 5, "Candidates for a mask, or classes for an image")
    aggregation: str = built_in("aggregation_strategy", _AGGREGATION, "none", "How tokens are joined into entities")
    width: int = built_in("width", _SIDE, 224, "Of an image, for `resize=true` and `centerCrop`")
    height: int = built_in("height", _SIDE, 224, "Likewise")
    resize: str = built_in("resize", _RESIZE, "false", "Scale each image")
    center_crop: bool = built_in("centerCrop", BOOLEAN, False, "Then cut out its middle")
    apply_softmax: bool = built_in("applySoftmax", BOOLEAN, False, "Turn an image's logits into probabilities")
    synset_file: str = built_in("synsetFileName", TEXT, "synset.txt", "The names of an image's classes, one to a line")

    @property
    def has_jvm_engine(self) -> bool:
        return self.engine != "Python"

    @property
    def named_task(self) -> str | None:
        """The task that the settings name, which may be an alias. The order is DJL's."""
        if self.reranking:
            return "text-ranking"
        if self.translator:
            return _TASKS_OF_TRANSLATORS[self.translator]
        if self.has_jvm_engine and self.application not in (None, "undefined"):
            return str(self.application).rpartition("/")[2].replace("_", "-")
        return self.task

    def changes(self, field: str) -> bool:
        """Whether a setting differs from its default."""
        return bool(getattr(self, field) != getattr(type(self)(), field))

    def refuse_unsupported_arguments(self) -> None:
        """For a model that DJL would give to a translator."""
        unsupported = {fold(key): row for key, row in _UNSUPPORTED.items()}
        for entry in self.extra:
            neutral, remedy = unsupported.get(fold(entry.key), ("", ""))
            if remedy and entry.value.lower() not in ("", neutral):
                raise refusal(entry, remedy)
