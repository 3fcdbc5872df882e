"""pause_gpu, on the GPU double."""

import os

import pytest

from support import BUILD, finish, script

DOUBLE = BUILD / "tests/gpu/double/lib"

# warm_up makes an NCCL communicator, so it shows whether the GPU is paused.
PROGRAM = """
import threading
import manyworld as mw

warming = threading.Thread(target=mw.warm_up, args=["cuda:0"])
try:
    with mw.pause_gpu("cuda:0"), mw.pause_gpu("cuda:0", timeout=None):
        warming.start()
        warming.join(0.1)
        print(warming.is_alive())
        raise KeyError
except KeyError:
    warming.join()

for device, timeout in [("cpu", 1), ("cuda:99", 1), (0.5, 1), ("cuda:0", "soon")]:
    try:
        with mw.pause_gpu(device, timeout=timeout):
            print("paused")
    except (TypeError, ValueError):
        print("refused")
"""


@pytest.mark.skipif(not (DOUBLE / "libcuda.so.1").exists(), reason="the GPU double was not built")
def test_a_pause_lasts_as_long_as_its_block_and_refuses_bad_input():
    with script(PROGRAM, env=os.environ | {"LD_LIBRARY_PATH": str(DOUBLE)}) as process:
        assert finish(process).split() == ["True"] + ["refused"] * 4
