"""Conversations from Python: state, replay, and their limits."""

import asyncio
import os
import signal
import threading
import weakref

import numpy as np
import pytest

import manyworld as mw
from manyworld.serving import ConversationLostError, HandlerFailedError, Reply
from serving_support import in_process, in_task, lead, on_thread, replica_of, with_loop
from support import PATIENCE, eventually


def remember(request):
    """Answers with all the ids that the conversation has had."""
    history = request.state.setdefault("history", [])
    history.extend(request["ids"].numpy().tolist())
    if request.params.get("fail"):
        raise ValueError("half done")
    return {"ids": np.array(history)}


def step(chat, *ids, **options):
    return chat.submit({"ids": np.array(ids)}, timeout=PATIENCE, **options)


def history(work):
    return work.wait()["ids"].numpy().tolist()


def test_each_conversation_has_its_own_state_and_order(stack):
    pool = lead(stack)
    for _ in range(2):
        on_thread(stack, pool, remember)
    chats = [pool.conversation() for _ in range(4)]
    works = [[step(chat, n * 100 + i) for i in range(10)] for n, chat in enumerate(chats)]
    for n, steps in enumerate(works):
        assert history(steps[-1]) == [n * 100 + i for i in range(10)]
    assert (pool.status().conversations, pool.status().replays) == (4, 0)


@pytest.mark.parametrize("end", ["with", "drop", "idle", "leader", "replica"])
def test_the_state_is_freed(stack, end):
    caches = []

    def handle(request):
        caches.append(weakref.ref(request.state.setdefault("cache", np.zeros(1))))

    pool = lead(stack, idle_timeout=0.05 if end == "idle" else 600)
    replica = replica_of(stack, pool, handle)
    chat = pool.conversation()
    chat.submit().wait()
    assert end == "idle" or caches[0]() is not None
    if end == "with":
        with chat:
            pass
    elif end == "drop":
        del chat
    elif end == "leader":
        pool.close()
    elif end == "replica":
        replica.close()
    eventually(lambda: caches[0]() is None)


def test_a_closed_conversation_finishes_its_steps_and_refuses_more(stack):
    pool = lead(stack)
    with pool.conversation() as chat:
        works = [step(chat, 1), step(chat, 2)]
    with pytest.raises(mw.ClosedError, match="conversation"):
        step(chat, 3).wait()
    on_thread(stack, pool, remember)
    assert history(works[1]) == [1, 2]


def test_a_failed_step_leaves_no_trace(stack):
    pool = lead(stack)
    with pool.conversation() as chat:
        works = [step(chat, 1), step(chat, 2, params={"fail": True}), step(chat, 3)]
        on_thread(stack, pool, remember)
        with pytest.raises(HandlerFailedError, match="half done"):
            works[1].wait()
        with pytest.raises(mw.CancelledError):
            works[2].wait()
        assert history(step(chat, 4)) == [1, 4]


STAGE = """
    def handle(request):
        total = request.state["total"] = request.state.get("total", 0) + request["x"].numpy()
        return Reply({"x": total}, metadata=request.metadata + b" %d" % os.getpid())

    serve(address, handle, stage=int(sys.argv[2]), timeout=60)
"""


def test_a_conversation_outlives_a_kill_and_a_freeze(stack):
    pool = lead(stack, stages=2, timeout=1)
    for stage in (0, 0, 1, 1):
        in_process(stack, pool, STAGE, stage)
    expected = np.arange(12).cumsum().cumsum()
    faults = {3: (0, signal.SIGKILL), 7: (1, signal.SIGSTOP)}
    with pool.conversation() as chat:
        for number in range(12):
            reply = chat.submit({"x": np.array([number])}, timeout=PATIENCE).wait()
            assert reply["x"].numpy() == expected[number]
            if number in faults:
                stage, fault = faults[number]
                os.kill(int(reply.metadata.split()[stage]), fault)
    assert pool.status().replays >= 2


