"""Recent DJL's async mode, in which vLLM's own server answers behind /invocations."""

from collections.abc import Iterable
from typing import Any

from rollserve.config.model import ModelConfig
from rollserve.dialects import lmi
from rollserve.dialects.call import JSON_LINES, Call
from rollserve.dialects.chat import ChatCall
from rollserve.dialects.completions import CompletionCall
from rollserve.dialects.transcript import Transcript
from rollserve.protocol import Token, Update

_DEFAULT_MODEL_NAME = "lmi"


def parse(body: dict[str, Any], model: ModelConfig) -> Call:
    if "prompt" in body or ("messages" in body and "inputs" not in body):
        named = {"model": model.settings.served_model_name or _DEFAULT_MODEL_NAME} | body
        call = CompletionCall(named, model) if "prompt" in body else ChatCall(named, model)
        call.framing = call.framing and JSON_LINES
        return call
    defaults = {name: value for name, value in model.generation_defaults.items() if name != "max_new_tokens"}
    inputs, parameters = lmi.read_request(lmi.with_parameters_inside(body), defaults | {"do_sample": True})
    if isinstance(inputs, str):
        return AsyncLmiCall([inputs], parameters, model.settings)
    return lmi.ListCall(inputs, parameters, model.settings)


class AsyncLmiCall(lmi.LmiCall):
    """LMI's request, with replies that are closer to TGI's."""

    def chunks(self, index: int, update: Update, transcript: Transcript) -> Iterable[object]:
        empty = {"index": index, "generated_text": None, "details": None}
        return [empty | line for line in self._lines(update, transcript)]

    def _summary(self, transcript: Transcript) -> dict[str, object]:
        """A stream ends with vLLM's reason. A whole reply has DJL's documented one, where DJL itself has null."""
        summary = super()._summary(transcript) | {"seed": self._parameters.seed}
        return summary | {"finish_reason": "stop"} if self.framing and transcript.finish != "length" else summary

    def _input_details(self, transcript: Transcript, prompt: str | None) -> dict[str, object]:
        details: dict[str, object] = {"input_length": transcript.prompt.num_tokens} if self.framing else {"prefill": []}
        if self._parameters.decoder_input_details:
            details["prefill"] = self._tokens(token for token in transcript.prompt_tokens if token.logprob is not None)
        return details

    def _token(self, token: Token) -> object:
        return super()._token(token) if self._tgi else {"id": token.id, "text": token.text, "logprob": token.logprob}
