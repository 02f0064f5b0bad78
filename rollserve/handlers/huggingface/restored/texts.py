"""Summarization, translation and text2text-generation."""

from typing import Any

from rollserve.errors import InvalidRequestError
from rollserve.handlers.huggingface import costs, generating, padding
from rollserve.handlers.huggingface.restored.base import WholePipeline

_NUM_BEAMS = 4
_RESULT_NAMES = {"summarization": "summary", "translation": "translation"}


class TextToText(WholePipeline):
    def __call__(self, inputs: str | list[str], **parameters: Any) -> list[Any]:
        texts = [inputs] if isinstance(inputs, str) else list(inputs)
        if not all(isinstance(text, str) for text in texts):
            raise InvalidRequestError(f"For {self.task}, inputs must be a string or a list of strings.")
        options = generating.translated(self._options(parameters), self.tokenizer)
        source, target = self._languages(options.pop("src_lang", None), options.pop("tgt_lang", None))
        options = self._with_defaults(options, self._preset(source, target), _NUM_BEAMS)
        if self._is_multilingual and target:
            options["forced_bos_token_id"] = self._language_id(target, "tgt_lang")
        size = options.pop("batch_size", None) or self._batch_size_for(texts, options)
        batches = (texts[first : first + size] for first in range(0, len(texts), size))
        results = [result for batch in batches for result in self._generate(batch, source, **options)]
        if isinstance(inputs, str) or all(len(result) == 1 for result in results):
            return [candidate for result in results for candidate in result]
        return results

    def _batch_size_for(self, texts: list[str], options: dict[str, Any]) -> int:
        can_batch = len(texts) > 1 and padding.suits(self.model, options) and self._can_pad
        return costs.batch_size(texts, options, generates=True) if can_batch else 1

    def _generate(
        self,
        texts: list[str],
        language: str | None,
        *,
        prefix: str | None = None,
        truncation: bool | str = False,
        clean_up_tokenization_spaces: bool = False,
        return_text: bool = True,  # As in transformers 4, only return_tensors decides.
        return_tensors: bool = False,
        return_full_text: bool = False,
        **arguments: Any,
    ) -> list[list[dict[str, Any]]]:
        """Returns the candidates for each text."""
        prefix = getattr(self.model.config, "prefix", None) or "" if prefix is None else prefix
        encoded = self._encode([prefix + text for text in texts], truncation, language).to(self.device)
        arguments["return_dict_in_generate"] = False
        ids = self.model.generate(encoded["input_ids"], attention_mask=encoded["attention_mask"], **arguments)
        name = _RESULT_NAMES.get(self.task.split("_")[0], "generated")

        def result(text: str, row: Any) -> dict[str, Any]:
            if return_tensors:
                return {f"{name}_token_ids": row}
            made = self.tokenizer.decode(
                row, skip_special_tokens=True, clean_up_tokenization_spaces=clean_up_tokenization_spaces
            )
            return {f"{name}_text": text + made if return_full_text else made}

        rows_by_text = ids.cpu().chunk(len(texts))
        return [[result(text, row) for row in rows] for text, rows in zip(texts, rows_by_text, strict=True)]

    def _encode(self, texts: list[str], truncation: bool | str, language: str | None) -> Any:
        """The language is a setting of the tokenizer, and must not outlast the call."""
        options = {"padding": len(texts) > 1, "truncation": truncation, "return_tensors": "pt"}
        if not (language and self._is_multilingual):
            return self.tokenizer(texts, **options)
        self._language_id(language, "src_lang")
        usual, self.tokenizer.src_lang = self.tokenizer.src_lang, language
        try:
            return self.tokenizer(texts, **options)
        finally:
            self.tokenizer.src_lang = usual

    @property
    def _is_multilingual(self) -> bool:
        """Such a tokenizer marks a text with its language, as those of NLLB, M2M100 and mBART do."""
        return getattr(self.tokenizer, "src_lang", None) is not None

    def _languages(self, source: str | None, target: str | None) -> tuple[str | None, str | None]:
        """The parameters outrank the name of a task such as translation_en_to_de."""
        if not self.task.startswith("translation"):
            return source, target
        named_source, _, named_target = self.task.removeprefix("translation").removeprefix("_").partition("_to_")
        source, target = source or named_source or None, target or named_target or None
        if self._is_multilingual and not target and "forced_bos_token_id" not in generating.stated(self.model):
            raise InvalidRequestError("This model knows many languages. Set parameters.src_lang and tgt_lang.")
        return source, target

    def _language_id(self, language: str, name: str) -> int:
        codes = getattr(self.tokenizer, "lang_code_to_id", None)
        found = codes.get(language) if codes else self.tokenizer.convert_tokens_to_ids(language)
        if (
            found is None
            or (not codes and found not in self.tokenizer.all_special_ids)
            or found == self.tokenizer.unk_token_id
        ):
            raise InvalidRequestError(
                f"{name}: this model has no language {language[:64]!r}. Give one like {self.tokenizer.src_lang!r}."
            )
        return int(found)

    def _preset(self, source: str | None, target: str | None) -> dict[str, Any]:
        """Some checkpoints, such as T5, say how each of their tasks is prompted and decoded."""
        presets: dict[str, dict[str, Any]] = getattr(self.model.config, "task_specific_params", None) or {}
        pairs = [task for task in presets if task.startswith("translation_")]
        if not (pairs and self.task.startswith("translation")) or self.task == f"translation_{source}_to_{target}":
            return presets.get(self.task, {})
        for task in pairs:  # With no languages, this is the first, as in transformers 4.
            from_language, _, to_language = task.removeprefix("translation_").partition("_to_")
            if source in (None, from_language) and target in (None, to_language):
                return presets[task]
        raise InvalidRequestError(f"src_lang and tgt_lang must name one of this model's tasks: {', '.join(pairs)}.")
