"""The class for prebuilt engines. Here an engine file holds plain weights."""

import json
from pathlib import Path

import tensorrt_llm
from tests.backends.device import Llama


class LLM(tensorrt_llm.LLM):
    keeps_end_id = True
    _extra_keywords = set()

    def generate_async(self, inputs, sampling_params=None, *, streaming=False):
        if sampling_params.logprobs and not self.keywords.get("gather_generation_logits"):
            raise ValueError("`logprobs` requires `gather_generation_logits=True`")
        return super().generate_async(inputs, sampling_params, streaming=streaming)

    def _load(self, folder):
        config = json.loads(Path(folder, "config.json").read_text())
        if self.keywords["tensor_parallel_size"] not in (1, config["pretrained_config"]["mapping"]["tp_size"]):
            raise ValueError("tp_size is not consistent with the engine's")
        return Llama(folder, "rank0.engine", config["pretrained_config"])

    def _samples_in_full(self):
        return True

    def _logprob_entry(self, request):
        """Only the likeliest tokens, whichever was chosen."""
        most = request.params.logprobs
        return {token: entry for token, entry in request.decoding.table(most).items() if entry.rank <= most}
