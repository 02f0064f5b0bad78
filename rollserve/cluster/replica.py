"""The Ray actor that owns one server process and reports its health."""

import asyncio
import contextlib
import logging
import os
import shutil
import sys
import tempfile
from pathlib import Path

import aiohttp
import msgspec
import ray

from rollserve.cluster.passthrough import Passthrough, connect
from rollserve.cluster.plan import ClusterPlan
from rollserve.cluster.replica_server import ReplicaConfig
from rollserve.errors import StartupError, UnavailableError
from rollserve.host import Host

logger = logging.getLogger("ray.serve")

_POLL_INTERVAL_S = 0.1
_EXIT_GRACE_S = 10.0


class Replica:
    async def __init__(self, plan: ClusterPlan, num_cpus: int) -> None:  # type: ignore[misc]  # Ray awaits it
        """Returns once the models are loaded, and only then does Ray send requests here."""
        self._folder = tempfile.mkdtemp(prefix="rollserve-")  # private to this user
        socket_path = str(Path(self._folder, "socket"))
        environ = {**os.environ, **plan.variables, "SERVING_INFERENCE_ADDRESS": f"unix:{socket_path}"}
        environ.pop("SAGEMAKER_BIND_TO_PORT", None)  # It would override that address.
        environ.pop("OMP_NUM_THREADS", None)  # Ray sets it per replica, but the server reads it per worker.
        self._process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "rollserve.cluster.replica_server"),
            stdin=asyncio.subprocess.PIPE,
            env=environ,
            cwd=plan.working_folder if os.path.isdir(plan.working_folder) else None,  # noqa: ASYNC240, PTH112
            start_new_session=True,  # Ray kills a dead actor's group, which would leave the server no time to clean up
        )
        assert self._process.stdin
        self._stdin = self._process.stdin
        host = Host(num_cpus, tuple(map(str, ray.get_gpu_ids())))
        self._stdin.write(msgspec.json.encode(ReplicaConfig(plan.flags, host, self._folder)) + b"\n")
        self._session = connect(socket_path)
        self._is_stopping = False
        try:
            await self._wait_until_ready()
        except BaseException:
            await self._stop()
            raise
        self._watcher = asyncio.create_task(self._exit_with_server())

    def __serve_build_asgi_app__(self) -> Passthrough:
        return Passthrough(self._session)

    async def check_health(self) -> None:
        """A server that is restarting a worker passes, since a new replica would take as long to load."""
        is_healthy, failure = await self._ping()
        if failure and not is_healthy:
            raise UnavailableError(failure)

    async def __del__(self) -> None:
        """Ray awaits this once the replica's requests have finished."""
        await self._stop()

    async def _ping(self) -> tuple[bool, str | None]:
        """Returns whether the server is healthy, and the reason if a model has failed for good."""
        async with self._session.get("/ping") as response:
            models = await response.json()
        failures = (f"{name}: {model['reason']}" for name, model in models.items() if model["status"] == "FAILED")
        return response.ok, next(failures, None)

    async def _wait_until_ready(self) -> None:
        while self._process.returncode is None:
            with contextlib.suppress(aiohttp.ClientError):  # it is not listening yet
                is_healthy, failure = await self._ping()
                if is_healthy:
                    return
                if failure:
                    raise StartupError(" ".join(failure.split()))
            await asyncio.sleep(_POLL_INTERVAL_S)
        raise StartupError(
            f"A replica's server exited with code {self._process.returncode}; the replica's log says why. Check that "
            "every node has the model's folder, at the same path."
        )

    async def _exit_with_server(self) -> None:
        """Ray stops routing to a dead actor at once, but to an unhealthy one only after several checks."""
        code = await self._process.wait()
        if not self._is_stopping:
            logger.error("The server exited with code %d, and so does its replica.", code)
            shutil.rmtree(self._folder, ignore_errors=True)
            os._exit(1)

    async def _stop(self) -> None:
        self._is_stopping = True
        await self._session.close()
        self._stdin.close()
        try:
            await asyncio.wait_for(self._process.wait(), _EXIT_GRACE_S)
        except TimeoutError:
            self._process.kill()
        shutil.rmtree(self._folder, ignore_errors=True)
