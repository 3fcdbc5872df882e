"""Sends and serves CUDA memory that a stream has yet to write, with a stand-in driver and torch."""

import asyncio
import ctypes as c
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType, SimpleNamespace

import numpy as np

import manyworld as mw
from manyworld.serving import Pool, Replica

driver = c.CDLL("libcuda.so.1")
context, stream, memory, pinned = (c.c_void_p() for _ in range(4))
size = c.c_size_t(16)
assert mw.gpu_count() >= 1
assert driver.cuDevicePrimaryCtxRetain(c.byref(context), 0) == 0
assert driver.cuCtxPushCurrent_v2(context) == 0
assert driver.cuStreamCreate(c.byref(stream), 1) == 0  # The default stream does not wait for it.
assert driver.cuMemAlloc_v2(c.byref(memory), size) == 0
assert driver.cuMemHostAlloc(c.byref(pinned), size, 0) == 0
c.memmove(pinned, np.array([1.0, 2.0]).ctypes.data, 16)


class GpuTensor:
    def __init__(self):
        self.device = SimpleNamespace(index=0)
        self.layout, self.is_cuda = "strided", True
        self.is_cpu = self.is_nested = self.is_quantized = False
        self.is_conj = self.is_neg = lambda: False

    __torch_dispatch__ = None
    is_neg = staticmethod(lambda _: False)

    def detach(self):
        return self


def to_dlpack(_):
    """NumPy's capsule, pointed at the GPU: DLTensor starts with the address and the device type."""
    capsule = np.zeros(2).__dlpack__()
    get = c.PYFUNCTYPE(c.c_void_p, c.py_object, c.c_char_p)(("PyCapsule_GetPointer", c.pythonapi))
    tensor = get(capsule, b"dltensor")
    c.c_void_p.from_address(tensor).value = memory.value
    c.c_int32.from_address(tensor + 8).value = 2
    return capsule


slow_stream = threading.local()
slow_stream.is_current = True


def current_stream():
    """As in torch, each thread has its own."""
    return stream.value if getattr(slow_stream, "is_current", False) else 0


torch = sys.modules["torch"] = ModuleType("torch")
vars(torch).update(
    Tensor=GpuTensor,
    strided="strided",
    utils=SimpleNamespace(dlpack=SimpleNamespace(to_dlpack=to_dlpack)),
    cuda=SimpleNamespace(
        is_initialized=lambda: True,
        current_stream=lambda _: SimpleNamespace(cuda_stream=current_stream()),
    ),
)

with mw.WorldManager() as first, mw.WorldManager() as second:
    a = first.join("w", 0, 2, "127.0.0.1:0", device="cuda:0", timeout=30)
    b = second.join("w", 1, 2, a.address, device="cuda:0", timeout=30)
    a.send(GpuTensor(), 1)
    b.recv(0).wait()

    release = threading.Event()
    slow_kernel = c.CFUNCTYPE(None, c.c_void_p)(lambda _: release.wait() and None)
    assert driver.cuLaunchHostFunc(stream, slow_kernel, None) == 0
    assert driver.cuMemcpyAsync(memory, pinned, size, stream) == 0
    sent = a.send(GpuTensor(), 1)  # Dropping it would wait for the stream.
    work = b.recv(0)
    early = work.wait_for(0.1)
    release.set()
    assert not early
    sent.wait()

    received, values = work.wait().tensor, np.zeros(2)
    b.send(received, 0)
    a.recv_into(values, 1).wait()
    print(received.device, values.tolist())


def fill_slowly(number):
    """Queues a kernel that takes a moment, and then fills the one GPU buffer with `number`."""
    c.memmove(pinned, np.full(2, number, float).ctypes.data, 16)
    assert driver.cuLaunchHostFunc(stream, brief_kernel, None) == 0
    assert driver.cuMemcpyAsync(memory, pinned, size, stream) == 0
    return GpuTensor()


async def add_ten(request):
    return fill_slowly(request.tensor.numpy()[0] + 10)


async def serve_from_one_buffer():
    """With no `device`, tensors arrive on the CPU."""
    async with Pool("127.0.0.1:0", timeout=30) as pool:
        works = [pool.submit(fill_slowly(number)) for number in range(6)]
        replica = Replica(pool.address, timeout=30)
        running = asyncio.create_task(replica.run_async(add_ten))
        print([int(result.tensor.numpy()[1]) for result in await asyncio.gather(*works)])
        replica.drain()
        await running


brief_kernel = c.CFUNCTYPE(None, c.c_void_p)(lambda _: time.sleep(0.005))
asyncio.run(serve_from_one_buffer())


def number_in(message):
    return int(message["x"].numpy()[1])


def on_this_thread(pool, run, caller):
    """Runs a replica where the slow stream is current, while `caller` runs on another thread."""
    with Replica(pool.address, timeout=30) as replica, ThreadPoolExecutor(1) as thread:
        called = thread.submit(caller)
        called.add_done_callback(lambda _: replica.close())
        run(replica)
        return called.result()


def converse(pool):
    """Every step is a GPU tensor, as is every output, and the replay's one merged input."""
    seen = []

    def add_up(request):
        seen.append(number_in(request))
        request.state["sum"] = request.state.get("sum", 0) + seen[-1] % 100
        return {"x": fill_slowly(request.state["sum"])}

    def compact(inputs):
        assert driver.cuCtxPushCurrent_v2(context) == 0  # It runs on a thread of the library's.
        slow_stream.is_current = True
        assert [each["x"].device for each in inputs] == ["cuda:0"] * 3
        return {"x": fill_slowly(100 + 1 + 2 + 3)}

    def outputs_of(steps):
        return on_this_thread(
            pool, lambda replica: replica.run(add_up), lambda: [number_in(s.wait()) for s in steps]
        )

    with pool.conversation(compact=compact) as chat:
        before = outputs_of([chat.submit({"x": fill_slowly(number)}) for number in (1, 2, 3)])
        seen.clear()
        (after,) = outputs_of([chat.submit({"x": fill_slowly(4)})])
    print("steps", before, "then", after, "after", seen)


def count(request):
    for step in range(3):
        yield {"x": fill_slowly(number_in(request) + step)}


async def count_async(request):
    for output in count(request):
        yield output


def generate(pool, name, run):
    outputs = pool.generate({"x": fill_slowly(5)})
    print(name, on_this_thread(pool, run, lambda: [number_in(each) for each in outputs]))


def batch(pool):
    def add_up_all(requests):
        """All outputs are the one GPU buffer."""
        return [{"x": fill_slowly(sum(map(number_in, requests)) + 10)}] * len(requests)

    works = [pool.submit({"x": fill_slowly(number)}) for number in range(3)]
    replies = on_this_thread(
        pool,
        lambda replica: replica.run_batches(add_up_all, max_batch=3, max_wait=30),
        lambda: [work.wait() for work in works],
    )
    print("batches", [number_in(reply) for reply in replies])


with Pool("127.0.0.1:0", timeout=30) as pool:
    converse(pool)
    generate(pool, "generator", lambda replica: replica.run(count))
    generate(pool, "async generator", lambda replica: asyncio.run(replica.run_async(count_async)))
    batch(pool)
