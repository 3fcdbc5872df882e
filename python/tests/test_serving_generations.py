"""Generations from Python: generators on the replica, and loops at the caller."""

import asyncio
import itertools
import os
import signal
import threading

import numpy as np
import pytest

import manyworld as mw
from manyworld.serving import HandlerFailedError, Replica, Reply
from serving_support import in_process, lead, on_thread, replica_of, tags, until, with_loop
from support import PATIENCE, eventually, finish, script


class Counter:
    """A handler that counts up to `params["to"]` or for ever, and records what it has done."""

    def __init__(self):
        self.made, self.ran_on, self.closed_on = 0, [], []

    def __call__(self, request):
        self.ran_on.append(threading.get_ident())
        try:
            for number in itertools.islice(itertools.count(), request.params.get("to")):
                self.made += 1
                yield Reply(tag=number)
        finally:
            self.closed_on.append(threading.get_ident())

    def was_closed(self):
        return bool(self.ran_on) and self.closed_on == self.ran_on


@pytest.fixture
def counting(stack):
    pool, counter = lead(stack), Counter()
    on_thread(stack, pool, counter)
    return pool, counter


def test_outputs_come_in_order_from_one_buffer(stack):
    buffer = np.zeros(50_000)

    def count(request):
        for number in range(40):
            buffer[:] = request["start"].numpy() + number
            yield {"n": buffer}

    pool = lead(stack, stages=2)
    on_thread(stack, pool, lambda request: {"start": request.tensor.numpy() * 100})
    on_thread(stack, pool, count, stage=1)
    generations = [pool.generate(np.array([n]), timeout=PATIENCE) for n in range(2)]
    for n, generation in enumerate(generations):
        assert [set(each["n"].numpy()) for each in generation] == [{n * 100 + i} for i in range(40)]
        assert list(generation) == []


def test_what_the_call_returns_decides(stack):
    pool = lead(stack)
    outputs = {0: Reply(tag=5), 1: iter([Reply(tag=6), None]), 2: iter([])}
    on_thread(stack, pool, lambda request: outputs[request.tag])
    assert pool.submit().wait().tag == 5
    assert [tags(pool.generate(tag=tag)) for tag in outputs] == [[5], [6, 0], []]


@pytest.mark.parametrize(
    ("how", "text"), [("raise", "ValueError: late"), ("text", "not str"), ("return", "yield it")]
)
def test_an_error_comes_after_the_outputs_and_stays(stack, how, text):
    closed = threading.Event()

    def handle(_):
        try:
            yield from (Reply(tag=1), Reply(tag=2))
            if how == "raise":
                raise ValueError("late")
            if how == "text":
                yield "text"
            return Reply(tag=3)
        finally:
            closed.set()

    pool = lead(stack)
    on_thread(stack, pool, handle)
    generation, seen = pool.generate(), []
    for _ in range(2):
        with pytest.raises(HandlerFailedError, match=text):
            seen.extend(each.tag for each in generation)
    assert seen == [1, 2]
    assert closed.wait(PATIENCE)


@pytest.mark.parametrize("how", ["break", "raise", "with", "close", "drop"])
def test_leaving_closes_the_generator_on_its_thread(counting, how):
    pool, counter = counting
    generation = pool.generate()
    assert (next(generation).tag, next(generation).tag) == (0, 1)
    if how == "break":
        for _ in generation:
            break
    elif how == "raise":
        with pytest.raises(KeyError):
            for _ in generation:
                raise KeyError
    elif how == "with":
        with generation:
            pass
    elif how == "close":
        generation.close()
    else:
        generation = None
    eventually(counter.was_closed)
    if generation:
        with pytest.raises(mw.CancelledError):
            next(generation)


@pytest.mark.parametrize("how", ["break", "raise", "with", "aclose"])
@with_loop
async def test_leaving_an_async_loop_cancels_at_once(counting, how):
    pool, counter = counting
    generation = pool.generate()
    assert ((await anext(generation)).tag, (await anext(generation)).tag) == (0, 1)
    if how == "break":
        async for _ in generation:
            break
    elif how == "raise":
        with pytest.raises(KeyError):
            async for _ in generation:
                raise KeyError
    elif how == "with":
        async with generation:
            pass
    else:
        await generation.aclose()
    with pytest.raises(mw.CancelledError):
        next(generation)
    await until(counter.was_closed)


@with_loop
async def test_cancelling_the_reading_task_cancels_the_generation(stack):
    pool = lead(stack)
    generation = pool.generate()

    async def read():
        async for _ in generation:
            pass

    reading = asyncio.create_task(read())
    await asyncio.sleep(0)
    assert pool.status().queued == 1
    reading.cancel()
    with pytest.raises(asyncio.CancelledError) as kept_with_its_traceback:
        await reading
    assert pool.status().queued == 0, kept_with_its_traceback


@pytest.mark.parametrize("through", [lambda g: g, aiter], ids=["itself", "aiter"])
@with_loop
async def test_a_read_that_times_out_loses_no_output(stack, through):
    pool = lead(stack)
    outputs, seen = through(pool.generate(params={"to": 300}, max_unread=1)), []
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(anext(outputs), 0.001)
    on_thread(stack, pool, Counter())
    for patience in itertools.cycle((0, 1e-5, 1e-4, 1e-3)):
        try:
            seen.append((await asyncio.wait_for(anext(outputs), patience)).tag)
        except TimeoutError:
            pass
        except StopAsyncIteration:
            break
    assert seen == list(range(300))


