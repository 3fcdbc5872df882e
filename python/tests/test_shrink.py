"""World.shrink: the survivors' new world, what it refuses, and real kills and freezes."""

import asyncio
import contextlib
import os
import signal

import numpy as np
import pytest

import manyworld as mw
from support import CALM, PATIENCE, eventually, formed, script


def results(works):
    return [work.wait() for work in list(works)]


def shrink_all(worlds, **options):
    return results(world.shrink(timeout=PATIENCE, **options) for world in worlds)


def sums(worlds):
    """What each world gets, when its rank r gives 10 ** r."""
    values = [np.array([10**world.rank]) for world in worlds]
    results(w.all_reduce(v, timeout=PATIENCE) for w, v in zip(worlds, values, strict=True))
    return [int(value[0]) for value in values]


def regroup_all(worlds):
    results(world.regroup(timeout=PATIENCE) for world in worlds)


def restart(stack, worlds, rank):
    old = worlds[rank]
    old.leave().wait()
    manager = stack.enter_context(mw.WorldManager())
    worlds[rank] = manager.join("w", rank, old.size, worlds[0].address, **CALM)
    for world in worlds:
        eventually(lambda world=world: world.status().ready)


@pytest.mark.parametrize("backend", ["auto", "tcp"])
@pytest.mark.parametrize("lost", [0, 1, 3])
def test_survivors_are_renumbered_in_order(lost, backend):
    with formed(4, backend=backend) as worlds:
        worlds.pop(lost).leave().wait()
        shrunk = shrink_all(worlds)
        assert [(each.rank, each.size) for each in shrunk] == [(0, 3), (1, 3), (2, 3)]
        assert [each.parent_ranks for each in shrunk] == [[each.rank for each in worlds]] * 3
        assert len({each.name for each in shrunk}) == 1
        assert {each.status().backend for each in shrunk} == {backend}
        assert worlds[0].parent_ranks == []
        assert sums(shrunk) == [111] * 3
        with pytest.raises(mw.Error, match="until regroup"):
            worlds[0].barrier().wait()


def test_the_new_world_has_the_token_job_and_limits_and_needs_no_lookup(stack, tmp_path):
    options = CALM | {"job": "j", "max_message_bytes": 64, "lookup": f"file://{tmp_path}/hosts"}
    managers = [stack.enter_context(mw.WorldManager(token="0123456789abcdef" * 2)) for _ in "abc"]
    worlds = [each.join("w", rank, 3, "", **options) for rank, each in enumerate(managers)]
    results(world.wait_ready(timeout=PATIENCE) for world in worlds)
    shrunk = shrink_all(worlds[1:], exclude=[0])
    assert sums(shrunk) == [11, 11]
    assert shrunk[0].address == shrunk[1].address
    with pytest.raises(mw.TooLargeError):
        shrunk[0].send(np.zeros(65, np.uint8), 1).wait()


def test_the_new_host_is_dialled_where_it_listens(stack):
    worlds = []
    for rank in range(4):
        manager = stack.enter_context(mw.WorldManager())
        address = worlds[0].address if worlds else "127.0.0.1:0"
        own = {"listen_address": f"127.0.0.{rank + 1}", "backend": "tcp"}
        worlds.append(manager.join("w", rank, 4, address, **CALM | own))
    results(world.wait_ready(timeout=PATIENCE) for world in worlds)
    worlds[0].leave().wait()
    shrunk = shrink_all(worlds[1:])
    assert {each.address.partition(":")[0] for each in shrunk} == {"127.0.0.2"}
    assert sums(shrunk) == [111] * 3


@pytest.mark.parametrize("through", ["original", "shrunk", "both"])
def test_a_second_shrink_ends_the_first_and_needs_the_same_majority(through):
    with formed(5) as worlds:
        first = shrink_all(worlds[1:], exclude=[0])
        worlds[1].leave().wait()
        first[0].leave().wait()
        mixed = [worlds[2], *first[2:]]
        called = {"original": worlds[2:], "shrunk": first[1:], "both": mixed}[through]
        second = shrink_all(called)
        expected = [[2, 3, 4] if each.size == 5 else [1, 2, 3] for each in called]
        assert [each.parent_ranks for each in second] == expected
        assert sums(second) == [111] * 3
        with pytest.raises(mw.ClosedError, match="has been shrunk"):
            first[1].barrier().wait()
        with pytest.raises(mw.TooFewSurvivorsError, match=r"needs 3 ranks.*ranks 0, 1 "):
            second[0].shrink(exclude=[2]).wait()
        assert sums(shrink_all(second[:2], exclude=[2], min_size=2)) == [11, 11]


