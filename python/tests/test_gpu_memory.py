"""Received GPU tensors that are dropped while a recorded stream uses them, on the double."""

import os

import numpy as np
import pytest

import manyworld as mw
from support import BUILD, finish, script

DOUBLE = BUILD / "tests/gpu/double/lib"

DROP_UNDER_A_KERNEL = """
import ctypes as c, threading, time
import numpy as np
import manyworld as mw

driver = c.CDLL("libcuda.so.1")
driver.gpu_double_get.restype = c.c_int64
context, stream, memory = c.c_void_p(), c.c_void_p(), c.c_void_p()
assert mw.gpu_count() >= 1
assert driver.cuDevicePrimaryCtxRetain(c.byref(context), 0) == 0
assert driver.cuCtxPushCurrent_v2(context) == 0
assert driver.cuStreamCreate(c.byref(stream), 1) == 0
assert driver.cuMemAlloc_v2(c.byref(memory), c.c_size_t(16)) == 0

class OnGpu:
    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream):
        capsule = np.zeros(2).__dlpack__()
        pointer_in = c.PYFUNCTYPE(c.c_void_p, c.py_object, c.c_char_p)
        tensor = pointer_in(("PyCapsule_GetPointer", c.pythonapi))(capsule, b"dltensor")
        c.c_void_p.from_address(tensor).value = memory.value
        c.c_int32.from_address(tensor + 8).value = 2
        return capsule

try:
    mw.record_stream(OnGpu(), stream.value)
except ValueError as error:
    print("did not allocate" in str(error))

with mw.WorldManager() as first, mw.WorldManager() as second:
    options = dict(device="cuda:0", timeout=30, fence_recorded_streams_only=True, pool_limit=0)
    a = first.join("w", 0, 2, "127.0.0.1:0", **options)
    b = second.join("w", 1, 2, a.address, **options)
    sent = a.send(OnGpu(), 1)
    received = b.recv(0).wait().tensor
    sent.wait()

    release = threading.Event()
    slow_kernel = c.CFUNCTYPE(None, c.c_void_p)(lambda _: release.wait() and None)
    assert driver.cuLaunchHostFunc(stream, slow_kernel, None) == 0
    mw.record_stream(received, stream.value)
    frees = driver.gpu_double_get(b"frees")
    del received
    time.sleep(0.03)
    print(driver.gpu_double_get(b"frees") - frees)
    release.set()
    while driver.gpu_double_get(b"frees") == frees:
        time.sleep(0.001)
    print(driver.gpu_double_get(b"fences"))
"""


@pytest.mark.skipif(not (DOUBLE / "libcuda.so.1").exists(), reason="the GPU double was not built")
def test_memory_is_freed_after_the_recorded_stream_and_without_a_fence():
    with script(DROP_UNDER_A_KERNEL, env=os.environ | {"LD_LIBRARY_PATH": str(DOUBLE)}) as process:
        assert finish(process).split() == ["True", "0", "0"]


def test_record_stream_takes_any_tensor_on_the_cpu_and_nothing_else():
    assert mw.record_stream(np.zeros(2)) is None
    with pytest.raises(TypeError, match=r"^tensor must be"):
        mw.record_stream("weights")
    with pytest.raises(TypeError, match="stream"):
        mw.record_stream(np.zeros(2), "default")
