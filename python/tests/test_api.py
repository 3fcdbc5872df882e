"""Worlds, messages, works, collectives, errors, status and logs."""

import ast
import dataclasses
import gc
import inspect
import json
import logging
import pickle
import queue
import re
import subprocess
import sys
import weakref
from datetime import timedelta
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import manyworld as mw
from manyworld import serving
from support import CALM, PATIENCE, eventually, formed

ROOT = Path(__file__).parents[2]
HEADERS = ROOT / "include/manyworld"
ONE = np.ones(1)


@pytest.mark.parametrize("backend", ["auto", "tcp", "gloo"])
def test_a_message_keeps_its_tensors_tag_and_metadata(backend):
    sent = [np.arange(6).reshape(2, 3), np.random.default_rng(1).random(100_000)]
    with formed(2, backend=backend) as (a, b):
        send = a.send(sent, 1, tag=2**64 - 1, metadata="é\0")
        message = b.recv(0, tag=None).wait()
        assert send.wait() is None
        assert (message.tag, message.metadata) == (2**64 - 1, "é\0".encode())
        for got, expected in zip(message.tensors, sent, strict=True):
            np.testing.assert_array_equal(got.numpy(), expected, strict=True)
        with pytest.raises(ValueError, match="2 tensors"):
            _ = message.tensor

        assert message.sender == b.peer(0) and message.sender in {b.peer(0)}
        message.sender.send([], metadata=memoryview(b"abcd")[::2]).wait()
        assert a.peer(1).recv().wait().metadata == b"ac"
        assert backend.replace("auto", "shm") in a.status().peers[0].counters.bytes


def test_a_mismatch_leaves_the_message_and_discard_removes_it(pair):
    a, b = pair
    a.send(np.ones(3), 1, tag=4).wait()
    with pytest.raises(mw.MismatchError, match=r"float64\[3\]") as caught:
        b.recv_into(np.zeros(2), 0, tag=4).wait()
    assert (caught.value.world, caught.value.rank, caught.value.code) == ("w", 0, "mismatch")
    assert b.discard(0, 4) == 1


def test_a_work_gives_its_outcome_again_and_again(pair):
    a, b = pair
    work = b.recv(0)
    assert not work.done() and not work.wait_for(timedelta(milliseconds=1))
    a.send(ONE, 1).detach()
    assert work.wait() is work.wait() and work.done()

    cancelled, late = b.recv(0), b.recv(0, timeout=-1)
    cancelled.cancel()
    for _ in range(2):
        with pytest.raises(mw.CancelledError):
            cancelled.wait()
        with pytest.raises(TimeoutError):
            late.wait()


def test_dropping_a_receive_puts_its_message_back(pair):
    a, b = pair
    work = b.recv(0)
    a.send([], 1, metadata="kept")
    assert work.wait_for(float("inf"))
    del work
    assert b.recv(0, timeout=PATIENCE).wait().metadata == b"kept"


def test_callbacks_outlive_the_work_and_each_other(pair, caplog):
    a, b = pair
    results = queue.Queue()
    work = b.recv(0)
    work.add_done_callback(partial(divmod, 1))
    work.add_done_callback(lambda ended: results.put(ended.wait().tag))
    alive = weakref.ref(work)
    del work
    a.send(ONE, 1)
    assert results.get(timeout=PATIENCE) == 0
    assert "TypeError" in caplog.text
    eventually(lambda: alive() is None)


def test_accepted_worlds_report_to_their_inbox_and_as_events(manager):
    events = queue.Queue()
    with mw.WorldManager(on_event=events.put) as leader, leader.make_inbox() as inbox:
        acceptor = leader.accept("r/*", 2, "127.0.0.1:0", inbox=inbox, **CALM)
        with manager.join("r/é", 1, 2, acceptor.address, **CALM) as world:
            world.send(ONE, 0).wait()
            sender = inbox.recv_any().wait().sender
            assert leader.find("r/é").peer(1) == sender and leader.find("other") is None
        with pytest.raises(mw.PeerLeftError) as caught:
            inbox.recv_any().wait()
        assert caught.value.peer == sender and not sender.connected
        seen = [events.get(timeout=PATIENCE) for _ in range(4)]
    assert [event.kind for event in seen] == ["peer_joined", "formed", "peer_left", "closed"]
    assert seen[2].peer == sender and isinstance(seen[2].error, ConnectionError)
    with pytest.raises(mw.ClosedError):
        inbox.recv_any().wait()


def test_a_closed_manager_is_collected_with_the_owner_of_its_callback():
    class Service:
        def __init__(self):
            self.manager = mw.WorldManager(on_event=self.on_event)

        def on_event(self, event):
            pass

    service = Service()
    service.manager.close()
    alive = weakref.ref(service)
    del service
    gc.collect()
    assert alive() is None


