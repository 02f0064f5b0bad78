"""The example alert rules and dashboard, against promtool and a real server's metrics."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples/monitoring"
PROMTOOL = shutil.which("promtool", path=os.pathsep.join([os.environ["PATH"], str(ROOT / ".venv-prometheus/usr/bin")]))

PANELS = json.loads((EXAMPLES / "dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]
RULES = yaml.safe_load((EXAMPLES / "alerts.yml").read_text())["groups"][0]["rules"]

needs_promtool = pytest.mark.skipif(not PROMTOOL, reason="needs promtool")


def promtool(*arguments):
    done = subprocess.run([PROMTOOL, *arguments], capture_output=True, text=True, check=False)
    return done.returncode, done.stdout + done.stderr


@needs_promtool
def test_each_alert_fires_for_its_fault_and_none_for_a_healthy_server():
    code, output = promtool("test", "rules", EXAMPLES / "alerts_test.yml")
    assert code == 0, output
    assert all(rule["alert"] in (EXAMPLES / "alerts_test.yml").read_text() for rule in RULES)


@needs_promtool
def test_the_dashboards_queries_are_valid(tmp_path):
    rules = [{"record": f"q{n}", "expr": query.replace("$__rate_interval", "1m")} for n, query in enumerate(QUERIES)]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "panels", "rules": rules}]}))
    code, output = promtool("check", "rules", tmp_path / "rules.yml")
    assert (code, f"{len(QUERIES)} rules found" in output) == (0, True), output


def test_the_examples_use_only_metrics_that_the_server_has(echo):
    assert echo.invoke("Hello").status == 200
    offered = set(re.findall(r"^rollserve_\w+", echo.get("/metrics").body.decode(), re.MULTILINE))
    used = set(re.findall(r"rollserve_\w+", " ".join([*QUERIES, *(rule["expr"] for rule in RULES)])))
    assert used
    assert used <= offered
