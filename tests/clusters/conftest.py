"""What the tests of real schedulers share. scripts/test gives them namespaces of their own."""

import contextlib
import os
import socket
import subprocess
import time

import pytest


@pytest.fixture(autouse=True, scope="session")
def isolated():
    if os.getpid() != 1 or [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.exit("these tests change their network and mounts; run them with scripts/test")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


@pytest.fixture(scope="module")
def start_daemon():
    with contextlib.ExitStack() as stack:

        def start(*command):
            process = stack.enter_context(subprocess.Popen(command))
            stack.callback(process.kill)

        yield start


@pytest.fixture(scope="module")
def until():
    def wait(condition):
        deadline = time.monotonic() + 120
        while not (value := condition()):
            assert time.monotonic() < deadline, "the condition never held"
            time.sleep(0.1)
        return value

    return wait
