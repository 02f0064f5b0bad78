"""The table of transformers' tokenizer classes.

Most classes take only the vocabulary from tokenizer.json, and put their own steps around it. The tokens can differ from
those that the file alone would give, so these steps must be the same as transformers'.
"""

import base64
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers, processors

from rollserve.handlers.checkpoint.tokenizer.plain import PlainTokenizer

Settings = Mapping[str, Any]  # tokenizer_config.json, over the class's defaults

AS_SAVED = "TokenizersBackend"
SPACE = "▁"

_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass(frozen=True)
class TokenizerClass:
    model: Callable[[Settings], dict[str, Any]]  # the fields of tokenizer.json's model, besides its vocabulary
    # Sets the normalizer, the pre-tokenizer and the decoder. It is given the file's normalizer.
    equip: Callable[[Tokenizer, Settings, Any], None]
    defaults: Settings = field(default_factory=dict)
    # Makes what adds the special tokens. Without it, the file's does.
    processor: Callable[[PlainTokenizer, Settings], Any] | None = None
    resets_special_tokens: bool = False  # They lose any flags that the files give them.


def _bytes_model(_: Settings) -> dict[str, Any]:
    return {"type": "BPE", "continuing_subword_prefix": "", "end_of_word_suffix": ""}


def _pieces_model(_: Settings) -> dict[str, Any]:
    return {"type": "BPE", "fuse_unk": True, "byte_fallback": True}


def _words_model(settings: Settings) -> dict[str, Any]:
    fixed = {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    return {"type": "WordPiece", "unk_token": str(settings["unk_token"]), **fixed}


def _gpt2(backend: Tokenizer, settings: Settings, _: Any) -> None:
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=settings.get("add_prefix_space", False))
    backend.decoder = decoders.ByteLevel()


def _qwen2(backend: Tokenizer, settings: Settings, _: Any) -> None:
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")), use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(_QWEN_WORDS), "isolated"), to_bytes])
    backend.normalizer, backend.decoder = normalizers.NFC(), decoders.ByteLevel()


def pieces_decoder(*, has_prefix: bool) -> decoders.Decoder:
    """For a SentencePiece vocabulary."""
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, *[decoders.Strip(" ", 1)] * has_prefix])


def _llama(backend: Tokenizer, settings: Settings, _: Any) -> None:
    has_prefix = settings.get("add_prefix_space") is not False
    scheme = "never" if not has_prefix else "always" if settings.get("legacy") else "first"
    backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme, split=False)
    backend.decoder = pieces_decoder(has_prefix=has_prefix)


def _gemma(backend: Tokenizer, settings: Settings, _: Any) -> None:
    backend.normalizer, backend.decoder = normalizers.Replace(" ", SPACE), pieces_decoder(has_prefix=False)


def _bert(backend: Tokenizer, settings: Settings, _: Any) -> None:
    backend.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=settings.get("do_lower_case", True),
    )
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()


def _xlm_roberta(backend: Tokenizer, settings: Settings, normalizer: Any) -> None:
    steps = normalizer.get("normalizers", [normalizer]) if normalizer else []
    if table := next((step["precompiled_charsmap"] for step in steps if step["type"] == "Precompiled"), None):
        backend.normalizer = normalizers.Precompiled(base64.b64decode(table))
    scheme = "always" if settings.get("add_prefix_space", True) else "never"
    marking = pre_tokenizers.Metaspace(SPACE, scheme)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), marking])
    backend.decoder = decoders.Metaspace(SPACE, scheme)


def _ends(tokenizer: PlainTokenizer, *roles: str) -> list[tuple[str, Any]]:
    return [(tokenizer.special_tokens_map[role], tokenizer.id_of(role)) for role in roles]


def _bert_ends(tokenizer: PlainTokenizer, _: Settings) -> Any:
    (first, _id), (last, _id) = ends = _ends(tokenizer, "cls_token", "sep_token")
    single = [first, "$A", last]
    return processors.TemplateProcessing(single, [*single, "$B:1", f"{last}:1"], ends)


