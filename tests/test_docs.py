import re
import subprocess
import sys
from pathlib import Path

import pytest

from docs import update
from tests.support.models import SMOLLM

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(command, id=f"{page.name}-{index}")
    for page in PAGES
    for index, command in enumerate(re.findall(r"```sh\n(curl .*?)```", page.read_text(), re.DOTALL))
]


def python_example(page, containing):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    (block,) = (block for block in blocks if containing in block)
    return block


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_settings_tables_are_current():
    page = update.PAGE.read_text()
    assert page == update.updated(page), "run: python docs/update.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    targets = [(page.parent / path if path else page, anchor) for path, anchor in links]
    assert [target for target, _ in targets if not target.exists()] == []
    assert [(target.name, anchor) for target, anchor in targets if anchor and anchor not in anchors(target)] == []


@pytest.mark.parametrize("command", EXAMPLES)
def test_curl_examples_answer(smollm, command):
    command = command.replace("http://127.0.0.1:8080", smollm.url).replace("curl ", "curl --fail-with-body ")
    output = subprocess.check_output(["sh", "-c", command], text=True)
    assert ("Paris" if "capital of France" in command else "{") in output


@pytest.mark.parametrize(("page", "client"), [("api.md", "boto3"), ("openai.md", "OpenAI")])
def test_client_examples_answer(smollm, monkeypatch, page, client):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    source = python_example(page, client).replace("http://127.0.0.1:8080", smollm.url)
    assert "Paris" in subprocess.check_output([sys.executable, "-c", source], text=True)


@pytest.mark.parametrize(
    ("containing", "setting", "body", "expected"),
    [
        ("greeting", "option.greeting=Hi", {"name": "Ada"}, b"Hi, Ada"),
        ("binary_encode", "", {"inputs": "a b"}, b"a\nb\n"),
        (
            "HuggingFaceService",
            f"option.model_id={SMOLLM}",
            {"inputs": "The capital of France is", "parameters": {"max_new_tokens": 1}},
            b"Paris",
        ),
    ],
    ids=["plain", "rolling", "wrapping"],
)
def test_handler_examples_answer(deploy, containing, setting, body, expected):
    model = deploy({"model.py": python_example("handlers.md", containing), "serving.properties": setting})
    assert [expected in reply.body for reply in model.together([body, body])] == [True, True]
