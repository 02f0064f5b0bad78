"""Tensors in, tensors out: JSON, NDList, .npz and safetensors."""

import io
import zipfile
from typing import Any

import numpy as np
import safetensors.numpy
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from rollserve.bodies import arrays
from rollserve.bodies.ndlist import from_nd_list, to_nd_list
from rollserve.bodies.payloads import JSON, Payload, to_json
from rollserve.errors import InvalidRequestError
from rollserve.handlers import examples
from rollserve.handlers.backend import Response
from rollserve.protocol import Invocation

_ND_LIST, _NPZ, _SAFETENSORS = "tensor/ndlist", "tensor/npz", "tensor/safetensors"
_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "str"}  # for ONNX's names of types

Arrays = dict[str, Any]


def answer(session: Any, invocation: Invocation, *, stacks: bool) -> Response:
    """With `stacks`, a request and its reply have no axis for the batch."""
    payload = Payload(invocation.body, invocation.header("Content-Type") or _ND_LIST)
    inputs = _read(payload, session.get_inputs())
    outputs = run(session, {name: array[None] if stacks else array for name, array in inputs.items()})
    asked = (payload.media_type, Payload(b"", invocation.header("Accept") or _ND_LIST).media_type)
    media_type = next((offer for offer in (_NPZ, _SAFETENSORS, JSON) if offer in asked), _ND_LIST)
    body = _write({name: array[0] if stacks else array for name, array in outputs.items()}, media_type)
    return Response(body, headers={"Content-Type": media_type})


def example(session: Any, *, stacks: bool) -> str:
    """JSON can hold only one input."""
    inputs = session.get_inputs()
    return examples.for_array(inputs[0].shape[stacks:]) if len(inputs) == 1 else examples.NEEDS_A_FILE


def run(session: Any, inputs: Arrays) -> Arrays:
    try:
        outputs = session.run(None, inputs)
    except InvalidArgument as error:
        takes = ", ".join(f"{each.name}: {each.type} {each.shape}" for each in session.get_inputs())
        raise InvalidRequestError(f"The input does not fit the model, which takes {takes}. {error}") from error
    return {each.name: _as_array(output) for each, output in zip(session.get_outputs(), outputs, strict=True)}


def _read(payload: Payload, wanted: list[Any]) -> Arrays:
    """Arrays are matched with the model's inputs by name if they have names, and otherwise in order."""
    names, given_names = [each.name for each in wanted], list[str]()
    if payload.media_type == JSON:
        given = [_from_json(payload.json(), wanted[0].type)]
    elif payload.media_type == _SAFETENSORS:
        try:
            named = safetensors.numpy.load(payload.body)
        except (safetensors.SafetensorError, KeyError) as error:
            raise InvalidRequestError(f"The body is not a whole safetensors file ({error}).") from error
        given, given_names = list(named.values()), list(named)
    else:
        given = from_nd_list(payload.body)
        if payload.body.startswith(b"PK"):
            given_names = [name.removesuffix(".npy") for name in zipfile.ZipFile(io.BytesIO(payload.body)).namelist()]
    is_named = len(given) > 1 and not all(name.startswith("arr_") for name in given_names)
    if len(given) != len(names) or (is_named and set(given_names) != set(names)):
        raise InvalidRequestError(f"Send one array for each of the model's inputs: {', '.join(names)}.")
    return dict(zip(given_names if is_named else names, given, strict=True))


def _from_json(body: Any, onnx_type: str) -> Any:
    values = body.get("inputs", body.get("instances")) if isinstance(body, dict) else body
    name = onnx_type.removeprefix("tensor(").removesuffix(")")
    dtype = np.dtype(_NUMPY_NAMES.get(name, name))
    try:
        array = np.array(values, object if dtype.kind == "U" else None)
        if isinstance(values, list):
            return array if dtype.kind == "U" else array.astype(dtype, casting="same_kind")
    except (ValueError, TypeError):
        pass
    raise InvalidRequestError(f'Send a rectangular array of {dtype.name}, alone or as in {{"inputs": [[1, 2]]}}.')


def _as_array(output: Any) -> Any:
    """A classifier from scikit-learn gives its probabilities as one mapping for each row."""
    if isinstance(output, list) and output and isinstance(output[0], dict):
        return np.array([list(row.values()) for row in output], np.float32)
    return np.asarray(output)


def _write(outputs: Arrays, media_type: str) -> bytes:
    if media_type == JSON:
        pairs = [{"key": name, "value": arrays.as_lists(array)} for name, array in outputs.items()]
        return to_json({"predictions": pairs[0]["value"] if len(pairs) == 1 else pairs})
    if media_type == _SAFETENSORS:
        return safetensors.numpy.save(outputs)
    if media_type == _NPZ:
        np.savez(file := io.BytesIO(), **outputs)
        return file.getvalue()
    return bytes(to_nd_list(list(outputs.values())))
