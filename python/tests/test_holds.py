"""Holding and pulling within one process: results, bad input, and peers that misbehave."""

import asyncio
import contextlib
import queue
import socket
import threading

import numpy as np
import pytest

import manyworld as mw
from manyworld import holds
from manyworld.holds import _wire
from manyworld.holds._destination import check_destination
from support import CALM, PATIENCE, eventually

MARKER = -1


def filled(blocks=16, width=8192, dtype=np.float32, layers=2):
    """Each block is 32 KiB, so that two make a message that waits for its receive."""
    values = np.arange(layers * blocks, dtype=dtype).reshape(layers, blocks, 1)
    return list(values.repeat(width, axis=2))


def marked(**shape):
    return [np.full_like(pool, MARKER) for pool in filled(**shape)]


def untouched(pools):
    return all((pool == MARKER).all() for pool in pools)


@pytest.fixture
def source():
    return filled()


@pytest.fixture
def target():
    return marked()


@pytest.fixture(params=["auto", "tcp"])
def backend(request):
    return request.param


@pytest.fixture
def producer(source):
    with holds.Producer(source, "127.0.0.1:0", lease=10 * PATIENCE, **CALM) as made:
        yield made


@pytest.fixture
def consumer(target):
    with holds.Consumer(target, **CALM) as made:
        yield made


@pytest.fixture
def dead_address():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


def ask_by_hand(manager, producer, key, count):
    """A consumer that asks, and posts no receive."""
    world = manager.join("holds/by-hand", 1, 2, producer.address, **CALM)
    ask = _wire.Ask(1, key, 0, count, "", producer._pools.layout)
    world.send([], 0, metadata=_wire.encode(ask)).wait()
    eventually(lambda: world.status().peers[0].queued_messages)
    return world


def test_blocks_go_to_other_blocks(source, target, backend):
    with (
        holds.Producer(source, "127.0.0.1:0", backend=backend, **CALM) as producer,
        holds.Consumer(target, backend=backend, **CALM) as consumer,
    ):
        hold = producer.hold([9, 2, 2, 14], label="prompt")
        assert not hold.wait_for(0) and producer.held == 1
        consumer.pull(producer.address, hold.key, [5, 0, 7], start=1, label="prompt").wait()
        assert hold.wait() == "pulled" and producer.held == 0
        with pytest.raises(holds.NotHeldError, match="released as pulled"):
            consumer.pull(producer.address, hold.key, [1]).wait()
    for theirs, ours in zip(source, target, strict=True):
        assert (ours[[5, 0, 7]] == theirs[[2, 2, 14]]).all()
        assert (np.delete(ours, [5, 0, 7], axis=0) == MARKER).all()


def test_torch_to_numpy_along_another_dimension():
    torch = pytest.importorskip("torch")
    source, target = torch.randn(2, 9, 4), np.zeros((2, 3, 4), np.float32)
    with (
        holds.Producer(source, "127.0.0.1:0", dim=1, **CALM) as producer,
        holds.Consumer(target, dim=-2, **CALM) as consumer,
    ):
        key = producer.hold(torch.tensor([8, 1, 4])).key
        consumer.pull(producer.address, key, np.arange(3)).wait()
    assert (target == source[:, [8, 1, 4]].numpy()).all()


def test_several_of_each_at_once(stack):
    sources = [[pool + 100 * n for pool in filled()] for n in range(2)]
    producers = [stack.enter_context(holds.Producer(s, "127.0.0.1:0", **CALM)) for s in sources]
    targets = [marked() for _ in range(3)]
    pulls = []
    for target in targets:
        consumer = stack.enter_context(holds.Consumer(target, **CALM))
        for block in range(16):
            producer = producers[block % 2]
            pulls.append(consumer.pull(producer.address, producer.hold([block]).key, [15 - block]))
    for pull in pulls:
        pull.wait()
    for target in targets:
        assert all((target[1][15 - b] == sources[b % 2][1][b]).all() for b in range(16))
    eventually(lambda: not any(producer.held for producer in producers))


