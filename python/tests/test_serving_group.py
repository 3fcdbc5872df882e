"""Replicas of several ranks, on a World and on a torch group."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import manyworld as mw
from manyworld.serving import Pool, Replica
from support import CALM, PATIENCE, eventually, finish, formed, script


@pytest.fixture
def pool():
    with Pool("127.0.0.1:0", **CALM) as made:
        yield made


def value_of(reply):
    return reply.tensor.numpy().item()


def test_ranks_serve_conversations_and_generators_and_share_an_exception(pool, stack):
    worlds = stack.enter_context(formed(2))
    closed = []

    def handler_for(world):
        def total(value):
            share = np.array([value * (world.rank + 1)])
            world.all_reduce(share).wait()
            return share

        def count(request):
            try:
                for number in range(1000):
                    yield total(number)
            finally:
                closed.append(request.cancelled)

        def handler(request):
            assert request.deadline is None
            if request.params.get("count"):
                return count(request)
            if request.params.get("bad") == world.rank:
                raise KeyError("no such shard")
            request.state["sum"] = request.state.get("sum", 0) + request["x"].numpy().item()
            return total(request.state["sum"])

        return handler

    threads = stack.enter_context(ThreadPoolExecutor(2))
    replicas = [stack.enter_context(Replica(pool.address, group=w, **CALM)) for w in worlds]
    runs = [threads.submit(r.run, handler_for(w)) for r, w in zip(replicas, worlds, strict=True)]

    one = {"x": np.array([1])}
    with pool.conversation(replay=False) as chat:
        for step, bad in enumerate((0, 1), start=1):
            with pytest.raises(mw.HandlerFailedError, match=f"rank {bad}: KeyError.*no such shard"):
                pool.submit(one, params={"bad": bad}, timeout=PATIENCE).wait()
            assert value_of(chat.submit(one, timeout=PATIENCE).wait()) == 3 * step
    for number, output in enumerate(pool.generate(one, params={"count": True}, timeout=PATIENCE)):
        assert value_of(output) == 3 * number
        if number == 3:
            break
    eventually(lambda: closed == [True, True])
    assert not replicas[1].status().not_ready

    replicas[1].drain()
    assert [run.result(PATIENCE) for run in runs] == [None, None]


@pytest.mark.parametrize("when", ["idle", "in the handler"])
def test_ctrl_c_ends_a_rank_and_fails_no_request(pool, manager, stack, when):
    code = """
        from manyworld.serving import Replica

        # A shell starts its background jobs with SIGINT ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def handler(request):
            print("handling")
            while True:
                time.sleep(0.01)

        with mw.WorldManager() as manager:
            world = manager.join("w", 1, 2, sys.argv[2], timeout=30)
            try:
                Replica(sys.argv[1], group=world).run(handler)
            except KeyboardInterrupt:
                print("interrupted")
    """
    world = manager.join("w", 0, 2, "127.0.0.1:0", **CALM)
    threads = stack.enter_context(ThreadPoolExecutor(2))
    first = stack.enter_context(Replica(pool.address, group=world, **CALM))
    threads.submit(first.run, lambda _: world.barrier().wait())
    rank = stack.enter_context(script(code, pool.address, world.address))
    pool.wait_ready(timeout=PATIENCE).wait()
    if when != "idle":
        work = pool.submit(np.array([7]), timeout=PATIENCE)
        assert rank.stdout.readline() == "handling\n"

    rank.send_signal(signal.SIGINT)
    assert finish(rank) == "interrupted\n"
    eventually(lambda: not pool.status().replicas)
    if when == "idle":
        work = pool.submit(np.array([7]), timeout=PATIENCE)
    threads.submit(stack.enter_context(Replica(pool.address, **CALM)).run, lambda request: request)
    assert value_of(work.wait()) == 7


def test_run_async_is_refused_by_name(pool, pair):
    async def handler(request):
        return request

    with pytest.raises(ValueError, match="run_async does not work with a group"):
        asyncio.run(Replica(pool.address, group=pair[0]).run_async(handler))


def serve_shard(method, rank, address):
    """Sums over a torch group. The rank that `params` names dies in a request's first attempt."""
    import torch.distributed as dist

    def handler(request):
        if request.params.get("kills") == rank and request.attempt == 1 and not request.replaying:
            os.kill(os.getpid(), signal.SIGKILL)
        request.state["sum"] = request.state.get("sum", 0) + request.tensor.torch()
        share = request.state["sum"] * (rank + 1)
        dist.all_reduce(share)
        return share

    dist.init_process_group("manyworld", init_method=method, rank=rank, world_size=2)
    replica = Replica(address, group=dist.group.WORLD, **CALM)
    signal.signal(signal.SIGTERM, lambda *_: replica.drain())
    replica.run(handler)
    dist.barrier()
    return "drained"


def test_the_death_of_a_torch_rank_fails_no_request(start, tmp_path):
    # They are forked before the pool has threads.
    first, spares = [start(), start()], [start(), start()]
    method = f"file://{tmp_path}/store"
    with Pool("127.0.0.1:0", **CALM) as pool, pool.conversation() as chat:
        for rank in range(2):
            first[rank].start(serve_shard, method, rank, pool.address)
        assert value_of(chat.submit(np.array([1]), timeout=PATIENCE).wait()) == 3
        for victim in range(2):
            step = chat.submit(np.array([1]), params={"kills": victim}, timeout=PATIENCE)
            eventually(lambda victim=victim: first[victim].process.exitcode == -signal.SIGKILL)
            spares[victim].start(serve_shard, method, victim, pool.address)
            assert value_of(step.wait()) == 3 * (victim + 2)
        assert pool.status().replicas_lost == 2

        spares[1].process.terminate()
        assert [rank.result() for rank in spares] == ["drained", "drained"]


def serve_on_gloo(method, address):
    import torch.distributed as dist

    dist.init_process_group("gloo", init_method=method, rank=0, world_size=1)
    Replica(address, group=dist.group.WORLD)


def test_a_torch_group_of_another_backend_is_refused_by_name(start, port, tmp_path):
    with pytest.raises(ValueError, match="group has the backend gloo"):
        start().call(serve_on_gloo, f"file://{tmp_path}/store", f"127.0.0.1:{port}")
