"""Installs a model's requirements.txt, into the cache and never into the server's own environment."""

import hashlib
import importlib.util
import os
import re
import site
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Iterator
from pathlib import Path

from rollserve.charsets import to_text
from rollserve.config.secrets import hide_secrets_in
from rollserve.errors import StartupError
from rollserve.sources.cache import Report, cached, is_cached

_BUNDLED = ("*.whl", "*.tar.gz", "*.zip")
_PROJECT_FILES = ("*.py", "*.toml", "*.cfg")
_INCLUDE = re.compile(r"""^\s*(?:-[rc]|--requirement|--constraint)[\s=]*["']?(.+?)["']?\s*(?:\s#.*)?$""", re.MULTILINE)
_LOCAL_PATH = re.compile(r"(?:^|\s|file://|file:|=)([./][^\s\[#;]*|[\w.-]+/[^\s\[#;]*)")
_LINES_SHOWN = 8


def use_requirements(file: Path, model_folder: Path, report: Report) -> None:
    """Puts the packages ahead of the server's own, for this process and its children.

    They go into a virtual environment that can see ours, so that pip fetches only what is missing: not a second torch.
    """
    environment = cached("packages", _key(file), lambda folder: _install(file, model_folder, folder, report))
    packages, before = _site_packages(environment), list(sys.path)
    site.addsitedir(str(packages))
    sys.path[:] = [*(entry for entry in sys.path if entry not in before), *before]
    importlib.invalidate_caches()
    os.environ["PATH"] = os.pathsep.join([str(environment / "bin"), os.environ.get("PATH", "")])
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(packages), os.environ.get("PYTHONPATH")]))


def is_installed(file: Path) -> bool:
    return is_cached("packages", _key(file))


def _key(file: Path) -> str:
    """The key covers the interpreter, its packages, any bundled packages, and the files that pip will read."""
    digest = hashlib.sha256()
    bundled = (path for pattern in _BUNDLED for path in file.parent.rglob(pattern))
    for path in sorted({*bundled, *_referred_to(file.resolve(), set())}):
        with path.open("rb") as content:
            digest.update(path.name.encode() + hashlib.file_digest(content, "sha256").digest())
    installed = sorted(path.name for folder in _our_packages() for path in Path(folder).glob("*.dist-info"))
    return f"{sys.executable} {sys.version} {installed} {digest.hexdigest()}"


def _referred_to(file: Path, seen: set[Path]) -> Iterator[Path]:
    """Yields a requirements file, the files that it includes, and the local packages that any of them names."""
    if file in seen or not os.path.isfile(file):  # noqa: PTH113 (Path.is_file raises for a name that is too long)
        return
    seen.add(file)
    yield file
    text = os.path.expandvars(to_text(file.read_bytes()))
    for name in _INCLUDE.findall(text):
        yield from _referred_to((file.parent / name.removeprefix("file://")).resolve(), seen)
    for path in (file.parent / name for name in _LOCAL_PATH.findall(text)):
        if os.path.isfile(path):  # noqa: PTH113
            yield path
        elif any(os.path.isfile(path / name) for name in ("setup.py", "pyproject.toml")):  # noqa: PTH113
            sources = (source for pattern in _PROJECT_FILES for source in path.rglob(pattern))
            yield from (source for source in sources if "build" not in source.relative_to(path).parts)


def _install(file: Path, model_folder: Path, environment: Path, report: Report) -> None:
    report(f"installing {file}")
    venv.create(environment, symlinks=True, with_pip=importlib.util.find_spec("pip") is None)
    bridge = _site_packages(environment) / "server.pth"
    bridge.write_text("".join(f"import site; site.addsitedir({folder!r})\n" for folder in _our_packages()))
    wheel_folders = [folder for folder in (file.parent / "requirements", file.parent / "lib") if folder.is_dir()]
    command = [str(environment / "bin/python"), "-P", "-m", "pip", "install", "--no-input", "--progress-bar=off"]
    command += ["--disable-pip-version-check", f"--requirement={file}", *(f"--find-links={f}" for f in wheel_folders)]
    # Bundled wheels are tried alone first: with no network, pip would wait minutes for an index.
    attempts = [[*command, "--no-index"], command] if wheel_folders else [command]
    for attempt in attempts:
        if (failure := _run(attempt, _working_folder(file, model_folder), report)) is None:
            return
    raise StartupError(f"pip could not install {file}: {failure} Correct that file, or bundle the missing wheels.")


def _run(command: list[str], folder: Path, report: Report) -> str | None:
    """Returns the end of pip's output if it fails."""
    lines = []
    with subprocess.Popen(
        command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as pip:
        for line in filter(str.strip, pip.stdout or ()):
            lines.append(hide_secrets_in(line.strip()))
            report(f"installing packages: {lines[-1]}")
    errors = [line for line in lines if line.startswith("ERROR")]
    return " ".join((errors or lines)[-_LINES_SHOWN:]) if pip.returncode else None


def _working_folder(file: Path, model_folder: Path) -> Path:
    """pip reads relative paths from where it runs. People write them from the file's folder, or from the model's."""
    words = to_text(file.read_bytes()).split()
    is_from_model = any(word.endswith(".whl") and not (file.parent / word).exists() for word in words)
    return model_folder if is_from_model else file.parent


def _our_packages() -> list[str]:
    return [entry for entry in sys.path if Path(entry).name in ("site-packages", "dist-packages")]


def _site_packages(environment: Path) -> Path:
    return Path(sysconfig.get_path("purelib", "venv", {"base": str(environment)}))
