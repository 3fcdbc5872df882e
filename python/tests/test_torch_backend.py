"""The torch.distributed backend: faults, healing, and where it differs from gloo."""

import contextlib
import json
import runpy
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest

import manyworld

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402

from torch_ranks import (  # noqa: E402
    init,
    init_all,
    on_all,
    until,
)
from torch_steps import (  # noqa: E402
    await_session,
    collect,
    kept,
    new_group,
    post,
    recv,
    regroup_and_total,
    send,
    total,
)

HERE = Path(__file__).parent


# Faults.


@pytest.mark.parametrize(("source", "victim", "healthy"), [("rank", 1, 2), ("any", 2, 1)])
def test_a_plain_leader_hears_one_sender_while_the_other_is_killed_frozen_and_replaced(
    start, port, tmp_path, source, victim, healthy
):
    log = tmp_path / "log"
    log.touch()

    def launch(rank):
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "3"}
        leader = {"LEADER_LOG": str(log), "LEADER_SOURCE": source}
        process = start(RANK=str(rank), MANYWORLD_TIMEOUT="2", **place, **leader)
        return process.start(runpy.run_path, str(HERE / "torch_leader.py"))

    def column(first_word):
        lines = [line.split() for line in log.read_text().split("\n")[:-1]]
        return [int(second) for first, second in lines if first == str(first_word)]

    def await_more(first_word, more):
        count = len(column(first_word))
        until(lambda: len(column(first_word)) >= count + more)

    ranks = [launch(rank) for rank in range(3)]
    senders = ranks[1:]
    await_more(ranks[victim].process.pid, 5)
    for fault in ("kill", "freeze"):
        losses = len(column("lost"))
        getattr(ranks[victim], fault)()
        until(lambda: len(column("lost")) > losses)  # noqa: B023
        await_more(ranks[healthy].process.pid, 5)
        ranks[victim] = launch(victim)
        senders.append(ranks[victim])
        await_more(ranks[victim].process.pid, 5)
        await_more(ranks[healthy].process.pid, 5)
    assert set(column("lost")) == {victim}
    for sender in senders:
        steps = column(sender.process.pid)
        assert steps == list(range(len(steps)))


@pytest.mark.parametrize("victim", [0, 1, 2])
def test_any_rank_can_be_restarted(start, method, victim):
    ranks = [start() for _ in range(3)]
    groups = {"low": [0, 1], "high": [1, 2]}
    init_all(ranks, method)
    for name, members in groups.items():
        on_all(ranks, new_group, name, members)
    assert on_all(ranks, total) == [111] * 3
    one, other = sorted({0, 1, 2} - {victim})

    ranks[one].call(post, "pending", victim)
    ranks[other].start(total)
    ranks[victim].kill()
    for fail in (ranks[other].result, lambda: ranks[one].call(collect, "pending")):
        with pytest.raises(dist.DistBackendError, match=f"rank {victim}"):
            fail()
    ranks[other].call(await_session, victim, present=False)
    with pytest.raises(dist.DistBackendError, match=f"rank {victim}"):
        ranks[other].call(send, 0, victim)
    ranks[one].call(send, 5, other)
    assert ranks[other].call(recv, one) == (one, 5)

    ranks[victim] = start()
    ranks[victim].call(init, method, victim, 3)
    for name, members in groups.items():
        ranks[victim].call(new_group, name, members)
    for survivor in (one, other):
        ranks[survivor].call(await_session, victim)
        ranks[victim].call(send, 6, survivor)
        assert ranks[survivor].call(recv, victim) == (victim, 6)
        ranks[survivor].call(send, 7, victim)
        assert ranks[victim].call(recv, survivor) == (survivor, 7)
    with pytest.raises(dist.DistBackendError):
        ranks[one].call(total)

    for name, members in {None: [0, 1, 2], **groups}.items():
        for index in members:
            lost_nobody = index == victim or victim not in members
            ranks[index].start(total if lost_nobody else regroup_and_total, name)
        assert {ranks[i].result() for i in members} == {sum(10**i for i in members)}
    on_all(ranks, new_group, "later", [0, 1, 2])
    assert on_all(ranks, total, "later") == [111] * 3


def test_a_group_is_found_again_after_rank_0_and_its_store_were_replaced(start, trio, tcp):
    on_all(trio, new_group, "high", [1, 2])
    for victim in (0, 2):
        trio[victim].kill()
        trio[victim] = start()
        trio[victim].call(init, tcp, victim, 3)
        trio[victim].call(new_group, "high", [1, 2])
    trio[1].start(regroup_and_total, "high")
    assert trio[2].call(total, "high") == trio[1].result() == 110


