"""Formatters in the forms that people wrote, and the service classes, on a real model."""

import asyncio
import dataclasses
import json
import textwrap
import types
from pathlib import Path
from unittest import mock

import pytest

from djl_python.lmi_vllm.vllm_async_service import VLLMHandler
from djl_python.test_model import create_json_request, decode_encoded_output_binary
from rollserve.errors import StartupError
from rollserve.protocol import Failure, Invocation, Invoke, Ready
from rollserve.worker.djl.asynchronous import AsyncService
from rollserve.worker.djl.formatted import formatted_service
from rollserve.worker.djl.formatters import Formatters
from rollserve.worker.djl.loader import import_handler
from tests.support import models
from tests.support.deploy import djl, write
from tests.support.hosted import restoring
from tests.support.loading import context_for, load_backend

PROMPT, TEXT = "The capital of France is", " Paris. Paris"
BODY = {"inputs": PROMPT, "parameters": {"max_new_tokens": 3}}
IMPORTS = """
import json
from djl_python import Input
from djl_python.encode_decode import decode
from djl_python.input_parser import input_formatter
from djl_python.output_formatter import TextGenerationOutput
from djl_python.output_formatter import output_formatter
from djl_python.request_io import RequestOutput
from djl_python.request_io import TextInput
"""
MODEL = f"option.model_id={models.SMOLLM}"

NEW = """
@output_formatter
def write({signature}):
    sequence = request_output.sequences[request_output.best_sequence_index]
    {names} = sequence.get_next_token()
    return "<" * is_first + token.text + (">" + request_output.input.input_text) * is_last
"""
OLD = """
@output_formatter
def write(token, first_token, last_token, details, generated_text{more}):
    return "<" * first_token + (generated_text + ">" + "The capital of France is") * last_token
"""
WRITERS = {
    "annotated": NEW.format(signature="request_output: TextGenerationOutput", names="token, is_first, is_last"),
    "0.35": NEW.format(signature="request_output: 'RequestOutput'", names="token, index, is_first, is_last"),
    "bare": NEW.format(signature="request_output", names="token, is_first, is_last"),
    "stray self": NEW.format(signature="self, request_output: RequestOutput", names="token, is_first, is_last"),
    "0.26": OLD.format(more=""),
    "0.27": OLD.format(more=", id"),
}
READERS = {
    "stray self": """
        @input_formatter
        def read(self, input_item: Input, **kwargs) -> TextInput:
            body = decode(input_item, input_item.get_property("Content-Type"))
            request = TextInput()
            request.input_text = body.pop("prompt_text")
            request.parameters = {"max_new_tokens": 3, "return_full_text": False}
            assert kwargs["tokenizer"].eos_token and kwargs["model_config"].model_type == "llama"
            return request
    """,
    "bare": """
        @input_formatter
        def read(item):
            parameters = {"max_new_tokens": 3, "return_full_text": False}
            return TextInput(input_text=item.get_as_json()["prompt_text"], parameters=parameters)
    """,
    "async": """
        @input_formatter
        def read(payload, tokenizer=None):
            return {"inputs": payload["prompt_text"], "parameters": {"max_new_tokens": 3, "return_full_text": False}}
    """,
}


@pytest.fixture(scope="module", params=["auto", "disable"])
def serve(request):
    """Serves one request behind these formatters, with and without a rolling batch."""
    loaded = context_for(models.download(models.SMOLLM), OPTION_ROLLING_BATCH=request.param)
    backend = load_backend(loaded)

    def serve(source, body, **settings):
        context = dataclasses.replace(loaded, model=loaded.model.with_settings(**settings))
        text = body if isinstance(body, str) else json.dumps(body)
        module = types.ModuleType("model")
        exec(IMPORTS + textwrap.dedent(source), vars(module))
        service = formatted_service(backend, Formatters.of(module, context.model.settings), context)
        events = service.add(service.prepare(Invoke(1, Invocation(text.encode()))))
        while service.poll_timeout_s() is not None:
            events += service.step()
        assert [event.is_terminal for event in events] == [False] * (len(events) - 1) + [True]
        return "".join(event.message if isinstance(event, Failure) else event.body.decode() for event in events)

    serve.is_rolling = request.param == "auto"
    return serve


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("form", WRITERS)
def test_an_output_formatter_alone_is_applied(serve, form, stream):
    body = {"inputs": PROMPT, "parameters": {"max_new_tokens": 3, "return_full_text": False}, "stream": stream}
    assert serve(WRITERS[form], body) == f"<{TEXT}>{PROMPT}"


