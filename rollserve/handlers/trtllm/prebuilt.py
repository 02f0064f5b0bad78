"""A folder that trtllm-build wrote, whose config.json holds fixed limits."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PretrainedConfig

from rollserve.errors import StartupError
from rollserve.handlers.checkpoint.files import Checkpoint
from rollserve.handlers.checkpoint.json_files import read_json

# A Triton model keeps its engine in 1/ and its tokenizer beside that. A repository has a folder for each model.
_TRITON = ("1/*.engine", "*/1/*.engine")
_REBUILD = "An engine runs only on the version that built it: build it again, or serve the original checkpoint."


@dataclass(frozen=True)
class Prebuilt:
    folder: Path
    tokenizer_folder: Path
    raw_config: dict[str, Any]
    config: PretrainedConfig  # only the fields that the server reads
    tensor_degree: int
    pipeline_degree: int
    max_batch_size: int
    max_num_tokens: int
    max_input_len: int
    can_chunk: bool

    @classmethod
    def of(cls, model: Checkpoint, version: str) -> "Prebuilt | None":
        """`version` is that of the installed TensorRT-LLM."""
        in_triton = next((engine.parent for pattern in _TRITON for engine in sorted(model.folder.glob(pattern))), None)
        folder = in_triton or model.folder
        raw = read_json(folder / "config.json", dict) if in_triton else model.raw_config
        if not (in_triton or "build_config" in raw or "builder_config" in raw):
            return None
        what = f"The engine in {folder}" + (", of a Triton model repository," if in_triton else "")
        built_by = str(raw.get("version") or "of an unknown version")
        if built_by.split(".")[:2] != version.split(".")[:2]:
            raise StartupError(f"{what} was built by TensorRT-LLM {built_by}, and {version} is installed. {_REBUILD}")
        places = (folder, folder.parent, model.folder) if in_triton else (folder,)
        try:
            pretrained, build = raw["pretrained_config"], raw["build_config"]
            prebuilt = cls(
                folder,
                tokenizer_folder=next((place for place in places if any(place.glob("tokenizer*.*"))), model.folder),
                raw_config=raw,
                config=PretrainedConfig(
                    architectures=["ForCausalLM"],
                    vocab_size=pretrained["vocab_size"],
                    max_position_embeddings=build["max_seq_len"],
                ),
                tensor_degree=pretrained["mapping"]["tp_size"],
                pipeline_degree=pretrained["mapping"]["pp_size"],
                max_batch_size=build["max_batch_size"],
                max_num_tokens=build["max_num_tokens"],
                max_input_len=build["max_input_len"],
                can_chunk=bool(build["plugin_config"].get("use_paged_context_fmha")),
            )
        except (KeyError, TypeError) as error:
            raise StartupError(f"{what} has a config.json of another form ({error!r}). {_REBUILD}") from error
        for rank in range(prebuilt.tensor_degree * prebuilt.pipeline_degree):
            if not (folder / f"rank{rank}.engine").is_file():
                raise StartupError(f"{folder} has no rank{rank}.engine. Serve a folder with the whole engine.")
        return prebuilt

    def fit(self, keywords: dict[str, Any], num_gpus: int) -> dict[str, Any]:
        """Returns the LLM keywords that the build constrains."""
        if num_gpus != self.tensor_degree * self.pipeline_degree:
            raise StartupError(
                f"The engine in {self.folder} was built for {self.tensor_degree * self.pipeline_degree} GPUs, and this "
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