def test_a_replacement_does_not_wait_for_another_dead_rank(start, trio, tcp):
    trio[1].kill()
    trio[2].kill()
    with pytest.raises(dist.DistBackendError, match="new_group needs rank 1"):
        trio[0].call(new_group, "doomed", [0, 1])
    replacement = start(MANYWORLD_TIMEOUT="2")
    replacement.call(init, tcp, 2, 3)
    replacement.call(send, 4, 0)
    with pytest.raises(dist.DistBackendError, match="rank 2"):
        trio[0].call(recv, 2)  # No loss goes unseen.
    assert trio[0].call(recv, 2) == (2, 4)


def test_new_group_can_be_called_again_once_the_lost_rank_is_back(start, method):
    ranks = [start() for _ in range(3)]
    init_all(ranks, method)
    ranks[2].kill()
    for survivor, attempts in zip(ranks, (2, 1), strict=False):
        for _ in range(attempts):
            with pytest.raises(dist.DistBackendError, match="new_group needs rank 2"):
                survivor.call(new_group, "all", [0, 1, 2])
    ranks[2] = start()
    ranks[2].call(init, method, 2, 3)
    on_all(ranks[:2], await_session, 2)
    on_all(ranks, new_group, "all", [0, 1, 2])
    assert on_all(ranks, total, "all") == [111] * 3


def build_ddp():
    kept["ddp"] = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))


def ddp_step():
    kept["ddp"](torch.full((1, 2), float(dist.get_rank()))).sum().backward()
    return kept["ddp"].module.weight.grad.tolist()


def test_ddp_raises_for_a_lost_rank_and_can_be_built_again(start, trio, tcp):
    on_all(trio, build_ddp)
    trio[0].start(ddp_step)
    trio[1].start(ddp_step)
    trio[2].kill()
    for survivor in trio[:2]:
        with pytest.raises(RuntimeError, match=r"DistBackendError.*rank 2"):
            survivor.result()
        survivor.start(manyworld.regroup)
    trio[2] = start()
    trio[2].call(init, tcp, 2, 3)
    trio[2].start(build_ddp)
    for survivor in trio[:2]:
        survivor.result()
    on_all(trio[:2], build_ddp)
    trio[2].result()
    assert on_all(trio, ddp_step) == [[[1.0, 1.0]]] * 3


@pytest.mark.parametrize("src", [1, None])
def test_a_regroup_fails_the_messages_that_other_ranks_wait_for(shared_trio, src):
    shared_trio[2].start(recv, src)
    shared_trio[1].start(send, 0, 0, length=1_000_000)
    shared_trio[0].start(regroup_and_total)
    for blocked in shared_trio[1:]:
        with pytest.raises(dist.DistBackendError, match=r"rank 0 waits .* regroup\(\)"):
            blocked.result()
    assert on_all(shared_trio[1:], regroup_and_total) == [111] * 2
    assert shared_trio[0].result() == 111
    shared_trio[2].call(give_up_receiving, src)  # It times out, since the regroup is over.


def poll_and_await_receives():
    polled, awaited = (dist.irecv(torch.zeros(1), 1, tag=tag) for tag in (0, 1))
    future = awaited.get_future()
    until(polled.is_completed)
    for wait in (polled.wait, future.wait):
        with pytest.raises(RuntimeError, match="regroup"):
            wait()
    return regroup_and_total()


def test_a_regroup_reaches_polls_and_futures(shared_trio):
    shared_trio[2].start(poll_and_await_receives)
    assert on_all(shared_trio[:2], regroup_and_total) == [111] * 2
    assert shared_trio[2].result() == 111


def discard_and_exchange():
    following, previous = (dist.get_rank() + 1) % 3, (dist.get_rank() - 1) % 3
    abandoned = [
        dist.irecv(torch.zeros(1), src, tag=tag) for src, tag in [(previous, 1), (None, 2)]
    ]
    for length in (1, 100_000):
        dist.isend(torch.zeros(length, dtype=torch.int64), following)
    manyworld.regroup()
    manyworld.discard_messages()
    for work in abandoned:
        with pytest.raises(dist.DistBackendError, match="cancelled"):
            work.wait()
    for tag in range(3):
        send(7 + tag, following, tag=tag)
    return [recv(previous, tag=tag)[1] for tag in range(3)]


def test_discard_messages_clears_what_a_failed_step_left(shared_trio):
    assert on_all(shared_trio, discard_and_exchange) == [[7, 8, 9]] * 3


def break_off_a_discard():
    if dist.get_rank() != 2:
        return manyworld.discard_messages()
    overhear = "manyworld._torch_regrouping.Regrouping.overhear"
    with mock.patch(overhear, side_effect=InterruptedError), pytest.raises(InterruptedError):
        manyworld.discard_messages()


