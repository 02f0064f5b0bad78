"""Transcribes a sound of any length with Whisper, one window at a time."""

import itertools
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from transformers.models.whisper import tokenization_whisper

from rollserve.bodies import media
from rollserve.errors import InvalidRequestError
from rollserve.handlers.huggingface import generating
from rollserve.protocol import Passage, Segment, Transcription, Word

_TICK_S = 0.02  # between two timestamp tokens
_LIKELY_SILENCE, _UNSURE = 0.6, -1.0  # OpenAI's thresholds


class _Span(NamedTuple):
    start_s: float
    end_s: float
    tokens: range  # their places in the window's output


class Transcriber:
    def __init__(self, pipeline: Any, request: Transcription) -> None:
        """Raises InvalidRequestError for whatever is wrong with the request."""
        self._model, self._tokenizer, self._extractor = pipeline.model, pipeline.tokenizer, pipeline.feature_extractor
        if self._model.config.model_type != "whisper":
            raise InvalidRequestError("This route needs a Whisper model. Send this model's sound to /invocations.")
        self._request, self._config = request, self._model.generation_config
        self._first_timestamp = self._config.no_timestamps_token_id + 1
        self._is_multilingual = bool(getattr(self._config, "is_multilingual", False))
        self._language = self._checked_language(request.language)
        if request.has_words and not getattr(self._config, "alignment_heads", None):
            raise InvalidRequestError("This model names no alignment_heads, so it cannot time words. Ask for segments.")
        self._samples = media.sound(request.sound, self._extractor.sampling_rate)

    def passages(self, after: Passage | None = None) -> Iterator[Passage]:
        """Each window begins where the last whole segment of the one before has ended."""
        first = 0
        if after:
            first, self._language = after.next_sample, tokenization_whisper.TO_LANGUAGE_CODE[after.language]
        while first < len(self._samples):
            yield (passage := self._transcribe(first))
            first = passage.next_sample

    def _checked_language(self, given: str | None) -> str | None:
        name = (given or "").lower()
        code = tokenization_whisper.TO_LANGUAGE_CODE.get(name, name.partition("-")[0])
        known = [token[2:-2] for token in self._config.lang_to_id] if self._is_multilingual else ["en"]
        if given and code not in known:
            raise InvalidRequestError(f"language is {given!r}. Send one of {', '.join(sorted(known))}.")
        return code or (None if self._is_multilingual else "en")

    @torch.inference_mode()
    def _transcribe(self, first: int) -> Passage:
        request, model, rate = self._request, self._model, self._extractor.sampling_rate
        window, offset_s = self._samples[first : first + self._extractor.n_samples], first / rate
        has_times = request.has_times or len(window) < len(self._samples)
        features = self._extractor(window, sampling_rate=rate, return_tensors="pt", return_attention_mask=True)
        encoded = model.get_encoder()(features.input_features.to(model.device, model.dtype))
        if self._language is None:
            detected = model.detect_language(encoder_outputs=encoded).item()
            self._language = self._tokenizer.convert_ids_to_tokens(detected)[2:-2]
        output = self._generate(encoded, features.attention_mask.to(model.device), has_times=has_times)
        token_ids: list[int] = output["sequences"][0].tolist()
        begin = token_ids.index(self._config.decoder_start_token_id)
        length_s = len(window) / rate
        spans, used_s = self._spans(token_ids, begin, length_s)
        logprob, no_speech = self._scores(encoded, token_ids, begin)
        if no_speech > _LIKELY_SILENCE and logprob < _UNSURE:  # The model makes words up for silence.
            spans, used_s = [], None
        segments, words = [], list[Word]()
        for span in spans:
            own = [token_ids[place] for place in span.tokens]
            text = self._tokenizer.decode(own, clean_up_tokenization_spaces=False)
            segments.append(
                Segment(
                    seek=round(offset_s * 100),
                    start=round(offset_s + min(span.start_s, length_s), 2),
                    end=round(offset_s + min(span.end_s, length_s), 2),
                    text=text,
                    tokens=own,
                    temperature=request.temperature,
                    avg_logprob=logprob,
                    compression_ratio=len(text.encode()) / len(zlib.compress(text.encode())),
                    no_speech_prob=no_speech,
                )
            )
            if request.has_words:
                times = (output["token_timestamps"][0] + offset_s).tolist()
                words += self._words(own, times[span.tokens.start - 1 : span.tokens.stop])
        return Passage(
            language=tokenization_whisper.LANGUAGES[self._language],
            duration=len(self._samples) / rate,
            next_sample=first + (len(window) if used_s is None else round(used_s * rate)),
            segments=segments,
            words=words,
        )

    def _generate(self, encoded: Any, mask: torch.Tensor, *, has_times: bool) -> Any:
        request = self._request
        options: dict[str, Any] = {"language": self._language, "task": "transcribe"} if self._is_multilingual else {}
        if request.prompt.strip():  # As in OpenAI's Whisper, a prompt may fill half of the decoder's window.
            ids = self._tokenizer.encode(f" {request.prompt.strip()}", add_special_tokens=False)
            ids = [each for each in ids if each < self._tokenizer.eos_token_id]
            kept = ids[1 - self._model.config.max_target_positions // 2 :]
            options["prompt_ids"] = torch.tensor([self._config.prev_sot_token_id, *kept], device=mask.device)
        with generating.seeded(request.seed):
            return self._model.generate(
                encoder_outputs=encoded,
                attention_mask=mask,
                return_timestamps=has_times,
                return_token_timestamps=request.has_words,
                temperature=request.temperature,
                force_unique_generate_call=True,
                return_dict_in_generate=True,
                **options,
            )

    def _spans(self, token_ids: list[int], begin: int, length_s: float) -> tuple[list[_Span], float | None]:
        """Also returns how many seconds of the window were used, or None for all.

        A segment lies between two timestamps. One that the window cuts off is left to the next window.
        """
        spans, start_s, is_open = list[_Span](), 0.0, False
        places = range(begin, len(token_ids))
        for is_text, group in itertools.groupby(places, lambda place: token_ids[place] < self._tokenizer.eos_token_id):
            run = list(group)
            times = [(token_ids[place] - self._first_timestamp) * _TICK_S for place in run]
            times = [time for time in times if time >= 0]
            if is_text:
                spans.append(_Span(start_s, length_s, range(run[0], run[-1] + 1)))
                is_open = True
            elif times:
                spans[-1:] = [span._replace(end_s=times[0]) for span in spans[-1:]]
                start_s, is_open = times[-1], False
                if len(times) > 1 and run[-1] == places[-1] and times[0] < length_s - _TICK_S:
                    return spans, times[0] or None
        if is_open and len(spans) > 1 and spans[-2].end_s:
            return spans[:-1], spans[-2].end_s
        return spans, None

    def _scores(self, encoded: Any, token_ids: list[int], begin: int) -> tuple[float, float]:
        """The mean log-probability of the window's tokens, and the probability that nobody speaks."""
        ids = torch.tensor([token_ids], device=self._model.device)
        logprobs = self._model(encoder_outputs=encoded, decoder_input_ids=ids[:, :-1]).logits[0].float().log_softmax(-1)
        chosen, following = logprobs.gather(1, ids[0, 1:, None])[begin:, 0], ids[0, begin + 1 :]
        is_generated = (following <= self._tokenizer.eos_token_id) | (following >= self._first_timestamp)
        return chosen[is_generated].mean().item(), logprobs[begin, self._config.no_timestamps_token_id - 1].exp().item()

    def _words(self, token_ids: list[int], times: list[float]) -> Iterator[Word]:
        """`times` has the start of the first token, and the end of each."""
        language = tokenization_whisper.LANGUAGES[self._language]
        words, _, places = tokenization_whisper._combine_tokens_into_words(self._tokenizer, token_ids, language)
        for word, own in zip(words, places, strict=True):
            yield Word(word.strip(), round(times[own[0]], 2), round(times[own[-1] + 1], 2))