def _roberta_ends(tokenizer: PlainTokenizer, settings: Settings) -> Any:
    options = settings.get("trim_offsets", True), settings.get("add_prefix_space", False)
    last, first = _ends(tokenizer, "sep_token", "cls_token")
    return processors.RobertaProcessing(last, first, *options)


def _xlm_roberta_ends(tokenizer: PlainTokenizer, _: Settings) -> Any:
    (first, _id), (last, _id) = ends = _ends(tokenizer, "bos_token", "eos_token")
    return processors.TemplateProcessing([first, "$A", last], [first, "$A", last, last, "$B", last], ends)


def _named(tokens: Mapping[str, str | None]) -> dict[str, Any]:
    return {f"{role}_token": token for role, token in tokens.items()}


_END = "<|endoftext|>"
_BERT_TOKENS = _named({role: f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")})
_ROBERTA_TOKENS = _named(
    {"bos": "<s>", "cls": "<s>", "eos": "</s>", "sep": "</s>", "unk": "<unk>", "pad": "<pad>", "mask": "<mask>"}
)
_TYPED_INPUTS = {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}

CLASSES = {
    "GPT2Tokenizer": TokenizerClass(_bytes_model, _gpt2, _named({"unk": _END, "bos": _END, "eos": _END, "pad": None})),
    "Qwen2Tokenizer": TokenizerClass(
        _bytes_model, _qwen2, _named({"unk": _END, "eos": _END, "pad": _END}), resets_special_tokens=True
    ),
    "LlamaTokenizer": TokenizerClass(_pieces_model, _llama, _named({"unk": "<unk>", "bos": "<s>", "eos": "</s>"})),
    "GemmaTokenizer": TokenizerClass(
        lambda settings: _pieces_model(settings) | {"unk_token": str(settings["unk_token"])},
        _gemma,
        _named({role: f"<{role}>" for role in ("unk", "bos", "eos", "pad", "mask")}),
    ),
    "BertTokenizer": TokenizerClass(_words_model, _bert, _BERT_TOKENS | _TYPED_INPUTS, _bert_ends),
    "DistilBertTokenizer": TokenizerClass(_words_model, _bert, _BERT_TOKENS, _bert_ends),
    "RobertaTokenizer": TokenizerClass(_bytes_model, _gpt2, _ROBERTA_TOKENS, _roberta_ends),
    "XLMRobertaTokenizer": TokenizerClass(
        lambda _: {"type": "Unigram", "unk_id": 3}, _xlm_roberta, _ROBERTA_TOKENS, _xlm_roberta_ends
    ),
    "MPNetTokenizer": TokenizerClass(
        _words_model,
        _bert,
        _ROBERTA_TOKENS | {"unk_token": "[UNK]"},
        lambda tokenizer, _: _roberta_ends(tokenizer, {}),
    ),
}
PADS_LEFT = ("LlamaTokenizer", "GemmaTokenizer")

# The class that transformers has for each type of model. Llama and SmolLM3 have none.
_BY_MODEL_TYPE = {
    **dict.fromkeys(("mistral", "mixtral", "phi3", "granite", "granitemoehybrid", "olmo2", "modernbert"), AS_SAVED),
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe"), "Qwen2Tokenizer"),
    **dict.fromkeys(("gemma", "gemma2", "gemma3_text"), "GemmaTokenizer"),
    **dict.fromkeys(("bert", "distilbert"), "BertTokenizer"),
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
    "mpnet": "MPNetTokenizer",
}


def class_name(model_type: str, declared: str | None, *, is_byte_level: bool) -> str:
    """The class that AutoTokenizer chooses. Many checkpoints declare a wrong one, which it overrules."""
    usual, name = _BY_MODEL_TYPE.get(model_type), (declared or "").removesuffix("Fast")
    if not name or usual == AS_SAVED or model_type == "qwen2":
        return usual or AS_SAVED
    return AS_SAVED if name == "PreTrainedTokenizer" or (name == "LlamaTokenizer" and is_byte_level) else name
