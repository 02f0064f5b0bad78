"""The `rollserve` command."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence

from rollserve import __version__
from rollserve.config import kinds
from rollserve.config.deployment import Flags
from rollserve.config.entries import Entry
from rollserve.frontend.server import run_server
from rollserve.host import Host


def main(arguments: Sequence[str] | None = None, defaults: Sequence[Entry] = ()) -> int:
    options = _parser().parse_args(arguments)
    try:
        if options.command == "replay":
            return _replay(options)
        flags, host = flags_of(options, defaults), Host.detect(os.environ)
        return _check(flags, host, options) if options.command == "check" else run_server(flags, host)
    except KeyboardInterrupt:
        return 130


def _check(flags: Flags, host: Host, options: argparse.Namespace) -> int:
    from rollserve.check import render  # `serve` starts sooner without these.
    from rollserve.check.deployment import check_deployment

    report = check_deployment(flags, os.environ, host, may_install=options.install)
    _print(render.as_json(report) if options.json else render.as_text(report))
    return 1 if report.count("blocker") else 0


def _replay(options: argparse.Namespace) -> int:
    from rollserve.replay.command import replay

    report, code = replay(options)
    if report:
        _print(report)
    return code


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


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
    replaying = commands.add_parser(
        "replay",
        help="send captured requests to a server, and compare the replies",
        description="Compares a server's replies with those in SageMaker Data Capture's files, or with another "
        "server's. Exits with 0 if all match, with 1 if not, and with 2 if it could not run.",
    )
    _add_replay_arguments(replaying)
    return parser


def _add_replay_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("files", nargs="+", metavar="FILE", help="a capture in JSON Lines, a folder of them, or an s3:// prefix")
    add("--url", required=True, help="the server to test; without a path, its /invocations")
    add("--against", metavar="URL", help="a server to compare with; a line may then be a plain JSON body")
    add("--tolerance", type=_typed(kinds.fraction()), default=1e-4, help="between numbers (default: 1e-4)")
    add("--concurrency", type=_typed(kinds.integer(1)), default=1, help="requests under way at once (default: 1)")
    add("--timeout", type=_typed(kinds.positive()), default=300, help="seconds to wait for a reply (default: 300)")
    add("-H", "--header", action="append", default=[], help="'Name: value', for every request")
    add("--samples-by-default", action="store_true", help="text generation samples unless a request says otherwise")
    add("--json", action="store_true", help="print the report as JSON")


def _typed(kind: kinds.Kind[kinds.T]) -> Callable[[str], kinds.T]:
    def parse(text: str) -> kinds.T:
        try:
            return kind.parse(text)
        except ValueError:
            raise argparse.ArgumentTypeError(f"expected {kind.accepts}") from None

    return parse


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
