"""Awaiting works, and pymultiworld's API on top of that."""

import asyncio
import random
import socket
import threading
import time

import numpy as np
import pytest
import torch

import manyworld as mw
from manyworld import compat
from support import CALM, PATIENCE, eventually, script


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


def test_awaiting_sleeps_until_the_library_wakes_the_loop():
    async def main():
        async with mw.WorldManager() as first, mw.WorldManager() as second:
            a = first.join("w", 0, 2, "127.0.0.1:0", **CALM)
            async with second.join("w", 1, 2, a.address, **CALM) as b:
                await asyncio.gather(a.wait_ready(), b.wait_ready())
                selector, turns = asyncio.get_running_loop()._selector, []
                select = selector.select
                selector.select = lambda timeout: turns.append(timeout) or select(timeout)
                threading.Timer(0.1, lambda: b.send([], 0, tag=3)).start()
                assert (await first.recv_any()).tag == 3
                assert len(turns) < 8
            with pytest.raises(mw.PeerLeftError):
                await a.recv(1)

    run(main())


@pytest.mark.parametrize("elements", [1, 100_000])
@pytest.mark.parametrize("way", ["recv", "recv_into", "recv_any"])
def test_a_timeout_just_as_the_message_comes_does_not_lose_it(manager, way, elements):
    count, chance = 100, random.Random(1)

    def send_all(world):
        for number in range(count):
            time.sleep(chance.random() / 500)
            world.send(np.full(elements, number), 0).wait()

    async def receive_all(world):
        posts = {
            "recv": lambda: world.recv(1),
            "recv_into": lambda: world.recv_into(np.empty(elements, int), 1),
            "recv_any": manager.recv_any,
        }
        number = timeouts = 0
        while number < count:
            work = posts[way]()
            try:
                message = await asyncio.wait_for(work, 0.0002)
            except TimeoutError:
                timeouts += 1
            else:
                assert (message.tensor.numpy() == number).all()
                number += 1
        return timeouts

    with mw.WorldManager() as other:
        world = manager.join("w", 0, 2, "127.0.0.1:0", **CALM)
        sender = threading.Thread(target=send_all, args=[other.join("w", 1, 2, world.address)])
        sender.start()
        assert run(receive_all(world)) > 0
        sender.join()