def test_eviction_is_typed_on_both_sides_and_logged(pair, caplog):
    a, b = pair
    here, there = a.recv(1), b.recv(0)
    with caplog.at_level(logging.INFO, "manyworld"):
        a.evict(1, "100%s stuck")
        eventually(lambda: "100%s stuck" in caplog.text)
    with pytest.raises(mw.PeerLostError) as caught:
        here.wait()
    with pytest.raises(mw.EvictedError):
        there.wait()
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy), copy.rank) == (mw.PeerLostError, str(caught.value), 1)


def test_every_collective():
    def run(post):
        for work in [post(world, world.rank) for world in worlds]:
            work.wait()

    def rows():
        return np.arange(9.0).reshape(3, 3), np.zeros((3, 3, 3))

    with formed(3) as worlds:
        run(lambda w, r: w.barrier())
        x, out = rows()
        run(lambda w, r: w.all_gather(x[r], list(out[r])))
        assert (out == x).all()
        x, out = rows()
        run(lambda w, r: w.gather(x[r], list(out[1]) if r == 1 else None, 1))
        assert (out[1] == x).all()
        run(lambda w, r: w.scatter(list(x) if r == 2 else None, out[0, r], 2))
        assert (out[0] == x).all()
        run(lambda w, r: w.all_to_all(list(x + 10 * r), list(out[r])))
        assert out[2, 1].tolist() == [16, 17, 18]
        run(lambda w, r: w.reduce_scatter(list(x + r), out[0, r], "max"))
        assert (out[0] == x + 2).all()
        run(lambda w, r: w.reduce(x[r], 1, op="average"))
        assert x.tolist() == [[0, 1, 2], [3, 4, 5], [6, 7, 8]]
        run(lambda w, r: w.reduce(x[r], 0))
        assert x[0].tolist() == [9, 12, 15]
        run(lambda w, r: w.broadcast(x[r], 2))
        run(lambda w, r: w.all_reduce(x[r]))
        assert (x == [18, 21, 24]).all()


def test_collectives_that_differ_fail_until_regroup(pair):
    for work in [world.all_reduce(np.ones(1 + world.rank)) for world in pair]:
        with pytest.raises(mw.MismatchError):
            work.wait()
    assert pair[0].status().collectives_reason
    for work in [w.regroup() for w in pair] + [w.barrier() for w in pair]:
        work.wait()


def test_status_is_plain_data_here_and_over_the_port(tmp_path):
    (tmp_path / "token").write_text("a secret of some length\n")
    with (
        mw.WorldManager(token_file=tmp_path / "token") as host,
        mw.WorldManager(token="a secret of some length") as member,
        mw.WorldManager() as stranger,
    ):
        world = host.join("w", 0, 2, "127.0.0.1:0", max_tensors=1, **CALM)
        with pytest.raises(mw.UnauthorizedError):
            stranger.join("w", 1, 2, world.address).wait_ready().wait()
        with pytest.raises(mw.UnauthorizedError):
            mw.fetch_status(world.address)
        assert "rank 1" in world.status().reason
        member.join("w", 1, 2, world.address, **CALM)
        with pytest.raises(mw.TooLargeError):
            world.send([ONE, ONE], 1).wait()
        world.send(ONE, 1).wait()

        remote = mw.fetch_status(world.address, token=b"a secret of some length")
        for status in (host.status(), remote):
            data = json.loads(json.dumps(dataclasses.asdict(status)))["worlds"][0]
            assert (data["name"], data["size"], data["timeout"]) == ("w", 2, 30)
            assert (data["peers"][0]["rank"], data["peers"][0]["link"]) == (1, "shm")
            assert data["peers"][0]["counters"]["bytes"] == {"shm": {"sent": 8, "received": 0}}
        assert 'world="w"' in host.metrics()
        assert 'world="w"' in mw.fetch_metrics(world.address, token_file=tmp_path / "token")