def test_each_way_to_be_released_is_told_once(producer, consumer):
    declined, withdrawn, closed = (producer.hold([n]) for n in range(3))
    expired = producer.hold([3], lease=0.01)  # Earlier than the lease that is being waited for.
    told = []
    for hold in (declined, withdrawn, closed, expired):
        hold.add_done_callback(lambda hold: told.append(hold.key))
    for _ in range(2):
        consumer.decline(producer.address, declined.key)
        producer.withdraw(withdrawn.key)
    for hold, reason in ((declined, "declined"), (withdrawn, "withdrawn"), (expired, "expired")):
        assert hold.wait() == reason
        with pytest.raises(holds.NotHeldError, match=reason):
            consumer.pull(producer.address, hold.key, [0]).wait()
    producer.close()
    assert closed.wait() == "withdrawn" and len(set(told)) == len(told) == 4
    with pytest.raises(mw.ClosedError):
        producer.hold([0])


@pytest.mark.parametrize(
    ("pools", "options", "cause"),
    [
        (marked(width=4096), {}, r"shape is \[blocks, 8192\] at the producer"),
        (marked(dtype=np.int32), {}, "dtype is float32 at the producer and int32"),
        (marked(layers=3), {}, "number of tensors"),
        (
            marked(),
            {"layout": {"model": "other"}},
            "'model' is missing at the producer and .other.",
        ),
    ],
)
def test_another_layout_moves_no_byte(producer, pools, options, cause):
    hold = producer.hold([1, 2])
    with holds.Consumer(pools, **options, **CALM) as consumer:
        with pytest.raises(mw.MismatchError, match=cause):
            consumer.pull(producer.address, hold.key, [1, 2]).wait()
        (world,) = producer.manager.status().worlds
        assert sum(route.sent for route in world.peers[0].counters.bytes.values()) < 4096
    assert untouched(pools) and not hold.done()


def test_a_bad_pull_writes_nothing_and_leaves_the_hold(producer, consumer, target):
    hold = producer.hold([1, 2])
    for kind, cause, key, index, options in [
        (mw.InvalidArgumentError, "has 16, but the blocks are 0 to 15", hold.key, [0, 16], {}),
        (mw.InvalidArgumentError, "has -1", hold.key, [-1], {}),
        (mw.InvalidArgumentError, "repeats 3", hold.key, [3, 3], {}),
        (mw.InvalidArgumentError, "empty", hold.key, [], {}),
        (TypeError, "integer", hold.key, [1.0], {}),
        (mw.InvalidArgumentError, "not a key", "request-1", [0], {}),
        (mw.InvalidArgumentError, "negative", hold.key, [0], {"start": -1}),
        (mw.InvalidArgumentError, "timeout", hold.key, [0], {"timeout": float("nan")}),
        (
            mw.InvalidArgumentError,
            "blocks 1 to 2 of a hold that has 2",
            hold.key,
            [0, 1],
            {"start": 1},
        ),
        (mw.MismatchError, "another label", hold.key, [0], {"label": "other"}),
        (holds.NotHeldError, "unknown", holds.new_key(), [0], {}),
    ]:
        with pytest.raises(kind, match=cause):
            consumer.pull(producer.address, key, index, **options).wait()
    with pytest.raises(mw.InvalidArgumentError):
        consumer.pull("127.0.0.1:port", hold.key, [0])
    assert untouched(target)
    consumer.pull(producer.address, hold.key, [0, 1]).wait()


def test_bad_holds_and_options(producer, source):
    used = producer.hold([0]).key
    for index, options in [([16], {}), ([], {}), ([0], {"lease": 0}), ([0], {"key": used})]:
        with pytest.raises(mw.InvalidArgumentError):
            producer.hold(index, **options)
    assert producer.held == 1
    with pytest.raises(mw.AddressInUseError):
        holds.Producer(source, producer.address)
    with pytest.raises(ValueError, match="timeout"):
        holds.Consumer(source, timeout=0.001)
    with pytest.raises(mw.InvalidArgumentError, match="empty"):
        holds.Consumer([])


def test_a_key_from_before_a_restart_never_matches(source, consumer, target):
    with holds.Producer(source, "127.0.0.1:0", **CALM) as first:
        consumer.pull(first.address, first.hold([0]).key, [0]).wait()
        old = first.hold([1])
    eventually(lambda: not consumer.manager.status().worlds)
    with holds.Producer(source, first.address, **CALM) as second:
        new = second.hold([1])
        with pytest.raises(holds.NotHeldError, match="restart"):
            consumer.pull(second.address, old.key, [1]).wait()
        assert (target[0][1] == MARKER).all()
        consumer.pull(second.address, new.key, [1]).wait()