def test_a_reader_that_never_reads_holds_back_only_its_own_generator(stack):
    stalled, others = Counter(), Counter()
    pool = lead(stack)
    on_thread(stack, pool, lambda request: (stalled if request.tag else others)(request))
    unread = pool.generate(tag=1, max_unread=4)
    eventually(lambda: stalled.made == 4)
    assert tags(pool.generate(params={"to": 200})) == list(range(200))
    assert stalled.made <= 5
    assert tags(itertools.islice(unread, 20)) == list(range(20))


def test_a_reader_that_never_reads_is_given_up(stack):
    pool, counter = lead(stack, idle_timeout=0.05, max_generations=1), Counter()
    unread = pool.generate(max_unread=2)
    with pytest.raises(mw.QueueFullError, match="max_generations"):
        next(pool.generate())
    on_thread(stack, pool, counter)
    eventually(counter.was_closed)
    with pytest.raises(mw.TimeoutError, match="idle_timeout"):
        list(unread)


SAMPLER = """
    import random

    def sample(request):
        \"""Each output has the sum of all that were drawn, so a splice of two answers shows.\"""
        drawn = [int(each["drawn"].numpy()[0]) for each in request.delivered]
        while len(drawn) < 60:
            drawn.append(random.randrange(10**9))
            yield Reply({"drawn": np.array([drawn[-1], sum(drawn)])}, tag=os.getpid())

    serve(address, sample, resumable=True, timeout=60)
"""


def test_a_sampled_stream_outlives_a_kill_and_a_freeze(stack):
    pool = lead(stack, timeout=1)
    for _ in range(3):
        in_process(stack, pool, SAMPLER)
    faults, outputs = {10: signal.SIGKILL, 30: signal.SIGSTOP}, []
    for number, output in enumerate(pool.generate(max_unread=4, timeout=PATIENCE)):
        outputs.append(output)
        if number in faults:
            os.kill(output.tag, faults[number])
    drawn, sums = np.array([each["drawn"].numpy() for each in outputs]).T
    assert len(drawn) == 60 and np.array_equal(drawn.cumsum(), sums)
    assert len(set(tags(outputs))) == 3


@pytest.mark.parametrize(
    ("resumable", "limits"), [(False, {}), (True, {"max_delivered_bytes": 1})], ids=str
)
def test_a_stream_that_cannot_resume_is_lost_and_not_restarted(stack, resumable, limits):
    pool, counter, seen = lead(stack), Counter(), []
    first = replica_of(stack, pool, counter, resumable=resumable)
    generation = pool.generate(**limits)
    seen.append(next(generation).tag)
    on_thread(stack, pool, Counter(), resumable=resumable)
    first.close()
    with pytest.raises(mw.PeerLostError):
        seen.extend(each.tag for each in generation)
    assert seen == list(range(len(seen)))
    eventually(counter.was_closed)


def test_a_finally_that_raises_is_logged_and_harms_nothing(stack, caplog):
    def handle(_):
        try:
            while True:
                yield None
        finally:
            raise ValueError("untidy")

    pool = lead(stack)
    on_thread(stack, pool, handle)
    for _ in range(2):
        with pool.generate() as generation:
            next(generation)
    eventually(lambda: caplog.text.count("ValueError: untidy") == 2)


def test_handlers_of_the_wrong_kind_are_refused(stack):
    async def asynchronous(_):
        yield

    def plain(_):
        yield

    replica = stack.enter_context(Replica(lead(stack).address))
    for run in (replica.run, replica.run_batches):
        with pytest.raises(TypeError, match="run_async"):
            run(asynchronous)
    with pytest.raises(TypeError, match=r"replica\.run\("):
        asyncio.run(replica.run_async(plain))


@pytest.mark.parametrize("where", ["between outputs", "in the generator"])
def test_ctrl_c_closes_the_generators_and_their_streams_go_on_elsewhere(stack, where):
    code = """
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def handle(request):
            try:
                yield Reply(tag=0)
                print("running")
                if sys.argv[2] == "in the generator":
                    sys.stdin.readline()
                for number in range(1, 100):
                    yield Reply(tag=number)
            finally:
                print("closed")

        try:
            serve(address, handle, resumable=True, timeout=60)
        except KeyboardInterrupt:
            print("interrupted")
    """
    pool = lead(stack)
    child = in_process(stack, pool, code, where)
    generation = pool.generate(timeout=PATIENCE)
    assert child.stdout.readline() == "running\n"
    if where == "between outputs":
        eventually(lambda: pool.status().models[0].first_output_microseconds.sum)
    child.send_signal(signal.SIGINT)
    child.stdin.close()  # A read that had yet to begin would not be interrupted.
    assert [child.stdout.readline() for _ in range(2)] == ["closed\n", "interrupted\n"]
    resume = lambda r: (Reply(tag=n) for n in range(len(r.delivered), 100))  # noqa: E731
    on_thread(stack, pool, resume, resumable=True)
    assert tags(generation) == list(range(100))


def test_ctrl_c_interrupts_a_reader():
    code = """
        from manyworld.serving import Pool
        signal.signal(signal.SIGINT, signal.default_int_handler)
        pool = Pool("127.0.0.1:0")
        generation = pool.generate()
        try:
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
            list(generation)
        except KeyboardInterrupt:
            print(pool.status().queued)
    """
    with script(code) as reader:
        assert finish(reader) == "0\n"
