import re
import subprocess
from pathlib import Path

import pytest

from docs import update

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(command, id=f"{page.name}-{index}")
    for page in PAGES
    for index, command in enumerate(re.findall(r"```sh\n(curl .*?)```", page.read_text(), re.DOTALL))
]


def test_the_settings_tables_are_current():
    page = update.PAGE.read_text()
    assert page == update.updated(page), "run: python docs/update.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("command", EXAMPLES)
def test_curl_examples_answer(smollm, command):
    command = command.replace("http://127.0.0.1:8080", smollm.url).replace("curl ", "curl --fail-with-body ")
    output = subprocess.check_output(["sh", "-c", command], text=True)
    assert ("Paris" if "capital of France" in command else "{") in output
