"""A folder that trtllm-build wrote, whose config.json holds fixed limits."""

from dataclasses import dataclass
from typing import Any

from transformers import PretrainedConfig

from rollserve.errors import StartupError
from rollserve.handlers.checkpoint.files import Checkpoint


@dataclass(frozen=True)
class Prebuilt:
    name: str
    config: PretrainedConfig  # only the fields that the server reads
    tensor_degree: int
    pipeline_degree: int
    max_batch_size: int
    max_num_tokens: int
    max_input_len: int
    can_chunk: bool

    @classmethod
    def of(cls, model: Checkpoint) -> "Prebuilt | None":
        if "build_config" not in model.raw_config:
            return None
        try:
            pretrained, build = model.raw_config["pretrained_config"], model.raw_config["build_config"]
            config = PretrainedConfig(
                architectures=["ForCausalLM"],
                vocab_size=pretrained["vocab_size"],
                max_position_embeddings=build["max_seq_len"],
            )
            prebuilt = cls(
                model.name,
                config,
                tensor_degree=pretrained["mapping"]["tp_size"],
                pipeline_degree=pretrained["mapping"]["pp_size"],
                max_batch_size=build["max_batch_size"],
                max_num_tokens=build["max_num_tokens"],
                max_input_len=build["max_input_len"],
                can_chunk=bool(build["plugin_config"].get("use_paged_context_fmha")),
            )
        except (KeyError, TypeError) as error:
            raise StartupError(
                f"The config.json of {model.name} is not that of a current TensorRT-LLM engine ({error!r}). An engine "
                "runs only on the version that built it: build it again, or serve the checkpoint."
            ) from error
        for rank in range(prebuilt.tensor_degree * prebuilt.pipeline_degree):
            if not (model.folder / f"rank{rank}.engine").is_file():
                raise StartupError(f"{model.folder} has no rank{rank}.engine. Serve a folder with the whole engine.")
        return prebuilt

    def fit(self, keywords: dict[str, Any], num_gpus: int) -> dict[str, Any]:
        """Returns the LLM keywords that the build constrains."""
        if num_gpus != self.tensor_degree * self.pipeline_degree:
            raise StartupError(
                f"The engine in {self.name} was built for {self.tensor_degree * self.pipeline_degree} GPUs, and this "
                f"worker has {num_gpus}. Set option.tensor_parallel_degree={self.tensor_degree} and "
                f"option.pipeline_parallel_degree={self.pipeline_degree}."
            )
        return {
            "tensor_parallel_size": self.tensor_degree,
            "pipeline_parallel_size": self.pipeline_degree,
            "max_batch_size": min(keywords["max_batch_size"], self.max_batch_size),
            "max_num_tokens": min(keywords["max_num_tokens"], self.max_num_tokens),
            "enable_chunked_prefill": keywords["enable_chunked_prefill"] and self.can_chunk,
        }
