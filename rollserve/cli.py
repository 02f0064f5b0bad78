"""The `rollserve` command."""

import argparse
import logging
import os
from collections.abc import Sequence

import uvloop

from rollserve import __version__
from rollserve.config.deployment import Flags, load_deployment
from rollserve.config.entries import Entry
from rollserve.errors import StartupError
from rollserve.frontend.server import serve
from rollserve.host import Host

logger = logging.getLogger(__name__)


def main(arguments: Sequence[str] | None = None, defaults: Sequence[Entry] = ()) -> int:
    options = _parser().parse_args(arguments)
    logging.basicConfig(format="%(asctime)s %(levelname)-7s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("rollserve").setLevel(logging.INFO)
    flags = Flags(
        options.model, options.host, options.port, options.model_store, options.models, options.config_file, defaults
    )
    try:
        host = Host.detect(os.environ)
        return uvloop.run(serve(load_deployment(flags, os.environ, has_gpus=bool(host.gpus)), host))
    except StartupError as error:
        logger.error("%s", error)
        return 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rollserve", description="A model server for LMI and SageMaker deployments.")
    parser.add_argument("--version", action="version", version=f"rollserve {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    command = commands.add_parser(
        "serve",
        help="serve models over HTTP",
        description="Serves MODEL or, without it, the models of SERVING_LOAD_MODELS, the model store, HF_MODEL_ID or "
        "OPTION_MODEL_ID. Settings come from serving.properties and OPTION_* variables.",
    )
    which = command.add_mutually_exclusive_group()
    which.add_argument(
        "model", nargs="?", metavar="MODEL", help="a Hugging Face Hub id, a folder, an archive, or an s3:// URL"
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
    return parser
