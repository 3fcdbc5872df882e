"""Pools and pipelines from Python, blocking and with asyncio."""

import asyncio
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

import manyworld as mw
from manyworld.serving import HandlerFailedError, Pool, Replica, Reply, TooManyAttemptsError

PATIENCE = 60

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


@pytest.fixture
def stack():
    with ExitStack() as entered:
        yield entered


def lead(stack, **options):
    return stack.enter_context(Pool("127.0.0.1:0", timeout=PATIENCE, **options))


def on_thread(stack, pool, handler, **options):
    thread = stack.enter_context(ThreadPoolExecutor(1))
    replica = stack.enter_context(Replica(pool.address, timeout=PATIENCE, **options))
    return thread.submit(replica.run, handler)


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


def test_a_stuck_handler_is_evicted(stack):
    told = threading.Event()
    pool = lead(stack, handler_timeout=0.05)
    running = on_thread(
        stack, pool, lambda _: told.wait(PATIENCE) and None, on_evicted=lambda _: told.set()
    )
    with pytest.raises(mw.PeerLostError, match="handler_timeout"):
        pool.submit(retry=False, timeout=PATIENCE).wait()
    with pytest.raises(mw.EvictedError):
        running.result(PATIENCE)
    assert told.is_set()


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
