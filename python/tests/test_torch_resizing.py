"""The torch.distributed backend: shrink_group, and the reconfigure interface."""

import os
import re
import signal
from datetime import timedelta
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402

import manyworld  # noqa: E402
from manyworld._torch_features import PYTHON_BACKENDS  # noqa: E402
from manyworld._torch_regrouping import Regrouping  # noqa: E402
from torch_ranks import init, init_all, on_all, until  # noqa: E402
from torch_steps import await_session, kept, new_group, recv, total  # noqa: E402

pytestmark = pytest.mark.skipif(not PYTHON_BACKENDS, reason="this torch has no Python backends")


def shrink(excluded, group=None, **options):
    shrunk = dist.shrink_group(excluded, kept.get(group), pg_options=options or None)
    if group is not None:
        kept[group] = shrunk
    return shrunk.rank(), shrunk.size()


def members(group=None):
    """What torch's table says, and whose data a broadcast from each of those ranks brings."""
    group = kept.get(group, dist.group.WORLD)
    ranks = dist.get_process_group_ranks(group)
    assert dist.get_rank(group) == group.rank() == ranks.index(dist.get_rank())
    for source in ranks:
        tensor = torch.tensor(dist.get_rank())
        dist.broadcast(tensor, src=source, group=group)
        assert tensor.item() == source
    return ranks


def train_a_step():
    group = dist.group.WORLD
    assert group.name() != "gloo" and len(group._device_types) == 2
    ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    ddp(torch.full((1, 1), float(dist.get_rank()))).sum().backward()
    return ddp.module.weight.grad.item()


@pytest.mark.parametrize("victim", [0, 1])
def test_the_survivors_shrink_the_default_group_and_make_new_groups(trio, victim):
    trio.pop(victim).kill()
    assert on_all(trio, shrink, [victim]) == [(0, 2), (1, 2)]
    assert on_all(trio, members) == [[0, 1]] * 2
    on_all(trio, new_group, "pair", [0, 1])
    assert on_all(trio, total) == on_all(trio, total, "pair") == [11, 11]
    assert on_all(trio, train_a_step) == [0.5, 0.5]

    trio[0].kill()
    with pytest.raises(dist.DistBackendError, match="min_size"):
        trio[1].call(shrink, [0])
    assert trio[1].call(shrink, [0], min_size=1) == (0, 1)
    assert trio[1].call(total) == 1
    trio[1].call(dist.destroy_process_group)
    assert trio[1].exit() == 0


def test_shrinking_a_subgroup_tells_a_blocked_rank_and_needs_no_store(trio):
    on_all(trio, new_group, "all", [0, 1, 2])
    trio[2].start(recv, 1, "all")
    trio[0].kill()
    trio[1].start(shrink, [0], "all")
    with pytest.raises(dist.DistBackendError, match=r"rank 1 waits .* shrink_group"):
        trio[2].result()
    assert (trio[2].call(shrink, [0], "all"), trio[1].result()) == ((1, 2), (0, 2))
    assert on_all(trio[1:], total, "all") == [110, 110]


def test_a_shrunk_subgroup_keeps_its_global_ranks(start, tcp):
    ranks = [start() for _ in range(4)]
    init_all(ranks, tcp)
    for name in ("first", "last"):
        on_all(ranks, new_group, name, [1, 2, 3])
    on_all(ranks[2:], shrink, [0], "first")
    assert on_all(ranks[2:], members, "first") == [[2, 3]] * 2
    on_all(ranks[1:3], shrink, [2], "last")
    assert on_all(ranks[1:3], members, "last") == [[1, 2]] * 2
    ranks[3].call(shrink, [0], "first", min_size=1)
    assert ranks[3].call(members, "first") == [3]


def follow_the_manual(step, *args):
    manual = (Path(__file__).parents[2] / "docs/torch.md").read_text()
    recipe = {}
    exec(re.search(r"### Going on without a rank.*?```python(.*?)```", manual, re.S)[1], recipe)
    return recipe["try_step"](lambda: step(*args))


def test_the_manuals_recipe_works_on_every_survivor_of_several_losses(start, tcp):
    ranks = [start() for _ in range(5)]
    init_all(ranks, tcp)
    on_all(ranks, total)
    for victim in (3, 0):
        ranks.pop(victim).kill()
    ranks[0].start(follow_the_manual, recv, 2)  # From a rank that lives.
    assert on_all(ranks[1:], follow_the_manual, total) == [False, False]
    assert ranks[0].result() is False
    assert on_all(ranks, members) == [[0, 1, 2]] * 3
    assert on_all(ranks, follow_the_manual, total) == [True] * 3

    ranks.pop(1).kill()
    on_all(ranks, await_session, 1, present=False)
    with pytest.raises(dist.DistBackendError, match="min_size"):
        ranks[0].call(shrink_to_survivors, timeout=0.05)
    assert on_all(ranks, shrink_to_survivors, min_size=2) == [False, False]
    assert on_all(ranks, members) == [[0, 1]] * 2


def shrink_to_survivors(**options):
    before = dist.group.WORLD
    after = manyworld.shrink(**options)
    assert after is dist.group.WORLD
    return after is before


