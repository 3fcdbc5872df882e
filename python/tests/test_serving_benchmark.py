"""benchmarks/serving_models.py runs and reports. Its figures are not judged here."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARK = Path(__file__).parents[2] / "benchmarks" / "serving_models.py"


def run(*arguments):
    command = [sys.executable, BENCHMARK, "--quick", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_every_case_has_a_figure_and_a_target():
    pytest.importorskip("transformers")
    rows = [json.loads(line) for line in run("--json").splitlines()]
    assert {row["case"] for row in rows} == {
        "cpu",
        "embedding",
        "pause",
        "slow",
        "round-trip",
        "idle",
    }
    for row in rows:
        assert math.isfinite(row["result"]) and (row["at_most"] or row["at_least"]), row
        assert row["unit"] == "KiB" or min(row["value"], row["baseline"]) > 0, row


def test_one_case_is_described_with_its_target():
    what, figures = run("--case", "round-trip").splitlines()
    assert what.startswith("round-trip ")
    assert " us against " in figures and figures.endswith("the target of at most 1.3")
