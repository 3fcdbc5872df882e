"""examples/sentiment_pipeline.py, with the real model."""

import importlib.util
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "sentiment_pipeline.py"

# Written for this test, and model-labelled.
SENTENCES = {
    "The soup was wonderful.": "POSITIVE",
    "A dreadful, boring evening that I would not wish on anybody.": "NEGATIVE",
    "I love this café.": "POSITIVE",
    "Awful.": "NEGATIVE",
    "\tThe staff were kind, and the view was lovely.": "POSITIVE",
}


def run(*arguments):
    command = [sys.executable, EXAMPLE, *arguments]
    return subprocess.run(command, capture_output=True, timeout=600, check=False)


@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")
def test_chaos_changes_no_label_and_no_logit(tmp_path):
    rows = [*SENTENCES.items()] * 4
    rows[3:3] = [("", "EMPTY"), ("  ", "EMPTY")]
    rows.append(("It was terrible. " * 200, "NEGATIVE"))
    text = tmp_path / "reviews.txt"
    text.write_bytes("\r\n".join(line for line, _ in rows).encode("utf-8-sig"))

    result = run(text, "--chaos", "--verify", "--batch=2")
    errors = result.stderr.decode()
    assert result.returncode == 0, errors
    assert result.stdout.decode() == "".join(f"{label}\t{line}\n" for line, label in rows)
    assert "1 over-long" in errors
    assert "0 of 21 labels differ" in errors
    counts = re.search(r"(\d+) killed, (\d+) frozen, (\d+) added; (\d+) retries", errors)
    assert all(int(count) > 0 for count in counts.groups()), errors
    assert re.search(r"^  killed: stage[01]-replica\d+", errors, re.MULTILINE), errors


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_utf_8_is_read_with_any_line_ending(tmp_path, encoding, newline):
    lines = ["café", "", "a form\ffeed"]
    (tmp_path / "text").write_bytes((newline.join(lines) + newline).encode(encoding))
    assert runpy.run_path(str(EXAMPLE))["read_lines"](str(tmp_path / "text")) == lines


def test_bad_input_is_named(tmp_path):
    (tmp_path / "binary").write_bytes(b"\x00\x01")
    (tmp_path / "text").write_text("Fine.\n")
    (tmp_path / "cp1252").write_bytes(("Fine.\n" * 5000 + "café").encode("cp1252"))
    (tmp_path / "utf-16").write_bytes("Fine.".encode("utf-16"))
    for arguments, cause in [
        ([tmp_path / "cp1252"], "is not UTF-8: line 5001 has the byte 0xe9"),
        ([tmp_path / "utf-16"], "is not UTF-8: line 1"),
        ([tmp_path / "missing"], "No such file"),
        ([tmp_path / "binary"], "not text"),
        ([tmp_path / "text", "--model", tmp_path / "missing"], "no folder"),
    ]:
        result = run(*arguments)
        assert (result.returncode, result.stdout) == (1, b"")
        assert cause in result.stderr.decode()