@pytest.mark.parametrize("into", [False, True])
def test_a_task_that_is_cancelled_after_its_message_came(pair, into):
    a, b = pair
    got = []

    async def receive(work):
        got.append((await work).metadata)
        await asyncio.Event().wait()

    async def main():
        work = b.recv_into([], 0) if into else b.recv(0)
        task = asyncio.create_task(receive(work))
        await asyncio.sleep(0)
        a.send([], 1, metadata="once")
        assert work.wait_for(PATIENCE)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        if not into:
            got.append((await b.recv(0)).metadata)

    run(main())
    assert got == [b"once"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def managers():
    made = [compat.WorldManager() for _ in range(3)]
    yield made
    for each in made:
        each.cleanup()


async def initialize(managers, name):
    port, size = free_port(), len(managers)
    await asyncio.gather(
        *(m.initialize_world(name, r, size, port=port) for r, m in enumerate(managers))
    )


def test_compat_operations(managers):
    async def member(communicator, rank):
        mine, rows = torch.tensor([rank + 1.0]), [torch.zeros(1) for _ in range(3)]
        await communicator.all_gather(rows, mine, "w")
        assert torch.cat(rows).tolist() == [1, 2, 3]
        await communicator.scatter(mine, rows[::-1] if rank == 1 else None, 1, "w")
        await communicator.gather(mine, rows if rank == 0 else None, 0, "w")
        assert rank != 0 or torch.cat(rows).tolist() == [3, 2, 1]
        await communicator.reduce(mine, 2, torch.distributed.ReduceOp.PRODUCT, "w")
        await communicator.broadcast(mine, 2, "w")
        await communicator.all_reduce(mine, world_name="w")
        assert mine.item() == 18

        got = torch.zeros(2, 2).T
        await communicator.send(torch.arange(4.0) + rank, (rank + 1) % 3, "w")
        with pytest.raises(ValueError, match="overlap"):
            await communicator.recv(torch.zeros(2).expand(2, 2), (rank - 1) % 3, "w")
        await communicator.recv(got, (rank - 1) % 3, "w")
        assert (got - (rank - 1) % 3).tolist() == [[0, 1], [2, 3]]

    async def main():
        await initialize(managers, "w")
        await asyncio.gather(*(member(m.communicator, r) for r, m in enumerate(managers)))
        with pytest.raises(ValueError, match="already exists"):
            await managers[0].initialize_world("w", 0, 3, port=free_port())
        with pytest.raises(ValueError, match="does not exist"):
            managers[0].remove_world("other")
        with pytest.raises(TimeoutError, match="rank 1"):
            await managers[0].initialize_world("lonely", 0, 2, port=free_port(), timeout=0.01)

    run(main())


def test_a_compat_world_stays_broken_while_another_port_goes_on(managers):
    leader, healthy, replacement = managers
    communicator, value, port = leader.communicator, np.zeros(1), free_port()
    victim = """
        from manyworld.compat import WorldManager
        asyncio.run(WorldManager().initialize_world("bad", 1, 2, port=int(sys.argv[1])))
        input()
    """

    async def main(process):
        await leader.initialize_world("bad", 0, 2, port=port)
        await initialize([leader, healthy], "good")
        pending = asyncio.create_task(communicator.recv(value, 1, "bad"))
        process.kill()
        with pytest.raises(compat.BrokenWorldException, match=r"^bad broken: .*rank 1"):
            await pending
        with pytest.raises(TimeoutError):
            await replacement.initialize_world("bad", 1, 2, port=port, timeout=0.2)
        with pytest.raises(compat.BrokenWorldException):
            await communicator.send(value, 1, "bad")
        assert communicator.is_broken("bad") and communicator.is_broken("unknown")

        await healthy.communicator.send(np.ones(1), 0, "good")
        await asyncio.to_thread(healthy.cleanup)
        assert not communicator.is_broken("good")
        await communicator.recv(value, 1, "good")
        assert value == 1 and communicator.is_broken("good")

        await initialize([leader, replacement], "bad")
        assert not communicator.is_broken("bad")

    with script(victim, port) as process:
        run(main(process))


@pytest.mark.parametrize("queued", [False, True])
def test_a_task_that_is_cancelled_before_its_first_step_loses_no_message(pair, queued):
    host, member = pair

    def send_all():
        for number in range(3):
            member.send(np.array([number]), 0).wait()

    async def main():
        if queued:
            send_all()
            eventually(lambda: host.status().peers[0].queued_messages == 3)
        # Their errors are kept, and with them the tasks and their Works.
        with pytest.raises(TimeoutError) as _timed_out:
            await asyncio.wait_for(host.recv(1), 0)
        task = asyncio.create_task(host.recv(1))
        task.cancel()
        with pytest.raises(asyncio.CancelledError) as _cancelled:
            await task
        if not queued:
            send_all()
        messages = await asyncio.gather(*(host.recv(1, timeout=PATIENCE) for _ in range(3)))
        return [message.tensor.numpy()[0] for message in messages]

    assert run(main()) == [0, 1, 2]


def test_an_await_does_not_wait_for_blocked_callbacks():
    blocked, release, called = threading.Event(), threading.Event(), threading.Event()

    async def main(host, member):
        host.wait_ready().add_done_callback(lambda _: (blocked.set(), release.wait(60)))
        assert blocked.wait(30)
        receive = host.recv(1)
        receive.add_done_callback(lambda _: called.set())
        asyncio.get_running_loop().call_later(0.01, lambda: member.send([], 0).wait())
        first, second = await asyncio.wait_for(asyncio.gather(receive, _result(receive)), 30)
        assert first is second
        assert not called.is_set()

    async def _result(work):
        return await work

    with mw.WorldManager(max_callback_threads=1) as manager, mw.WorldManager() as other:
        host = manager.join("w", 0, 2, "127.0.0.1:0")
        try:
            asyncio.run(main(host, other.join("w", 1, 2, host.address)))
        finally:
            release.set()
        assert called.wait(30)