def test_a_shrunk_world_outlives_the_original():
    with formed(4) as worlds:
        first = shrink_all(worlds[:3], exclude=[3])
        results(world.leave() for world in worlds)
        assert sums(first) == [111] * 3
        second = shrink_all(first[1:], exclude=[0], min_size=2)
        assert sums(second) == [11, 11]
        with pytest.raises(mw.ClosedError):
            worlds[0].shrink().wait()


def test_a_restarted_rank_counts_only_after_a_regroup(stack):
    worlds = stack.enter_context(formed(3))
    restart(stack, worlds, 2)
    with pytest.raises(mw.LeftOutError, match="restarted"):
        worlds[2].shrink(timeout=PATIENCE).wait()
    shrunk = shrink_all(worlds[:2])
    assert sums(shrunk) == [11, 11]

    regroup_all(worlds)
    assert sums(worlds) == [111] * 3
    with pytest.raises(mw.ClosedError, match="regroup"):
        shrunk[0].barrier().wait()
    assert shrink_all(worlds[1:], exclude=[0])[0].parent_ranks == [1, 2]


def test_an_excluded_rank_is_told_and_its_shrunk_world_closes():
    with formed(4) as worlds:
        first = shrink_all(worlds)
        shrink_all(first[:3], exclude=[3])
        eventually(lambda: first[3].status().closed)
        for world in (first[3], worlds[3]):
            with pytest.raises(mw.LeftOutError, match="shrunk to ranks 0, 1, 2"):
                world.shrink(timeout=PATIENCE).wait()


def test_a_world_of_two_needs_min_size(pair):
    pair[0].leave().wait()
    eventually(lambda: not pair[1].status().ready)
    with pytest.raises(mw.TooFewSurvivorsError, match=r"needs 2 ranks.*left out: rank 0;"):
        pair[1].shrink(timeout=0.01).wait()
    assert sums(shrink_all(pair[1:], min_size=1)) == [1]


def test_a_timeout_names_who_never_called_and_a_later_call_works():
    with formed(3) as worlds:
        regroup_all(worlds)
        with pytest.raises(mw.TimeoutError, match=r"ranks 1, 2 to call shrink"):
            worlds[0].shrink(timeout=0.01).wait()
        work = worlds[1].shrink()
        with pytest.raises(mw.InvalidArgumentError, match="has not ended"):
            worlds[1].shrink().wait()
        work.cancel()
        with pytest.raises(mw.CancelledError):
            work.wait()
        assert sums(shrink_all(worlds)) == [111] * 3


@pytest.mark.parametrize("other", [{"exclude": [4]}, {}, {"exclude": [3], "min_size": 2}])
def test_options_that_differ_fail_every_caller(other):
    with formed(5) as worlds:
        regroup_all(worlds)
        options = [{"exclude": [3]}, {"exclude": [3]}, other]
        for work in [
            w.shrink(timeout=PATIENCE, **o) for w, o in zip(worlds, options, strict=False)
        ]:
            with pytest.raises(mw.MismatchError, match=r"differ in their shrink: rank \d excludes"):
                work.wait()


def test_bad_options_are_refused_and_change_nothing(pair):
    for options, text in [
        ({"exclude": [2]}, "ranks 0 to 1"),
        ({"exclude": [-1]}, "ranks 0 to 1"),
        ({"exclude": [0]}, "this member itself"),
        ({"exclude": [1, 1]}, "twice"),
        ({"min_size": 0}, "from 1 to 2"),
        ({"min_size": 3}, "from 1 to 2"),
    ]:
        with pytest.raises(mw.InvalidArgumentError, match=text):
            pair[0].shrink(**options).wait()
    for options in ({"exclude": 1}, {"exclude": ["1"]}, {"min_size": 1.5}):
        with pytest.raises(TypeError, match=next(iter(options))):
            pair[0].shrink(**options)
    assert sums(pair) == [11, 11]


