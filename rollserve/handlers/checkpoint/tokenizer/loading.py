"""Reads a tokenizer's files. Whatever is in doubt is left to transformers, which also explains a damaged file."""

import json
from importlib import metadata, util
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import AddedToken, Tokenizer, models, processors

from rollserve.errors import NeedsTransformersError
from rollserve.handlers.checkpoint.tokenizer.classes import AS_SAVED, CLASSES, PADS_LEFT, TokenizerClass, class_name
from rollserve.handlers.checkpoint.tokenizer.plain import NO_LIMIT, PlainTokenizer, add_special_tokens

Settings = dict[str, Any]
Document = dict[str, msgspec.Raw]  # tokenizer.json, with its large parts unparsed

_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_EXTRA, _OLDER_EXTRA, _OTHER_ROLES = (
    "extra_special_tokens",
    "additional_special_tokens",
    "model_specific_special_tokens",
)
# The settings that are read here or in classes.py, and those that cannot change a token.
_KNOWN = {
    *(_EXTRA, _OLDER_EXTRA, _OTHER_ROLES, "added_tokens_decoder", "tokenizer_class", "chat_template"),
    *("model_max_length", "max_len", "model_input_names", "padding_side", "truncation_side"),
    *("add_prefix_space", "legacy", "do_lower_case", "strip_accents", "tokenize_chinese_chars", "trim_offsets"),
    *("backend", "is_local", "local_files_only", "name_or_path", "processor_class", "use_fast", "errors"),
    *("special_tokens_map_file", "tokenizer_file", "full_tokenizer_file", "do_basic_tokenize", "never_split"),
    *("clean_up_tokenization_spaces", "spaces_between_special_tokens", "use_default_system_prompt", "sp_model_kwargs"),
    *("max_length", "stride", "truncation_strategy", "pad_to_multiple_of", "pad_token_type_id"),
    *("response_template", "response_schema", "vocab_size"),
}


def require_transformers_5() -> None:
    """Version 4 tokenizes and renders in other ways."""
    if not (version := metadata.version("transformers")).startswith("5."):
        raise NeedsTransformersError(f"only transformers 5's tokenizers are built in, and {version} is installed")


def load_tokenizer(folder: Path, config: Any) -> PlainTokenizer:
    require_transformers_5()
    try:
        return _load(folder, config)
    except NeedsTransformersError:
        raise
    except Exception as error:  # tokenizers has no narrower class.
        raise NeedsTransformersError(f"the tokenizer's files are unusual ({error!r})") from error


def _load(folder: Path, config: Any) -> PlainTokenizer:
    settings = _read_settings(folder)
    saved = (folder / "tokenizer.json").read_bytes() if (folder / "tokenizer.json").is_file() else b""
    declared = settings.get("tokenizer_class") or getattr(config, "tokenizer_class", None)
    name = class_name(config.model_type, declared, is_byte_level=b'"ByteLevel"' in saved)
    if name != AS_SAVED and name not in CLASSES:
        raise NeedsTransformersError(f"its tokenizer is a {name}")
    if not saved and not (name.endswith("BertTokenizer") and (folder / "vocab.txt").is_file()):
        raise NeedsTransformersError("it has no tokenizer.json")
    document = msgspec.json.decode(saved or b"{}", type=Document)
    listed = _listed_tokens(folder, settings, document)  # This completes older settings.
    kind = CLASSES.get(name)
    settings = _defaults(name, document) | settings
    backend = _assemble(kind, settings, document, folder) if kind else Tokenizer.from_buffer(saved)

    roles = {role: settings[role] for role in _ROLES if settings.get(role) is not None} | settings[_OTHER_ROLES]
    extra = settings.get(_EXTRA, settings.get(_OLDER_EXTRA)) or []
    if not all(isinstance(token, str | AddedToken) for token in [*roles.values(), *extra]):
        raise TypeError("a special token is not text")
    _add_listed(backend, listed, set(map(str, roles.values())))
    if name == "MPNetTokenizer" and not set(map(str, roles.values())) <= set(map(str, listed)):
        raise ValueError("a special token is not among the added tokens")
    add_special_tokens(backend, list(roles.values()), extra)
    tokenizer = PlainTokenizer(
        backend_tokenizer=backend,
        special_tokens_map={role: str(token) for role, token in roles.items()},
        extra_special_tokens=list(map(str, extra)),
        chat_template=_templates(folder, settings),
        model_max_length=settings.get("model_max_length", settings.get("max_len")) or NO_LIMIT,
        **{key: settings[key] for key in ("model_input_names", "truncation_side", "padding_side") if key in settings},
    )
    if kind and kind.resets_special_tokens:
        backend.add_tokens([AddedToken(token, special=True) for token in tokenizer.all_special_tokens])
    if kind and kind.processor:
        backend.post_processor = kind.processor(tokenizer, settings)
    elif backend.post_processor is None:  # Without one, the second text of a pair would have the first one's type.
        backend.post_processor = processors.TemplateProcessing("$A", "$A $B:1")
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise ValueError("the vocabulary is empty")
    return tokenizer


