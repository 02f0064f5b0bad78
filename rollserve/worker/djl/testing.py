"""Tries a handler without a server: `python -m djl_python.test_model --model-dir FOLDER --input FILE`."""

import argparse
import asyncio
import inspect
import json
import logging
import mimetypes
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rollserve.config.deployment import Flags, load_deployment
from rollserve.errors import StartupError
from rollserve.handlers.backend import LoadContext
from rollserve.host import usable_cpus
from rollserve.protocol import Failure, Invocation, Invoke, Placement, Reply
from rollserve.worker.djl import calls, loader
from rollserve.worker.djl.api.inputs import Input
from rollserve.worker.djl.api.outputs import Output, binary_decode
from rollserve.worker.djl.rolling import RollingService
from rollserve.worker.djl.wrapped import WrappedEntrypoint

decode_encoded_output_binary = binary_decode


def _request(output: Output, content_type: str = "application/octet-stream") -> Input:
    request = calls.input_with({"device_id": "-1", "content-type": content_type})
    request.content = output.content
    return request


def create_json_request(json_dict: Any, key: str | None = None) -> Input:
    return _request(Output().add_as_json(json_dict, key), "application/json")


def create_text_request(text: str, key: str | None = None) -> Input:
    return _request(Output().add(text, key), "text/plain")


def create_numpy_request(np_list: Any, key: str | None = None) -> Input:
    return _request(Output().add_as_numpy(np_list, key), "tensor/ndlist")


def create_npz_request(np_list: Any, key: str | None = None) -> Input:
    return _request(Output().add_as_npz(np_list, key), "tensor/npz")


def create_request(input_files: Iterable[str], parameters: Iterable[str] | None) -> Input:
    """Each file is `[key=]path`, and each parameter `name=value`."""
    request = _request(Output())
    for item in input_files:
        key, _, path = item.rpartition("=")
        request.content.add(key or "data", bytearray(Path(path).read_bytes()))
        known = {".ndlist": "tensor/ndlist", ".npz": "tensor/npz"}.get(Path(path).suffix)
        request.properties["content-type"] = known or mimetypes.guess_type(path)[0] or "application/octet-stream"
    request.properties.update(parameter.partition("=")[::2] for parameter in parameters or ())
    return request


def create_concurrent_batch_request(
    inputs: Sequence[Any],
    properties: Sequence[Mapping[str, Any]] | None = None,
    serving_properties: Mapping[str, Any] | None = None,
) -> Input:
    parts = [create_json_request(item, "data") for item in inputs]
    for part, own in zip(parts, properties or (), strict=False):
        part.properties.update(own)
    return calls.batch_of(parts, {"device_id": "-1", **(serving_properties or {})})


def extract_output_as_bytes(outputs: Output, key: str | None = None) -> Any:
    return _request(outputs).get_as_bytes(key)


def extract_output_as_string(outputs: Output, key: str | None = None) -> str:
    return _request(outputs).get_as_string(key)


def extract_output_as_numpy(outputs: Output, key: str | None = None) -> list[Any]:
    return _request(outputs).get_as_numpy(key)


extract_output_as_npz = extract_output_as_numpy


class TestHandler:
    """Loads a handler as a worker would, with its folder's serving.properties and the OPTION_* variables.

    Its `serving_properties` may be changed until the first request, which is preceded by the warm-up call.
    """

    __test__ = False

    def __init__(self, entry_point: Any = None, model_dir: str | None = None) -> None:
        is_file = isinstance(entry_point, str | Path) and str(entry_point).endswith(".py")
        if is_file and model_dir is None:
            model_dir, entry_point = str(Path(entry_point).parent), Path(entry_point).name
        model = load_deployment(Flags(model=str(Path(model_dir or ".").resolve())), os.environ).models[0]
        if entry_point:
            name = entry_point.__name__ if inspect.ismodule(entry_point) else str(entry_point)
            model = model.with_settings(entrypoint=name)
        self._context = LoadContext(model, Placement((), usable_cpus(), 1.0), lambda _: None)
        self._module = loader.import_handler(self._context)
        self._is_warm = False
        self.serving_properties = calls.warm_up_properties(self._context)

    def inference(self, inputs: Input) -> Any:
        if not self._is_warm:
            self._is_warm = True
            calls.check_warm_up(self._call(calls.input_with(self.serving_properties)))
        inputs.properties = calls.base_properties(self._context) | inputs.properties
        return self._call(inputs)

    def inference_batch(self, inputs: Sequence[Any]) -> Any:
        return self.inference(create_concurrent_batch_request(inputs))

    def inference_rolling_batch(self, inputs: Sequence[Any]) -> dict[int, str]:
        """Steps until all have finished, and gives the text of each reply."""
        service = RollingService(self.inference, self._context)
        texts = dict.fromkeys(range(len(inputs)), "")
        for index, body in enumerate(inputs):
            service.add(Invoke(index, Invocation(json.dumps(body).encode(), {"Content-Type": "application/json"})))
        while service.poll_timeout_s() is not None:
            for event in service.step():
                assert isinstance(event, Reply | Failure)
                texts[event.id] += event.body.decode() if isinstance(event, Reply) else event.message
        return texts

    def _call(self, inputs: Input) -> Any:
        name = inputs.function_name = self.serving_properties["handler"]
        if not hasattr(self._module, name):  # The module has only formatters.
            setattr(self._module, name, WrappedEntrypoint().handle)
        result = getattr(self._module, name)(inputs)
        return asyncio.run(result) if inspect.iscoroutine(result) else result


def main() -> int:
    parser = argparse.ArgumentParser("python -m djl_python.test_model", description="Sends one request to a handler.")
    parser.add_argument("--model-dir", default=".")
    parser.add_argument("--entry-point", help="a .py file in that folder, or a module (default: model.py)")
    parser.add_argument("--handler", help="the function to call (default: handle)")
    parser.add_argument("--input", nargs="+", default=[], metavar="[KEY=]FILE")
    parser.add_argument("--parameters", nargs="+", default=[], metavar="NAME=VALUE")
    options = parser.parse_args()
    logging.basicConfig(format="%(levelname)s %(message)s", level=logging.INFO)
    try:
        request = create_request(options.input, options.parameters)
        os.chdir(options.model_dir)
        handler = TestHandler(options.entry_point, ".")
    except (StartupError, OSError) as error:
        parser.exit(1, f"{error}\n")
    handler.serving_properties.update(parameter.partition("=")[::2] for parameter in options.parameters)
    handler.serving_properties["handler"] = options.handler or handler.serving_properties["handler"]
    response = calls.to_response(handler.inference(request))
    for chunk in [response.body] if isinstance(response.body, bytes) else response.body:
        sys.stdout.buffer.write(chunk)
    return int(response.status >= 300)
