"""Puts rollserve's image behind a SageMaker endpoint, asks it something, and takes it down again.

    python -m examples.sagemaker_deploy create NAME --image ECR_URI --role ROLE_ARN --model org/name
    python -m examples.sagemaker_deploy ask NAME "Once upon a time"
    python -m examples.sagemaker_deploy delete NAME

An endpoint is billed until it is deleted. The account and the region are those of your AWS configuration.
"""

import argparse
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import boto3
from botocore.exceptions import BotoCoreError, ClientError, WaiterError

from examples.stream_client import texts

STARTUP_TIMEOUT_S = 1800  # /ping is 503 until the model has been downloaded and loaded
GPU_HOST = "al2023-ami-sagemaker-inference-gpu-4-1"  # The image's torch needs CUDA 13, which older hosts lack.


def container(image: str, model: str, variables: Mapping[str, str]) -> dict[str, Any]:
    """SageMaker puts what is in S3 at /opt/ml/model, where the image looks. The server fetches a Hub model itself."""
    if not model.startswith("s3://"):
        return {"Image": image, "Environment": {"HF_MODEL_ID": model, **variables}}
    if model.endswith(".tar.gz"):
        source = {"S3Uri": model, "S3DataType": "S3Object", "CompressionType": "Gzip"}
    else:
        source = {"S3Uri": model.rstrip("/") + "/", "S3DataType": "S3Prefix", "CompressionType": "None"}
    return {"Image": image, "Environment": dict(variables), "ModelDataSource": {"S3DataSource": source}}


def create(name: str, role: str, instance_type: str, primary: dict[str, Any]) -> None:
    sagemaker = boto3.Session().client("sagemaker")
    variant = {
        "VariantName": "all",
        "ModelName": name,
        "InstanceType": instance_type,
        "InitialInstanceCount": 1,
        "ContainerStartupHealthCheckTimeoutInSeconds": STARTUP_TIMEOUT_S,
        # Replies differ greatly in length, so taking turns would load instances unevenly.
        "RoutingConfig": {"RoutingStrategy": "LEAST_OUTSTANDING_REQUESTS"},
    }
    if instance_type.startswith(("ml.g", "ml.p")):
        variant["InferenceAmiVersion"] = GPU_HOST
    sagemaker.create_model(ModelName=name, ExecutionRoleArn=role, PrimaryContainer=primary)
    sagemaker.create_endpoint_config(EndpointConfigName=name, ProductionVariants=[variant])
    sagemaker.create_endpoint(EndpointName=name, EndpointConfigName=name)
    try:
        sagemaker.get_waiter("endpoint_in_service").wait(EndpointName=name)
    except WaiterError as error:
        reason = error.last_response.get("FailureReason", error)
        sys.exit(f"{name} did not start: {reason}\nIts log is in CloudWatch, under /aws/sagemaker/Endpoints/{name}.")


def ask(name: str, prompt: str) -> Iterator[str]:
    body = {"inputs": prompt, "parameters": {"max_new_tokens": 64}, "stream": True}
    runtime = boto3.Session().client("sagemaker-runtime")
    response = runtime.invoke_endpoint_with_response_stream(
        EndpointName=name, ContentType="application/json", Body=json.dumps(body)
    )
    return texts(event["PayloadPart"]["Bytes"] for event in response["Body"])


def delete(name: str) -> bool:
    """Goes on past a failure, so that it also clears away what a failed `create` left. True if all three went."""
    sagemaker = boto3.Session().client("sagemaker")
    steps = {
        "EndpointName": sagemaker.delete_endpoint,
        "EndpointConfigName": sagemaker.delete_endpoint_config,
        "ModelName": sagemaker.delete_model,
    }
    is_complete = True
    for key, step in steps.items():
        try:
            step(**{key: name})
        except ClientError as error:
            print(error, file=sys.stderr)
            is_complete = False
    return is_complete


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    try:
        if options.command == "create":
            primary = container(options.image, options.model, dict(options.env))
            create(options.name, options.role, options.instance_type, primary)
            print(f"{options.name} is in service, and is billed until you delete it.")
        elif options.command == "ask":
            for text in ask(options.name, options.prompt):
                print(text, end="", flush=True)
            print()
        elif not delete(options.name):
            sys.exit(1)
    except (BotoCoreError, ClientError) as error:
        sys.exit(str(error))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    creating, asking, deleting = map(commands.add_parser, ("create", "ask", "delete"))
    for command in (creating, asking, deleting):
        command.add_argument("name", help="of the endpoint, and of its configuration and its model")
    creating.add_argument("--image", required=True, help="the image, built with RUN_AS=root, in this region's ECR")
    creating.add_argument("--role", required=True, help="the ARN of a SageMaker execution role")
    creating.add_argument("--model", required=True, help="a Hub id, or the s3:// URL of a folder or a .tar.gz")
    creating.add_argument("--instance-type", default="ml.c5.xlarge")
    creating.add_argument("--env", type=_variable, action="append", default=[], metavar="NAME=VALUE")
    asking.add_argument("prompt")
    return parser


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError("expected NAME=VALUE, such as OPTION_QUANTIZE=int8")
    return name, value


if __name__ == "__main__":
    main()
