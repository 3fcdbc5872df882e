"""The tutorial and the README's example, run as the pages print them but for the port."""

import itertools
import os
import re
import runpy
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from support import PATIENCE, finish, script

ROOT = Path(__file__).parents[2]
TUTORIAL = ROOT / "docs/tutorial.md"


def programs(page, port):
    text = page.read_text().replace("127.0.0.1:29500", f"127.0.0.1:{port}")
    return re.findall(r"^```python\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)


@pytest.fixture
def python(tmp_path, stack, port):
    """Starts one of the tutorial's programs, in a folder that has them all."""
    for code in programs(TUTORIAL, port):
        (tmp_path / code.splitlines()[0].removeprefix("# ")).write_text(code)
    # A loaded machine must not look like a freeze.
    environment = os.environ | {"MANYWORLD_TIMEOUT": "30"}

    def start(name, *arguments):
        command = [sys.executable, "-u", tmp_path / name, *arguments]
        process = subprocess.Popen(command, env=environment, text=True, stdout=subprocess.PIPE)
        stack.enter_context(process)
        stack.callback(process.kill)
        deadline = threading.Timer(PATIENCE, process.kill)
        deadline.start()
        stack.callback(deadline.cancel)
        return process

    return start


@pytest.fixture
def read_until(python, tmp_path):
    """Reads a leader's lines up to a pattern. Each answer must be the next of the whole model."""
    model = runpy.run_path(str(tmp_path / "model.py"))
    numbers = itertools.count()

    def read(leader, pattern):
        for line in leader.stdout:
            if line.startswith("answer"):
                number = next(numbers)
                answer = model["model"](model["make_input"](number)).sum()
                assert line == f"answer {number}: {answer:.4f}\n"
            if re.search(pattern, line):
                return
        pytest.fail(f"the leader never printed {pattern!r}")

    return read


def test_one_process_prints_what_the_page_shows(python):
    output = python("model.py").stdout.read()
    assert f"$ python model.py\n{output}```" in TUTORIAL.read_text()


def test_the_leader_goes_on_with_a_new_worker(python, read_until):
    leader, worker = python("leader.py"), python("worker.py")
    read_until(leader, "answer 1:")
    worker.kill()
    read_until(leader, 'world "work": rank 1 lost')
    python("worker.py")
    read_until(leader, "answer")


def test_the_pipeline_survives_a_kill_and_a_drain(python, read_until):
    replicas = [python("replica.py", stage) for stage in "0011"]
    leader = python("pipeline.py")
    assert replicas[0].stdout.readline() == f"stage 0 has pid {replicas[0].pid}\n"
    read_until(leader, "replicas: 4,")
    replicas[2].kill()
    replicas[0].send_signal(signal.SIGTERM)
    read_until(leader, "replicas: 2, lost: 1,")
    assert replicas[0].wait() == 0
    read_until(leader, "replicas: 2, lost: 1,")


def test_the_readme_example_serves_one_worker_after_another(port):
    code = programs(ROOT / "README.md", port)[0]
    calm = {"env": os.environ | {"MANYWORLD_TIMEOUT": "30"}}
    workers = code + "worker('a')\nworker('b')"
    with script(code + "leader()", **calm), script(workers, **calm) as process:
        assert finish(process) == "[2. 2. 2.]\n" * 2
