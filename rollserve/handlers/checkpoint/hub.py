"""Finds a checkpoint's files: in a folder, or on the Hugging Face Hub."""

import glob
import io
import logging
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from rollserve import limits
from rollserve.config import adapters, gguf
from rollserve.config.specs import is_hub_id
from rollserve.engine.weights.safetensors import Headers
from rollserve.errors import StartupError
from rollserve.handlers.backend import LoadContext
from rollserve.sources.cache import megabytes
from rollserve.sources.outline import is_outline, write_outline

logger = logging.getLogger(__name__)

_WORTH_REPORTING = 10e6  # bytes
_MODULE_FILE = re.compile(r"((\d+_\w+|\w+_\d+_[A-Z]\w*)/)+[^/]+")  # of sentence-transformers: 1_Pooling, query_0_Dense
_WANTED = re.compile(rf"(onnx/)?[^/]+|additional_chat_templates/[^/]+\.jinja|{_MODULE_FILE.pattern}")
_SMALL_FILES = ("*.json", "*.txt", "*.model", "*.spm", "*.tiktoken", "*.jinja", "*.py")
_OTHER_WEIGHTS = (".safetensors", ".bin", ".onnx", ".xml", ".engine", ".pt")
_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin", "*.safetensors")  # the first kind that is there


