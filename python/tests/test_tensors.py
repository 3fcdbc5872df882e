"""Tensors in and out through DLPack, and the ones that are refused."""

import os
import warnings
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

import manyworld as mw
from support import BUILD, PATIENCE, eventually, finish, formed, script

GRID = np.arange(24).reshape(4, 6)
DOUBLE = BUILD / "tests/gpu/double/lib"


@pytest.fixture(scope="module")
def worlds():
    with formed(2) as both:
        yield both


def carry(worlds, tensor, **options):
    worlds[0].send(tensor, 1)
    return worlds[1].recv(0, timeout=PATIENCE, **options).wait().tensor


@pytest.mark.parametrize("make", [lambda tensor: tensor, torch.nn.Parameter])
def test_a_send_keeps_the_memory_when_the_tensor_gets_other_data(worlds, make):
    tensor = make(torch.full((10_000_000,), 3.0))
    sent = worlds[0].send(tensor, 1)
    tensor.data = torch.zeros(1)
    assert bool((worlds[1].recv(0, timeout=PATIENCE).wait().tensor.torch() == 3).all())
    sent.wait()


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "array",
    [
        *(GRID.astype(code) for code in "?bBhHiIlLefdFD"),
        GRID.T,
        GRID[::-2, 1::3],
        np.broadcast_to(np.arange(3), (2, 3)),
        np.array(1.5),
        np.zeros((0, 4096)),
        read_only(GRID.copy()),
        GRID.astype(">i4"),
        np.array([(1, 2.5), (3, 4.5)], dtype="i1, f8")["f1"],
    ],
)
def test_numpy_arrays_arrive_by_value(worlds, array):
    tensor = carry(worlds, array)
    assert (tensor.shape, tensor.dtype, tensor.device) == (array.shape, array.dtype.name, "cpu")
    for got in (tensor.numpy(), np.from_dlpack(tensor), tensor.torch().numpy()):
        assert got.dtype.name == array.dtype.name
        np.testing.assert_array_equal(got, array)


@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"])
def test_torch_dtypes_arrive(worlds, dtype):
    sent = torch.arange(6).to(getattr(torch, dtype))
    tensor = carry(worlds, sent)
    assert tensor.dtype == dtype
    for got in (tensor.torch(), torch.from_dlpack(tensor)):
        assert got.dtype == sent.dtype and torch.equal(got.float(), sent.float())
    if dtype not in ("bool", "float16"):
        with pytest.raises(TypeError, match=f"NumPy has no {dtype}"):
            tensor.numpy()


def test_torch_views_arrive_by_value(worlds):
    numbers = torch.tensor([1 + 2j, 3 - 4j])
    weights = torch.nn.Parameter(torch.arange(6.0).reshape(2, 3))
    for sent in (weights, weights * 2, weights.T, numbers.conj(), numbers.conj().imag):
        got = carry(worlds, sent).torch()
        assert got.tolist() == sent.tolist() and not got.requires_grad


def test_recv_into_writes_a_view_and_nothing_else(worlds):
    a, b = worlds
    array, tensor = np.zeros((2, 4)), torch.zeros(4, dtype=torch.float64)
    a.send([np.ones((2, 2)), np.array([5.0, 6.0])], 1)
    b.recv_into((array[:, ::2], tensor[1:3]), 0).wait()
    assert array.tolist() == [[1, 0, 1, 0]] * 2 and tensor.tolist() == [0, 5, 6, 0]


def test_conversions_share_the_memory_and_keep_it(worlds):
    tensor = carry(worlds, np.zeros(100_000))
    array, view, copy = tensor.numpy(), tensor.torch(), np.from_dlpack(tensor, copy=True)
    view += 7
    assert (carry(worlds, tensor).numpy() == 7).all()
    del tensor, view
    carry(worlds, np.ones(100_000))
    assert (array == 7).all() and not copy.any()


def test_a_borrowed_array_lives_exactly_until_it_is_sent(worlds):
    a, b = worlds
    array = np.full(1_000_000, 3)
    alive = weakref.ref(array)
    a.send(array, 1, borrow=True)
    del array
    assert alive() is not None
    assert (b.recv(0).wait().tensor.numpy() == 3).all()
    eventually(lambda: alive() is None)


def test_an_allocator_makes_the_tensors_or_fails_the_receive(worlds):
    mine, specs = np.zeros((4, 6), dtype=GRID.dtype), []
    carry(worlds, GRID, allocator=lambda spec: specs.append(spec) or mine)
    assert specs == [mw.TensorSpec((4, 6), "int64", "cpu")] and (mine == GRID).all()
    with pytest.raises(mw.ResourceExhaustedError, match="KeyError: 'no room'"):
        carry(worlds, GRID, tag=0, allocator=lambda spec: {}["no room"])
    worlds[1].discard(0, 0)


