"""What the tests of serving share: pools, and replicas on threads, in tasks and in processes."""

import asyncio
import contextlib
import functools
import textwrap
from concurrent.futures import ThreadPoolExecutor

from manyworld.serving import Pool, Replica
from support import PATIENCE, script


def lead(stack, **options):
    return stack.enter_context(Pool("127.0.0.1:0", **{"timeout": PATIENCE} | options))


def start(stack, address, run, **options):
    """Calls `run(replica)` on a thread, and returns the replica and that call's future."""
    thread = stack.enter_context(ThreadPoolExecutor(1))
    replica = stack.enter_context(Replica(address, timeout=PATIENCE, **options))
    return replica, thread.submit(run, replica)


def on_thread(stack, pool, handler, **options):
    return start(stack, pool.address, lambda replica: replica.run(handler), **options)[1]


def replica_of(stack, pool, handler, **options):
    return start(stack, pool.address, lambda replica: replica.run(handler), **options)[0]


def serving_script(code, *arguments):
    head = "from manyworld.serving import *\n"
    return script(head + textwrap.dedent(code), *arguments)


def in_process(stack, pool, code, *arguments):
    """Runs `code`, which finds the pool's address in `address`."""
    code = "address = sys.argv[1]\n" + textwrap.dedent(code)
    return stack.enter_context(serving_script(code, pool.address, *arguments))


def with_loop(test):
    """Runs a coroutine function as a test."""

    @functools.wraps(test)
    def run(*arguments, **keywords):
        asyncio.run(asyncio.wait_for(test(*arguments, **keywords), PATIENCE))

    return run


@contextlib.asynccontextmanager
async def in_task(pool, handler, *, concurrency=1, **options):
    replica = Replica(pool.address, timeout=PATIENCE, **options)
    running = asyncio.create_task(replica.run_async(handler, concurrency=concurrency))
    try:
        yield replica
    finally:
        await asyncio.to_thread(replica.close)
        await running


async def until(condition):
    """For a test that `with_loop` limits."""
    while not condition():
        await asyncio.sleep(0.002)


def tags(messages):
    return [each.tag for each in messages]