def test_a_promised_key_makes_its_pull_wait(producer, consumer, target):
    kept, broken, declined = (holds.new_key() for _ in range(3))
    for key in (kept, broken, declined):
        producer.promise(key)
    pulls = [consumer.pull(producer.address, key, [n]) for n, key in enumerate((kept, broken))]
    consumer.decline(producer.address, declined)
    with pytest.raises(mw.InvalidArgumentError, match="unfinished pull writes block 1"):
        consumer.pull(producer.address, kept, [1])
    eventually(lambda: producer._holds[declined]._reason and producer._holds[kept]._early_asks)
    assert not any(pull.done() for pull in pulls)
    assert producer.hold([7], key=kept).wait() == "pulled"
    assert producer.hold([8], key=declined).wait() == "declined"
    producer.withdraw(broken)
    pulls[0].wait()
    with pytest.raises(holds.NotHeldError, match="withdrawn"):
        pulls[1].wait()
    assert (target[0][0] == 7).all() and producer.held == 0


@pytest.mark.parametrize("end", ["cancel", "timeout"])
def test_a_pull_that_gives_up_declines(producer, consumer, target, end):
    consumer.pull(producer.address, producer.hold([0]).key, [0]).wait()
    producer.promise(key := holds.new_key())
    pull = consumer.pull(producer.address, key, [1], timeout=0.05 if end == "timeout" else None)
    if end == "cancel":
        pull.cancel()
    with pytest.raises(mw.CancelledError if end == "cancel" else mw.TimeoutError):
        pull.wait()
    eventually(lambda: producer._holds[key]._reason)
    assert producer.hold([1], key=key).wait() == "declined" and (target[0][1] == MARKER).all()


