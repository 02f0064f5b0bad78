"""`rollserve-container`: the image's entrypoint, and its first process."""

import os
import signal
import sys
from collections.abc import Mapping

from rollserve import cli
from rollserve.config.entries import Entry

_FORWARDED = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
_SOURCE = "the container's default"


def main() -> int:
    """`serve` and `check` go to rollserve. As in DJL's images, anything else is run as a command."""
    arguments = sys.argv[1:] or ["serve"]
    if arguments[0] not in ("serve", "check"):
        try:
            os.execvp(arguments[0], arguments)
        except OSError as error:
            print(f"Cannot run {arguments[0]}: {error.strerror}. To start the server, pass `serve`.", file=sys.stderr)
            return 127
    os.environ.setdefault("MODEL_SERVER_HOME", "/opt/djl")
    signal.pthread_sigmask(signal.SIG_BLOCK, {*_FORWARDED, signal.SIGCHLD})  # until each process can handle them
    if server := os.fork():
        return _act_as_init(server)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    return cli.main(arguments, defaults(os.environ))


def defaults(environ: Mapping[str, str]) -> list[Entry]:
    return [
        Entry("inference_address", "http://0.0.0.0:8080", _SOURCE),
        Entry("model_store", environ.get("SM_MODEL_DIR") or "/opt/ml/model", _SOURCE),
        # SageMaker registers adapters without a key, and lets no one else reach the port. In a pod, others can.
        Entry("open_adapter_routes", str("KUBERNETES_SERVICE_HOST" not in environ).lower(), _SOURCE),
    ]


def _act_as_init(server: int) -> int:
    """Reaps the container's orphans, which become children of its first process and would stay zombies.

    The server cannot do this, since waiting for any child would take its workers' exit codes from asyncio.
    """
    while True:
        number = signal.sigwait({*_FORWARDED, signal.SIGCHLD})
        if number != signal.SIGCHLD:
            os.kill(server, signal.SIGTERM)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == server:
                code = os.waitstatus_to_exitcode(ended[1])
                return code if code >= 0 else 128 - code
