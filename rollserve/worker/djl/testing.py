"""Tries a handler without a server: `python -m djl_python.test_model --model-dir FOLDER --input FILE`."""

import argparse
import asyncio
import contextlib
import inspect
import itertools
import json
import logging
import mimetypes
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from rollserve.config.deployment import Flags, load_deployment
from rollserve.config.properties import read_properties
from rollserve.errors import StartupError
from rollserve.handlers.backend import LoadContext
from rollserve.host import usable_cpus
from rollserve.protocol import Failure, Invocation, Invoke, Placement, Reply
from rollserve.worker.djl import calls, estimators, loader, wrapped
from rollserve.worker.djl.api.inputs import Input
from rollserve.worker.djl.api.outputs import Output, binary_decode
from rollserve.worker.djl.rolling import RollingService

_KEYED = re.compile(r"([\w.-]+)=(.*)", re.DOTALL)
_Properties = Mapping[str, Any] | None
_EachProperties = Sequence[Mapping[str, Any]] | None

decode_encoded_output_binary = binary_decode


def _request(output: Output, content_type: str = "application/octet-stream") -> Input:
    request = calls.input_with({"device_id": "-1", "content-type": content_type})
    request.content = output.content
    return request


def create_json_request(json_dict: Any = None, key: str | None = None, *, json_data: Any = None) -> Input:
    """`json_data` is DJL's name for the first parameter."""
    return _request(Output().add_as_json(json_dict if json_data is None else json_data, key), "application/json")


def create_3p_request(json_data: Any, stream: bool = False, key: str | None = None) -> Input:
    request = create_json_request(json_data, key)
    operation = "InvokeEndpointWithResponseStream" if stream else "InvokeEndpoint"
    request.properties["X-Amzn-SageMaker-Forwarded-Api"] = operation
    return request


def create_text_request(text: str, key: str | None = None) -> Input:
    return _request(Output().add(text, key), "text/plain")


def create_numpy_request(np_list: Any, key: str | None = None) -> Input:
    return _request(Output().add_as_numpy(np_list, key), "tensor/ndlist")


def create_npz_request(np_list: Any, key: str | None = None) -> Input:
    return _request(Output().add_as_npz(np_list, key), "tensor/npz")


def create_request(input_files: Iterable[str], parameters: Iterable[str] | None) -> Input:
    """Each input is `[key=]path`, or the text itself if there is no such file. Each parameter is `name=value`."""
    request, content_types = _request(Output()), {}
    for item in input_files:
        key, value = match.groups() if (match := _KEYED.fullmatch(item)) else ("data", item)
        content, content_types[key] = _read_input(value)
        request.content.add(key, bytearray(content))
    if content_types:  # The type is that of the item that `get_data()` reads.
        request.properties["content-type"] = content_types.get("data") or next(iter(content_types.values()))
    request.properties.update(parameter.partition("=")[::2] for parameter in parameters or ())
    return request


def _read_input(value: str) -> tuple[bytes, str]:
    if not os.path.exists(value):  # noqa: PTH110 (Path.exists raises for a long text)
        return value.encode(), "application/json" if value.startswith("{") else "text/plain"
    known = {".ndlist": "tensor/ndlist", ".npz": "tensor/npz"}.get(Path(value).suffix)
    return Path(value).read_bytes(), known or mimetypes.guess_type(value)[0] or "application/octet-stream"


def create_concurrent_batch_request(
    inputs: Sequence[Any], properties: _EachProperties = None, serving_properties: _Properties = None
) -> Input:
    """The items have only the `properties` that are given, under the keys that DJL's function uses."""
    batch = calls.input_with({"device_id": "-1", **(serving_properties or {}), "batch_size": len(inputs)})
    batch.function_name = batch.function_name or "handle"
    for index, own in enumerate(properties or ()):
        batch.properties.update((f"batch_{index:03d}_{name}", value) for name, value in own.items())
    for index, item in enumerate(inputs):
        batch.content.add(f"batch_{index:03d}_data", Output._encode_json(item))
    return batch


def extract_output_as_input(outputs: Output) -> Input:
    request = Input()
    request.properties, request.content = outputs.properties, outputs.content
    return request


def extract_output_as_bytes(outputs: Output, key: str | None = None) -> Any:
    return _request(outputs).get_as_bytes(key)


def extract_output_as_string(outputs: Output, key: str | None = None) -> str:
    return _request(outputs).get_as_string(key)


def extract_output_as_numpy(outputs: Output, key: str | None = None) -> list[Any]:
    return _request(outputs).get_as_numpy(key)


extract_output_as_npz = extract_output_as_numpy


def load_properties(properties_dir: str | None) -> dict[str, str]:
    """The entries of a folder's serving.properties, without `option.`."""
    file = Path(properties_dir or ".", "serving.properties")
    entries = read_properties(file) if properties_dir and file.exists() else []
    return {entry.key.removeprefix("option."): entry.value for entry in entries}


