"""Which NCCL is loaded and when, and which of the driver's functions are required."""

import os
import re
import shutil
from pathlib import Path

import pytest

from support import BUILD, finish, script

DOUBLE = BUILD / "tests/gpu/double/lib"
SOURCES = Path(__file__).parents[2] / "src"
NCCL = "libnccl.so.2"

pytestmark = pytest.mark.skipif(not (DOUBLE / NCCL).exists(), reason="the GPU double was not built")


def copy_of_nccl(folder):
    folder.mkdir(parents=True)
    return shutil.copy(DOUBLE / NCCL, folder)


@pytest.fixture
def from_pip(tmp_path):
    return copy_of_nccl(tmp_path / "site/nvidia/nccl/lib")


@pytest.fixture
def loaded_by_a_world(tmp_path, from_pip):
    code = """
        import ctypes, pathlib

        def copies():
            lines = pathlib.Path("/proc/self/maps").read_text().splitlines()
            return {line.split()[-1] for line in lines if "libnccl" in line}

        with mw.WorldManager() as manager:
            manager.join("host", rank=0, size=1, address="127.0.0.1:0")
            assert not copies() and not {"torch", "nvidia"} & set(sys.modules)
            for library in sys.argv[1:]:
                ctypes.CDLL(library)
            try:
                manager.join("gpu", rank=0, size=1, address="127.0.0.1:0", backend="nccl")
                print(*copies())
            except mw.UnavailableError as error:
                print(error)
    """

    def run(*loaded_first, **variables):
        path = os.pathsep.join([str(tmp_path / "site"), os.environ.get("PYTHONPATH", "")])
        environment = os.environ | {"PYTHONPATH": path, "LD_LIBRARY_PATH": ""} | variables
        with script(code, DOUBLE / "libcuda.so.1", *loaded_first, env=environment) as process:
            return finish(process).strip()

    return run


def test_pips_nccl_is_loaded_and_only_for_a_gpu(loaded_by_a_world, from_pip):
    assert loaded_by_a_world() == from_pip


def test_the_users_choice_and_a_loaded_copy_come_before_pips(loaded_by_a_world, tmp_path):
    own = copy_of_nccl(tmp_path / "own")
    assert loaded_by_a_world(own) == own
    assert loaded_by_a_world(LD_LIBRARY_PATH=str(tmp_path / "own")) == own
    assert loaded_by_a_world(MANYWORLD_NCCL_LIBRARY=own, LD_LIBRARY_PATH=str(DOUBLE)) == own


def test_a_second_nccl_is_never_loaded(loaded_by_a_world, from_pip, tmp_path):
    own = copy_of_nccl(tmp_path / "own")
    assert loaded_by_a_world(own, MANYWORLD_NCCL_LIBRARY=own) == own
    assert "has loaded another NCCL" in loaded_by_a_world(from_pip, MANYWORLD_NCCL_LIBRARY=own)


def test_a_driver_for_cuda_12_0_has_every_function_that_is_required():
    cache = (BUILD / "CMakeCache.txt").read_text()
    headers = Path(re.search(r"MANYWORLD_CUDA_INCLUDE_DIR:\w+=(.*)", cache)[1])
    renamed = re.findall(r"#define +(cu\w+) .*_v\d", (headers / "cuda.h").read_text())
    typedefs = (headers / "cudaTypedefs.h").read_text()
    sources = "".join(path.read_text() for path in SOURCES.rglob("*.[ch]pp"))
    required = re.findall(r"MANYWORLD_IMPORT\(\w+,\s+(cu\w+)\)", sources)
    assert "cuInit" in required

    def first_driver_with(name):
        versions = map(int, re.findall(rf"\*PFN_{name}_v(\d+)\)", typedefs))
        return max(versions) if name in renamed else min(versions)

    assert [name for name in required if first_driver_with(name) > 12000] == []