@pytest.mark.parametrize("form", READERS)
def test_input_formatters(serve, form):
    reply = {"generated_text": TEXT}
    assert json.loads(serve(READERS[form], {"prompt_text": PROMPT})) == (reply if serve.is_rolling else [reply])
    assert "The input formatter failed: KeyError: 'prompt_text'" in serve(READERS[form], {})


def test_an_async_style_output_formatter(serve):
    source = """
        @output_formatter
        def write(response):
            if isinstance(response, str):
                return response.upper()
            return {"text": response.choices[0].text if hasattr(response, "choices") else response[0]["generated_text"]}
    """
    assert json.loads(serve(source, BODY)) == {"text": TEXT if serve.is_rolling else PROMPT + TEXT}
    if serve.is_rolling:
        assert '"TEXT":" PARIS"' in serve(source, BODY | {"stream": True}).split("\n\n")[0]


def test_each_record_of_a_body_goes_through_the_formatters(serve):
    lines = "\n".join(json.dumps({"prompt_text": text}) for text in (PROMPT, "1, 2, 3,", PROMPT))
    replies = [json.loads(line) for line in serve(READERS["async"], lines).splitlines()]
    texts = [(reply[0] if isinstance(reply, list) else reply)["generated_text"] for reply in replies]
    assert texts == [TEXT, " 4,", TEXT]
    if serve.is_rolling:
        assert serve(WRITERS["annotated"], f"{json.dumps(BODY)}\n" * 2) == f"<{TEXT}>{PROMPT}\n" * 2
        assert serve(READERS["async"], f"{lines}\n{{}}").startswith("Line 4: The input formatter failed")


@pytest.mark.parametrize("serve", ["auto"], indirect=True)
def test_in_async_mode_a_formatter_gets_what_vllm_answers(serve):
    source = """
        @output_formatter
        def write(response):
            return {"chunk": response} if isinstance(response, str) else [response.model, response.choices[0].logprobs]
    """
    body = {"inputs": PROMPT, "parameters": {"max_new_tokens": 3, "temperature": 0, "details": True}}
    name, logprobs = json.loads(serve(source, body, compat="djl-0.36"))
    assert (name, "".join(logprobs["tokens"])) == ("lmi", TEXT)
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    for streamed in (body, chat):
        lines = serve(source, streamed | {"stream": True}, compat="djl-0.36").splitlines()
        first, *_, last = (json.loads(line)["chunk"] for line in lines)
        assert ("choices" in json.loads(first.removeprefix("data: ")), last) == (True, "data: [DONE]\n\n")


def test_a_formatter_that_raises_or_cannot_be_called(serve):
    assert "division by zero" in serve("@output_formatter\ndef write(output: RequestOutput): 1 / 0", BODY)
    with pytest.raises(StartupError, match=r"write\(a, b\) cannot be called"):
        serve("@output_formatter\ndef write(a, b): pass", BODY)


def test_the_example_and_openai_routes_beside_it(deploy):
    model = deploy(Path(__file__).parents[2] / "examples/formatter")
    assert model.post({"question": "What is the capital of France?"}).body.startswith(
        b"The capital of France is Paris."
    )
    body = {"model": model.name, "prompt": PROMPT, "temperature": 0, "max_tokens": 3}
    assert model.server.post("/v1/completions", body).json["choices"][0]["text"] == TEXT


WRAPPER = """
    from djl_python.huggingface import HuggingFaceService
    from djl_python.tensorrt_llm import TRTLLMService

    unused, service = TRTLLMService(), HuggingFaceService()

    def handle(inputs):
        if not service.initialized:
            service.initialize(inputs.get_properties() | {"max_model_len": 3000})
        return None if inputs.is_empty() else service.inference(inputs)
"""


