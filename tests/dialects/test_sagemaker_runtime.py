"""boto3's sagemaker-runtime client and LangChain's endpoint class, pointed at a local server."""

import json

import boto3
import botocore.config
import botocore.exceptions
import pytest

from examples.stream_client import texts
from tests.support.deploy import djl
from tests.support.mocks import DUMMY_AWS

ATTRIBUTES = "X-Amzn-SageMaker-Custom-Attributes"
HANDLER = f"""
    def chunks(fails):
        yield "a"
        yield str(1 / (not fails))

    def handle(inputs):
        if not inputs.is_empty():
            output = Output().add_property("{ATTRIBUTES}", "got=" + inputs.get_property("trace"))
            output.add_property("Content-Type", inputs.get_property("Accept"))
            return output.add_stream_content(chunks(inputs.get_as_string() == "fail"), None)
"""


@pytest.fixture(autouse=True)
def dummy_keys(monkeypatch):
    for name, value in DUMMY_AWS.items():
        monkeypatch.setenv(name, value)


def runtime(server):
    config = botocore.config.Config(retries={"total_max_attempts": 1})
    return boto3.Session().client("sagemaker-runtime", endpoint_url=server.url, config=config)


def request(inputs, **fields):
    return {
        "EndpointName": "my-endpoint",
        "ContentType": "application/json",
        "Body": json.dumps({"inputs": inputs, **fields}),
    }


def parts(response):
    return (event["PayloadPart"]["Bytes"] for event in response["Body"])


def test_invoke_endpoint(echo):
    response = runtime(echo).invoke_endpoint(**request("one two"), CustomAttributes="accept_eula=true")
    assert (json.load(response["Body"]), response["ContentType"]) == ({"generated_text": "one two"}, "application/json")
    assert response["InvokedProductionVariant"] == "AllTraffic"
    collected = runtime(echo).invoke_endpoint(**request("one two", stream=True))
    assert "".join(texts([collected["Body"].read()])) == "one two"


def test_response_stream(echo):
    invoke = runtime(echo).invoke_endpoint_with_response_stream
    response = invoke(**request("one 😀", stream=True))
    assert (response["ContentType"], "".join(texts(parts(response)))) == ("application/jsonlines", "one 😀")
    assert list(parts(invoke(**request("one")))) == [b'{"generated_text":"one"}']


@pytest.mark.parametrize("operation", ["invoke_endpoint", "invoke_endpoint_with_response_stream"])
def test_a_refusal_is_a_model_error(echo, operation):
    client = runtime(echo)
    with pytest.raises(client.exceptions.ModelError, match=r"Received client error \(424\) from primary") as caught:
        getattr(client, operation)(**request("a", parameters={"top_k": 0.5}, stream=True))
    assert caught.value.response["OriginalStatusCode"] == 424
    assert "top_k" in json.loads(caught.value.response["OriginalMessage"])["error"]


def test_a_failure_in_mid_stream_is_a_model_stream_error(echo):
    stream = texts(parts(runtime(echo).invoke_endpoint_with_response_stream(**request("one two ERROR", stream=True))))
    assert [next(stream), next(stream)] == ["one", " two"]
    with pytest.raises(botocore.exceptions.EventStreamError, match="gave up") as caught:
        next(stream)
    assert caught.value.response["Error"]["Code"] == "ModelStreamError"


def test_a_custom_handler_among_several_with_custom_attributes(deploy):
    model, _ = deploy(djl(HANDLER)), deploy(djl(HANDLER))
    client, options = runtime(model.server), {"CustomAttributes": "trace=7", "Accept": "text/x-mine", "Body": "fine"}
    whole = client.invoke_endpoint(EndpointName="any", TargetModel=f"{model.name}.tar.gz", **options)
    stream = client.invoke_endpoint_with_response_stream(EndpointName=model.name, **options)
    assert (whole["Body"].read(), list(parts(stream))) == (b"a1.0", [b"a", b"1.0"])
    assert {(response["CustomAttributes"], response["ContentType"]) for response in (whole, stream)} == {
        ("got=7", "text/x-mine")
    }
    with pytest.raises(botocore.exceptions.EventStreamError, match="division by zero"):
        list(parts(client.invoke_endpoint_with_response_stream(EndpointName=model.name, **options | {"Body": "fail"})))
    with pytest.raises(client.exceptions.ValidationError, match="There is no model 'absent'"):
        client.invoke_endpoint(EndpointName="absent", **options)


def test_langchain(smollm):
    from langchain_aws.llms.sagemaker_endpoint import LLMContentHandler, SagemakerEndpoint

    class Lmi(LLMContentHandler):
        content_type = accepts = "application/json"

        def transform_input(self, prompt, model_kwargs):
            return json.dumps({"inputs": prompt, "parameters": model_kwargs}).encode()

        def transform_output(self, output):
            reply = json.loads(output.read() if hasattr(output, "read") else output)
            return reply["token"]["text"] if "token" in reply else reply["generated_text"]

    def model(**parameters):
        parameters["max_new_tokens"] = 3
        return SagemakerEndpoint(
            endpoint_name="e", client=runtime(smollm), content_handler=Lmi(), model_kwargs=parameters
        )

    assert model().invoke("The capital of France is") == " Paris. Paris"
    assert list(model(stream=True).stream("The capital of France is")) == [" Paris", ".", " Paris"]
