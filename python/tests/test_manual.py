"""The README and docs/: their links, and the samples that tests/docs/ does not compile."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from support import BUILD

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

# tests/docs/ has cpp and tests/embedding/ has cmake. `text` and `console` show output.
LANGUAGES = {"cpp", "cmake", "python", "sh", "promql", "text", "console"}

# The names that the Python samples use without defining them.
CONTEXT = """
import torch

ids: torch.Tensor
tensor: torch.Tensor

def layers(input: torch.Tensor) -> torch.Tensor: ...
"""


class Sample(NamedTuple):
    page: Path
    line: int
    language: str
    code: str

    def __str__(self):
        return f"{self.page.relative_to(ROOT)}:{self.line}"


def samples(language=None):
    for page in PAGES:
        text = page.read_text()
        for found in FENCE.finditer(text):
            if language in (None, found[1]):
                yield Sample(page, text.count("\n", 0, found.start(2)) + 1, found[1], found[2])


def prose(page):
    return FENCE.sub("", page.read_text())


def run(*command, **options):
    done = subprocess.run(command, cwd=ROOT, text=True, capture_output=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_no_sample_escapes_the_checks():
    assert [str(sample) for sample in samples() if sample.language not in LANGUAGES] == []
    for page in PAGES:
        stray = re.search(r"(```|~~~|\n\n(    |\t)).*", prose(page))
        assert not stray, f"{page}: code needs an unindented ``` fence that names its language"


def test_python_samples_fit_the_stubs(tmp_path):
    (tmp_path / "context.pyi").write_text(CONTEXT)
    head = "# mypy: allow-untyped-defs, allow-untyped-calls\nfrom context import *"
    for sample in samples("python"):
        # Padded, so that an error has the page's line number.
        code = head + "\n" * (sample.line - 2) + sample.code
        compile(code, str(sample.page), "exec")
        # The tutorial's programs name their files, and import each other.
        named = re.match(r"# (\w+\.py)\n", sample.code)
        (tmp_path / (named[1] if named else f"{sample.page.stem}_{sample.line}.py")).write_text(
            code
        )
    # It shares its cache with scripts/lint, so only the first of the two reads torch.
    run(sys.executable, "-m", "mypy", *tmp_path.iterdir())


@pytest.mark.parametrize("sample", list(samples("sh")), ids=str)
def test_shell_samples_use_real_files_and_flags(sample):
    run("bash", "-n", input=sample.code)
    for line in sample.code.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        for word in words:
            if word.startswith(("scripts/", "examples/", "benchmarks/")):
                assert (ROOT / word).exists(), line
        if words and words[0] in ("manyworld", "build/bin/manyworld"):
            known = run(BUILD / "bin/manyworld", words[1], "--help")
            own = words[: words.index("--")] if "--" in words else words
            flags = {word for word in own if word.startswith("-")}
            assert flags <= set(re.findall(r"-[-\w]+", known)), line


@pytest.mark.parametrize("sample", list(samples("promql")), ids=str)
def test_queries_parse(sample, tmp_path):
    if not shutil.which("promtool") and not os.environ.get("MANYWORLD_REQUIRE_PROMTOOL"):
        pytest.skip("it needs promtool")
    queries = [line for line in sample.code.splitlines() if not line.startswith("#")]
    rules = [{"alert": f"sample{n}", "expr": query} for n, query in enumerate(queries)]
    (tmp_path / "rules").write_text(json.dumps({"groups": [{"name": "manual", "rules": rules}]}))
    run("promtool", "check", "rules", tmp_path / "rules")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            anchors = [re.sub(r"[^-\w ]", "", h.lower()).replace(" ", "-") for h in headings]
            assert anchor in anchors, link


def plot(*arguments):
    command = [sys.executable, ROOT / "benchmarks/plot.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_the_plots_can_be_drawn_from_the_results(tmp_path):
    plots = ROOT / "docs/plots"
    run = plot(plots / "results.jsonl", "--plots", tmp_path)
    assert run.returncode == 0, run.stderr
    assert {p.name for p in tmp_path.iterdir()} == {p.name for p in plots.glob("*.svg")}
    row = next(line for line in run.stdout.splitlines() if line.startswith("| Open MPI, `shm`"))
    at_4_mib = row.split(" | ")[3]
    assert f"| {at_4_mib} |" in (ROOT / "docs/performance.md").read_text()


def test_plotting_names_the_line_that_is_not_a_result(tmp_path):
    (tmp_path / "results").write_bytes(b"\n\xff\xfe{\n")
    run = plot(tmp_path / "results")
    assert run.returncode == 1
    assert "results:2: not a line of manyworld_bench --json" in run.stderr
