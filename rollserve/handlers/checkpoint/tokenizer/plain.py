"""A tokenizer with the part of transformers' interface that rollserve's own code uses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenizers import AddedToken, Encoding, Tokenizer

NO_LIMIT = 10**30  # transformers' model_max_length, if the files state none

_LARGEST_LIMIT = 10**20
_ONLY_WITH_TOKENS = ("return_assistant_tokens_mask", "sanitize_control_tokens")  # arguments of apply_chat_template


@dataclass(eq=False, kw_only=True)
class PlainTokenizer:
    backend_tokenizer: Tokenizer
    special_tokens_map: Mapping[str, str] = field(default_factory=dict)  # by role, such as bos_token
    extra_special_tokens: Sequence[str] = ()
    chat_template: str | dict[str, str] | None = None
    model_max_length: int = NO_LIMIT
    model_input_names: Sequence[str] = ("input_ids", "attention_mask")
    truncation_side: str = "right"
    padding_side: str = "right"
    is_fast: bool = True

    def __post_init__(self) -> None:
        self.backend_tokenizer.no_padding()

    def __len__(self) -> int:
        return int(self.backend_tokenizer.get_vocab_size())

    def __call__(
        self, text: Any, text_pair: Any = None, *, return_offsets_mapping: bool = False, **options: Any
    ) -> dict[str, Any]:
        """Takes a text or a list of them. It always gives the type ids, and never warns."""
        is_batch = isinstance(text, list)
        if is_batch:
            texts = text if text_pair is None else list(zip(text, text_pair, strict=True))
        else:
            texts = [(text, text_pair) if text_pair else text]
        known = {name: value for name, value in options.items() if name not in ("verbose", "return_token_type_ids")}
        encodings = self.encodings(texts, with_offsets=return_offsets_mapping, **known)
        fields = {"input_ids": "ids", "token_type_ids": "type_ids"}
        fields |= {"offset_mapping": "offsets"} if return_offsets_mapping else {}
        columns = {name: [getattr(each, source) for each in encodings] for name, source in fields.items()}
        return columns if is_batch else {name: column[0] for name, column in columns.items()}

    def encodings(
        self,
        texts: list[Any],
        *,
        add_special_tokens: bool = True,
        truncation: bool | str = False,
        max_length: int | None = None,
        stride: int = 0,
        is_split_into_words: bool = False,
        split_special_tokens: bool = False,
        with_offsets: bool = False,
    ) -> list[Encoding]:
        """Each of `texts` may be a pair. Several threads may call this, as long as none truncates or splits."""
        backend, most = self.backend_tokenizer, max_length or self.model_max_length
        if truncation and truncation != "do_not_truncate" and most <= _LARGEST_LIMIT:
            strategy = "longest_first" if truncation is True else truncation
            backend.enable_truncation(most, stride=stride, strategy=strategy, direction=self.truncation_side)
        elif backend.truncation:
            backend.no_truncation()
        if backend.encode_special_tokens != split_special_tokens:
            backend.encode_special_tokens = split_special_tokens
        encode = backend.encode_batch if with_offsets else backend.encode_batch_fast
        return list(encode(texts, is_pretokenized=is_split_into_words, add_special_tokens=add_special_tokens))

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return list(self.encodings([text], add_special_tokens=add_special_tokens)[0].ids)

    def decode(self, ids: list[int], *, clean_up_tokenization_spaces: bool = False) -> str:
        assert not clean_up_tokenization_spaces
        return str(self.backend_tokenizer.decode(ids, skip_special_tokens=False))

    def get_vocab(self) -> dict[str, int]:
        return dict(self.backend_tokenizer.get_vocab())

    @property
    def added_tokens_decoder(self) -> dict[int, AddedToken]:
        return dict(self.backend_tokenizer.get_added_tokens_decoder())

    def get_added_vocab(self) -> dict[str, int]:
        return {token.content: index for index, token in self.added_tokens_decoder.items()}

    def convert_ids_to_tokens(self, ids: list[int]) -> list[str | None]:
        return list(map(self.backend_tokenizer.id_to_token, ids))

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        decoder = self.backend_tokenizer.decoder
        return " ".join(tokens) if decoder is None else str(decoder.decode(tokens))

    def num_special_tokens_to_add(self, pair: bool = False) -> int:
        return int(self.backend_tokenizer.num_special_tokens_to_add(pair))

    @property
    def all_special_tokens(self) -> list[str]:
        return list(dict.fromkeys([*self.special_tokens_map.values(), *self.extra_special_tokens]))

    @property
    def all_special_ids(self) -> list[int | None]:
        return list(map(self.backend_tokenizer.token_to_id, self.all_special_tokens))

    @property
    def eos_token_id(self) -> int | None:
        return self.id_of("eos_token")

    @property
    def unk_token_id(self) -> int | None:
        return self.id_of("unk_token")

    def id_of(self, role: str) -> int | None:
        token = self.special_tokens_map.get(role)
        return None if token is None else self.backend_tokenizer.token_to_id(token)

    def get_chat_template(self, tools: list[Any] | None = None) -> str:
        templates = self.chat_template if isinstance(self.chat_template, dict) else {"default": self.chat_template}
        name = "tool_use" if tools is not None and "tool_use" in templates else "default"
        if (template := templates.get(name)) is None:
            raise ValueError("the model has no default chat template")
        return template

    def apply_chat_template(
        self,
        conversation: list[dict[str, Any]],
        *,
        chat_template: str,
        tokenize: bool,
        continue_final_message: bool | str = False,
        **options: Any,
    ) -> str:
        from rollserve.handlers.checkpoint.tokenizer.templates import render  # A model starts sooner without Jinja.

        if name := "tokenize" if tokenize else next(filter(options.get, _ONLY_WITH_TOKENS), None):
            raise ValueError(f"{name} cannot be set")
        if not all(isinstance(each, dict) for each in options.get("documents") or ()):
            raise TypeError("each of the documents must be an object")
        variables = {**self.special_tokens_map, "tools": None, "documents": None, "add_generation_prompt": False}
        return render(chat_template, conversation, variables | options, continues=continue_final_message)


def add_special_tokens(
    backend: Tokenizer, named: Sequence[AddedToken | str], extra: Sequence[AddedToken | str] = ()
) -> None:
    """Adds those that the tokenizer does not yet match whole. `named` are the ones that have a role."""
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    for index, token in enumerate([*named, *extra]):
        if str(token) not in known:
            added = AddedToken(token, special=True) if isinstance(token, str) else token
            added.special = added.special or index < len(named)
            backend.add_tokens([added])
            known.add(str(token))
