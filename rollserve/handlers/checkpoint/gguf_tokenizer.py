"""Builds the tokenizer that a GGUF file describes, so that it gives the tokens that llama.cpp would."""

import math
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from rollserve.engine.weights.gguf.architectures import Metadata
from rollserve.engine.weights.tensor import LayoutError, UnknownLayoutError
from rollserve.handlers.checkpoint.tokenizer.classes import SPACE, pieces_decoder
from rollserve.handlers.checkpoint.tokenizer.plain import PlainTokenizer, add_special_tokens

_KEY = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
_LONGEST_PIECE = 256  # characters; no real token that is made by merging comes near this
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# Files often name only one of the tokens that end a turn, so llama.cpp knows these by their text.
_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<end_of_turn>")


class _Splitting(NamedTuple):
    """How text is cut into words before any merging. A file has only its name."""

    patterns: tuple[str, ...]
    takes_whole_words: bool = False  # A word that is in the vocabulary is one token, whatever the merges say.
    adds_bos: bool = False  # unless the file says


def _words(letters: str, digits: str, after_symbols: str = "") -> str:
    return rf"{letters}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_symbols}]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def _cased_letters(suffix: str = "") -> str:
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    return rf"{_LEADING}{upper}*{lower}+{suffix}|{_LEADING}{upper}+{lower}*{suffix}"


_CONTRACTIONS, _LEADING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_LETTERS = rf"{_CONTRACTIONS}|{_LEADING}\p{{L}}+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "llama-bpe llama3 llama-v3 falcon3 pixtral": _Splitting((_words(_LETTERS, "{1,3}"),), True, True),
        "dbrx smaug-bpe": _Splitting((_words(_LETTERS, "{1,3}"),)),
        "qwen2 deepseek-r1-qwen": _Splitting((_words(_LETTERS, ""),)),
        "tekken": _Splitting((_words(_cased_letters(), "", "/"),), True, True),
        "gpt-4o": _Splitting((_words(_cased_letters(f"{_CONTRACTIONS}?"), "{1,3}", "/"),)),
        "smollm starcoder refact": _Splitting((r"\p{N}", _GPT2)),
        "gpt-2 olmo": _Splitting((_GPT2,)),
    }.items()
    for name in names.split()
}


def build_tokenizer(metadata: Metadata) -> PlainTokenizer:
    tokens, kind = metadata.get(f"{_KEY}tokens", list[str]), metadata.get(f"{_KEY}model", str)
    if kind not in ("llama", "gpt2"):
        raise UnknownLayoutError(f"its tokenizer is of the kind {kind}")
    types = _for_each_token(metadata, "token_type", int, TokenType.NORMAL, tokens)
    special = {role: _token(metadata, name, tokens, kind) for role, name in _ROLES.items()}
    tokenizer, adds_bos = (
        _sentencepiece(metadata, tokens, special["unk_token"]) if kind == "llama" else _bpe(metadata, tokens)
    )

    # Phi-3 was trained without the blanks that its template has after each marker.
    strips = metadata.architecture == "phi3" and kind == "llama"
    tokenizer.add_tokens(
        [
            AddedToken(
                token,
                special=token_type != TokenType.USER_DEFINED,
                normalized=False,
                rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, token_type in zip(tokens, types, strict=True)
            if token_type in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED) or token in _ENDS
        ]
    )
    before = special["bos_token"] if metadata.get(f"{_KEY}add_bos_token", bool, adds_bos) else None
    after = special["eos_token"] if metadata.get(f"{_KEY}add_eos_token", bool, False) else None
    added = {name: token for name, token in {"BOS": before, "EOS": after}.items() if token}
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[name for name in ("BOS", "$A", "EOS") if name in ("$A", *added)],
        special_tokens=[{"id": name, "ids": [tokens.index(token)], "tokens": [token]} for name, token in added.items()],
    )
    roles = {role: token for role, token in special.items() if token}
    add_special_tokens(tokenizer, list(roles.values()))
    return PlainTokenizer(backend_tokenizer=tokenizer, special_tokens_map=roles, chat_template=_templates(metadata))


def end_token_ids(metadata: Metadata, tokenizer: Any) -> frozenset[int]:
    stated = (metadata.get(f"{_KEY}{name}_token_id", int, -1) for name in ("eot", "eom"))
    ids = (tokenizer.eos_token_id, *stated, *map(tokenizer.backend_tokenizer.token_to_id, _ENDS))
    return frozenset(each for each in ids if each is not None and 0 <= each < len(tokenizer))


def _bpe(metadata: Metadata, tokens: list[str]) -> tuple[Tokenizer, bool]:
    if (name := metadata.get(f"{_KEY}pre", str, "default")) not in _SPLITTINGS:
        raise UnknownLayoutError(f"its tokenizer splits text in a way that we do not know ({_KEY}pre is {name})")
    splitting, vocabulary = _SPLITTINGS[name], _vocabulary(tokens)
    pairs = (merge.partition(" ")[::2] for merge in metadata.get(f"{_KEY}merges", list[str]))
    merges = [pair for pair in pairs if pair[0] in vocabulary and pair[1] in vocabulary and "".join(pair) in vocabulary]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=splitting.takes_whole_words))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*splits, to_bytes]), decoders.ByteLevel()
    return tokenizer, splitting.adds_bos


def _sentencepiece(metadata: Metadata, tokens: list[str], unknown: str | None) -> tuple[Tokenizer, bool]:
    """SentencePiece joins the two neighbours that make the token with the best score. That is BPE with these merges."""
    vocabulary, scores = _vocabulary(tokens), _for_each_token(metadata, "scores", float, 0.0, tokens)
    if any(map(math.isnan, scores)):
        raise LayoutError(f"{_KEY}scores has a value that is not a number")
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(vocabulary, key=lambda token: -scores[vocabulary[token]])
        for cut in range(min(len(token), _LONGEST_PIECE) - 1, 0, -1)
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True, fuse_unk=True))
    has_prefix = metadata.get(f"{_KEY}add_space_prefix", bool, True)
    tokenizer.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend(SPACE)] * has_prefix, normalizers.Replace(" ", SPACE)]
    )
    tokenizer.decoder = pieces_decoder(has_prefix=has_prefix)
    return tokenizer, True


def _vocabulary(tokens: list[str]) -> dict[str, int]:
    return {token: index for index, token in enumerate(tokens)}


def _for_each_token(metadata: Metadata, name: str, kind: type, default: Any, tokens: list[str]) -> list[Any]:
    values: list[Any] = metadata.get(f"{_KEY}{name}", list[kind], [default] * len(tokens))  # type: ignore[valid-type]
    if len(values) != len(tokens):
        raise LayoutError(f"{_KEY}{name} has {len(values)} entries for {len(tokens)} tokens")
    return values


def _token(metadata: Metadata, name: str, tokens: list[str], kind: str) -> str | None:
    usual = {"unknown": 0, "bos": 1, "eos": 2} if kind == "llama" else {}
    index = metadata.get(f"{_KEY}{name}_token_id", int, usual.get(name, -1))
    return tokens[index] if 0 <= index < len(tokens) else None


def _templates(metadata: Metadata) -> str | dict[str, str] | None:
    keys = [key for key in metadata.values if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}.")]
    templates = {key[len(_TEMPLATE) + 1 :] or "default": metadata.get(key, str) for key in keys}
    return templates if templates.keys() - {"default"} else templates.get("default")