@pytest.mark.parametrize("how", ["merges", "forgets to return", "raises", "returns text"])
def test_compact_merges_the_replay_or_else_is_passed_over(stack, caplog, how):
    replayed = []

    def compact(inputs):
        if how == "raises":
            raise ValueError("cannot merge")
        merged = np.concatenate([each["ids"].numpy() for each in inputs])
        if how == "forgets to return":
            return None
        return {"ids": merged} if how == "merges" else "text"

    def handle(request):
        if request.replaying:
            replayed.append((request["ids"].numpy().tolist(), request.params["n"]))
        return remember(request)

    pool = lead(stack)
    first = replica_of(stack, pool, handle)
    with pool.conversation(compact=compact) as chat:
        for number in (1, 2, 3):
            step(chat, number, params={"n": number}).wait()
        first.close()
        on_thread(stack, pool, handle)
        assert history(step(chat, 4)) == [1, 2, 3, 4]
    if how == "merges":
        assert replayed == [([1, 2, 3], 3)]
    else:
        assert replayed == [([1], 1), ([2], 2), ([3], 3)]
        cause = {"raises": "cannot merge", "forgets to return": "not NoneType"}.get(how, "not str")
        eventually(lambda: cause in caplog.text)


@pytest.mark.parametrize("options", [{"replay": False}, {"max_replay_bytes": 100}], ids=str)
def test_without_its_inputs_a_loss_ends_it(stack, options):
    pool = lead(stack)
    first = replica_of(stack, pool, remember)
    with pool.conversation(**options) as chat:
        step(chat, 1).wait()
        assert history(step(chat, 2)) == [1, 2]
        first.close()
        on_thread(stack, pool, remember)
        for _ in range(2):
            with pytest.raises(ConversationLostError, match="replay"):
                step(chat, 3).wait()


def test_a_draining_replicas_conversation_moves(stack):
    pool = lead(stack)
    first = replica_of(stack, pool, remember, model="m")
    with pool.conversation(model="m") as chat:
        step(chat, 1).wait()
        on_thread(stack, pool, remember, model="m", name="second")
        first.drain()
        eventually(lambda: [each.name for each in pool.status().replicas] == ["second"])
        assert history(step(chat, 2)) == [1, 2]
    assert pool.status().replicas_lost == 0


def test_one_conversation_too_many_harms_no_other(stack):
    pool = lead(stack)
    on_thread(stack, pool, remember, max_conversations=2)
    chats = [pool.conversation() for _ in range(3)]
    for chat in chats[:2]:
        step(chat, 1).wait()
    with pytest.raises(mw.QueueFullError, match="max_conversations"):
        step(chats[2], 1).wait()
    assert history(step(chats[0], 2)) == [1, 2]
    chats[1].close()
    eventually(lambda: pool.status().replicas[0].conversations == 1)
    assert history(step(chats[2], 5)) == [5]


@with_loop
async def test_a_step_whose_await_is_cancelled_leaves_no_trace(stack):
    began = asyncio.Event()

    async def handle(request):
        output = remember(request)
        if request.tag:
            began.set()
            await asyncio.Event().wait()
        return output

    pool = lead(stack)
    async with in_task(pool, handle, concurrency=2), pool.conversation() as chat:
        await step(chat, 1)
        stuck = asyncio.create_task(step(chat, 2, tag=1))
        await began.wait()
        stuck.cancel()
        with pytest.raises(asyncio.CancelledError):
            await stuck
        assert (await step(chat, 3))["ids"].numpy().tolist() == [1, 3]


@with_loop
async def test_a_step_that_has_succeeded_is_not_reported_as_timed_out(stack):
    go = threading.Event()
    pool = lead(stack)
    on_thread(stack, pool, lambda request: go.wait(PATIENCE) and Reply(tag=9))
    work = pool.conversation().submit()

    def finish_and_time_out(limit):
        limit.reschedule(0)
        go.set()
        assert work.wait_for(PATIENCE)

    async with asyncio.timeout(None) as limit:
        asyncio.get_running_loop().call_soon(finish_and_time_out, limit)
        reply = await work
    assert reply.tag == 9
