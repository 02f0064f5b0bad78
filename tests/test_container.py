"""The image's entrypoint. The image itself is not built here."""

import http.client
import os
import re
import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import psutil
import pytest

from rollserve import container
from rollserve.config.deployment import Flags, load_deployment
from rollserve.config.kinds import Address
from tests.support.deploy import handle, write
from tests.support.server import eventually

ROOT = Path(__file__).parents[1]
ENTRYPOINT = str(Path(sys.executable).with_name("rollserve-container"))
NEW_NAMESPACE = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child"]
ORPHANING = """
    import subprocess
    subprocess.run(["sh", "-c", "(while [ ! -e done ]; do sleep 0.02; done) &"])
    return Output().add("hi")
"""


def test_as_the_first_process(tmp_path):
    if subprocess.run([*NEW_NAMESPACE, "true"]).returncode:
        pytest.skip("PID namespaces are not allowed here")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    env = {**os.environ, "SAGEMAKER_BIND_TO_PORT": str(port), "SM_MODEL_DIR": str(write(tmp_path, handle(ORPHANING)))}
    command = [*NEW_NAMESPACE, ENTRYPOINT, "serve", "--host", "127.0.0.1"]
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as namespace:
        try:
            assert any(f"ready on http://127.0.0.1:{port}" in line for line in namespace.stderr)
            (first,) = psutil.Process(namespace.pid).children()
            assert re.search(r"NSpid:.*\t1\n", Path(f"/proc/{first.pid}/status").read_text())
            connection = http.client.HTTPConnection("127.0.0.1", port)
            connection.request("POST", "/invocations", b"a")
            assert connection.getresponse().read() == b"hi"
            connection.close()

            assert len(first.children()) == 2, "the server, and an orphan that it has adopted"
            (tmp_path / "done").touch()
            eventually(lambda: len(first.children()) == 1)  # a zombie would still be listed
            first.terminate()
            assert namespace.wait(60) == 0
        finally:
            namespace.kill()


def test_exit_codes_and_other_commands(tmp_path):
    failed = subprocess.run([ENTRYPOINT, "serve"], env={"SM_MODEL_DIR": str(tmp_path)}, capture_output=True, text=True)
    assert (failed.returncode, "There is no model to serve" in failed.stderr) == (1, True)
    assert subprocess.run([ENTRYPOINT, "sh", "-c", "exit 7"]).returncode == 7


def test_defaults_yield_to_every_setting():
    def server(**environ):
        return load_deployment(Flags(model="org/name", defaults=container.defaults({})), environ).server

    assert (server().inference_address, server().model_store) == (Address("0.0.0.0", 8080), "/opt/ml/model")
    assert server(SAGEMAKER_BIND_TO_PORT="9000").inference_address == Address("0.0.0.0", 9000)
    assert (server(SERVING_MODEL_STORE="/a").model_store, server(SERVING_MODEL_STORE="/a").notes) == ("/a", ())


def test_the_dockerfile_names_what_the_package_has():
    dockerfile, project = (
        (ROOT / "Dockerfile").read_text(),
        tomllib.loads((ROOT / "pyproject.toml").read_text())["project"],
    )
    assert re.search(r'ENTRYPOINT \["(.*)"\]', dockerfile)[1] in project["scripts"]
    defaults = dict(re.findall(r"(?m)^ARG (\w+)=(.*)", dockerfile))
    assert {"otel", "s3", "scripts"} == set(defaults["EXTRAS"].split(",")) <= set(project["optional-dependencies"])
    assert (re.findall(r"(?m)^USER (.*)", dockerfile)[-1], defaults["RUN_AS"]) == ("${RUN_AS}", "10001")
    for given, expected in [(defaults["SERVING_COMPAT"], "djl-0.29"), ("hf-toolkit", "hf-toolkit")]:
        (model,) = load_deployment(Flags(model="org/name"), {"SERVING_COMPAT": given}).models
        assert model.settings.compat == expected


def test_the_images_last_stage_has_the_compiler_that_triton_needs():
    stages = (ROOT / "Dockerfile").read_text().split("\nFROM ")[1:]
    parent = stages[-1].split()[0]
    assert [" gcc libc6-dev" in stage for stage in stages if f" AS {parent}\n" in stage] == [True]