def _read(path: Path) -> Any:
    def with_tokens(fields: Settings) -> Any:
        return AddedToken(**fields) if fields.pop("__type", None) == "AddedToken" else fields

    return json.loads(path.read_bytes(), object_hook=with_tokens) if path.is_file() else {}


def _read_settings(folder: Path) -> Settings:
    settings: Settings = _read(folder / "tokenizer_config.json")
    if unknown := [name for name in settings if settings[name] and name not in _KNOWN and not name.endswith("_token")]:
        raise NeedsTransformersError(f"tokenizer_config.json has {unknown[0]}")
    if (folder / "tekken.json").exists() and util.find_spec("mistral_common"):
        raise NeedsTransformersError("its tokenizer is mistral-common's")
    if _OLDER_EXTRA in settings and not settings.get(_EXTRA):
        settings[_EXTRA] = settings.pop(_OLDER_EXTRA)
    others = _other_roles(settings) | (settings.pop(_EXTRA) if isinstance(settings.get(_EXTRA), dict) else {})
    return settings | {_OTHER_ROLES: others or settings.get(_OTHER_ROLES) or {}}


def _other_roles(settings: Settings) -> Settings:
    named = {name: value for name, value in settings.items() if name.endswith("_token") and name not in _ROLES}
    return {name: value for name, value in named.items() if isinstance(value, str | AddedToken)}


def _listed_tokens(folder: Path, settings: Settings, document: Document) -> list[AddedToken]:
    """The added tokens, in the order of their ids. Older checkpoints spread them and their roles over three files."""
    if "added_tokens_decoder" in settings:
        listed = {int(index): token for index, token in settings["added_tokens_decoder"].items()}
        return [each if isinstance(each, AddedToken) else AddedToken(**each) for _, each in sorted(listed.items())]
    for role, token in _read(folder / "special_tokens_map.json").items():
        if role not in (*_ROLES, _OLDER_EXTRA):
            raise NeedsTransformersError(f"special_tokens_map.json has {role}")
        if isinstance(token, dict):
            token["special"] = True
        settings[role] = AddedToken(**token) if isinstance(token, dict) else token
    special = set(map(str, [*filter(None, map(settings.get, _ROLES)), *(settings.get(_EXTRA) or ())]))
    listed = {
        index: AddedToken(text, normalized=text not in special, special=text in special)
        for text, index in _read(folder / "added_tokens.json").items()
    }
    for fields in _part(document, "added_tokens") or ():
        listed[fields["id"]] = AddedToken(**{name: value for name, value in fields.items() if name != "id"})
    return [token for _, token in sorted(listed.items())]


def _add_listed(backend: Tokenizer, listed: list[AddedToken], with_roles: set[str]) -> None:
    present = set(map(repr, backend.get_added_tokens_decoder().values()))
    missing = [token for token in listed if repr(token) not in present]
    for token in missing:
        token.special = token.special or token.content in with_roles
    backend.add_tokens(missing)


def _defaults(name: str, document: Document) -> Settings:
    defaults: Settings = {"padding_side": "left"} if name in PADS_LEFT else {}
    if padding := _part(document, "padding"):
        defaults |= {"pad_token": padding["pad_token"], "padding_side": padding["direction"].lower()}
    if truncation := _part(document, "truncation"):
        defaults["truncation_side"] = truncation.get("direction", "right").lower()
    return defaults | (dict(CLASSES[name].defaults) if name in CLASSES else {})


def _assemble(kind: TokenizerClass, settings: Settings, document: Document, folder: Path) -> Tokenizer:
    model = kind.model(settings)
    if document:
        saved = msgspec.json.decode(document["model"], type=Document)
        if _part(saved, "type") not in (None, model["type"]):
            raise ValueError(f"its class needs a vocabulary for {model['type']}")
        model |= {name: saved[name] for name in ("vocab", "merges") if name in saved}
        parts = {"model": model, "post_processor": document.get("post_processor")}
        backend = Tokenizer.from_buffer(msgspec.json.encode(parts))
    else:
        backend = Tokenizer(models.WordPiece.from_file(str(folder / "vocab.txt"), unk_token=model["unk_token"]))
    kind.equip(backend, settings, _part(document, "normalizer"))
    return backend


def _part(document: Document, name: str) -> Any:
    return msgspec.json.decode(document[name]) if name in document else None


def _templates(folder: Path, settings: Settings) -> Any:
    """Files outrank the setting."""
    files = {"default": folder / "chat_template.jinja"}
    files |= {file.stem: file for file in (folder / "additional_chat_templates").glob("*.jinja")}
    if templates := {name: file.read_text("utf-8") for name, file in files.items() if file.is_file()}:
        return templates if templates.keys() != {"default"} else templates["default"]
    given = settings.get("chat_template")
    return {each["name"]: each["template"] for each in given} if isinstance(given, list) else given