def quietly(make):
    with warnings.catch_warnings(action="ignore"):
        return make()


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: 1.5, TypeError, "not float"),
        (lambda: None, TypeError, "not NoneType"),
        (lambda: b"bytes", TypeError, "not bytes"),
        (lambda: np.array([{}]), TypeError, "dtype object"),
        (lambda: np.array(["text"]), TypeError, "dtype"),
        (lambda: np.ma.masked_equal([1, 2], 1), TypeError, "masked"),
        (lambda: torch.eye(2).to_sparse(), ValueError, "sparse_coo"),
        (lambda: torch.eye(2).to_sparse_csr(), ValueError, "sparse_csr"),
        (lambda: torch.empty(2, device="meta"), ValueError, "meta"),
        (lambda: torch.nested.nested_tensor([torch.ones(1)]), ValueError, "nested"),
    ],
)
def test_what_is_no_dense_tensor_is_refused_by_name(worlds, make, error, text):
    a, bad = worlds[0], quietly(make)
    carry(worlds, torch.ones(1))  # From here on torch's tensors take the quick way.
    for name, call in {
        "tensors": lambda: a.send(bad, 1),
        r"buffers\[1\]": lambda: a.recv_into([np.ones(1), bad], 1),
        "tensor": lambda: a.all_reduce(bad),
    }.items():
        with pytest.raises(error, match=f"^{name} .*{text}"):
            call()


class Foreign:
    """Neither NumPy's nor torch's."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize(
    ("buffer", "text"),
    [
        (read_only(np.ones(2)), "read-only"),
        (np.frombuffer(b"12345678"), "read-only"),
        (Foreign(read_only(np.ones(2))), "read-only"),
        (np.ones(2, ">f4"), "byte-swapped"),
        (torch.tensor([1j]).conj(), "conjugated"),
    ],
)
def test_a_source_that_cannot_be_a_destination(worlds, buffer, text):
    carry(worlds, buffer)
    with pytest.raises(ValueError, match=f"^buffers is .*{text}"):
        worlds[0].recv_into(buffer, 1)


@pytest.mark.skipif(not (DOUBLE / "libcuda.so.1").exists(), reason="the GPU double was not built")
def test_cuda_tensors_wait_for_torchs_current_stream_on_the_double():
    code = Path(__file__).with_name("on_gpu_double.py").read_text()
    with script(code, env=os.environ | {"LD_LIBRARY_PATH": str(DOUBLE)}) as process:
        assert finish(process).splitlines() == [
            "cuda:0 [1.0, 2.0]",
            "[10, 11, 12, 13, 14, 15]",
            "steps [1, 3, 6] then 10 after [106, 4]",
            "generator [5, 6, 7]",
            "async generator [5, 6, 7]",
            "batches [13, 13, 13]",
        ]


@pytest.mark.skipif(not (DOUBLE / "libcuda.so.1").exists(), reason="the GPU double was not built")
def test_torchs_allocator_waits_for_no_stream_and_reuses_nothing_that_one_reads_on_the_double():
    code = Path(__file__).with_name("allocator_on_gpu_double.py").read_text()
    with script(code, env=os.environ | {"LD_LIBRARY_PATH": str(DOUBLE)}) as process:
        assert finish(process).splitlines() == [
            f"{stream}: reused only once it was idle"
            for stream in ("default", "of recv", "of torch()", "of __dlpack__", "recorded")
        ]


def allocate_with_torch(spec):
    return torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device=spec.device)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("recorded", [False, True])
def test_a_dropped_tensor_is_not_overwritten_under_a_side_stream_on_a_gpu(recorded):
    ones, zeros = torch.ones(1 << 20, device="cuda:0"), torch.zeros(1 << 20, device="cuda:0")
    side, seen = torch.cuda.Stream(), zeros + 0
    with formed(2, device="cuda:0") as both:
        message = carry(both, ones, allocator=allocate_with_torch)
        with torch.cuda.stream(torch.cuda.default_stream() if recorded else side):
            got = message.torch()
        if recorded:
            got.record_stream(side)
        with torch.cuda.stream(side):
            torch.cuda._sleep(10**9)
            seen.copy_(got)
        del message, got
        for _ in range(4):
            carry(both, zeros, allocator=allocate_with_torch)
        side.synchronize()
        assert (seen == 1).all()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_receive_with_torchs_allocator_overlaps_compute_on_a_gpu():
    ones = torch.ones(1 << 20, device="cuda:0")
    with formed(2, device="cuda:0") as both:
        held = [carry(both, ones, allocator=allocate_with_torch) for _ in range(2)]
        torch.cuda._sleep(10**10)
        work = both[1].recv(0, allocator=allocate_with_torch)
        both[0].send(ones, 1, stream=torch.cuda.Stream()).wait()
        held.append(work.wait().tensor)
        assert not torch.cuda.default_stream().query()
        assert (held[-1].torch() == 1).all()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_tensors_wait_for_torchs_current_stream_on_a_gpu():
    with formed(2, device="cuda:0") as both, torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.zeros(1000, dtype=torch.bfloat16, device="cuda:0")
        torch.cuda._sleep(10**8)
        got = carry(both, tensor.add_(2)).torch()
        assert got.is_cuda and (got == 2).all()
