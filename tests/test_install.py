"""The package as users get it: built from a copy of the source, installed in a new environment, and run from there."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.models import SMOLLM, download
from tests.support.server import Server

ROOT = Path(__file__).parents[1]
STATIC = ROOT / "rollserve/frontend/http/console/static"
ENVIRON = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


class Installed(Server):
    """The `rollserve` command of another environment."""

    def __init__(self, environment):
        self._log_path = environment / "server.log"
        command = [environment / "bin/rollserve", "serve", download(SMOLLM), "--port", "0"]
        with self._log_path.open("wb") as log:
            environ = ENVIRON | {"CUDA_VISIBLE_DEVICES": ""}
            self.process = subprocess.Popen(command, cwd=environment, env=environ, stdout=log, stderr=log)


def run(*command, cwd=None, **environ):
    subprocess.run(command, cwd=cwd, env=ENVIRON | environ, check=True)


@pytest.fixture
def source(tmp_path):
    """What a clone would hold, if everything were committed."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tmp_path / "source" / name)
    return tmp_path / "source"


def install(environment, requirement, **environ):
    """Dependencies are borrowed from this environment. Its own rollserve is not, since .pth files do not nest."""
    venv.create(environment, symlinks=True)
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    options = "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check"
    pip = environment / "bin/python", "-m", "pip"
    run(*pip, "install", "--ignore-installed", *options, requirement, cwd=environment, **environ)
    assert (packages / "djl_python/py.typed").exists()
    return environment


def assert_serves(server):
    assert server.text("The capital of France is", max_new_tokens=2) == " Paris."
    for path in STATIC.iterdir():
        assert server.get(f"/console/{path.name}".removesuffix("/index.html")).body == path.read_bytes()


def test_a_wheel_built_from_the_sdist_serves_on_the_native_runner(source, tmp_path):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, cwd=source)  # in that order
    shutil.rmtree(source)
    (wheel,) = tmp_path.glob("rollserve-*-cp311-abi3-*.whl")
    with Installed(install(tmp_path / "environment", wheel)) as server:
        assert_serves(server.wait_until_ready())
        assert "native runner" in server.log


def test_a_git_url_installs_without_a_compiler_and_says_what_it_lost(source, tmp_path):
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test"]):
        run(*git, *arguments, cwd=source)
    with Installed(install(tmp_path / "environment", f"git+{source.as_uri()}", CC=str(tmp_path / "no-cc"))) as server:
        assert_serves(server.wait_until_ready())
        assert "torch runner" in server.log
        assert "its kernels were not built; install a C compiler" in server.log
