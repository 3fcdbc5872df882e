"""What the tests of the package share: worlds in this process, and scripts in others."""

import contextlib
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import manyworld as mw

PATIENCE = 60
# A loaded machine must not look like a freeze.
CALM = {"timeout": 30}
BUILD = Path(mw._core.__file__).parents[2]

PRELUDE = """
import asyncio, os, signal, sys, threading, time
import numpy as np
import manyworld as mw
"""


@contextlib.contextmanager
def formed(size, **options):
    """Every rank of one world, each with a manager of its own."""
    with contextlib.ExitStack() as stack:
        worlds = []
        for rank in range(size):
            manager = stack.enter_context(mw.WorldManager())
            address = worlds[0].address if worlds else "127.0.0.1:0"
            worlds.append(manager.join("w", rank, size, address, **CALM | options))
        for world in worlds:
            world.wait_ready(timeout=PATIENCE).wait()
        yield worlds


@contextlib.contextmanager
def script(code, *arguments, **options):
    """Runs `code` in a new interpreter, which is killed if it outlives the block."""
    command = [sys.executable, "-u", "-c", PRELUDE + textwrap.dedent(code), *map(str, arguments)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(process):
    """Its output, once it has ended with status 0 and nothing on standard error."""
    output, errors = process.communicate(timeout=PATIENCE)
    assert (process.returncode, errors) == (0, ""), errors
    return output


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)
