"""What a request carries, and where it goes: names, params, models, leaders and health."""

import collections
import gc
import threading
import time
import weakref

import numpy as np
import pytest

import manyworld as mw
from manyworld.serving import HandlerFailedError, Pool, Replica, Reply, Request, Unhealthy, serve
from serving_support import lead, on_thread, replica_of, start
from support import PATIENCE, eventually

ONE = np.ones(1)
LOOP = []
LOOP.append(LOOP)


def test_tensors_keep_their_names_through_every_kind_of_output(stack):
    pool = lead(stack, stages=3)
    on_thread(stack, pool, lambda r: r)
    on_thread(stack, pool, lambda r: {"sum": r["a"].numpy() + r["é"].numpy(), "a": r["a"]}, stage=1)
    on_thread(stack, pool, lambda r: Reply({n * 2: r[n] for n in r.names}, tag=4), stage=2)
    reply = pool.submit(collections.UserDict({"a": ONE, "é": ONE * 2}), timeout=PATIENCE).wait()
    assert (reply.names, reply.tag) == (["sumsum", "aa"], 4)
    assert reply["sumsum"].numpy() == reply.tensors[0].numpy() == 3
    assert "aa" in reply and "a" not in reply and 0 not in reply
    assert "'sumsum': float64" in repr(reply)
    with pytest.raises(KeyError, match=r'"logits".*"sumsum", "aa"'):
        reply["logits"]
    with pytest.raises(TypeError, match=r"\.tensors"):
        reply[0]
    with pytest.raises(TypeError, match="not iterable"):
        list(reply)
    with pytest.raises(TypeError, match="not Message"):
        pool.submit(reply)


def test_a_worlds_messages_have_no_names(pair):
    with pytest.raises(TypeError, match="not dict"):
        pair[0].send({"a": ONE}, 1)
    pair[0].send(ONE, 1)
    message = pair[1].recv(0).wait()
    assert message.names == []
    with pytest.raises(KeyError, match="no names"):
        message["a"]


def test_every_stage_gets_the_same_request_and_params_of_its_own(stack):
    seen = []

    def handle(request):
        assert isinstance(request, Request) and isinstance(request, mw.Message)
        seen.append((dict(request.params), request.id, request.deadline))
        request.params["spoilt"] = True
        assert request.params["spoilt"]
        assert (request.attempt, request.cancelled, request.replaying) == (1, False, False)
        assert (request.state, request.delivered) == ({}, [])
        request.state["spoilt"] = True
        assert request.state

    pool = lead(stack, stages=2)
    for stage in (0, 1):
        on_thread(stack, pool, handle, stage=stage)
    params = {"k": 5, "p": 0.1, "stop": ["\n", "é😀\0"], "seed": 2**64 - 1, "x": {"y": None}}
    before = time.monotonic()
    pool.submit(params=params, timeout=PATIENCE).wait()
    after = time.monotonic()
    pool.submit().wait()
    given, ids, deadlines = zip(*seen, strict=True)
    assert given == (params, params, {}, {})
    assert ids[0] == ids[1] != ids[2] == ids[3]
    assert all(before <= each - PATIENCE <= after for each in deadlines[:2])
    assert deadlines[2:] == (None, None)


@pytest.mark.parametrize(
    ("given", "error", "text"),
    [
        ({"params": {"p": float("nan")}}, ValueError, r"params\['p'\] is not JSON: it is nan"),
        ({"params": {"p": [1, -np.inf]}}, ValueError, r"params\['p'\]\[1\].*-inf"),
        ({"params": {"stop": {1}}}, TypeError, r"params\['stop'\].*set"),
        ({"params": {"ids": ONE}}, TypeError, "ndarray"),
        ({"params": {"k": np.int64(1)}}, TypeError, "int64"),
        ({"params": b"{}"}, TypeError, "bytes"),
        ({"params": {"bias": {7: 1.0}}}, TypeError, r"params\['bias'\].*key 7"),
        ({"params": {"file": "caf\udce9"}}, ValueError, "surrogate"),
        ({"params": LOOP}, ValueError, "contains itself"),
        ({"tensors": {0: ONE}}, TypeError, "a name in tensors must be a str, not int"),
        ({"tensors": {"ids": [1]}}, TypeError, r"tensors\['ids'\] must be"),
    ],
)
def test_what_cannot_be_sent_is_refused_at_once(stack, given, error, text):
    pool = lead(stack)
    for call in (pool.submit, pool.generate, pool.conversation().submit):
        with pytest.raises(error, match=text):
            call(**given)
    assert pool.status().queued == 0


def test_bad_options_are_named(stack):
    pool = lead(stack)
    for name, call in {
        "model": lambda: pool.submit(model=None),
        "max_unread": lambda: next(pool.generate(max_unread=0)),
        "compact": lambda: pool.conversation(compact=1),
        "replay": lambda: pool.conversation(replay="no"),
        "http": lambda: Pool("127.0.0.1:0", http=9090),
        "address": lambda: Replica([]),
        "each address": lambda: Replica([pool.address, 1]),
        "group": lambda: Replica(pool.address, group="world"),
        "version": lambda: serve(pool.address, print, version=3),
        "resumable": lambda: Replica(pool.address, resumable=1),
        "max_batch": lambda: Replica(pool.address).run_batches(print, max_batch=0),
    }.items():
        with pytest.raises((TypeError, ValueError), match=name):
            call()


