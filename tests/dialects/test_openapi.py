import subprocess
import sys
from pathlib import Path

from tests.support.routes import OPERATIONS, ROUTES
from tests.support.server import scripted_model


def test_the_document_and_the_docs_have_every_route():
    router = ROUTES.application().router
    served = {f"{route.method.replace('*', 'POST')} {route.resource.canonical}" for route in router.routes()}
    assert {route for route in served if not route.startswith(("HEAD", "GET /console"))} - {"POST /ping"} == set(
        OPERATIONS
    )
    docs = "".join(page.read_text() for page in Path(__file__).parents[2].glob("docs/*.md"))
    docs = docs.replace("[/{version}]", "").replace("[/models/{model}]", "")
    shortest = (
        route.removesuffix("/{version}").replace("/models/{model}/adapters", "/adapters") for route in OPERATIONS
    )
    assert [route for route in shortest if f"`{route}`" not in docs] == []


def test_schemathesis_finds_no_5xx(start, tmp_path):
    """It may not change models, which would load whatever folder it happened to name, as code."""
    echo = start(scripted_model(tmp_path / "model", chats=True))
    command = [str(Path(sys.executable).with_name("schemathesis")), "run", f"{echo.url}/openapi.json"]
    command += ["--checks=not_a_server_error", "--phases=fuzzing", "--seed=1", "--max-examples=15", "--no-color"]
    command += ["--suppress-health-check=all", "--exclude-name-regex=^(POST /models$|PUT |DELETE )"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-5000:]
    assert "Tested: 46" in result.stdout
