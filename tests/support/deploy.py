"""Deploys model folders on a running server, through its management API."""

import textwrap
from dataclasses import dataclass
from pathlib import Path

from tests.support.server import Server


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
    return folder


def djl(source, *properties):
    """The files of a DJL deployment."""
    header = "import json, os, time\nfrom djl_python import Input, Output\n"
    return {"model.py": header + textwrap.dedent(source), "serving.properties": "\n".join(properties)}


def handle(body, *properties):
    """The same, from just what `handle` does after its warm-up call."""
    body = textwrap.indent(textwrap.dedent(body), "    ")
    return djl(f"def handle(inputs):\n    if inputs.is_empty():\n        return None\n{body}", *properties)


ECHO = handle("return Output().add(inputs.get_as_bytes())")


@dataclass
class Deployed:
    server: Server
    name: str
    folder: Path

    @property
    def log(self):
        return "\n".join(line for line in self.server.log.splitlines() if f" {self.name}" in line)

    def send(self, body=b"", headers=None, query=""):
        return self.server.send(f"/predictions/{self.name}{query}", body, headers)

    def post(self, *arguments, **options):
        return self.send(*arguments, **options).finish()

    def together(self, bodies):
        return [call.finish() for call in [self.send(body) for body in bodies]]
