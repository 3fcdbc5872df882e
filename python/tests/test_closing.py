"""What closing waits for, and how it says that something was cut off."""

import asyncio
import logging
import signal

import numpy as np
import pytest

import manyworld as mw
from support import CALM, PATIENCE, eventually, script

LARGE = 1 << 20


def owe(manager, **options):
    """A world with one dropped send, for a rank that never joins."""
    world = manager.join("w", 0, 2, "127.0.0.1:0", **{"transfer_timeout": 0.02} | options)
    world.send(np.zeros(4), 1)
    return world


def errors_in(caplog):
    return [record.message for record in caplog.records if record.levelno == logging.ERROR]


def end_world_block(manager, body):
    with owe(manager):
        body()


def end_manager_block(manager, body):
    with manager:
        owe(manager)
        body()


def end_async_world_block(manager, body):
    async def block():
        async with owe(manager):
            body()

    asyncio.run(block())


def end_async_manager_block(manager, body):
    async def block():
        async with manager:
            owe(manager)
            body()

    asyncio.run(block())


BLOCKS = [end_world_block, end_manager_block, end_async_world_block, end_async_manager_block]


@pytest.mark.parametrize("end_block", BLOCKS)
def test_a_block_raises_what_it_cuts_off(manager, end_block, caplog):
    with pytest.raises(mw.TimeoutError, match="1 send to rank 1 was cut off"):
        end_block(manager, lambda: None)
    manager.close()
    assert errors_in(caplog) == []


@pytest.mark.parametrize("end_block", BLOCKS)
def test_a_block_that_is_raising_logs_it(manager, end_block, caplog):
    with pytest.raises(ZeroDivisionError):
        end_block(manager, lambda: 1 / 0)
    manager.close()
    [line] = errors_in(caplog)
    assert "1 send to rank 1 was cut off" in line


def test_close_raises_and_has_closed(manager):
    world = owe(manager, transfer_timeout=PATIENCE)
    with pytest.raises(mw.TimeoutError, match="the time for leaving was up"):
        manager.close(timeout=0)
    assert world.status().peers[0].counters.sends_lost == 1
    manager.close()


def test_the_exit_logs_it_for_every_manager():
    code = """
        for name in "ab":
            world = mw.WorldManager().join(name, 0, 2, "127.0.0.1:0", transfer_timeout=0.02)
            world.send(np.zeros(4), 1)
    """
    with script(code) as process:
        errors = process.communicate(timeout=PATIENCE)[1]
    assert errors.count("1 send to rank 1 was cut off") == 2
    assert "Traceback" not in errors


@pytest.mark.parametrize(
    "ending",
    [
        "manager.close()",
        "with world: pass",
        "asyncio.run(end(world))",
        "asyncio.run(end(manager))",
        "",
    ],
)
def test_ctrl_c_interrupts_it(manager, ending):
    host = manager.join("w", 0, 2, "127.0.0.1:0", **CALM)
    code = f"""
        async def end(owner):
            # This makes any signal wake the loop. Without it, asyncio itself misses one that comes
            # just before it sleeps.
            asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, print)
            async with owner:
                pass

        def report_leaving():
            while world.status().closed is None:
                time.sleep(0.002)
            print("leaving")

        signal.signal(signal.SIGINT, signal.default_int_handler)
        manager = mw.WorldManager()
        world = manager.join("w", 1, 2, sys.argv[1], timeout={10 * PATIENCE})
        world.wait_ready().wait()
        world.send(np.zeros({LARGE}), 0)
        threading.Thread(target=report_leaving, daemon=True).start()
        {ending}
    """
    with script(code, host.address) as process:
        assert process.stdout.readline() == "leaving\n"
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=PATIENCE)[1]
    assert errors.count("1 send to rank 0 was cut off") == 1
    assert ("KeyboardInterrupt" in errors) == bool(ending)


def test_a_buffer_can_be_refilled_after_a_dropped_send_unless_it_is_borrowed(pair):
    host, member = pair
    buffer = np.zeros(LARGE, np.uint8)
    for value, borrow in ((1, False), (2, False), (3, True)):
        buffer[:] = value
        member.send(buffer, 0, borrow=borrow)
    buffer[:] = 9
    for value in (1, 2, 9):
        assert (host.recv(1, timeout=PATIENCE).wait().tensor.numpy() == value).all()


def test_a_sender_that_never_waits_reaches_a_restarted_peer(manager):
    with mw.WorldManager() as first:
        address = first.join("w", 0, 2, "127.0.0.1:0", **CALM).address
        world = manager.join("w", 1, 2, address, **CALM)
        world.wait_ready(timeout=PATIENCE).wait()
    eventually(lambda: not world.status().ready)
    with mw.WorldManager() as second:
        host = second.join("w", 0, 2, address, **CALM)
        world.wait_connected(0, timeout=PATIENCE).wait()
        works = [world.send(np.array([i]), 0) for i in range(50)]
        assert all(work.done() for work in works)
        del works
        for i in range(50, 100):
            world.send(np.array([i]), 0)
        received = [host.recv(1, timeout=PATIENCE).wait().tensor.numpy()[0] for _ in range(100)]
        assert received == list(range(100))
        with pytest.raises(mw.PeerLeftError):
            world.send(np.array([-1]), 0).wait()
