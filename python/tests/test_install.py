"""A wheel made from a git URL, installed in a clean environment outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import numpy as np
import pytest

import manyworld as mw
from support import BUILD

ROOT = Path(__file__).parents[2]
CLEAN = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "LD_LIBRARY_PATH")}

pytestmark = pytest.mark.skipif(
    not (BUILD / "bin/manyworld").exists(), reason="it reuses a build folder that has the command"
)


def run(*command, cwd, status=0, **variables):
    done = subprocess.run(
        command, cwd=cwd, env=CLEAN | variables, text=True, capture_output=True, timeout=900
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    copy = tmp_path_factory.mktemp("source") / "manyworld"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "build*", "__pycache__"))
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
        run("git", *settings, *step, cwd=copy)
    return f"git+{copy.as_uri()}"


def make_wheel(repository, folder, *settings, status=0):
    """Takes the objects from the build folder, to spare minutes of compiling."""
    launcher = f"{ROOT}/tests/embedding/reuse_objects.sh;{BUILD};{folder}/build"
    return run(
        *(sys.executable, "-m", "pip", "wheel", repository),
        *("--no-build-isolation", "--no-deps", "--no-index", "--no-cache-dir"),
        *(f"--config-settings={each}" for each in (f"build-dir={folder}/build", *settings)),
        cwd=folder,
        status=status,
        CMAKE_CXX_COMPILER_LAUNCHER=launcher,
        MANYWORLD_ONLY_COPY="1",
    )


def test_the_wheel_works_on_its_own(repository, tmp_path):
    make_wheel(repository, tmp_path)
    shutil.rmtree(tmp_path / "build")
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {"manyworld/py.typed", "manyworld/_core.pyi"} <= set(names)
    sources = (ROOT / "python").glob("manyworld/**/*.py")
    assert {str(each.relative_to(ROOT / "python")) for each in sources} <= set(names)
    assert sum("libmanyworld.so" in name for name in names) == 1

    venv = tmp_path / "venv"
    python = venv / "bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", venv, cwd=tmp_path)
    site = Path(sysconfig.get_path("platlib", "venv", {"platbase": venv}))
    for part in Path(np.__file__).parents[1].glob("numpy*"):
        (site / part.name).symlink_to(part)
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-index", wheel, cwd=venv)

    libraries = run("ldd", *site.glob("manyworld/_core*.so"), cwd=venv)
    assert str(site / "manyworld/lib/libmanyworld.so") in libraries and "libtorch" not in libraries
    assert mw.__version__ in run(venv / "bin/manyworld", "--version", cwd=venv)
    assert "healed" in run(python, "-m", "manyworld.demo", "--backend", "gloo", cwd=venv)

    # As on a machine without the spdlog that the wheel was built against.
    (library,) = site.glob("manyworld/lib/libmanyworld.so*")
    library.write_bytes(library.read_bytes().replace(b"libspdlog.so", b"libspdlog.no"))
    assert "install libspdlog-dev" in run(python, "-c", "import manyworld", cwd=venv, status=1)


def test_missing_system_packages_are_named(repository, tmp_path):
    hidden = [f"cmake.define.CMAKE_DISABLE_FIND_PACKAGE_{p}=ON" for p in ("spdlog", "CLI11")]
    output = make_wheel(repository, tmp_path, *hidden, status=1)
    assert "sudo apt-get install libspdlog-dev libcli11-dev" in output
