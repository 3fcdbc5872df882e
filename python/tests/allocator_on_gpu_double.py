"""Receives through a model of torch's caching allocator, while streams are busy for good."""

import contextlib
import ctypes as c
import sys
import threading
import time
from types import ModuleType, SimpleNamespace

import numpy as np

import manyworld as mw

driver = c.CDLL("libcuda.so.1")
context, arena = c.c_void_p(), c.c_void_p()
assert mw.gpu_count() >= 1
assert driver.cuDevicePrimaryCtxRetain(c.byref(context), 0) == 0
assert driver.cuCtxPushCurrent_v2(context) == 0
assert driver.cuMemAlloc_v2(c.byref(arena), c.c_size_t(1 << 16)) == 0
unused_addresses = iter(range(arena.value, arena.value + (1 << 16), 256))


class Stream:
    cuda_stream = 0

    def __init__(self, device=None, priority=0):
        self.busy = False

    def synchronize(self):
        assert not self.busy, "the receive waits for a stream of the program's"


default_stream = Stream()
this_thread = threading.local()


def current_stream(_device=None):
    return getattr(this_thread, "stream", default_stream)


@contextlib.contextmanager
def on_stream(stream):
    before, this_thread.stream = current_stream(), stream
    yield
    this_thread.stream = before


class Storage:
    """A freed block serves its own stream again once its recorded streams are idle."""

    def __init__(self):
        self.stream, self.recorded = current_stream(), set()
        for address, (stream, recorded) in list(freed.items()):
            if stream is self.stream and not any(each.busy for each in recorded - {stream}):
                self.address = address
                del freed[address]
                return
        self.address = next(unused_addresses)

    def __del__(self):
        freed[self.address] = (self.stream, self.recorded)


freed = {}


class GpuTensor:
    device = SimpleNamespace(index=0)
    layout, is_cuda = "strided", True
    is_cpu = is_nested = is_quantized = False
    __torch_dispatch__ = None

    def __init__(self, storage):
        self.storage = storage

    def is_neg(self):
        return False

    is_conj = is_neg

    def detach(self):
        return GpuTensor(self.storage)

    def record_stream(self, stream):
        self.storage.recorded.add(stream)


class Holder(np.ndarray):
    pass


def to_dlpack(tensor):
    """NumPy's capsule, pointed at the GPU: DLTensor starts with the address and the device type."""
    array = np.zeros(2).view(Holder)
    array.storage = tensor.storage
    capsule = array.__dlpack__()
    get = c.PYFUNCTYPE(c.c_void_p, c.py_object, c.c_char_p)(("PyCapsule_GetPointer", c.pythonapi))
    fields = get(capsule, b"dltensor")
    c.c_void_p.from_address(fields).value = tensor.storage.address
    c.c_int32.from_address(fields + 8).value = 2
    return capsule


torch = sys.modules["torch"] = ModuleType("torch")
vars(torch).update(
    Tensor=GpuTensor,
    strided="strided",
    utils=SimpleNamespace(dlpack=SimpleNamespace(to_dlpack=to_dlpack)),
    cuda=ModuleType("cuda"),
)
vars(torch.cuda).update(
    Stream=Stream,
    current_stream=current_stream,
    default_stream=lambda _: default_stream,
    device=lambda _: contextlib.nullcontext(),
    device_count=lambda: 1,
    is_initialized=lambda: True,
    stream=on_stream,
)
source = GpuTensor(Storage())
addresses = []


def allocate(_spec):
    storage = Storage()
    addresses.append(storage.address)
    return GpuTensor(storage)


def receive():
    sent = a.send(source, 1)
    tensor = b.recv(0, allocator=allocate).wait().tensor
    sent.wait()
    return tensor


def use_on_default_stream(_stream):
    receive()


def receive_on(stream):
    with on_stream(stream):
        receive()


def convert_on(stream):
    tensor = receive()
    with on_stream(stream):
        tensor.torch()


def export_on(stream):
    tensor = receive()
    with on_stream(stream):
        tensor.__dlpack__()


def record(stream):
    receive().torch().record_stream(stream)


def await_freed(address):
    deadline = time.monotonic() + 30
    while address not in freed:
        assert time.monotonic() < deadline, "the tensor is never dropped"
        time.sleep(0.001)


with mw.WorldManager() as first, mw.WorldManager() as second:
    a = first.join("w", 0, 2, "127.0.0.1:0", device="cuda:0", timeout=30)
    b = second.join("w", 1, 2, a.address, device="cuda:0", timeout=30)
    held = []
    for name, use, reader in [
        ("default", use_on_default_stream, default_stream),
        ("of recv", receive_on, Stream()),
        ("of torch()", convert_on, Stream()),
        ("of __dlpack__", export_on, Stream()),
        ("recorded", record, Stream()),
    ]:
        reader.busy = True
        use(reader)
        dropped = addresses[-1]
        await_freed(dropped)
        held.append(receive())
        assert addresses[-1] != dropped, f"{name}: overwritten while it is read"
        reader.busy = False
        held.append(receive())
        assert addresses[-1] == dropped, f"{name}: never reused"
        print(f"{name}: reused only once it was idle")