@contextlib.contextmanager
def relayed(address):
    """An address that leads to `address`, once. To each other, the two ends are on two machines."""

    def copy(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def serve(listener):
        host, port = address.split(":")
        with listener.accept()[0] as near, socket.create_connection((host, int(port))) as far:
            (back := threading.Thread(target=copy, args=(far, near), daemon=True)).start()
            copy(near, far)
            back.join()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, args=(listener,), daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.parametrize("distant", [False, True])
def test_a_stuck_producer_times_out_and_its_late_blocks_are_dropped(stack, target, distant):
    options = {"backend": "tcp" if distant else "auto", **CALM}
    manager = stack.enter_context(mw.WorldManager(token="secret"))
    address = manager.accept("holds/*", 2, "127.0.0.1:0", **options).address
    if distant:
        address = stack.enter_context(relayed(address))
    with holds.Consumer(target, token="secret", **options) as consumer:
        consumer.decline(address, holds.new_key())
        peer = manager.recv_any().wait().sender
        with pytest.raises(mw.TimeoutError, match="alive, but did not answer"):
            consumer.pull(address, holds.new_key(), [0, 1, 2], timeout=0.05).wait()
        peer.send(mw.blocks(filled(), [0, 1, 2]), tag=1).wait()
        peer.send([], metadata="not a note").wait()

        def status():
            (world,) = consumer.manager.status().worlds
            return world.peers[0]

        eventually(lambda: status().counters.messages_received == 2)
        eventually(lambda: status().queued_messages == 0)
        assert untouched(target) and status().link_encrypted == distant


def test_a_hold_outlasts_its_send_and_a_consumer_that_never_takes(manager, producer):
    hold = producer.hold(range(16), lease=PATIENCE)
    world = ask_by_hand(manager, producer, hold.key, 16)
    world.send([], 0, metadata=_wire.encode(_wire.Decline(hold.key))).wait()
    eventually(lambda: hold._reason)
    assert not hold.done()  # The send can still read it.
    assert world.recv(0, tag=1).wait().tensors and hold.wait() == "pulled"
    world.leave().wait()

    producer.promise(key := holds.new_key())
    world = manager.join("holds/again", 1, 2, producer.address, **CALM)
    ask = _wire.Ask(1, key, 0, 16, "", producer._pools.layout)
    world.send([], 0, metadata=_wire.encode(ask)).wait()
    eventually(lambda: producer._holds[key]._early_asks)
    assert producer.hold(range(16), key=key, lease=0.01).wait() == "expired"
    assert _wire.decode(world.recv(0).wait().metadata).code == "timeout"


def test_a_hold_survives_a_consumer_that_goes(manager, producer, consumer):
    hold = producer.hold(range(16))
    ask_by_hand(manager, producer, hold.key, 16).leave().wait()
    eventually(lambda: not producer.manager.status().worlds)
    consumer.pull(producer.address, hold.key, range(16)).wait()
    assert hold.wait() == "pulled"


@pytest.mark.parametrize(
    "junk", [b"\xff", b"[" * 10**4, b'["Ask", {}]', b'["Decline", {"key": []}]', b"[[], {}]"]
)
def test_junk_ends_only_its_sender(manager, producer, consumer, junk):
    world = manager.join("holds/junk", 1, 2, producer.address, **CALM)
    world.send([], 0, metadata=junk).wait()
    eventually(lambda: world.status().closed)
    consumer.pull(producer.address, producer.hold([0]).key, [0]).wait()


def test_a_producer_that_is_away_leaves_no_world_behind(target, dead_address):
    with holds.Consumer(target, timeout=0.05) as consumer:
        consumer.decline(dead_address, holds.new_key())
        with pytest.raises(mw.TimeoutError, match="cannot be reached"):
            consumer.pull(dead_address, holds.new_key(), [0]).wait()
        eventually(lambda: not consumer.manager.status().worlds)


def test_a_wrong_token_is_named(source, target):
    with (
        holds.Producer(source, "127.0.0.1:0", token="one", **CALM) as producer,
        holds.Consumer(target, token="two", **CALM) as consumer,
    ):
        for _ in range(2):
            with pytest.raises(mw.UnauthorizedError):
                consumer.pull(producer.address, producer.hold([0]).key, [0]).wait()


def test_closing_ends_every_pull_also_from_a_callback(producer, consumer, dead_address):
    promised, last = holds.new_key(), holds.new_key()
    producer.promise(promised)
    producer.promise(last)
    waiting = [
        consumer.pull(a, promised, [n]) for n, a in enumerate((producer.address, dead_address))
    ]
    closed = threading.Event()
    pull = consumer.pull(producer.address, last, [2])
    pull.add_done_callback(lambda _: (consumer.close(), closed.set()))
    producer.hold([0], key=last)
    assert closed.wait(PATIENCE)
    for pull in waiting:
        with pytest.raises(mw.ClosedError):
            pull.wait()
    with pytest.raises(mw.ClosedError):
        consumer.pull(producer.address, promised, [0])


def test_booleans_are_not_block_numbers(producer, consumer):
    key = producer.hold([2, 3]).key
    for mask in ([False, True], np.array([False, True]), [np.True_], [2, True]):
        with pytest.raises(TypeError, match="integer, not bool"):
            producer.hold(mask)
        with pytest.raises(TypeError, match="integer, not bool"):
            consumer.pull(producer.address, key, mask)
    with pytest.raises(TypeError, match="start"):
        consumer.pull(producer.address, key, [0], start=True)
    consumer.pull(producer.address, key, [np.int32(0)], start=np.int64(1)).wait()


@pytest.mark.parametrize(
    ("theirs", "ours", "equal"),
    [
        ({"x": (1, 2.0), "y": None}, {"y": None, "x": [1, 2]}, True),
        (1, "1", False),
        (1, True, False),
        ([0] * 2000, [0] * 900 + [1] + [0] * 1099, False),
    ],
)
def test_layouts_are_compared_as_json(source, target, theirs, ours, equal):
    with (
        holds.Producer(source, "127.0.0.1:0", layout={"a": theirs}, **CALM) as producer,
        holds.Consumer(target, layout={"a": ours}, **CALM) as consumer,
        contextlib.nullcontext() if equal else pytest.raises(mw.MismatchError, match="'a' is"),
    ):
        consumer.pull(producer.address, producer.hold([0]).key, [0]).wait()
    assert untouched(target) != equal


def test_a_layout_must_be_json(target):
    values = (np.arange(3), np.dtype("f4"), b"", {1}, [float("nan")], {1: 2})
    for layout in (*({"a": value} for value in values), {1: 1}, [], "model"):
        with pytest.raises(TypeError, match="layout"):
            holds.Consumer(target, layout=layout)


def test_pools_that_cannot_be_written_are_refused_at_once():
    pool, read_only = np.zeros((8, 4)), np.frombuffer(bytes(64))
    repeated = np.lib.stride_tricks.as_strided(pool, (8, 4), (0, 8))
    for pools, cause in [
        ([pool, read_only], r"pools\[1\] is read-only"),
        (repeated, "overlap"),
        ([pool, pool], "overlap"),
        ([pool[:5], pool[4:]], "overlap"),
    ]:
        with pytest.raises(mw.InvalidArgumentError, match=cause):
            holds.Consumer(pools)
    holds.Consumer([pool[:, ::2], pool[::-1, 1::2]]).close()


def test_overlap_is_found_exactly():
    random, memory = np.random.default_rng(1), np.arange(400, dtype=np.int16)
    for _ in range(500):
        pools = [
            np.lib.stride_tricks.as_strided(
                memory[random.integers(190, 210) :],
                random.integers(1, 4, 3),
                2 * random.integers(-20, 20, 3),
            )
            for _ in range(2)
        ]
        places = np.concatenate([pool.ravel() for pool in pools])
        overlap = len(set(places)) < len(places)
        with pytest.raises(mw.InvalidArgumentError) if overlap else contextlib.nullcontext():
            check_destination(pools)


def test_withdraw_takes_a_hold_or_a_key(producer):
    producer.withdraw(hold := producer.hold([0]))
    assert hold.done() and hold.wait() == "withdrawn"
    with pytest.raises(mw.InvalidArgumentError, match="used"):
        producer.hold([0], key=hold.key)
    with pytest.raises(mw.InvalidArgumentError, match="not a key"):
        producer.withdraw(None)


def test_a_callback_that_waits_gets_an_error(producer, consumer):
    producer.promise(key := holds.new_key())
    producer.promise(never := holds.new_key())
    unfinished = producer.hold([1]), consumer.pull(producer.address, never, [1])
    errors = queue.Queue()

    def wait(ended):
        ended.wait()
        for each in unfinished:
            assert not each.wait_for(0)
            for call, arguments in [(each.wait, ()), (each.wait_for, (PATIENCE,))]:
                with pytest.raises(RuntimeError) as raised:
                    call(*arguments)
                errors.put(raised)

    consumer.pull(producer.address, key, [0]).add_done_callback(wait)
    producer.hold([0], key=key).add_done_callback(wait)
    for _ in range(8):
        errors.get(timeout=PATIENCE).match("a callback cannot wait")
    consumer.pull(producer.address, unfinished[0].key, [2]).wait()


def test_holds_and_pulls_can_be_awaited(producer, consumer, source, target):
    async def main():
        hold = producer.hold([3])
        pull = consumer.pull(producer.address, hold.key, [0])
        assert await asyncio.gather(hold, pull) == ["pulled", None]
        with pytest.raises(holds.NotHeldError):
            await consumer.pull(producer.address, hold.key, [0])

    asyncio.run(main())
    assert (target[0][0] == source[0][3]).all()


@pytest.mark.parametrize("timeout", [0, 0.01])
def test_a_timeout_ends_what_is_awaited(producer, consumer, timeout):
    async def main():
        producer.promise(key := holds.new_key())
        for each in (consumer.pull(producer.address, key, [0]), producer.hold([0])):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(each, timeout)
            assert each.done()

    asyncio.run(main())


def test_a_cancelled_task_stays_while_its_pull_can_write(producer, consumer):
    async def main():
        producer.promise(key := holds.new_key())
        pull = consumer.pull(producer.address, key, [0])
        pull.cancel = lambda: None  # As when its blocks are on their way.
        task = asyncio.create_task(pull)
        for _ in range(5):
            await asyncio.sleep(0)
            task.cancel()
        assert not task.done()
        producer.hold([0], key=key)
        await asyncio.wait([task])
        assert task.cancelled() and pull.done() and pull.wait() is None

    asyncio.run(main())
