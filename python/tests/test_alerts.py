"""The manual's alerts: in step with their rules file, and under promtool and a real Prometheus."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from manyworld.serving import Pool

ROOT = Path(__file__).parents[2]
RULES_FILE = ROOT / "examples/serving/alerts.yml"
RULES_TEST = ROOT / "examples/serving/alerts_test.yml"
# The namespace of processes ends Prometheus and the replicas with the script, however that ends.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]


def rules():
    (group,) = yaml.safe_load(RULES_FILE.read_text())["groups"]
    return group["rules"]


def need(program):
    if not shutil.which(program) and not os.environ.get("MANYWORLD_REQUIRE_PROMTOOL"):
        pytest.skip(f"it needs {program}")


def run(*command):
    done = subprocess.run(command, text=True, capture_output=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_manual_lists_the_rules():
    manual = (ROOT / "docs/metrics.md").read_text()
    listed = re.findall(r"^\| `(Manyworld\w+)` \|[^|]+\| ?(\w*) \|", manual, re.MULTILINE)
    assert listed == [(rule["alert"], rule.get("for", "")) for rule in rules()]


def test_the_rules_use_metrics_that_a_pool_has():
    with Pool("127.0.0.1:0") as pool:
        families = set(re.findall(r"^# TYPE (\w+)", pool.metrics(), re.MULTILINE))
    used = re.findall(r"(manyworld_\w+?)(?:_bucket|_count)?\b", RULES_FILE.read_text())
    assert used and set(used) <= families


def test_promtool_sees_every_alert_fire():
    need("promtool")
    run("promtool", "test", "rules", RULES_TEST)
    tests = yaml.safe_load(RULES_TEST.read_text())["tests"]
    checks = [check for test in tests for check in test["alert_rule_test"]]
    fired = {check["alertname"] for check in checks if check.get("exp_alerts")}
    assert fired == {rule["alert"] for rule in rules()}


def test_a_real_prometheus_alerts_in_an_outage(tmp_path):
    need("prometheus")
    if subprocess.run([*ISOLATED, "true"], capture_output=True).returncode != 0:
        pytest.skip("this process may not make namespaces")
    hurried = [
        rule | {"for": "400ms", "expr": rule["expr"].replace("[1m]", "[2s]")} for rule in rules()
    ]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "a", "rules": hurried}]}))

    output = run(*ISOLATED, sys.executable, Path(__file__).with_name("scraped_outage.py"), tmp_path)
    assert dict(map(json.loads, output.splitlines())) == {
        "healthy": {},
        "outage": {
            "ManyworldPoolNotReady": None,
            "ManyworldStageEmpty": "1",
            "ManyworldRequestsStuck": None,
        },
        "healed": {},
        "closed": {"ManyworldLeaderDown": None},
    }
