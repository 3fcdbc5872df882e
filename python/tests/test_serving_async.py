"""`run_async`: many coroutines and async generators at once, on the program's loop."""

import asyncio
import itertools
import signal

import numpy as np
import pytest

import manyworld as mw
from manyworld.serving import HandlerFailedError, Replica, Reply, Unhealthy
from serving_support import in_process, in_task, lead, on_thread, tags, until, with_loop
from support import PATIENCE, finish


async def read(generation):
    return [each.tag async for each in generation]


@with_loop
async def test_as_many_run_at_once_as_concurrency_says(stack):
    running, most, full = 0, 0, asyncio.Barrier(8)

    async def handle(request):
        nonlocal running, most
        running += 1
        most = max(most, running)
        await full.wait()
        running -= 1
        return request

    pool = lead(stack)
    async with in_task(pool, handle, concurrency=8):
        replies = await asyncio.gather(*(pool.submit(tag=tag) for tag in range(40)))
    assert (tags(replies), most) == (list(range(40)), 8)


@with_loop
async def test_async_generators_interleave_and_may_share_a_buffer(stack):
    buffer, both = np.zeros(4), asyncio.Barrier(2)

    async def count(request):
        for number in range(30):
            await both.wait()
            buffer[:] = request.tag + number
            yield {"n": buffer}

    async def hand_over(request):
        return count(request)

    async def numbers(start):
        return [set(each["n"].numpy()) async for each in pool.generate(tag=start)]

    for handler in (count, hand_over):
        pool = lead(stack)
        async with in_task(pool, handler, concurrency=2):
            results = await asyncio.gather(numbers(0), numbers(100))
        assert results == [[{start + n} for n in range(30)] for start in (0, 100)]


@with_loop
async def test_a_slow_reader_holds_back_only_its_own_generator(stack):
    made = [0, 0]

    async def count(request):
        for number in range(100):
            made[request.tag] += 1
            yield Reply(tag=number)

    pool = lead(stack)
    async with in_task(pool, count):
        unread = pool.generate(tag=1, max_unread=3)
        assert await read(pool.generate()) == list(range(100))
        assert made == [100, 3]
        assert await read(unread) == list(range(100))


@pytest.mark.parametrize("waits_for", ["the engine", "the reader"])
@with_loop
async def test_a_cancelled_generator_is_closed_and_its_cleanup_runs_to_the_end(
    stack, caplog, waits_for
):
    closed = asyncio.Event()

    async def handle(_):
        try:
            while True:
                yield None
                if waits_for == "the engine":
                    await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.02)
            closed.set()

    pool = lead(stack)
    async with in_task(pool, handle) as replica:
        async for _ in pool.generate(max_unread=1):
            break
        await closed.wait()
        await until(lambda: replica.status().running == 0)
        assert (pool.status().handler_failures, caplog.text) == (0, "")


@pytest.mark.parametrize("concurrency", [1, 2])
@with_loop
async def test_a_coroutine_is_cancelled_only_if_several_run_at_once(stack, caplog, concurrency):
    began, ends = asyncio.Event(), []

    async def handle(request):
        if request.tag:
            began.set()
            try:
                await until(lambda: request.cancelled)
                await asyncio.sleep(0.05 if concurrency == 1 else PATIENCE)
                ends.append("finished")
            except asyncio.CancelledError:
                ends.append("cancelled")
                raise

    pool = lead(stack)
    async with in_task(pool, handle, concurrency=concurrency):
        work = pool.submit(tag=1)
        await began.wait()
        work.cancel()
        await until(lambda: ends)
        await pool.submit()
        assert ends == ["finished" if concurrency == 1 else "cancelled"]
        assert (pool.status().handler_failures, caplog.text) == (0, "")


@with_loop
async def test_errors_fail_one_request_and_unhealthy_moves_it(stack):
    async def handle(request):
        yield Reply(tag=1)
        if request.tag == 1:
            raise ValueError("late")
        if request.tag == 2:
            yield "text"
        if request.tag == 3:
            raise Unhealthy("the engine died")

    pool = lead(stack)
    async with in_task(pool, handle, resumable=True):
        for tag, text in {1: "ValueError: late", 2: "not str"}.items():
            generation = pool.generate(tag=tag)
            assert (await anext(generation)).tag == 1
            with pytest.raises(HandlerFailedError, match=text):
                await anext(generation)
        assert await read(pool.generate()) == [1]
        generation = pool.generate(tag=3)
        await until(lambda: pool.status().replicas[0].out)
    on_thread(stack, pool, lambda r: iter([Reply(tag=10 + len(r.delivered))]), resumable=True)
    outputs = await read(generation)
    assert outputs == [1] * (len(outputs) - 1) + [9 + len(outputs)]


