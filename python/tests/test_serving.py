"""Pools and pipelines from Python, blocking and with asyncio."""

import asyncio
import logging
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import manyworld as mw
from manyworld.serving import HandlerFailedError, Pool, Replica, Reply, TooManyAttemptsError
from serving_support import lead, on_thread
from support import PATIENCE, eventually, finish, script

REPLICA = """
import os, signal, sys
from manyworld.serving import Replica

# A shell starts its background jobs with SIGINT ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)

def handle(request):
    if request.metadata == b"poison":
        os.kill(os.getpid(), signal.SIGKILL)
    if request.metadata == b"hold":
        print("holding", flush=True)
        sys.stdin.readline()
    return request

replica = Replica(sys.argv[1], timeout=60)
signal.signal(signal.SIGTERM, lambda *_: replica.drain())
replica.run(handle)
"""


def as_process(stack, pool):
    command = [sys.executable, "-c", REPLICA, pool.address]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    child = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
    stack.callback(child.kill)
    return child


def test_a_pipeline_passes_tensors_and_errors(stack):
    def describe(request):
        if request.tensor.numpy().sum() < 0:
            raise ValueError("a negative sum")
        return Reply(request.tensors, tag=7, metadata="done")

    pool = lead(stack, stages=2)
    on_thread(stack, pool, lambda m: "text" if m.tag == 1 else m.tensor.numpy() * 2)
    on_thread(stack, pool, describe, stage=1)
    with pytest.raises(HandlerFailedError, match="ValueError: a negative sum"):
        pool.submit(np.array([-1.0]), timeout=PATIENCE).wait()
    with pytest.raises(HandlerFailedError, match=r"TypeError.*str"):
        pool.submit(tag=1, timeout=PATIENCE).wait()
    result = pool.submit(np.arange(100_000), timeout=PATIENCE).wait()
    assert np.array_equal(result.tensor.numpy(), np.arange(100_000) * 2)
    assert (result.tag, result.metadata) == (7, b"done")
    assert [replica.stage for replica in pool.status().replicas] == [0, 1]


def test_bad_arguments_are_named(stack):
    with pytest.raises(ValueError, match="stages"):
        Pool("127.0.0.1:0", stages=0)
    with pytest.raises(TypeError, match="max_queue"):
        Pool("127.0.0.1:0", max_queue=1)
    pool = lead(stack, max_queued=1)
    with pytest.raises(TypeError, match="tensors"):
        pool.submit("text")
    with pytest.raises(ValueError, match="no stage 1"):
        on_thread(stack, pool, print, stage=1).result(PATIENCE)
    with pytest.raises(mw.TimeoutError, match="no replica"):
        pool.submit(timeout=0.01).wait()
    waiting = pool.submit()
    with pytest.raises(mw.QueueFullError):
        pool.submit().wait()
    waiting.cancel()
    pool.wait_for_room(timeout=PATIENCE).wait()


def test_asyncio_on_both_sides():
    async def negate(request):
        await asyncio.sleep(0)
        if request.metadata == b"cancelled":
            lookup = asyncio.get_running_loop().create_future()
            lookup.cancel()
            await lookup
        return -request.tensor.numpy()

    async def main():
        async with Pool("127.0.0.1:0", timeout=PATIENCE) as pool:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(pool.submit(), 0.01)
            assert pool.status().queued == 0

            holding = asyncio.Event()

            async def hold(request):
                holding.set()
                await asyncio.Event().wait()

            doomed = asyncio.create_task(Replica(pool.address, timeout=PATIENCE).run_async(hold))
            works = [pool.submit(np.array([i])) for i in range(50)]
            await holding.wait()
            doomed.cancel()
            replica = Replica(pool.address, timeout=PATIENCE)
            running = asyncio.create_task(replica.run_async(negate))
            results = await asyncio.gather(*works)
            assert [r.tensor.numpy()[0] for r in results] == [-i for i in range(50)]
            with pytest.raises(HandlerFailedError, match="cancelled"):
                await pool.submit(metadata="cancelled")
            replica.drain()
            await running

    asyncio.run(asyncio.wait_for(main(), PATIENCE))


def test_a_stuck_handler_is_evicted_and_comes_back_when_it_returns(stack):
    told = threading.Event()
    pool = lead(stack, handler_timeout=0.05)
    on_thread(stack, pool, lambda m: told.wait(PATIENCE) and m, on_evicted=lambda _: told.set())
    with pytest.raises(mw.TimeoutError, match="handler_timeout"):
        pool.submit().wait()
    assert pool.submit(tag=3, timeout=PATIENCE).wait().tag == 3
    assert pool.status().replicas_lost == 1