def test_start_up_from_the_environment(manager, monkeypatch, tmp_path):
    for name, value in {"RANK": "1", "WORLD_SIZE": " 2\r", "LOCAL_RANK": "3"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    with pytest.raises(ValueError, match="MASTER_ADDR"):
        mw.options_from_env()
    assert mw.local_rank_from_env() == 3
    method = f"file://{tmp_path}/meeting"
    with mw.WorldManager() as host:
        host.join(**mw.options_from_env(method, rank=0), listen_address="127.0.0.1")
        world = manager.join(**mw.options_from_env(method))
        world.wait_ready(timeout=PATIENCE).wait()
        assert (world.name, world.rank, world.size) == ("default", 1, 2)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"rank": "0"}, TypeError, "rank must be an int, not str"),
        ({"size": 2**40}, ValueError, "size must be from"),
        ({"rank": 5}, mw.InvalidArgumentError, "rank"),
        ({"name": None}, ValueError, "name"),
        ({"timeout": "2s"}, TypeError, "timeout must be seconds or a timedelta"),
        ({"timeout": float("nan")}, ValueError, "timeout"),
        ({"window": -1}, ValueError, "window must be from 0"),
        ({"shared_memory": "false"}, TypeError, "shared_memory"),
        ({"backend": "mpi"}, ValueError, "auto, tcp"),
        ({"device": "cuda:x"}, ValueError, "device must be 'cpu'"),
        ({"timeuot": 1}, TypeError, "no option 'timeuot'"),
    ],
)
def test_a_bad_option_is_named(manager, options, error, text):
    with pytest.raises(error, match=text):
        manager.join(**{"name": "w", "rank": 0, "size": 1} | options)


def test_a_bad_argument_is_named(pair):
    a, _ = pair
    for name, call in {
        "dst": lambda: a.send(ONE, None),
        "tag": lambda: a.send(ONE, 1, tag=-1),
        "metadata": lambda: a.send(ONE, 1, metadata={"not": "pickled"}),
        "stream": lambda: a.send(ONE, 1, stream="current"),
        "allocator": lambda: a.recv(1, allocator=3),
        "op": lambda: a.all_reduce(ONE, "mean"),
        "outputs": lambda: a.gather(ONE, None, 0),
    }.items():
        with pytest.raises((TypeError, ValueError), match=f"^{name} must be"):
            call()
    with pytest.raises(mw.InvalidArgumentError, match="rank 7"):
        a.send(ONE, np.int64(7)).wait()


def test_python_keeps_up_with_the_headers(manager):
    def members(header, opening, pattern):
        text = (HEADERS / header).read_text()
        return re.findall(pattern, text.split(opening + " {")[1].split("\n};")[0], re.M)

    field = r"^  [^/ ].* (\w+)(?:\{\}| = .*);$"
    assert set(members("error.hpp", "enum class Errc", r"^  (\w+)")) == set(mw.errors._by_code)
    options = members("options.hpp", "struct WorldOptions", field)
    assert options[4:] == list(mw.WorldOptions.__annotations__)
    manager.join("w", 0, 1, **dict.fromkeys(options[4:]))
    for status in (
        mw.status.Counters,
        mw.status.MemoryStatus,
        mw.PeerStatus,
        mw.WorldStatus,
        mw.ManagerStatus,
    ):
        expected = members("status.hpp", f"struct {status.__name__}", field)
        assert [each.name for each in dataclasses.fields(status)] == expected
    for name in re.findall(r"^struct (\w+)", (HEADERS / "serving/status.hpp").read_text(), re.M):
        expected = members("serving/status.hpp", f"struct {name}", field)
        assert [each.name for each in dataclasses.fields(getattr(serving, name))] == expected
    for header, struct, function in [
        ("pool", "PoolOptions", serving.Pool),
        ("pool", "RequestOptions", serving.Pool.submit),
        ("pool", "GenerationLimits", serving.Pool.generate),
        ("pool", "ConversationOptions", serving.Pool.conversation),
        ("replica", "ReplicaOptions", serving.Replica),
        ("replica", "ReplicaOptions", serving.serve),
        ("replica", "BatchOptions", serving.Replica.run_batches),
        ("replica", "AsyncOptions", serving.Replica.run_async),
    ]:
        options = set(members(f"serving/{header}.hpp", f"struct {struct}", field))
        missing = options - inspect.signature(function).parameters.keys()
        assert missing <= {"world", "manager", "more_addresses"}


def test_the_stubs_declare_what_the_extension_has():
    def declared(body):
        kinds = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
        return {node.name: node for node in body if isinstance(node, kinds)}

    def compare(stubs, real):
        public = {name for name, value in vars(real).items() if callable(value) and name[0] != "_"}
        assert public <= stubs.keys()
        for name, node in stubs.items():
            value = getattr(real, name)
            if isinstance(node, ast.ClassDef):
                compare(declared(node.body), value)
            elif name[0] != "_" and not node.decorator_list:
                parameters = re.findall(r"(\w+): ", value.__nb_signature__[0][0])
                given = node.args
                names = [each.arg for each in given.posonlyargs + given.args + given.kwonlyargs]
                assert parameters == [each for each in names if each != "self"], name

    stub = ast.parse((ROOT / "python/manyworld/_core.pyi").read_text())
    compare(declared(stub.body), mw._core)


def test_importing_the_package_needs_no_other_and_spoils_none():
    code = "import sys, manyworld; print({'torch', 'numpy'} & {*sys.modules}); import ssl, torch"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