@with_loop
async def test_a_handler_that_is_not_asynchronous_fails_its_request(stack):
    pool = lead(stack)
    async with in_task(pool, lambda request: request):
        with pytest.raises(HandlerFailedError, match="await"):
            await pool.submit()


@pytest.mark.parametrize("how", ["cancel", "close"])
@with_loop
async def test_the_end_of_a_run_closes_its_generators_and_hands_their_streams_on(stack, how):
    closed = []

    async def handle(request):
        try:
            yield Reply(tag=0)
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.05)
            closed.append(request.id)

    pool = lead(stack)
    replica = Replica(pool.address, resumable=True, timeout=PATIENCE)
    running = asyncio.create_task(replica.run_async(handle, concurrency=4))
    generations = [pool.generate() for _ in range(3)]
    assert [(await anext(each)).tag for each in generations] == [0] * 3
    running.cancel() if how == "cancel" else replica.close()
    await asyncio.wait([running])
    assert (len(closed), running.cancelled()) == (3, how == "cancel")
    on_thread(stack, pool, lambda r: iter([Reply(tag=len(r.delivered))]), resumable=True)
    assert [await read(each) for each in generations] == [[1]] * 3


@with_loop
async def test_a_drain_finishes_the_open_calls(stack):
    go, began = asyncio.Event(), itertools.count(1)

    async def handle(request):
        if next(began) == 3:
            replica.drain()
            go.set()
        await go.wait()
        await until(lambda: pool.status().replicas[0].draining)
        return request

    pool = lead(stack)
    replica = Replica(pool.address, timeout=PATIENCE)
    works = [pool.submit(tag=tag) for tag in range(3)]
    await replica.run_async(handle, concurrency=3)
    assert tags(await asyncio.gather(*works)) == [0, 1, 2]
    assert pool.status().replicas_lost == 0


@with_loop
async def test_a_refusal_is_raised_from_the_run(stack):
    pool = lead(stack)
    with pytest.raises(mw.InvalidArgumentError, match="no stage 1"):
        await Replica(pool.address, stage=1).run_async(read)
    with pytest.raises(ValueError, match="concurrency"):
        await Replica(pool.address).run_async(read, concurrency=0)


@pytest.mark.parametrize("how", ["exit", "ctrl-c"])
def test_the_end_of_the_program_hands_its_requests_on(stack, how):
    code = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        both = asyncio.Barrier(2)

        async def handle(request):
            # Without a handler of its own, asyncio misses a signal that comes just as it sleeps.
            asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, print)
            if await both.wait() == 0:
                print("holding")
                if sys.argv[2] == "exit":
                    sys.exit()
            await asyncio.Event().wait()

        try:
            asyncio.run(Replica(address, timeout=60).run_async(handle, concurrency=2))
        except KeyboardInterrupt:
            pass
    """
    pool = lead(stack)
    works = [pool.submit(tag=tag, timeout=PATIENCE) for tag in (1, 2)]
    child = in_process(stack, pool, code, how)
    assert child.stdout.readline() == "holding\n"
    if how == "ctrl-c":
        child.send_signal(signal.SIGINT)
    finish(child)
    on_thread(stack, pool, lambda request: request)
    assert [work.wait().tag for work in works] == [1, 2]


@with_loop
async def test_unhealthy_in_a_task_group_counts_and_closing_ends_a_stuck_coroutine(stack):
    stuck = asyncio.Event()

    async def check():
        raise Unhealthy("ECC error")

    async def handle(request):
        if request.attempt == 1:
            async with asyncio.TaskGroup() as group:
                group.create_task(check())
        stuck.set()
        await asyncio.Event().wait()

    pool = lead(stack)
    async with in_task(pool, handle) as replica:
        work = pool.submit()
        await stuck.wait()
        assert "ECC error" in replica.status().not_ready
    work.cancel()