def test_an_on_evicted_that_exits_ends_the_replica(stack):
    told = threading.Event()
    pool = lead(stack, handler_timeout=0.05)
    running = on_thread(
        stack, pool, lambda m: told.wait(PATIENCE) and m, on_evicted=lambda _: sys.exit(told.set())
    )
    with pytest.raises(mw.PeerLostError, match="handler_timeout"):
        pool.submit(retry=False).wait()
    with pytest.raises(mw.EvictedError):
        running.result(PATIENCE)


def test_a_name_is_shown_and_options_without_effect_are_refused(stack, manager):
    pool = lead(stack)
    on_thread(stack, pool, lambda m: m, name="pod-7")
    pool.wait_ready(timeout=PATIENCE).wait()
    assert pool.status().replicas[0].name == "pod-7"
    with pytest.raises(TypeError, match="Pool has no option 'name'"):
        Pool("127.0.0.1:0", name="mine")
    for make in (Pool, Replica):
        for option, value in {"rank": 0, "size": 2, "inbox": manager.inbox, "lookup": "x"}.items():
            with pytest.raises((TypeError, ValueError), match=option):
                make(pool.address, **{option: value})


@pytest.mark.parametrize("make", [Pool, Replica])
def test_a_managers_limits_reach_it(make):
    with pytest.raises(ValueError, match="max_callback_threads must be at least 1"):
        make("127.0.0.1:1", memory_limit=1 << 20, descriptor_reserve=16, max_callback_threads=0)


class PanicError(BaseException):
    """As a Rust extension raises."""


class UnprintableError(Exception):
    def __str__(self):
        raise ValueError


@pytest.mark.parametrize(
    ("error", "text"),
    [
        (asyncio.CancelledError(), "CancelledError"),
        (PanicError("out of range"), "out of range"),
        (ValueError("caf\udce9"), r"caf.udce9"),
        (UnprintableError(), "UnprintableError"),
    ],
    ids=["cancelled", "panic", "surrogate", "unprintable"],
)
def test_any_exception_is_the_error_of_one_request(stack, error, text):
    def handle(request):
        if request.tag:
            raise error

    # A log that pytest would fail to print.
    logger = logging.Logger("unheard", logging.CRITICAL)
    pool = lead(stack)
    on_thread(stack, pool, handle, logger=logger)
    with pytest.raises(HandlerFailedError, match=text):
        pool.submit(tag=1, timeout=PATIENCE).wait()
    pool.submit(timeout=PATIENCE).wait()
    status = pool.status()
    assert (status.replicas_lost, status.replicas[0].served, status.replicas[0].failed) == (0, 1, 1)


def test_a_coroutine_that_is_cancelled_fails_only_its_request():
    async def handle(request):
        if request.tag:
            asyncio.current_task().cancel()
        if request.tag == 1:
            await asyncio.sleep(PATIENCE)

    async def main():
        async with Pool("127.0.0.1:0", timeout=PATIENCE) as pool:
            running = asyncio.create_task(Replica(pool.address, timeout=PATIENCE).run_async(handle))
            for tag in (1, 2):
                with pytest.raises(HandlerFailedError, match=r"(?i)cancelled"):
                    await pool.submit(tag=tag)
            await pool.submit()
            assert pool.status().replicas_lost == 0
            running.cancel()

    asyncio.run(asyncio.wait_for(main(), PATIENCE))


def test_a_loop_that_ends_hands_its_request_on(stack):
    pool = lead(stack)
    work = pool.submit(tag=5, timeout=PATIENCE)

    async def main():
        holding = asyncio.Event()

        async def hold(_):
            holding.set()
            await asyncio.Event().wait()

        running = asyncio.create_task(Replica(pool.address, timeout=PATIENCE).run_async(hold))
        await holding.wait()
        return running

    asyncio.run(main())
    on_thread(stack, pool, lambda m: m)
    assert work.wait().tag == 5


@pytest.mark.parametrize("length", [4, 100_000])
def test_caller_and_handler_may_reuse_their_buffers(stack, length):
    given, returned = np.zeros(length), np.zeros(length)
    pool = lead(stack)
    works = []
    for number in range(40):
        given[:] = number
        works.append(pool.submit(given, timeout=PATIENCE))
    on_thread(stack, pool, lambda m: np.negative(m.tensor.numpy(), out=returned))
    assert [set(work.wait().tensor.numpy()) for work in works] == [{-n} for n in range(40)]


def test_a_borrowed_tensor_is_read_when_it_is_sent(stack):
    given = np.zeros(1)
    pool = lead(stack)
    work = pool.submit(given, borrow=True, timeout=PATIENCE)
    given[0] = 7
    on_thread(stack, pool, lambda m: m)
    assert work.wait().tensor.numpy()[0] == 7