def test_a_handler_sees_the_cancel_while_it_runs(stack):
    began, saw = threading.Event(), threading.Event()

    def handle(request):
        began.set()
        eventually(lambda: request.cancelled)
        saw.set()

    pool = lead(stack)
    on_thread(stack, pool, handle)
    work = pool.submit()
    assert began.wait(PATIENCE)
    work.cancel()
    assert saw.wait(PATIENCE)


def test_a_request_that_is_kept_in_its_own_state_is_freed(stack):
    kept = []

    def handle(request):
        request.state.update(request=request, cache=np.zeros(1))
        kept.append(weakref.ref(request.state["cache"]))

    pool = lead(stack)
    on_thread(stack, pool, handle)
    pool.submit().wait()
    with pool.conversation() as chat:
        chat.submit().wait()
    eventually(lambda: gc.collect() >= 0 and [each() for each in kept] == [None, None])


def test_models_share_an_address_and_an_unknown_one_is_named(stack):
    pool = lead(stack)
    for model in ("small", "large"):
        on_thread(stack, pool, lambda _, m=model: Reply(metadata=m), model=model, version="3f")
        pool.wait_ready(model=model, timeout=PATIENCE).wait()
    unknown = pool.submit(model="huge", timeout=0.05)
    for model in ("small", "large") * 3:
        assert pool.submit(model=model).wait().metadata == model.encode()
    with pytest.raises(mw.TimeoutError, match="huge"):
        unknown.wait()
    with pytest.raises(mw.TimeoutError, match="huge"):
        pool.wait_ready(model="huge", timeout=0).wait()
    status = pool.status()
    assert {(r.model, r.version) for r in status.replicas} == {("small", "3f"), ("large", "3f")}
    models = {each.name: each for each in status.models}
    assert (models["small"].requests["ok"], models["(unknown)"].requests["timeout"]) == (3, 1)
    assert models["small"].stages[0].handlers.served == 3
    assert sum(models["large"].first_output_microseconds.counts) == 3


def test_a_route_has_one_version(stack):
    pool = lead(stack, stages=2)
    for version in ("a", "b"):
        for stage in (0, 1):
            sign = lambda r, v=version: Reply(metadata=r.metadata + v.encode())  # noqa: E731
            on_thread(stack, pool, sign, stage=stage, version=version)
    eventually(lambda: len(pool.status().replicas) == 4)
    works = [pool.submit(timeout=PATIENCE) for _ in range(200)]
    assert {work.wait().metadata for work in works} <= {b"aa", b"bb"}


def test_a_replica_serves_two_leaders_and_outlives_the_drain_of_one(stack):
    pools = [lead(stack), lead(stack)]
    replica, _ = start(stack, [p.address for p in pools], lambda r: r.run(lambda m: m), model="m")
    assert [p.submit(tag=7, model="m", timeout=PATIENCE).wait().tag for p in pools] == [7, 7]
    status = replica.status()
    assert (status.model, status.leaders, status.not_ready) == ("m", 2, "")
    eventually(lambda: replica.status().handlers.served == 2)

    first, second = pools
    chat = first.conversation(model="m")
    drained = first.drain(timeout=PATIENCE)
    assert first.status().not_ready
    for refused in (
        lambda: first.submit().wait(),
        lambda: next(first.generate()),
        first.conversation,
    ):
        with pytest.raises(mw.ClosedError):
            refused()
    assert chat.submit(tag=1).wait().tag == 1
    assert not drained.done()
    chat.close()
    drained.wait()
    first.close()
    assert second.submit(tag=8, model="m", timeout=PATIENCE).wait().tag == 8


def test_an_unhealthy_replica_steps_out_and_its_request_goes_elsewhere(stack):
    class BrokenGpu(Unhealthy):
        pass

    def broken(_):
        raise BrokenGpu("ECC error")

    pool = lead(stack)
    on_thread(stack, pool, broken, name="broken")
    work = pool.submit(timeout=PATIENCE)
    eventually(lambda: any(each.out for each in pool.status().replicas))
    on_thread(stack, pool, lambda request: Reply(tag=request.attempt))
    assert work.wait().tag > 1


def test_a_handlers_exception_is_logged_with_its_traceback(stack, caplog):
    def handle_badly(_):
        raise ValueError("no good")

    pool = lead(stack)
    replica_of(stack, pool, handle_badly)
    with pytest.raises(HandlerFailedError):
        pool.submit().wait()
    assert "in handle_badly" in caplog.text


def test_what_is_too_large_fails_alone(stack):
    pool = lead(stack, max_metadata_bytes=1 << 16)
    on_thread(stack, pool, lambda request: Reply(tag=len(request.params["text"])))
    with pytest.raises(mw.TooLargeError, match="max_metadata_bytes"):
        pool.submit(params={"text": "x" * (1 << 17)}, timeout=PATIENCE).wait()
    assert pool.submit(params={"text": "x" * 30_000}).wait().tag == 30_000
    assert pool.status().replicas_lost == 0