def test_a_regroup_or_a_leave_ends_a_pending_shrink(pair):
    work = pair[0].shrink()
    regroup_all(pair)
    with pytest.raises(mw.CancelledError, match="regroup"):
        work.wait()
    work = pair[0].shrink()
    pair[0].leave().wait()
    with pytest.raises(mw.ClosedError):
        work.wait()


def test_cycles_leave_no_world_and_no_descriptor_behind(stack):
    managers = [stack.enter_context(mw.WorldManager()) for _ in range(3)]
    worlds = [managers[0].join("w", 0, 3, "127.0.0.1:0", **CALM)]
    worlds += [managers[rank].join("w", rank, 3, worlds[0].address, **CALM) for rank in (1, 2)]
    results(world.wait_ready(timeout=PATIENCE) for world in worlds)

    def cycle():
        assert sums(shrink_all(shrink_all(worlds)[1:], exclude=[0])) == [11, 11]
        regroup_all(worlds)
        eventually(lambda: all(len(each.status().worlds) == 1 for each in managers))

    cycle()
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(10):
        cycle()
    eventually(lambda: len(os.listdir("/proc/self/fd")) <= before)


def test_it_can_be_awaited_and_cancelled(pair):
    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(pair[0].shrink(), 0.01)
        return await asyncio.gather(*(world.shrink(timeout=PATIENCE) for world in pair))

    assert sums(asyncio.run(main())) == [11, 11]


VICTIM = """
    rank, size, address, timeout = sys.argv[1:]
    manager = mw.WorldManager()
    world = manager.join("w", int(rank), int(size), address, timeout=float(timeout))
    print(world.address)
    world.regroup().wait()
    print("ready")
    for line in sys.stdin:
        work = world.shrink()
        print("called")
        try:
            print(work.wait().parent_ranks)
        except mw.Error as error:
            print(error.code)
"""


@contextlib.contextmanager
def with_victims(size, count, timeout=CALM["timeout"]):
    """The first `count` ranks as processes, and the others' worlds."""
    with contextlib.ExitStack() as stack:
        address, victims, worlds = "127.0.0.1:0", [], []
        for rank in range(count):
            victims.append(stack.enter_context(script(VICTIM, rank, size, address, timeout)))
            address = victims[-1].stdout.readline().strip()
        for rank in range(count, size):
            manager = stack.enter_context(mw.WorldManager())
            worlds.append(manager.join("w", rank, size, address, timeout=timeout))
        regroup_all(worlds)
        assert [victim.stdout.readline() for victim in victims] == ["ready\n"] * count
        yield victims, worlds


def have_it_shrink(victim):
    print(file=victim.stdin, flush=True)
    assert victim.stdout.readline() == "called\n"


def test_the_host_is_killed_and_then_the_next_one_during_the_shrink():
    with with_victims(5, 2) as (victims, worlds):
        victims[0].kill()
        for world in worlds:
            with pytest.raises(mw.PeerLostError):
                world.barrier(timeout=PATIENCE).wait()
        have_it_shrink(victims[1])
        # It has called, and is to be the new host, but never opens the new world.
        victims[1].send_signal(signal.SIGSTOP)
        os.waitpid(victims[1].pid, os.WUNTRACED)
        works = [world.shrink(timeout=PATIENCE) for world in worlds]
        victims[1].kill()
        shrunk = results(works)
        assert [each.parent_ranks for each in shrunk] == [[2, 3, 4]] * 3
        assert sums(shrunk) == [111] * 3


def test_a_frozen_rank_is_told_when_it_wakes():
    with with_victims(3, 1, timeout=1) as ([victim], worlds):
        victim.send_signal(signal.SIGSTOP)
        assert sums(shrink_all(worlds)) == [11, 11]
        victim.send_signal(signal.SIGCONT)
        eventually(lambda: all(world.status().ready for world in worlds))
        have_it_shrink(victim)
        assert victim.stdout.readline() == "left_out\n"
