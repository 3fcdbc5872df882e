"""The torch.distributed backend: launchers, stores, and initialising again."""

import logging.handlers
import os
import subprocess
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import pytest

import manyworld_torch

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
    kept,
    new_group,
    total,
)

HERE = Path(__file__).parent


def test_torchrun_and_spawn(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += [HERE / "torch_launched.py", tmp_path / "store"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "MANYWORLD_TIMEOUT": "120"}
    run = subprocess.run(command, capture_output=True, text=True, timeout=110, env=environment)
    assert run.returncode == 0, run.stderr
    assert sorted(run.stdout.splitlines()) == ["rank 0: [3.0, 3.0, 3.0]", "rank 1: [3.0, 3.0]"]


def live_again(method, rank):
    dist.destroy_process_group()
    try:
        init(method, rank, 3)
    except dist.DistNetworkError as error:
        # Before it calls any backend, torch can be greeting the store that rank 0 is closing.
        if not traceback.extract_tb(error.__traceback__)[-1].filename.endswith("rendezvous.py"):
            raise
        init(method, rank, 3)
    return total()


def test_a_quick_rank_does_not_join_the_group_that_a_slow_one_has_not_left(start, method):
    ranks = [start() for _ in range(3)]
    init_all(ranks, method)
    for quick in (1, 0, 2):
        ranks[quick].start(live_again, method, quick)
        for slow in sorted({0, 1, 2} - {quick}):
            ranks[slow].call(await_session, quick, present=False)
            ranks[slow].start(live_again, method, slow)
        assert [rank.result() for rank in ranks] == [111] * 3
    assert [rank.exit() for rank in ranks] == [0] * 3


def test_survivors_may_initialise_again_with_a_replacement(start, trio, tcp):
    trio[2].kill()
    for index in (0, 1):
        trio[index].call(dist.destroy_process_group)
    init_all(ranks := [*trio[:2], start()], tcp)
    assert on_all(ranks, total) == [111] * 3


def test_new_group_works_after_rank_0_has_finished(trio):
    trio[0].call(dist.destroy_process_group)
    assert trio[0].exit() == 0
    for name in ("first", "second"):
        on_all(trio[1:], new_group, name, [1, 2])
        assert on_all(trio[1:], total, name) == [110, 110]


def leftovers_of_a_life(method, rank):
    before = set(os.listdir("/proc/self/fd"))
    init(method, rank, 2)
    new_group("pair", [0, 1])
    assert total() == total("pair") == 11
    dist.destroy_process_group()
    kept.clear()
    until(lambda: len(os.listdir("/proc/self/fd")) <= len(before))


def test_destroying_returns_the_descriptors(start, tcp):
    ranks = [start(), start()]
    init_all(ranks, tcp)  # torch keeps some for good.
    on_all(ranks, dist.destroy_process_group)
    for rank in [rank.start(leftovers_of_a_life, tcp, i) for i, rank in enumerate(ranks)]:
        rank.result()


def destroy_with_a_send_pending():
    log = logging.handlers.BufferingHandler(1000)
    logging.getLogger("manyworld").addHandler(log)
    dist.isend(torch.ones(1_000_000), 1)
    dist.destroy_process_group()
    return [record.getMessage() for record in log.buffer if record.levelno >= logging.ERROR]


def test_destroying_says_so_if_it_drops_a_send(start, tcp):
    ranks = [start(), start()]
    init_all(ranks, tcp, pg_options={"transfer_timeout": 0.2})
    errors = ranks[0].call(destroy_with_a_send_pending)
    assert any(error.startswith("destroy_process_group: ") for error in errors)


def init_on_shared_store(path, job, rank):
    init(None, rank, 2, store=dist.PrefixStore(job, dist.FileStore(path)))
    tensor = torch.tensor(ord(job))
    dist.all_reduce(tensor)
    return tensor.item()


def test_jobs_with_their_own_prefixes_share_a_store(start, tmp_path):
    members = [(job, rank) for job in "ab" for rank in (0, 1)]
    ranks = [start().start(init_on_shared_store, str(tmp_path / "store"), *m) for m in members]
    assert [rank.result() for rank in ranks] == [2 * ord(job) for job, _ in members]


def open_side_group(path, name, rank, size):
    """A free-standing group, as the trainer and the engines of an RL job open to push weights."""
    c10d = dist.distributed_c10d
    store, backend, timeout = dist.FileStore(path), dist.Backend("manyworld"), timedelta(seconds=60)
    kept[name], _ = c10d._new_process_group_helper(
        size, rank, [], backend, store, group_name=name, timeout=timeout
    )
    c10d._world.pg_group_ranks[kept[name]] = {each: each for each in range(size)}


def sum_of(value, group):
    tensor = torch.tensor(value)
    dist.all_reduce(tensor, group=kept[group])
    return tensor.item()


def sums(ranks, values, group):
    for rank, value in zip(ranks, values, strict=True):
        rank.start(sum_of, value, group)
    return [rank.result() for rank in ranks]


def open_side_groups(path, **groups):
    for name, members in groups.items():
        for index, rank in enumerate(members):
            rank.start(open_side_group, str(path), name, index, len(members))
    for members in groups.values():
        for rank in members:
            rank.result()


def destroy(group):
    dist.destroy_process_group(kept.pop(group))


def test_new_group_stays_in_its_job_beside_a_free_standing_group(start, tmp_path):
    trainer, engine = [start(), start()], [start(), start()]
    init_all(trainer, f"file://{tmp_path}/trainer")
    init_all(engine, f"file://{tmp_path}/engine")
    on_all(trainer, new_group, "before", [0, 1])
    side = [trainer[0], *engine]
    for _ in range(2):
        open_side_groups(tmp_path / "side", weights=side)
        on_all([*trainer, *engine], new_group, "own", [0, 1])
        assert sums([*trainer, *engine], [100, 200, 1, 2], "own") == [300, 300, 3, 3]
        assert sums(side, [100, 1, 2], "weights") == [103] * 3
        on_all(side, destroy, "weights")


def test_free_standing_groups_on_one_store_are_told_apart_by_name(start, tmp_path):
    ranks = [start() for _ in range(4)]
    ranks[0].call(init, f"file://{tmp_path}/alone", 0, 1)  # The others have no default group.
    open_side_groups(tmp_path / "side", left=ranks[:2], right=ranks[2:])
    assert sums(ranks[:2], [1, 2], "left") == [3, 3]
    assert sums(ranks[2:], [100, 200], "right") == [300, 300]


class OwnStore(dist.Store):
    def __init__(self, path):
        super().__init__()
        inner = dist.FileStore(path)
        self.set, self.get, self.add = inner.set, inner.get, inner.add


def init_on_own_store(path, rank):
    kept["store"] = OwnStore(path)
    init(None, rank, 2, store=kept["store"])
    return total()


def test_a_store_of_another_kind(start, tmp_path):
    ranks = [start().start(init_on_own_store, str(tmp_path / "store"), rank) for rank in (0, 1)]
    assert [rank.result() for rank in ranks] == [11, 11]


def test_groups_of_gloo_and_manyworld_mix(start, tmp_path):
    ranks = [start(), start()]
    for default, other in [("gloo", "manyworld"), ("manyworld", "gloo"), ("cpu:gloo", "gloo")]:
        init_all(ranks, f"file://{tmp_path}/{default}", default)
        on_all(ranks, new_group, "other", [0, 1], backend=other)
        assert on_all(ranks, total) == on_all(ranks, total, "other") == [11, 11]
        on_all(ranks, dist.destroy_process_group)


def init_with_tls(port, rank, **keys):
    init(None, rank, 2, store=dist.TCPStore("127.0.0.1", port, 2, rank == 0, **keys))
    new_group("pair", [0, 1])
    return total(), total("pair")


@pytest.mark.skipif("tls_psk" not in dist.TCPStore.__init__.__doc__, reason="this torch has no TLS")
@pytest.mark.parametrize(
    ("variables", "keys"), [({"TORCH_TCPSTORE_TLS_PSK": "k" * 32}, {}), ({}, {"tls_psk": "k" * 32})]
)
def test_a_store_with_tls(start, port, variables, keys):
    ranks = [start(**variables).start(init_with_tls, port, rank, **keys) for rank in (0, 1)]
    assert [rank.result() for rank in ranks] == [(11, 11)] * 2


def test_a_torch_that_is_too_old_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.7.1+cpu")
    with pytest.raises(RuntimeError, match=r"needs torch 2\.8 or newer, and this is torch 2\.7\.1"):
        manyworld_torch._create_group(None, None)


def use_ignite():
    import ignite.distributed as idist

    gathered = idist.all_gather(idist.get_rank())
    return idist.backend(), idist.all_reduce(idist.get_rank() + 1), gathered


def test_ignite_adopts_the_group(start, tcp):
    pytest.importorskip("ignite.distributed")
    ranks = [start(LOCAL_RANK=str(index)) for index in range(2)]
    init_all(ranks, tcp)
    assert on_all(ranks, use_ignite) == [("manyworld", 3, [0, 1])] * 2


def link_of_world():
    return dist.group.WORLD.world.status().peers[0].link


def test_pg_options_and_failures_at_start(start, tmp_path):
    ranks, method = [start(), start()], f"file://{tmp_path}/store"
    with pytest.raises(dist.DistBackendError, match="rank 1"):
        ranks[0].call(init, method, 0, 2, timeout=timedelta(milliseconds=200))
    with pytest.raises(TypeError, match="pg_options"):
        ranks[0].call(init, method, 0, 2, pg_options="tcp")
    with pytest.raises(TypeError, match="bakend"):
        ranks[0].call(init, method, 0, 2, pg_options={"bakend": "tcp"})
    init_all(ranks, method, pg_options={"backend": "tcp", "token": "a shared secret"})
    assert on_all(ranks, link_of_world) == ["tcp", "tcp"]


def test_the_entry_point_survives_a_torch_that_refuses_it(monkeypatch, caplog):
    monkeypatch.delattr(dist.Backend, "register_backend")
    manyworld_torch.register()
    assert "could not be registered" in caplog.text