def update_properties_with_env_vars(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Adds the OPTION_* variables and HF_MODEL_ID, where `kwargs` has no value."""
    for name, value in os.environ.items():
        if name.startswith("OPTION_") or name == "HF_MODEL_ID":
            key = name.partition("_")[2].lower()
            kwargs.setdefault("entryPoint" if key == "entrypoint" else key, value)
    return kwargs


class TestHandler:
    """Loads a handler as a worker would, with its folder's serving.properties and the OPTION_* variables.

    Its `serving_properties` may be changed until the first request, which is preceded by the warm-up call. The handler
    runs in its own folder.
    """

    __test__ = False

    def __init__(self, entry_point: Any = None, model_dir: str | None = None) -> None:
        is_file = isinstance(entry_point, str | Path) and str(entry_point).endswith(".py")
        if is_file and model_dir is None:
            model_dir, entry_point = str(Path(entry_point).parent), Path(entry_point).name
        self._folder = Path(model_dir or ".").resolve()
        model = load_deployment(Flags(model=str(self._folder)), os.environ).models[0]
        if entry_point:
            model = model.with_settings(entrypoint=str(getattr(entry_point, "__name__", entry_point)))
        self._context = LoadContext(model, Placement((), usable_cpus(), 1.0), lambda _: None)
        with contextlib.chdir(self._folder):
            self._module = self._import(entry_point)
        self._is_warm = False
        self.serving_properties = update_properties_with_env_vars(calls.warm_up_properties(self._context))

    def inference(self, inputs: Input) -> Any:
        """As in DJL's class, a request has the model's settings too, and the first request may add to them."""
        settings = {name: value for name, value in self.serving_properties.items() if name != "batch_size"}
        if not self._is_warm:
            self._is_warm = True
            added = {name: value for name, value in inputs.properties.items() if not name.startswith("batch_")}
            calls.check_warm_up(self._call(calls.input_with(added | self.serving_properties)))
        inputs.properties = settings | inputs.properties
        return self._call(inputs)

    def inference_batch(
        self, inputs: Sequence[Any], properties: _EachProperties = None, serving_properties: _Properties = None
    ) -> Any:
        properties = properties or [{"content-type": "application/json"}] * len(inputs)
        return self.inference(create_concurrent_batch_request(inputs, properties, serving_properties))

    def inference_rolling_batch(
        self, inputs: Sequence[Any], properties: _EachProperties = None, serving_properties: _Properties = None
    ) -> dict[int, str]:
        """Steps until all have finished, and gives the text of each reply."""

        def step(batch: Input) -> Any:
            batch.properties = {**(serving_properties or {}), **batch.properties}
            return self.inference(batch)

        service, texts = RollingService(step, self._context), dict.fromkeys(range(len(inputs)), "")
        for index, (body, own) in enumerate(itertools.zip_longest(inputs, (properties or [])[: len(inputs)])):
            headers = dict(own or {"Content-Type": "application/json"})
            service.add(Invoke(index, Invocation(json.dumps(body).encode(), headers)))
        while service.poll_timeout_s() is not None:
            for event in service.step():
                assert isinstance(event, Reply | Failure)
                texts[event.id] += event.body.decode() if isinstance(event, Reply) else event.message
        return texts

    def _import(self, entry_point: Any) -> ModuleType:
        if inspect.ismodule(entry_point):
            wrapped.worker_state.context, wrapped.worker_state.module = self._context, entry_point
            if service := getattr(entry_point, "_service", None):  # An earlier test may have initialized it.
                service.initialized = False
            return entry_point
        framework = estimators.BY_ENTRYPOINT.get(self._context.model.settings.entrypoint or "")
        if not framework:
            return loader.import_handler(self._context)
        steps = loader.import_handler(self._context) if Path("model.py").is_file() else None
        wrapped.worker_state.context, wrapped.worker_state.module = self._context, steps
        module = ModuleType("tabular")
        vars(module)["handle"] = wrapped.TabularHandler(framework).handle
        return module

    def _call(self, inputs: Input) -> Any:
        if inputs.function_name in (None, "handle", self._context.model.settings.handler):
            inputs.function_name = self.serving_properties["handler"]
            if not hasattr(self._module, inputs.function_name):  # The module has only formatters.
                setattr(self._module, inputs.function_name, wrapped.WrappedEntrypoint().handle)
        with contextlib.chdir(self._folder):
            result = getattr(self._module, str(inputs.function_name))(inputs)
            return asyncio.run(result) if inspect.iscoroutine(result) else result


def main() -> int:
    parser = argparse.ArgumentParser("python -m djl_python.test_model", description="Sends one request to a handler.")
    parser.add_argument("--model-dir", default=".")
    parser.add_argument("--entry-point", help="a .py file in that folder, or a module (default: model.py)")
    parser.add_argument("--handler", help="the function to call (default: handle)")
    parser.add_argument("--input", nargs="+", default=[], metavar="[KEY=]FILE", help="or the text itself")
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


run = main  # DJL's name