def test_discard_messages_is_not_misled_by_a_call_that_was_broken_off(trio):
    on_all(trio, break_off_a_discard)
    assert on_all(trio, discard_and_exchange) == [[7, 8, 9]] * 3


def discard_and_total(restarted=False):
    if not restarted:
        manyworld.regroup()
    manyworld.discard_messages()
    return total()


def test_discard_messages_does_not_raise_for_a_loss_that_regroup_has_healed(start, trio, tcp):
    on_all(trio, dist.barrier)
    trio[1].kill()
    trio[1] = start()
    trio[1].call(init, tcp, 1, 3)
    for index, rank in enumerate(trio):
        rank.start(discard_and_total, restarted=index == 1)
    assert [rank.result() for rank in trio] == [111] * 3


# Receives from any source.


def test_any_source_reports_a_loss_once_and_hears_the_replacement(start, trio, tcp):
    leader = trio[0]
    leader.call(post, "pending")
    trio[1].kill()
    with pytest.raises(dist.DistBackendError, match="rank 1"):
        leader.call(collect, "pending")
    trio[2].call(send, 1, 0)
    assert leader.call(recv) == (2, 1)

    leader.start(recv)
    replacement = start()
    replacement.call(init, tcp, 1, 3)
    replacement.call(send, 2, 0)
    assert leader.result() == (1, 2)

    leader.start(recv)
    assert trio[2].exit() == 0
    replacement.call(send, 3, 0)
    assert leader.result() == (1, 3)
    assert replacement.exit() == 0
    with pytest.raises(dist.DistBackendError, match="left"):
        leader.call(recv)


def send_many(count):
    for number in range(count):
        dist.send(torch.full((20_000,), number), 0)


def receive_mixed(count):
    """Each sender's numbers, in the order in which the receives were posted."""
    heard = {1: [], 2: []}
    while (left := 2 * count - len(heard[1]) - len(heard[2])) > 0:
        sources = [None, None, 1, None, 2] if max(map(len, heard.values())) < count - 4 else [None]
        tensors = [torch.zeros(20_000, dtype=torch.int64) for _ in sources[:left]]
        works = [dist.irecv(tensor, src) for tensor, src in zip(tensors, sources, strict=False)]
        for work, tensor in zip(works, tensors, strict=True):
            work.wait()
            heard[work._source_rank()].append(tensor[-1].item())
    until(lambda: not dist.group.WORLD.backend.receiver.lines)
    return heard


def test_any_source_keeps_each_senders_order_among_receives_by_rank(shared_trio):
    for sender in shared_trio[1:]:
        sender.start(send_many, 200)
    assert shared_trio[0].call(receive_mixed, 200) == {1: list(range(200)), 2: list(range(200))}
    for sender in shared_trio[1:]:
        sender.result()


def give_up_receiving(src):
    with pytest.raises(dist.DistBackendError, match=r"timed out after 0\.05 s"):
        dist.irecv(torch.zeros(1, dtype=torch.int64), src).wait(timedelta(milliseconds=50))
    dist.irecv(torch.zeros(1, dtype=torch.int64), src)  # And this one is dropped.


@pytest.mark.parametrize("src", [1, None])
def test_a_receive_that_fails_takes_no_message(shared_trio, src):
    shared_trio[0].call(give_up_receiving, src)
    shared_trio[1].call(send, 9, 0)
    with pytest.raises(dist.DistBackendError, match="int64"):
        shared_trio[0].call(recv, src, length=2)
    assert shared_trio[0].call(recv, src) == (1, 9)


# What gloo lacks or refuses.


def beyond_gloo():
    rank = dist.get_rank()
    following, previous = (rank + 1) % 3, (rank - 1) % 3
    values = torch.arange(6.0).view(2, 3)
    for src in (previous, None):
        canvas = torch.zeros(3, 4)
        work = dist.irecv(canvas[:, ::2], src)
        dist.send(values.clone().requires_grad_().t(), following)
        until(work.is_completed)
        assert canvas[:, ::2].equal(values.t()) and not canvas[:, 1::2].any()
        dist.barrier()

    uneven = [torch.zeros(length) for length in range(3)]
    dist.all_gather(uneven, torch.full((rank,), float(rank)))
    assert [tensor.tolist() for tensor in uneven] == [[], [1.0], [2.0, 2.0]]

    share = torch.zeros(rank)
    dist.reduce_scatter(share, [torch.full((length,), 10.0**rank) for length in range(3)])
    assert share.tolist() == [111] * rank

    if hasattr(dist, "gather_single"):
        joined = torch.zeros(6) if rank == 1 else None
        dist.gather_single(torch.full((2,), float(rank)), joined, 1)
        assert rank != 1 or joined.tolist() == [0, 0, 1, 1, 2, 2]

    got = torch.zeros(2, 3)
    with dist.distributed_c10d._coalescing_manager(device=torch.device("cpu")):
        dist.irecv(got, previous)
        dist.isend(values, following)
    assert got.equal(values)


