"""The life of the interpreter: its exit, Ctrl-C, a held GIL, and forks."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import manyworld as mw
from support import CALM, PATIENCE, eventually, finish, script


@pytest.fixture
def host(manager):
    return manager.join("w", 0, 2, "127.0.0.1:0", **CALM)


def test_a_script_ends_with_work_callbacks_and_threads_pending(host):
    code = """
        def busy(_):
            started.release()
            while True:
                time.sleep(0.001)

        def poll():
            started.release()
            while True:
                idle.wait_for(0.001)

        started = threading.Semaphore(0)
        manager = mw.WorldManager(on_event=lambda event: None)
        world = manager.join("w", 1, 2, sys.argv[1], timeout=30)
        idle = world.recv_into(np.zeros(5), 0, tag=1)
        world.recv(0, tag=2, allocator=np.empty).add_done_callback(lambda _: print("called"))
        threading.Thread(target=poll, daemon=True).start()

        stuck = mw.WorldManager()
        stuck.join("alone", 0, 1).wait_ready().add_done_callback(busy)
        started.acquire(), started.acquire()
        stuck.close(timeout=0)

        async def forget():
            asyncio.ensure_future(world.recv(0, tag=3))
            await world.wait_ready()

        asyncio.run(forget())
        world.send(np.arange(1_000_000), 0)
    """
    with script(code, host.address) as process:
        assert host.recv(1, timeout=PATIENCE).wait().tensor.numpy()[-1] == 999_999
        assert finish(process) == "called\n"
    with pytest.raises(mw.PeerLeftError):
        host.recv(1).wait()


@pytest.mark.parametrize(
    "blocking", ["world.wait_ready().wait()", "world.recv(1).wait()", "asyncio.run(receive())"]
)
def test_ctrl_c_interrupts(blocking):
    code = f"""
        async def receive():
            await world.recv(1)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        world = mw.WorldManager().join("w", 0, 2, "127.0.0.1:0")
        delays = []
        while len(delays) < 20 and not any(delay < 0.1 for delay in delays):
            def interrupt():
                global sent
                sent = time.monotonic()
                os.kill(os.getpid(), signal.SIGINT)
            try:
                threading.Timer(0.06, interrupt).start()
                {blocking}
            except KeyboardInterrupt:
                delays.append(time.monotonic() - sent)
        print(min(delays) < 0.1, world.status().peers[0].pending_receives)
    """
    with script(code) as process:
        assert finish(process) == "True 0\n"


def test_a_held_gil_loses_no_peer_and_lets_a_world_form_again(manager):
    """The GIL is held for three timeouts, or for MANYWORLD_TEST_GIL_SECONDS."""
    code = """
        import ctypes
        kinds = []
        manager = mw.WorldManager(on_event=lambda event: kinds.append(event.kind))
        steady = manager.join("steady", 0, 2, "127.0.0.1:0", timeout=1)
        healing = manager.join("healing", 0, 2, steady.address, timeout=1)
        print(steady.address)
        steady.wait_ready().wait(), healing.wait_ready().wait()
        steady.send(np.ones(1_000_000), 1), steady.send(np.ones(1_000_000), 1)
        libc = ctypes.PyDLL(None)  # Its calls keep the GIL.
        libc.write(1, b"holding\\n", 8), libc.getchar()
        time.sleep(0)
        print(*(world.status().peers[0].counters.sessions for world in (steady, healing)))
    """
    seconds = float(os.environ.get("MANYWORLD_TEST_GIL_SECONDS", 3))
    with script(code) as process:
        address = process.stdout.readline().strip()
        steady = manager.join("steady", 1, 2, address, timeout=1)
        healing = manager.join("healing", 1, 2, address, timeout=1)
        assert process.stdout.readline() == "holding\n"
        for _ in range(2):
            assert steady.recv(0, timeout=PATIENCE).wait().tensor.numpy().all()
        healing.leave().wait()
        manager.join("healing", 1, 2, address, timeout=1).wait_ready(timeout=PATIENCE).wait()
        assert not steady.recv(0).wait_for(seconds)
        assert process.communicate("\n", timeout=PATIENCE) == ("1 2\n", "")


def test_a_forked_child_gets_typed_errors_and_leaves_its_parent_alone(host):
    code = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        manager = mw.WorldManager(on_event=lambda event: None)
        world = manager.join("w", 1, 2, sys.argv[1], timeout=30)
        world.wait_ready().wait()
        pending = world.recv_into(np.zeros(1), 0)
        if os.fork() == 0:
            for call in (pending.wait, world.send([], 0).wait, lambda: manager.join("x", 0, 1)):
                try:
                    call()
                except mw.ForkedError:
                    print("forked")
            mw.WorldManager().join("own", 0, 1).wait_ready().wait()
            sys.exit()
        print(os.wait()[1])
        world.send(np.ones(1), 0).wait()
        print(pending.wait().tensor.numpy())
    """
    with script(code, host.address) as process:
        host.recv(1, timeout=PATIENCE).wait()
        host.send(np.array([4.0]), 1).wait()
        assert finish(process) == "forked\n" * 3 + "0\n[4.]\n"


@pytest.mark.parametrize("start", ["send()", "threading.Timer(0.05, send).start()"])
def test_a_multiprocessing_child_finishes_its_sends_and_says_goodbye(host, start):
    code = f"""
        import multiprocessing

        def child():
            world = mw.WorldManager().join("w", 1, 2, sys.argv[1], timeout=30)
            world.wait_ready().wait()
            send = lambda: world.send(np.ones(1_000_000), 0)
            {start}

        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        sys.exit(process.exitcode)
    """
    with script(code, host.address) as process:
        assert host.recv(1, timeout=PATIENCE).wait().tensor.numpy().all()
        with pytest.raises(mw.PeerLeftError):
            host.recv(1).wait()
        finish(process)


def test_a_frozen_peer_is_lost_and_logged(manager, caplog):
    world = manager.join("w", 0, 2, "127.0.0.1:0", timeout=0.3)
    code = "mw.WorldManager().join('w', 1, 2, sys.argv[1], timeout=0.3); input()"
    with script(code, world.address) as process:
        world.wait_ready(timeout=PATIENCE).wait()
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(mw.PeerLostError, match="silent"):
            world.recv(1).wait()
    eventually(lambda: any(r.name == "manyworld" and "rank 1" in r.message for r in caplog.records))


def test_the_demo_heals():
    command = [sys.executable, "-m", "manyworld.demo"]
    output = subprocess.check_output(command, text=True, timeout=PATIENCE)
    before, after = output.split("killing pid")
    assert "left: received [0 0 0 0]" in before and "left: received [0 0 0 0]" in after
    assert "right: received" in after and "healed" in after


def test_the_demo_ends_quietly_when_its_reader_has_gone():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as output:
        command = [sys.executable, "-m", "manyworld.demo"]
        done = subprocess.run(command, stdout=output, stderr=subprocess.PIPE, timeout=PATIENCE)
    assert (done.returncode, done.stderr) == (128 + signal.SIGPIPE, b"")


def test_a_command_that_may_not_be_run_says_what_to_do(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/manyworld").touch()
    code = "import sys, manyworld.__main__ as m; m._core.__file__ = sys.argv[1]; m.main()"
    command = [sys.executable, "-c", code, tmp_path / "_core.so"]
    done = subprocess.run(command, text=True, capture_output=True, timeout=PATIENCE)
    assert done.returncode == 1 and done.stderr.startswith("manyworld: cannot run")
    assert "chmod +x" in done.stderr