def test_a_coroutines_output_is_copied_before_another_task_runs():
    shared = np.zeros(4)

    async def handle(request):
        shared[:] = request.tag
        asyncio.get_running_loop().call_soon(shared.fill, -1)
        return shared

    async def main():
        async with Pool("127.0.0.1:0", timeout=PATIENCE) as pool:
            running = asyncio.create_task(Replica(pool.address, timeout=PATIENCE).run_async(handle))
            results = await asyncio.gather(*(pool.submit(tag=tag) for tag in range(20)))
            assert [set(result.tensor.numpy()) for result in results] == [{n} for n in range(20)]
            running.cancel()

    asyncio.run(asyncio.wait_for(main(), PATIENCE))


def test_dropped_requests_run_before_the_block_ends_and_their_errors_are_logged(stack, caplog):
    seen = []
    with Pool("127.0.0.1:0", timeout=PATIENCE) as pool:
        for tag in range(50):
            _ = pool.submit(tag=tag)
        on_thread(stack, pool, lambda m: seen.append(m.tag) if m.tag else "not a tensor")
    assert seen == list(range(1, 50))
    assert pool.status().unread_errors == 1
    eventually(lambda: "a dropped request failed with handler_failed" in caplog.text)


def test_what_closing_cuts_off_is_raised_or_else_logged(caplog):
    def stalled():
        pool = Pool("127.0.0.1:0", transfer_timeout=0.01)
        pool.submit()
        return pool

    async def leave_block():
        async with stalled():
            pass

    with pytest.raises(mw.TimeoutError, match="cut off 1 dropped"), stalled():
        pass
    with pytest.raises(mw.TimeoutError, match="cut off 1 dropped"):
        asyncio.run(leave_block())
    with pytest.raises(mw.TimeoutError, match="it was told to stop at once"):
        stalled().close(timeout=0)
    assert caplog.text == ""
    with pytest.raises(KeyError), stalled():
        raise KeyError
    assert [(r.levelname, "cut off 1 dropped" in r.message) for r in caplog.records] == [
        ("ERROR", True)
    ]


def test_a_program_that_ends_finishes_its_dropped_requests(stack):
    code = """
        from manyworld.serving import Pool
        pool = Pool("127.0.0.1:0", timeout=60)
        for tag in range(20):
            pool.submit(tag=tag)
        print(pool.address)
    """
    seen = []
    with script(code) as leader:
        pool = SimpleNamespace(address=leader.stdout.readline().strip())
        on_thread(stack, pool, lambda m: seen.append(m.tag))
        finish(leader)
    assert seen == list(range(20))


def test_what_the_end_of_a_program_cuts_off_is_logged():
    code = """
        from manyworld.serving import Pool
        for _ in range(2):
            Pool("127.0.0.1:0", transfer_timeout=0.01).submit()
    """
    with script(code) as leader:
        errors = leader.communicate(timeout=PATIENCE)[1]
    assert (leader.returncode, errors.count("cut off 1 dropped")) == (0, 2)
    assert "Traceback" not in errors


def test_ctrl_c_interrupts_closing():
    code = """
        from manyworld.serving import Pool
        signal.signal(signal.SIGINT, signal.default_int_handler)
        pool = Pool("127.0.0.1:0", timeout=600)
        pool.submit()
        # This ends when the pool begins to close.
        pool.wait_ready().add_done_callback(lambda _: print("closing"))
        pool.close()
    """
    with script(code) as leader:
        assert leader.stdout.readline() == "closing\n"
        leader.send_signal(signal.SIGINT)
        errors = leader.communicate(timeout=PATIENCE)[1]
    assert leader.returncode == -signal.SIGINT
    assert "cut off 1 dropped" in errors


def test_poison_kills_only_so_many_processes(stack):
    pool = lead(stack, max_attempts=2)
    for _ in range(3):
        as_process(stack, pool)
    poison = pool.submit(metadata="poison", timeout=PATIENCE)
    others = [pool.submit(tag=i, timeout=PATIENCE) for i in range(10)]
    with pytest.raises(TooManyAttemptsError):
        poison.wait()
    assert [work.wait().tag for work in others] == list(range(10))
    assert pool.status().replicas_lost == 2


def test_ctrl_c_hands_the_request_on_and_sigterm_finishes_it(stack):
    pool = lead(stack)
    work = pool.submit(metadata="hold", timeout=PATIENCE)
    first = as_process(stack, pool)
    assert first.stdout.readline() == "holding\n"
    first.send_signal(signal.SIGINT)
    first.stdin.close()
    assert first.wait(PATIENCE) == -signal.SIGINT

    second = as_process(stack, pool)
    assert second.stdout.readline() == "holding\n"
    second.terminate()
    second.stdin.close()
    assert work.wait().metadata == b"hold"
    assert second.wait(PATIENCE) == 0
    assert pool.status().replicas_lost == 1