def test_views_uneven_gathers_and_coalesced_messages(shared_trio):
    on_all(shared_trio, beyond_gloo)


def make_bad_calls():
    one, group = torch.ones(3), dist.group.WORLD
    sparse = torch.eye(2).to_sparse()
    overlapping = [(one.expand(2, 3), "overlap"), (one.unfold(0, 2, 1), "overlap")]
    for src in (1, None):
        for tensor, why in [(sparse, "sparse"), *overlapping]:
            with pytest.raises(ValueError, match=why):
                dist.recv(tensor, src)
        with pytest.raises((TypeError, ValueError), match="tag"):
            dist.recv(one, src, tag=-1)
    for call, kind, why in [
        (lambda: dist.send(sparse, 1), ValueError, "sparse"),
        (lambda: dist.send(one, 7), ValueError, "7"),
        (lambda: dist.all_reduce(sparse, dist.ReduceOp.MAX), ValueError, "sparse"),
        (lambda: dist.all_reduce(one, dist.ReduceOp.BAND), ValueError, "bit_and"),
        (lambda: dist.broadcast(one, 3), ValueError, "3"),
        (lambda: dist.all_gather_into_tensor(torch.ones(8), one), ValueError, "output_tensor"),
        (lambda: dist.all_to_all_single(one, one + 1, [1, 1, 2]), ValueError, "split sizes"),
        (lambda: dist.all_reduce(one, dist._make_nccl_premul_sum(2.0)), RuntimeError, "PREMUL_SUM"),
        (lambda: group.allreduce([one, one[1:]]), ValueError, "several of one shape"),
        (lambda: group.reduce([one, one]), ValueError, "reduce takes one tensor"),
        (lambda: dist.reduce_scatter(one, [one[:1], one, one]), ValueError, "output must hold 1"),
        (lambda: manyworld.regroup("all"), TypeError, "group"),
    ]:
        with pytest.raises(kind, match=why):
            call()


def reduce_own_length():
    with pytest.raises(dist.DistBackendError, match="all_reduce") as caught:
        dist.all_reduce(torch.ones(1 + dist.get_rank()))
    return type(caught.value.__cause__)


def test_bad_calls_are_named_and_harm_nothing(shared_trio):
    shared_trio[0].call(make_bad_calls)
    assert on_all(shared_trio, total) == [111] * 3
    assert on_all(shared_trio, reduce_own_length) == [manyworld.MismatchError] * 3
    with pytest.raises(dist.DistBackendError):
        shared_trio[0].call(manyworld.regroup, timeout=0.05)
    assert on_all(shared_trio, regroup_and_total) == [111] * 3


def barrier_within(timeout):
    dist.group.WORLD.barrier(timeout).wait()


def test_a_bare_timeout_limits_a_collective(shared_trio):
    with pytest.raises(dist.DistBackendError, match="timed out"):
        shared_trio[0].call(barrier_within, timedelta(milliseconds=50))
    on_all(shared_trio, regroup_and_total)


def monitor(timeout):
    dist.group.WORLD.monitored_barrier(timeout)


def test_a_monitored_barrier_names_the_late_ranks(shared_trio):
    on_all(shared_trio, monitor, timedelta(seconds=60))
    with pytest.raises(dist.DistBackendError, match="waiting for ranks 1, 2"):
        shared_trio[0].call(monitor, timedelta(milliseconds=50))
    on_all(shared_trio, regroup_and_total)


def run_benchmark(path):
    sys.argv = ["torch_latency.py", "--json", "--rounds=1", "--seconds=0.01", "--bytes=4"]
    with open(path, "w") as output, contextlib.redirect_stdout(output):
        runpy.run_path(str(HERE.parents[1] / "benchmarks/torch_latency.py"), run_name="__main__")


def test_the_benchmark_reports_every_system(start, tmp_path):
    start().call(run_benchmark, tmp_path / "rows")
    rows = [json.loads(line) for line in (tmp_path / "rows").read_text().splitlines()]
    assert {row["system"]: row["target"] for row in rows} == {
        "torch_gloo": None,
        "manyworld_api": 5,
        "manyworld_backend": 6,
    }
    for row in rows:
        assert row["times_better"] * row["value"] == pytest.approx(rows[0]["value"])