def shrink_through_a_loss(victim, barrier_fails):
    """The rank `victim` dies as the shrink's last barrier ends, which fails only on some ranks."""
    barrier, own_rank = manyworld.World.barrier, dist.get_rank()

    def fatal_barrier(world, **options):
        manyworld.World.barrier = barrier
        passed = barrier(world, **options)
        passed.wait()
        doomed = world.parent_ranks.index(victim)
        if own_rank == victim:
            for rank in set(range(world.size)) - {doomed}:
                world.recv(rank, tag=1).wait()
            os.kill(os.getpid(), signal.SIGKILL)
        world.send([], doomed, tag=1).detach()
        until(lambda: world.peer(doomed) is None)
        return barrier(world, **options) if own_rank == barrier_fails else passed

    manyworld.World.barrier = fatal_barrier
    regroup = Regrouping.regroup  # It would wait two minutes for the victim.
    Regrouping.regroup = lambda self, seconds: regroup(self, seconds / 2000)
    return manyworld.shrink(min_size=2).size()


@pytest.mark.parametrize(
    ("lost", "victim"),
    [(3, 0), (0, 1), (0, 2), (None, 0)],
    ids=["the store's rank", "the next store's rank", "another rank", "the first loss"],
)
def test_a_death_as_a_shrink_ends_leaves_the_survivors_together(start, tcp, lost, victim):
    ranks = [start() for _ in range(3 if lost is None else 4)]
    init_all(ranks, tcp)
    if lost is not None:
        ranks[lost].kill()
    kept_ranks = [rank for rank in range(len(ranks)) if rank not in (lost, victim)]
    survivors = [ranks[rank] for rank in kept_ranks]
    ranks[victim].start(shrink_through_a_loss, victim, None)
    sizes = on_all(survivors, shrink_through_a_loss, victim, kept_ranks[-1])
    if lost is None:
        assert sizes == [2, 2]
    else:
        assert sizes == [3, 3]
        for rank in survivors:
            with pytest.raises(dist.DistBackendError):
                rank.call(total)
        assert on_all(survivors, shrink_to_survivors, min_size=2) == [False, False]
    on_all(survivors, new_group, "pair", [0, 1])
    assert on_all(survivors, total) == on_all(survivors, total, "pair") == [11, 11]


def test_a_shrink_that_finds_nobody_lost_keeps_the_group(trio):
    assert on_all(trio, shrink_to_survivors) == [True] * 3
    assert on_all(trio, total) == [111] * 3
    trio.pop().kill()
    assert on_all(trio, shrink_to_survivors) == [False] * 2
    on_all(trio, new_group, "before", [0, 1])
    assert on_all(trio, shrink_to_survivors) == [True] * 2
    on_all(trio, new_group, "after", [0, 1])
    for group in (None, "before", "after"):
        assert on_all(trio, total, group) == [11, 11]


def test_a_group_with_a_second_backend_is_refused_and_unharmed(start, tcp):
    ranks = [start() for _ in range(2)]
    init_all(ranks, tcp, "cpu:manyworld,cuda:gloo")
    with pytest.raises(ValueError, match="second backend"):
        ranks[0].call(shrink_to_survivors)
    assert on_all(ranks, total) == [11, 11]


def test_a_shrink_that_forgets_a_dead_rank_fails_and_can_be_repeated(start, tcp):
    ranks = [start() for _ in range(3)]
    init_all(ranks, tcp)
    for victim in (1, 2):
        ranks[victim].kill()
        ranks[0].call(await_session, victim, present=False)
    with pytest.raises(TypeError, match="min_size"):
        ranks[0].call(shrink, [1], size=1)
    with pytest.raises(dist.DistBackendError, match="2"):
        ranks[0].call(shrink, [1], min_size=1)
    assert ranks[0].call(shrink, [1, 2], min_size=1) == (0, 1)


def handle():
    assert dist.group.WORLD.supports_reconfigure
    return dist.group.WORLD.get_reconfigure_handle()


def reconfigure(uuid, handles, seconds=60):
    dist.distributed_c10d._reconfigure(uuid, handles, timeout=timedelta(seconds=seconds)).wait()
    return dist.get_rank(), dist.get_world_size(), total()


def test_reconfigure_drops_adds_and_renumbers_ranks(start, tmp_path):
    ranks = [start() for _ in range(3)]
    for index, rank in enumerate(ranks):  # Nobody waits for the others, and no store is shared.
        rank.call(init, f"file://{tmp_path}/{index}", index, 3, enable_reconfigure=True)
    with pytest.raises(dist.DistBackendError, match="call reconfigure first"):
        ranks[0].call(total)
    handles = on_all(ranks, handle)
    assert on_all(ranks[:2], reconfigure, 1, set(handles[:2])) == [(0, 2, 11), (1, 2, 11)]

    ranks[0].kill()
    for uuid, given, why in [(1, handles, "used"), (2, handles[2:], "this rank"), (2, ["x"], "x")]:
        with pytest.raises(ValueError, match=why):
            ranks[1].call(reconfigure, uuid, given)
    with pytest.raises(dist.DistBackendError, match="rank 0"):
        ranks[1].call(reconfigure, 2, handles[:2], seconds=0.05)
    assert on_all(ranks[1:], reconfigure, 3, [handles[2], handles[1]]) == [(1, 2, 11), (0, 2, 11)]
    assert on_all(ranks[1:], members) == [[0, 1]] * 2
    on_all(ranks[1:], dist.destroy_process_group)


def subgroup_handle():
    return kept["all"].get_reconfigure_handle()


def reconfigure_subgroup(handles):
    dist.distributed_c10d._reconfigure(1, handles, kept["all"]).wait()
    return members("all")


def test_a_reconfigured_subgroup_keeps_its_global_ranks(trio):
    on_all(trio, new_group, "all", [0, 1, 2])
    handles = on_all(trio[1:], subgroup_handle)
    assert on_all(trio[1:], reconfigure_subgroup, handles[::-1]) == [[2, 1]] * 2
