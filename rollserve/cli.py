"""The `rollserve` command."""

import argparse
import os
import sys
from collections.abc import Sequence

from rollserve import __version__
from rollserve.config.deployment import Flags
from rollserve.config.entries import Entry
from rollserve.frontend.server import run_server
from rollserve.host import Host


def main(arguments: Sequence[str] | None = None, defaults: Sequence[Entry] = ()) -> int:
    options = _parser().parse_args(arguments)
    flags = flags_of(options, defaults)
    try:
        host = Host.detect(os.environ)
        return _check(flags, host, options) if options.command == "check" else run_server(flags, host)
    except KeyboardInterrupt:
        return 130


def _check(flags: Flags, host: Host, options: argparse.Namespace) -> int:
    from rollserve.check import render  # `serve` starts sooner without these.
    from rollserve.check.deployment import check_deployment

    report = check_deployment(flags, os.environ, host, may_install=options.install)
    text = render.as_json(report) if options.json else render.as_text(report)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    return 1 if report.count("blocker") else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rollserve", description="A model server for LMI and SageMaker deployments.")
    parser.add_argument("--version", action="version", version=f"rollserve {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    serving = commands.add_parser(
        "serve",
        help="serve models over HTTP",
        description="Serves MODEL or, without it, the models of SERVING_LOAD_MODELS, the model store, HF_MODEL_ID or "
        "OPTION_MODEL_ID. Settings come from serving.properties and OPTION_* variables.",
    )
    checking = commands.add_parser(
        "check",
        help="say whether `serve` would start, without loading weights",
        description="Checks what `serve` would be given: settings, devices, access to the model, its type, the "
        "model's own code, memory and the chat template. Exits with 1 if it finds a blocker.",
    )
    for command in (serving, checking):
        add_deployment_arguments(command)
    checking.add_argument("--json", action="store_true", help="print the report as JSON")
    checking.add_argument("--install", action="store_true", help="install a model's requirements.txt, as `serve` does")
    return parser


def add_deployment_arguments(command: argparse.ArgumentParser) -> None:
    which = command.add_mutually_exclusive_group()
    which.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="a Hugging Face Hub id, a folder, a GGUF file, an archive, or an s3:// URL",
    )
    which.add_argument(
        "-m",
        "--models",
        nargs="+",
        action="extend",
        default=[],
        metavar="SPEC",
        help="models to load, each as [name[:version[:engine[:devices]]]=]location",
    )
    command.add_argument("-s", "--model-store", metavar="STORE", help="a model's folder, or a folder of them")
    command.add_argument("-f", "--config-file", metavar="FILE", help="the server's config.properties")
    command.add_argument("--host", help="address to listen on (default: 127.0.0.1)")
    command.add_argument("--port", help="port to listen on (default: 8080; 0 picks a free one)")


def flags_of(options: argparse.Namespace, defaults: Sequence[Entry] = ()) -> Flags:
    return Flags(
        options.model, options.host, options.port, options.model_store, options.models, options.config_file, defaults
    )
