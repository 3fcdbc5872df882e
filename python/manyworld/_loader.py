"""Loads the extension, and says what to install if a system library that it needs is missing."""

import importlib

_PACKAGES = {"libspdlog": "libspdlog-dev", "libfmt": "libfmt-dev", "libcrypto": "libssl-dev"}

try:
    importlib.import_module("manyworld._core")
except ImportError as error:
    for library, package in _PACKAGES.items():
        if str(error).startswith(library):
            raise ImportError(
                f"manyworld needs a system library: {error}. On Debian or Ubuntu, run "
                f"`sudo apt-get install {package}`. A wheel serves the system release that it was "
                "built on; on another, install manyworld from its source."
            ) from None
    raise
