"""The torch.distributed backend: who may join, job ids, and where it listens."""

import ctypes
import os
import subprocess

import pytest

import manyworld as mw

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402

from test_torch_startup import open_side_groups, sums  # noqa: E402
from torch_ranks import init, init_all, on_all  # noqa: E402
from torch_steps import new_group, regroup_and_total, total  # noqa: E402

LEADER = "tcp://192.0.2.1:29500"
SECRET = "a shared secret"


def ip(words):
    return subprocess.run(["ip", *words.split()], capture_output=True, check=True)


def enter(namespace):
    with open(f"/run/netns/{namespace}") as file:
        assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0


@pytest.fixture
def start_on(stack, start):
    """Starts a rank on one of two machines, which are network namespaces with a cable between."""
    names = [f"manyworld-test-{os.getpid()}-{machine}" for machine in (0, 1)]
    try:
        for name in names:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"-n {names[0]} link add eth0 type veth peer name eth0 netns {names[1]}")
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"network namespaces need root and iproute2: {error}")
    for machine, name in enumerate(names):
        ip(f"-n {name} address add 192.0.2.{machine + 1}/24 dev eth0")
        ip(f"-n {name} link set eth0 up")
        ip(f"-n {name} link set lo up")

    def start_rank(machine, **environment):
        rank = start(**{"GLOO_SOCKET_IFNAME": "", **environment})
        rank.call(enter, names[machine])
        return rank

    return start_rank


def set_token(token):
    os.environ["MANYWORLD_TOKEN"] = token


def expect_all_to_fail(ranks):
    for rank in ranks:
        with pytest.raises(dist.DistBackendError, match="MANYWORLD_TOKEN"):
            rank.result()


@pytest.mark.parametrize("store", ["tcp", "file"])
def test_two_machines_fail_on_every_rank_until_they_share_a_token(start_on, store, tmp_path):
    method = LEADER if store == "tcp" else f"file://{tmp_path}/store"
    ranks = [start_on(machine) for machine in (0, 0, 1, 1)]
    expect_all_to_fail([rank.start(init, method, i, 4) for i, rank in enumerate(ranks)])
    for rank in ranks:
        rank.kill()

    ranks = [start_on(machine, MANYWORLD_TOKEN=SECRET) for machine in (0, 0, 1, 1)]
    init_all(ranks, method)
    assert on_all(ranks, total) == [1111] * 4
    assert not any(SECRET.encode() in file.read_bytes() for file in tmp_path.iterdir())


def init_on_file_store(path, rank, size):
    init(None, rank, size, store=dist.FileStore(path))


def test_a_wrong_token_fails_every_rank_and_the_next_attempt_starts_afresh(start, tmp_path):
    path = str(tmp_path / "store")
    keeper = dist.FileStore(path)  # The last user of a store removes its file.
    ranks = [start(MANYWORLD_TOKEN=token) for token in (SECRET, SECRET, "another")]
    expect_all_to_fail([rank.start(init_on_file_store, path, i, 3) for i, rank in enumerate(ranks)])

    ranks[2].call(set_token, SECRET)
    for index in (2, 1, 0):
        ranks[index].start(init_on_file_store, path, index, 3)
    for rank in ranks:
        rank.result()
    assert on_all(ranks, total) == [111] * 3
    del keeper


def test_a_subgroup_beside_gloo_fails_on_every_rank_too(start, tcp):
    ranks = [start(MANYWORLD_TOKEN=SECRET), start()]
    init_all(ranks, tcp, "gloo")
    expect_all_to_fail(
        [rank.start(new_group, "own", [0, 1], backend="manyworld") for rank in ranks]
    )


def test_a_refused_replacement_harms_nobody_else(start, tmp_path):
    method = f"file://{tmp_path}/store"
    ranks = [start(MANYWORLD_TOKEN=SECRET) for _ in range(3)]
    init_all(ranks, method)
    ranks[2].kill()
    expect_all_to_fail([start().start(init, method, 2, 3)])

    ranks[2] = start(MANYWORLD_TOKEN=SECRET)
    ranks[2].call(init, method, 2, 3)
    ranks[2].start(total)
    assert on_all(ranks[:2], regroup_and_total) == [111, 111]
    assert ranks[2].result() == 111


def launched(start, job, rank):
    return start(TORCHELASTIC_RUN_ID=job, RANK=str(rank), WORLD_SIZE="2")


def test_another_jobs_rank_is_refused_and_the_job_goes_on(start, tmp_path):
    method = f"file://{tmp_path}/store"
    host = launched(start, "left", 0).start(init, method, 0, 2)
    with pytest.raises(dist.DistBackendError, match=r'job "left".*job "right"'):
        launched(start, "right", 1).call(init, method, 1, 2)
    member = launched(start, "left", 1)
    member.call(init, method, 1, 2)
    host.result()
    assert on_all([host, member], total) == [11, 11]


def test_a_subgroup_carries_the_id(start, tcp):
    ranks = [launched(start, "left", 0), launched(start, "right", 1)]
    init_all(ranks, tcp, "gloo")
    ranks[0].start(new_group, "own", [0, 1], backend="manyworld")
    with pytest.raises(dist.DistBackendError, match=r'job "left".*job "right"'):
        ranks[1].call(new_group, "own", [0, 1], backend="manyworld")


def test_a_free_standing_group_joins_two_jobs(start, tmp_path):
    jobs = {job: [launched(start, job, rank) for rank in (0, 1)] for job in ("left", "right")}
    for job, ranks in jobs.items():
        init_all(ranks, f"file://{tmp_path}/{job}")
    side = [jobs["left"][0], jobs["right"][1]]
    open_side_groups(tmp_path / "side", weights=side)
    assert sums(side, [1, 2], "weights") == [3, 3]


def listeners():
    return mw.fetch_status(dist.group.WORLD.world.address).listeners


@pytest.mark.parametrize(
    ("host", "variables", "confined"),
    [
        ("127.0.0.1", {}, True),
        ("localhost", {}, True),
        ("localhost", {"GROUP_WORLD_SIZE": "2"}, False),
        ("localhost", {"HOSTNAME": "job-master-0"}, False),
    ],
)
def test_a_store_on_loopback_keeps_the_backend_there(start_on, host, variables, confined):
    ranks = [start_on(0, **variables) for _ in range(2)]
    init_all(ranks, f"tcp://{host}:29500")
    assert [each.startswith("127.0.0.1:") for each in ranks[0].call(listeners)] == [confined]
