"""Loads the extension, tells it where pip has put NCCL, and names a missing system library."""

import importlib
import os
import sys

_PACKAGES = {"libspdlog": "libspdlog-dev", "libfmt": "libfmt-dev", "libcrypto": "libssl-dev"}
_NCCL = "libnccl.so.2"


def _nccl_from_pip() -> str | None:
    """The NCCL that torch's wheel is linked to, unless LD_LIBRARY_PATH names another.

    A process has one NCCL. If that were an older one from the system, a later `import torch`
    would fail.
    """
    chosen_folders = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    if any(os.path.exists(os.path.join(folder, _NCCL)) for folder in chosen_folders):
        return None
    folders = (folder for folder in sys.path if isinstance(folder, str))
    paths = (os.path.join(folder, "nvidia", "nccl", "lib", _NCCL) for folder in folders)
    return next((os.path.abspath(path) for path in paths if os.path.exists(path)), None)


try:
    _core = importlib.import_module("manyworld._core")
except ImportError as error:
    for library, package in _PACKAGES.items():
        if str(error).startswith(library):
            raise ImportError(
                f"manyworld needs a system library: {error}. On Debian or Ubuntu, run "
                f"`sudo apt-get install {package}`. A wheel serves the system release that it was "
                "built on; on another, install manyworld from its source."
            ) from None
    raise

if _path := _nccl_from_pip():
    _core._prefer_nccl_file(os.fsencode(_path))
