"""Runs the `manyworld` command that came with the package."""

import os
import signal
import sys
from pathlib import Path

from . import _core


def main() -> None:
    package = Path(_core.__file__).parent
    # The second place is that of a build folder.
    for command in (package / "bin/manyworld", package.parent.parent / "bin/manyworld"):
        if command.is_file():
            # Python ignores these, and the programs that the command starts would inherit that.
            for number in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(number, signal.SIG_DFL)
            try:
                os.execv(command, ["manyworld", *sys.argv[1:]])
            except OSError as error:
                sys.exit(
                    f"manyworld: cannot run {command}: {error.strerror}; it needs `chmod +x`, "
                    "and a file system that is not mounted noexec"
                )
    sys.exit(f"manyworld: the command is missing from {package}; install the package again")


if __name__ == "__main__":
    main()
