"""The settings for LoRA adapters, and the description of a registered one that both processes share."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec

from rollserve.config import kinds
from rollserve.config.kinds import BOOLEAN, choice, integer, positive
from rollserve.config.schema import Settings, built_in, setting

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")  # in the order that PEFT looks for them
CODE_FILE = "model.py"
FOLDER = "adapters"
NAME_RULE = "letters, digits, blanks and _.-:@+, in parts that / may separate and that begin with a letter or digit"

_NAME_PART = r"\w[\w.:@+ -]*(?<! )"
_NAME = re.compile(rf"(?=.{{1,256}}$){_NAME_PART}(/{_NAME_PART})*")


class Adapter(msgspec.Struct, frozen=True, kw_only=True):
    """One version of an adapter. A worker that has never heard of it can load it from this description."""

    name: str
    src: str  # as it may be shown
    source_folder: str  # where it was registered from, with any code
    folder: str  # where its weights are read, which may be a copy
    stamp: str  # of the files in `folder` at registration
    has_code: bool
    preload: bool = True
    pin: bool = False
    options: dict[str, str] = {}  # the registration's other fields, for a handler's hooks
    id: int = 0  # The front-end gives each version a new one.

    @classmethod
    def at(cls, name: str, src: str, folder: Path, *, may_have_code: bool = True) -> "Adapter":
        has_code = may_have_code and (folder / CODE_FILE).is_file()
        path, stamp = str(folder), stamp_of(folder)
        return cls(name=name, src=src, source_folder=path, folder=path, stamp=stamp, has_code=has_code)

    def refusal(self, cause: Exception) -> str:
        return f"The adapter {self.name} in {self.src} cannot be served. {cause}"


def is_adapter_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text))


def files_of(folder: Path) -> list[Path]:
    """The config and the weights, as far as they are there."""
    weights = [folder / name for name in WEIGHT_FILES if (folder / name).is_file()]
    return [*filter(Path.is_file, [folder / CONFIG_FILE]), *weights[:1]]


def stamp_of(folder: Path) -> str:
    """Changes whenever the files do."""
    return repr([(status.st_size, status.st_mtime_ns) for status in map(Path.stat, files_of(folder))])


def subfolders(model_folder: Path) -> list[Path]:
    """The adapters in a model's adapters/. Stray files and hidden folders are none."""
    children = (model_folder / FOLDER).glob("*")
    return sorted(child for child in children if child.is_dir() and not child.name.startswith((".", "__")))


class Listed(NamedTuple):
    name: str
    location: str
    revision: str | None


def _list(text: str) -> list[Listed]:
    listed = []
    for item in filter(None, map(str.strip, text.split(","))):
        match = re.fullmatch(r"([^=@]+?)\s*(?:=\s*([^=@]+))?(?:@([^=@]+))?", item)
        if not (match and is_adapter_name(match[1])):
            raise ValueError
        listed.append(Listed(match[1], match[2] or match[1], match[3]))
    return listed


_LIST = kinds.Kind("a list of ID[=PATH][@REVISION], with commas", _list)
_DTYPE = choice("auto", "fp32", "fp16", "bf16", aliases={"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"})

# Without adapters these are ignored, whatever their values.
LIMIT_KEYS = tuple(
    f"option.{name}" for name in ("max_loras", "max_lora_rank", "max_cpu_loras", "lora_cache_mb", "lora_dtype")
)


@dataclass(frozen=True, kw_only=True)
class AdapterSettings(Settings):
    enable_lora: bool = setting("option.enable_lora", BOOLEAN, False, "Serve [LoRA adapters](adapters.md)")
    lora_adapters: list[Listed] | None = built_in(
        "option.lora_adapters", _LIST, None, "Adapters to register at start-up; implies `option.enable_lora`"
    )
    max_loras: int | None = built_in("option.max_loras", integer(1), None, "Most different adapters in one batch")
    max_lora_rank: int | None = built_in("option.max_lora_rank", integer(1), None, "Highest rank of an adapter")
    max_cpu_loras: int | None = built_in("option.max_cpu_loras", integer(1), None, "Most adapters in a worker's memory")
    lora_cache_mb: float | None = built_in(
        "option.lora_cache_mb", positive(), None, "MB of adapters in each worker (default: sized from free memory)"
    )
    lora_dtype: str = built_in(
        "option.lora_dtype", _DTYPE, "auto", "Width of adapters in memory (default: as stored, in the exact mode)"
    )

    @property
    def has_adapters(self) -> bool:
        return self.enable_lora or bool(self.lora_adapters)

    @property
    def adapters_field(self) -> str:
        """Which setting turns adapters on."""
        return "enable_lora" if self.enable_lora else "lora_adapters"