def test_a_wrapped_service_under_a_rolling_batch(deploy):
    model = deploy(djl(WRAPPER, MODEL, "option.max_rolling_batch_size=2"))
    abandoned = model.send({"inputs": "a", "parameters": {"max_new_tokens": 10**6, "ignore_eos": True}, "stream": True})
    abandoned.first_line()
    whole, stream, long, bad = model.together([BODY, BODY | {"stream": True}, {"inputs": " a" * 3000}, {"inputs": 1}])
    abandoned.hang_up()
    assert (whole.headers["Content-Type"], whole.json) == ("application/json", {"generated_text": TEXT})
    assert (stream.headers["Content-Type"], stream.events[-1]["generated_text"]) == ("application/jsonlines", TEXT)
    assert (long.status, bad.status, "window is 3000" in long.json["error"]) == (424, 424, True)
    assert [reply.json for reply in model.together([BODY] * 3)] == [whole.json] * 3


def test_a_wrapped_service_in_a_dynamic_batch(deploy):
    model = deploy(djl(WRAPPER, MODEL, "batch_size=2", "max_batch_delay=60000"))
    short = {"inputs": [PROMPT], "parameters": {"max_new_tokens": 1}}
    assert [r.json for r in model.together([BODY, short])] == [
        [{"generated_text": PROMPT + t}] for t in (TEXT, " Paris")
    ]
    bad = [{"inputs": PROMPT, "parameters": {name: 1}} for name in ("first", "second")]
    assert [reply.status for reply in model.together([BODY, bad[0]])] == [200, 424]
    assert ["second" in reply.json["error"] for reply in model.together(bad)] == [False, True]


def test_an_async_handler_falls_back_to_the_built_in(deploy):
    source = """
        from djl_python.async_utils import create_non_stream_output

        async def handle(inputs):
            if not inputs.is_empty() and "mine" in inputs.get_as_json():
                return create_non_stream_output({"mine": True})
    """
    model = deploy(
        djl(
            source,
            MODEL,
            "option.entryPoint=djl_python.lmi_vllm.vllm_async_service",
            "option.rolling_batch=disable",
            "option.async_mode=true",
        )
    )
    assert [reply.json for reply in model.together([BODY, {"mine": 1}])] == [{"generated_text": TEXT}, {"mine": True}]
    body = {"model": model.name, "prompt": PROMPT, "max_tokens": 3, "temperature": 0}
    assert model.server.post("/v1/completions", body).json["choices"][0]["text"] == TEXT


@pytest.mark.parametrize(("warm_up", "loads_built_in"), [("None", True), ("Output()", False), ("1 / 0", False)])
def test_recent_djl_loads_the_built_in_only_if_the_warm_up_is_declined(tmp_path, warm_up, loads_built_in):
    files = djl(f"async def handle(inputs): return {warm_up}", "compat=djl-0.36")
    with restoring(write(tmp_path, files)):
        context = context_for(tmp_path)
        load_built_in = mock.Mock(return_value=mock.Mock(ready=Ready(1)))
        AsyncService(import_handler(context).handle, context, load_built_in).start(None)
    assert load_built_in.called == loads_built_in


def test_a_handler_may_await_the_service_of_async_mode(tmp_path):
    async def text_of(body):
        result = await service.inference(create_json_request(body))
        outputs = [output async for output in result] if body.get("stream") else [result]
        return "".join(decode_encoded_output_binary(output.content.values[0])["data"] for output in outputs)

    async def main():
        await service.initialize({"model_id": str(models.download(models.SMOLLM)), "sessions_path": str(tmp_path)})
        return await asyncio.gather(*map(text_of, (BODY, BODY | {"stream": True}, {"requestType": "NEW_SESSION"})))

    service = VLLMHandler()
    with restoring(tmp_path):
        whole, stream, session = asyncio.run(main())
    assert json.loads(whole) == {"generated_text": TEXT}
    assert "".join(json.loads(line)["token"]["text"] for line in stream.splitlines()) == TEXT
    assert json.loads(session)["result"] == f"Session {next(tmp_path.iterdir()).name} created"