class ModelSource:
    """Fetches in two stages, so that a model that cannot be served is refused before its weights are downloaded."""

    def __init__(self, context: LoadContext, *, finds_gguf: bool = True) -> None:
        """Without `finds_gguf`, a GGUF file is the model only if option.model_id names it."""
        self._settings, self._report = context.model.settings, context.report
        self.hub_sizes: dict[str, int | None] = {}  # of each file, once fetch_config() has asked the Hub
        self._commit = self._settings.revision
        self.name = self._settings.model_id or context.model.folder or ""
        self.gguf_files: list[str] = []  # the model's, if it is a GGUF file, once fetch_config() has chosen them
        self._finds_gguf = finds_gguf
        self._folder: Path | None = None
        self._repository = self.name
        self._choice: str | None = None  # of a GGUF file, by its name or its type
        if os.path.isdir(self.name):  # noqa: PTH112
            self._folder = Path(self.name)
        elif gguf.is_gguf(self.name) and os.path.isfile(self.name):  # noqa: PTH113
            self._folder, self._choice = Path(self.name).parent, Path(self.name).name
        elif on_hub := gguf.on_hub(self.name):
            self._repository, self._choice = on_hub
        self._token = os.environ.get("HF_API_TOKEN")  # the SageMaker toolkit's name; the Hub's client knows the rest
        if self._folder is None and (gguf.is_gguf(self._repository) or not is_hub_id(self._repository)):
            raise self._settings.refusal(
                "model_id",
                "there is no such folder or file. Give a folder, a GGUF file, an archive, an s3:// URL or a Hub id "
                "such as org/name.",
            )

    @property
    def commit(self) -> str | None:
        return self._commit if self.hub_sizes else None

    def fetch_config(self) -> Path:
        """A folder with everything but the weights."""
        if not self._folder and (folder := self._fetch_small_files()):
            return folder
        assert self._folder
        found = (*self._folder.glob("*"), *(self._folder.glob("*/*.gguf") if self._choice else ()))
        self._choose_gguf([path.relative_to(self._folder).as_posix() for path in found if path.is_file()])
        return self._folder

    def _fetch_small_files(self) -> Path | None:
        """If the Hub does not answer, the cached copy becomes the model's folder, and this returns None."""
        self._report(f"fetching {self.name} from the Hub")
        with self._explained():
            try:
                info = _client().model_info(
                    self._repository, revision=self._commit, token=self._token, timeout=30, files_metadata=True
                )
            except (_client().errors.RepositoryNotFoundError, _client().errors.RevisionNotFoundError):
                raise
            except Exception as error:
                self._folder = self._cached_copy(error)
                return None
        sizes = {file.rfilename: file.size for file in info.siblings or ()}
        self._choose_gguf(list(sizes))
        self.hub_sizes = {name: sizes[name] for name in self.gguf_files or filter(_WANTED.fullmatch, sizes)}
        with self._explained():
            folder = self._download([*self._matching(*_SMALL_FILES), *filter(_MODULE_FILE.fullmatch, self.hub_sizes)])
        self._commit = folder.name  # so that both stages see the same files
        return folder

    def _choose_gguf(self, names: list[str]) -> None:
        """Where there are weights of both kinds, transformers' serve unless a GGUF file is asked for."""
        has_others = any(name.endswith(_OTHER_WEIGHTS) for name in names) and self._settings.quantize != "gguf"
        if self._choice or (self._finds_gguf and any(map(gguf.is_model_file, names)) and not has_others):
            self.gguf_files = gguf.choose_files(names, self._choice, self._repository)

    def has_values(self, folder: Path, files: list[str]) -> bool:
        """Whether these files are there, and with more than their headers."""
        return all((folder / name).exists() and not is_outline(folder / name) for name in files)

    @contextmanager
    def start_of(self, folder: Path, name: str) -> Iterator[Path]:
        """A GGUF file, or else one of its size that has only its header."""
        if (folder / name).exists() or not (size := self.hub_sizes.get(name)):
            yield self.fetch_weights() / name
            return
        remote = f"{self._repository}@{self._commit}/{name}"
        with self._explained(), _client().HfFileSystem(token=self._token).open(remote, block_size=0) as file:
            start = file.read(limits.MAX_GGUF_HEADER_BYTES)
        with tempfile.TemporaryDirectory() as scratch:
            write_outline(path := Path(scratch, Path(name).name), start, size)
            yield path

    def fetch_headers(self, files: list[str]) -> dict[str, Headers]:
        """The tensors in each of these safetensors files on the Hub. It is empty if a mirror serves no byte ranges."""

        def fetch(file: str) -> Headers:
            read = _client().parse_safetensors_file_metadata
            header = read(self.name, file, revision=self._commit, token=self._token)
            return {name: (each.dtype, tuple(each.shape)) for name, each in header.tensors.items()}

        with suppress(Exception), ThreadPoolExecutor(8) as threads:
            return dict(zip(files, threads.map(fetch, files), strict=True))
        return {}

    def sizes(self, folder: Path) -> dict[str, int]:
        """Of the model's files, fetched or not. The Hub may not say, which gives 0."""
        if self.gguf_files:  # Whatever lies beside them is not part of the model.
            return {}
        if self.hub_sizes:
            return {name: size or 0 for name, size in self.hub_sizes.items()}
        paths = {path.relative_to(folder).as_posix(): path for path in (*folder.glob("*"), *folder.glob("*/*"))}
        return {name: path.stat().st_size for name, path in paths.items() if _WANTED.fullmatch(name) and path.is_file()}

    def fetch_weights(self, *patterns: str) -> Path:
        """The same folder, now complete. It gets the first of `patterns` that matches, or transformers' weights."""
        if self._folder:
            return self._folder
        with self._explained():
            return self._download(
                self.gguf_files or next(filter(None, map(self._matching, patterns or _WEIGHT_FILES)), [])
            )

    def _matching(self, *patterns: str) -> list[str]:
        return [name for name in self.hub_sizes if any(fnmatch(name, pattern) for pattern in patterns)]

    def _download(self, files: list[str]) -> Path:
        progress = _progress_bar(lambda text: self._report(f"downloading {self.name}: {text}"))
        return Path(
            _client().snapshot_download(
                self._repository,
                revision=self._commit,
                allow_patterns=list(map(glob.escape, files if self.gguf_files else ["config.json", *files])),
                tqdm_class=progress,
                token=self._token,
            )
        )

    def _cached_copy(self, cause: Exception) -> Path:
        try:
            folder = Path(
                _client().snapshot_download(
                    self._repository, revision=self._commit, local_files_only=True, allow_patterns=[]
                )
            )
        except Exception:
            raise cause from None
        if not any(
            any(folder.glob(name))
            for name in ("config.json", adapters.CONFIG_FILE, "modules.json", "*.gguf", "*/*.gguf")
        ):
            raise cause
        logger.warning("the Hub did not answer (%s); using the cached copy of %s", type(cause).__name__, self.name)
        return folder

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except _client().errors.GatedRepoError as error:
            raise StartupError(
                f"{self.name} is a gated model. Accept its terms at https://huggingface.co/{self._repository}, and set "
                "HF_TOKEN to a token of that account."
            ) from error
        except _client().errors.RepositoryNotFoundError as error:
            raise StartupError(
                f"There is no folder or file {self.name}, and the Hub has no such model that this server may see. "
                "Check the spelling; for a private model, set HF_TOKEN."
            ) from error
        except _client().errors.RevisionNotFoundError as error:
            raise self._settings.refusal("revision", f"{self.name} has no such branch, tag or commit.") from error
        except Exception as error:
            raise StartupError(
                f"Cannot download {self.name} from the Hub: {' '.join(str(error).split())} "
                "Check the model id, HF_TOKEN, the network and the free space in HF_HOME; or serve a local folder."
            ) from error


def _client() -> Any:
    """A model in a folder starts sooner without this import."""
    import huggingface_hub.errors

    return huggingface_hub


def _progress_bar(report: Callable[[str], None]) -> Any:
    """A progress bar for the Hub's client that reports instead of drawing, and only when it has advanced."""
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*args, **options | {"file": io.StringIO(), "disable": False})

        def display(self, *_: Any, **__: Any) -> None:
            pass

        def update(self, n: float | None = 1) -> None:
            super().update(n or 0)
            if n and self.unit == "B" and (self.total or 0) >= _WORTH_REPORTING:
                report(megabytes(self.n, self.total))

    return Bar
