"""Gives scripts the pipelines and the tokenizer methods that transformers 5 dropped.

Importing transformers takes seconds, so each is restored only when the user's code imports the module that lacks it.
"""

import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

_POSITIONAL = ("add_special_tokens", "padding", "truncation", "max_length", "stride", "is_split_into_words")


def restore_on_import() -> None:
    for name, restore in _RESTORERS.items():
        if name in sys.modules and is_version_5():
            restore(sys.modules[name])
    if not any(isinstance(finder, _Watcher) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Watcher())


def is_version_5() -> bool:
    """Call it only once transformers is imported, since the model's requirements may pin another version."""
    return not sys.modules["transformers"].__version__.startswith(("3.", "4."))


def _encode_plus(self: Any, text: Any, text_pair: Any = None, *arguments: Any, **keywords: Any) -> Any:
    options = _options(arguments, keywords)
    if not (isinstance(text, str) or options.get("is_split_into_words")):  # A call would read a list as a batch.
        raise TypeError(
            "encode_plus takes one text, or words with is_split_into_words=True. To pass it tokens, add the line "
            "`transformers<5` to requirements.txt."
        )
    return self(text, text_pair, **options)


def _batch_encode_plus(self: Any, batch_text_or_text_pairs: Any, *arguments: Any, **keywords: Any) -> Any:
    return self(list(batch_text_or_text_pairs), **_options(arguments, keywords))


def _options(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    options = dict(zip(_POSITIONAL[: len(arguments)], arguments, strict=True), **keywords)
    if options.pop("pad_to_max_length", False) and not options.get("padding"):
        has_length = options.get("max_length") is not None
        options["padding"] = "max_length" if has_length else "longest"
        options.setdefault("truncation", has_length)
    return options


def _restore_methods(module: ModuleType) -> None:
    module.PreTrainedTokenizerBase.encode_plus = _encode_plus
    module.PreTrainedTokenizerBase.batch_encode_plus = _batch_encode_plus


def _restore_pipelines(_: ModuleType) -> None:
    from rollserve.handlers.huggingface import restored

    restored.register()


_RESTORERS: dict[str, Callable[[ModuleType], None]] = {
    "transformers.tokenization_utils_base": _restore_methods,
    "transformers.pipelines": _restore_pipelines,
}


class _Watcher(importlib.abc.MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in _RESTORERS and is_version_5() else None
        if spec and spec.origin:
            spec.loader = _RestoringLoader(name, spec.origin)
        return spec


class _RestoringLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _RESTORERS[self.name](module)
