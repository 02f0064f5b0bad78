"""The Kubernetes and SageMaker examples, against a real server. Neither platform is here: moto stands for SageMaker."""

from pathlib import Path

import boto3
import pytest
import yaml

from examples import sagemaker_deploy
from rollserve import container
from rollserve.config.deployment import Flags, load_deployment
from rollserve.frontend.server import DRAIN_S
from tests.support.server import scripted_model

ROOT = Path(__file__).parents[1]
DEPLOYMENT, SERVICE, BUDGET = yaml.safe_load_all((ROOT / "examples/kubernetes.yaml").read_text())
POD = DEPLOYMENT["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]
PROBES = [CONTAINER[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness", "liveness")]
ROLE = "arn:aws:iam::123456789012:role/sagemaker"
CREATE = ["create", "demo", "--image", "rollserve:1", "--role", ROLE]


def as_the_image_reads(environ, store):
    return load_deployment(Flags(defaults=container.defaults({"SM_MODEL_DIR": str(store)})), environ)


def test_the_manifest_fits_the_image(tmp_path):
    deployment = as_the_image_reads({entry["name"]: entry["value"] for entry in CONTAINER["env"]}, tmp_path)
    ((model,), (port,)) = deployment.models, CONTAINER["ports"]
    assert (model.settings.model_id, model.settings.notes) == (CONTAINER["env"][0]["value"], ())
    assert port["containerPort"] == deployment.server.inference_address.port
    assert {probe["port"] for probe in PROBES} == {SERVICE["spec"]["ports"][0]["targetPort"]} == {port["name"]}
    assert f"\nARG RUN_AS={POD['securityContext']['runAsUser']}\n" in (ROOT / "Dockerfile").read_text()
    labels = DEPLOYMENT["spec"]["template"]["metadata"]["labels"]
    assert SERVICE["spec"]["selector"] == BUDGET["spec"]["selector"]["matchLabels"] == labels


def test_the_grace_period_outlasts_the_drain():
    _, sleep_s = CONTAINER["lifecycle"]["preStop"]["exec"]["command"]
    assert POD["terminationGracePeriodSeconds"] >= int(sleep_s) + DRAIN_S + 5


def test_the_probes_pass_only_once_the_model_serves_and_need_no_key(start, tmp_path):
    (scripted_model(tmp_path) / "block-loading").touch()
    server = start(tmp_path, env={"SERVING_API_KEY": "secret"}, wait=False)
    assert [server.get(probe["path"]).status for probe in PROBES] == [503] * 3
    (tmp_path / "block-loading").unlink()
    server.wait_until_ready()
    assert [server.get(probe["path"]).status for probe in PROBES] == [200] * 3


@pytest.fixture
def sagemaker(aws):
    return boto3.Session().client("sagemaker")


def test_an_endpoint_is_created_asked_and_deleted(sagemaker, echo, monkeypatch, capsys, tmp_path):
    sagemaker_deploy.main([*CREATE, "--model", "org/name", "--env", "OPTION_QUANTIZE=int8"])
    assert sagemaker.describe_endpoint(EndpointName="demo")["EndpointStatus"] == "InService"
    environ = sagemaker.describe_model(ModelName="demo")["PrimaryContainer"]["Environment"]
    (model,) = as_the_image_reads(environ, tmp_path).models
    assert (model.settings.model_id, model.settings.quantize) == ("org/name", "int8")

    monkeypatch.setenv("AWS_ENDPOINT_URL_SAGEMAKER_RUNTIME", echo.url)
    sagemaker_deploy.main(["ask", "demo", "Grüße, 世界"])
    assert capsys.readouterr().out.endswith("\nGrüße, 世界\n")

    sagemaker_deploy.main(["delete", "demo"])
    assert sagemaker.list_endpoints()["Endpoints"] == sagemaker.list_models()["Models"] == []
    assert sagemaker.list_endpoint_configs()["EndpointConfigs"] == []


@pytest.mark.parametrize(
    ("given", "source"),
    [
        ("s3://bucket/model.tar.gz", ("s3://bucket/model.tar.gz", "S3Object", "Gzip")),
        ("s3://bucket/model", ("s3://bucket/model/", "S3Prefix", "None")),
    ],
)
def test_a_model_in_s3_is_left_for_sagemaker_to_fetch(sagemaker, given, source):
    sagemaker_deploy.main([*CREATE, "--model", given])
    primary = sagemaker.describe_model(ModelName="demo")["PrimaryContainer"]
    sagemaker_deploy.main(["delete", "demo"])
    assert (tuple(primary["ModelDataSource"]["S3DataSource"].values()), primary["Environment"]) == (source, {})


@pytest.mark.parametrize(("instance", "is_set"), [("ml.g4dn.xlarge", True), ("ml.c5.xlarge", False)])
def test_a_gpu_instance_gets_a_host_with_cuda_13(sagemaker, instance, is_set):
    sagemaker_deploy.main([*CREATE, "--model", "org/name", "--instance-type", instance])
    (variant,) = sagemaker.describe_endpoint_config(EndpointConfigName="demo")["ProductionVariants"]
    sagemaker_deploy.main(["delete", "demo"])
    assert variant.get("InferenceAmiVersion") == ("al2023-ami-sagemaker-inference-gpu-4-1" if is_set else None)


def test_delete_clears_away_a_failed_create(sagemaker):
    with pytest.raises(SystemExit, match=r"ml\.none"):
        sagemaker_deploy.main([*CREATE, "--model", "org/name", "--instance-type", "ml.none"])
    assert len(sagemaker.list_models()["Models"]) == 1
    with pytest.raises(SystemExit, match="1"):
        sagemaker_deploy.main(["delete", "demo"])
    assert sagemaker.list_models()["Models"] == []
