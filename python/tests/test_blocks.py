"""Scattered blocks as sources and destinations, judged by NumPy's own indexing."""

import gc
import weakref

import numpy as np
import pytest

import manyworld as mw
from support import eventually, formed

BLOCKS = 24


@pytest.fixture(scope="module", params=["auto", "tcp"])
def link(request):
    with formed(2, backend=request.param) as worlds:
        yield worlds


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(1, 1 << 15, shape, dtype=np.int16)


def move(worlds, source, destination):
    receive = worlds[1].recv_into(destination, 0)
    worlds[0].send(source, 1).wait()
    return receive.wait()


# Each gives the shape of a storage, the pools in it, and the dimension of their blocks.
LAYOUTS = {
    "layers apart": ((30, BLOCKS, 3, 32, 16), list, 0),
    "layers within a block": ((BLOCKS, 30, 3, 32, 16), lambda s: list(s.swapaxes(0, 1)), 0),
    "keys and values": ((4, 2, BLOCKS, 32, 48), list, 1),
    "keys and values of mixed layers": ((2, BLOCKS, 4, 700), lambda s: list(np.rollaxis(s, 2)), -2),
    "permuted": ((2, BLOCKS, 32, 3, 128), lambda s: list(s.swapaxes(2, 3)), 0),
    "padded": ((2, BLOCKS, 3000), lambda s: list(s[:, :, 7:2900]), 0),
    "reversed": ((2, BLOCKS, 3000), lambda s: list(s[:, ::-1]), 0),
    "transposed": ((2, BLOCKS, 40, 50), lambda s: list(s.swapaxes(2, 3)), 0),
    "columns": ((1, 5000, BLOCKS), list, -1),
    "small": ((3, BLOCKS, 64), list, 0),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("count", [0, 1, 13])
def test_blocks_reach_other_blocks_and_nothing_else(link, layout, count):
    shape, pools_in, dim = LAYOUTS[layout]
    source, target, expected = noise(*shape), np.zeros(shape, np.int16), np.zeros(shape, np.int16)
    taken = [9, 3, 4, 5, 5, 23, 0, 1, 17, 16, 2, 9, 11][:count]
    given = [20, 21, 22, 23, 0, 7, 6, 12, 13, 2, 15, 9, 4][:count]
    for to, pool in zip(pools_in(expected), pools_in(source), strict=True):
        np.moveaxis(to, dim, 0)[given] = np.moveaxis(pool, dim, 0)[taken]
    move(link, mw.blocks(pools_in(source), taken, dim), mw.blocks(pools_in(target), given, dim))
    assert np.array_equal(target, expected)


def test_the_other_side_may_use_plain_tensors(link):
    pool, index = noise(BLOCKS, 5000), [7, 1, 2, 3, 20, 11, 12, 9]
    send = link[0].send([noise(3), mw.blocks([pool, pool[::-1]], index), noise(2)], 1)
    got = [tensor.numpy() for tensor in link[1].recv(0).wait().tensors]
    send.wait()
    for one, other in zip(got, [noise(3), pool[index], pool[::-1][index], noise(2)], strict=True):
        assert np.array_equal(one, other)

    target, extra = np.zeros_like(pool), np.zeros(3, np.int16)
    move(link, [pool[:8], noise(3)], (mw.blocks(target, index), extra))
    assert np.array_equal(target[index], pool[:8])
    assert np.array_equal(extra, noise(3))


@pytest.mark.parametrize(
    "index",
    [
        (1, 3, 5),
        range(1, 6, 2),
        [np.int32(1), np.uint8(3), 5],
        np.arange(6)[1::2],
        np.array([1, 3, 5], np.uint8),
        np.array([1, 3, 5], ">i4"),
    ],
)
def test_an_index_is_any_sequence_of_integers(link, index):
    pool, target = noise(6, 80), np.zeros((3, 80), np.int16)
    move(link, mw.blocks(pool, index), target)
    assert np.array_equal(target, pool[1::2])


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_torch_pools_of_dtypes_that_numpy_lacks(link, dtype):
    torch = pytest.importorskip("torch")
    source = torch.from_numpy(noise(2, BLOCKS, 4, 512)).view(getattr(torch, dtype))
    target = torch.zeros_like(source)
    taken, given = torch.tensor([5, 0, 23], dtype=torch.int32), torch.tensor([1, 2, 9])
    move(link, mw.blocks(source, taken, dim=1), mw.blocks(target, given, dim=1))
    assert target.view(torch.uint8)[:, given].equal(source.view(torch.uint8)[:, taken])
    with pytest.raises(ValueError, match="conjugated or negated view, so it cannot be a pool"):
        mw.blocks(torch.zeros(3, dtype=torch.complex64).conj(), [0])


def test_blocks_copy_the_index_and_share_the_pool(link):
    pool, index, target = noise(4, 80), np.array([2, 0]), np.zeros((2, 80), np.int16)
    blocks, alive = mw.blocks(pool, index), weakref.ref(pool)
    assert (blocks.nbytes, repr(blocks)) == (320, "<manyworld.Blocks int16[2, 80]>")
    index[:] = 1
    pool[2], pool[0] = 5, 6
    del pool
    gc.collect()
    move(link, blocks, target)
    assert target[:, 0].tolist() == [5, 6]
    del blocks
    eventually(lambda: alive() is None)


def test_the_message_of_a_recv_into_can_be_sent_on_but_not_converted(link):
    source, pool = noise(2, 80), np.zeros((4, 80), np.int16)
    tensor = move(link, source, mw.blocks(pool, [3, 1])).tensor
    assert (tensor.shape, tensor.dtype) == ((2, 80), "int16")
    for convert in (tensor.numpy, tensor.torch, lambda: np.asarray(tensor)):
        with pytest.raises(TypeError, match="scattered blocks"):
            convert()
    with pytest.raises(BufferError, match="scattered blocks"):
        np.from_dlpack(tensor)
    assert np.array_equal(np.from_dlpack(tensor, copy=True), source)
    with pytest.raises(mw.InvalidArgumentError, match="itself blocks"):
        mw.blocks(tensor, [0])
    target = np.zeros_like(source)
    move(link, tensor, target)
    assert np.array_equal(target, source)


@pytest.mark.parametrize(
    ("index", "dim", "error", "text"),
    [
        ([0, 4], 0, mw.InvalidArgumentError, "block 4 is out of range.* has 4 blocks"),
        ([-1], 0, mw.InvalidArgumentError, "block -1 is out of range"),
        (np.array([0, -(2**63)]), 0, mw.InvalidArgumentError, "out of range"),
        (np.array([0, 2**63 - 1]), 0, mw.InvalidArgumentError, "out of range"),
        (np.array([2**63], np.uint64), 0, mw.InvalidArgumentError, "out of range"),
        ([2**70], 0, mw.InvalidArgumentError, "out of range"),
        (range(10**15), 0, mw.InvalidArgumentError, "out of range"),
        ([0], 2, mw.InvalidArgumentError, "dim 2 is out of range"),
        ([0], -3, mw.InvalidArgumentError, "dim -3 is out of range"),
        (np.zeros((1, 1), int), 0, mw.InvalidArgumentError, "one dimension"),
        ([0, 1.0], 0, TypeError, r"index\[1\] must be an int"),
        ([True], 0, TypeError, "must be an int"),
        (np.ones(4, bool), 0, TypeError, "must hold integers"),
        (np.ones(1), 0, TypeError, "must hold integers"),
        ({0, 1}, 0, TypeError, "index must be a list"),
        (None, 0, TypeError, "index must be a list"),
        ([0], None, TypeError, "dim must be an int"),
    ],
)
def test_a_bad_index_or_dim_raises_at_once(index, dim, error, text):
    with pytest.raises(error, match=text):
        mw.blocks([np.zeros((9, 8)), np.zeros((4, 8))], index, dim)


def test_a_bad_destination_is_refused_with_no_block_written(link):
    pool = np.zeros((6, 80), np.int16)
    source = noise(2, 80)
    link[0].send([source, source], 1).wait()
    good = mw.blocks(pool, [0, 1])
    for second, error, text in [
        (mw.blocks(pool, [4, 4]), mw.InvalidArgumentError, "block 4 is repeated"),
        (mw.blocks(pool, [2, 1]), mw.InvalidArgumentError, "overlap"),
        (pool[1:3], mw.InvalidArgumentError, "overlap"),
        (mw.blocks(pool[:, :40], [2, 3]), mw.MismatchError, r"int16\[2, 40\]"),
        (mw.blocks(pool.view(np.float16), [2, 3]), mw.MismatchError, "float16"),
        (mw.blocks(pool, [2, 3, 4]), mw.MismatchError, r"int16\[3, 80\]"),
    ]:
        with pytest.raises(error, match=text):
            link[1].recv_into([good, second], 0).wait()
        assert not pool.any()
    link[1].recv_into([good, mw.blocks(pool, [5, 2])], 0).wait()
    assert np.array_equal(pool[[0, 1, 5, 2]], np.concatenate([source, source]))


def test_pools_that_cannot_be_shared_or_written(link):
    pool = noise(4, 80)
    pool.flags.writeable = False
    blocks, target = mw.blocks(pool, [2]), np.zeros((1, 80), np.int16)
    move(link, blocks, target)
    assert np.array_equal(target, pool[[2]])
    with pytest.raises(ValueError, match=r"buffers\[1\] is read-only"):
        link[1].recv_into([target, blocks], 0)
    with pytest.raises(ValueError, match=r"pool\[0\] is byte-swapped"):
        mw.blocks([pool.astype(">i2")], [0])
    with pytest.raises(TypeError, match="only send and recv_into take"):
        link[0].all_reduce(blocks)


@pytest.mark.parametrize("length", [3, 700])
def test_thousands_of_tensors_arrive_aligned_in_one_allocation(link, length):
    sent = [noise(length + i % 5, seed=i) if i % 7 else noise(0) for i in range(1000)]
    send = link[0].send(sent, 1)
    got = [tensor.numpy() for tensor in link[1].recv(0).wait().tensors]
    send.wait()
    filled = [array for array in got if array.size]
    starts = [array.ctypes.data for array in filled]
    assert starts[0] % 64 == 0
    assert np.diff(starts).tolist() == [-(-array.nbytes // 64) * 64 for array in filled[:-1]]
    assert all(map(np.array_equal, got, sent))
    kept = got[1]
    del got, filled
    move(link, noise(length * 1000), np.zeros(length * 1000, np.int16))
    assert np.array_equal(kept, sent[1])
