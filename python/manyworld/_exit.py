"""Closes what the program left open when it ends, so that its peers hear a goodbye."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from typing import Protocol

from . import _core


class Closable(Protocol):
    def __exit__(self, kind: object, value: object, traceback: object, /) -> object: ...


# A dict for its order. Its single operations are atomic, and a lock could be inherited while held.
_open: dict[Closable, None] = {}
_inherited: list[Closable] = []
_hooked_pid = 0


def close_at_exit(owner: Closable) -> None:
    """Keeps `owner` alive, and closes it at the end of this process unless it is forgotten."""
    global _hooked_pid
    _open[owner] = None
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process() and _hooked_pid != os.getpid():
        # Its forked children end by os._exit, which skips atexit but not these finalizers.
        from multiprocessing.util import Finalize

        _hooked_pid = os.getpid()
        Finalize(None, _close_after_threads, exitpriority=-100)


def forget(owner: Closable) -> None:
    _open.pop(owner, None)


def _close_all() -> None:
    """Ends each as a `with` block that is raising would, so that what is cut off gets logged."""
    reason: BaseException = getattr(sys, "last_value", SystemExit())
    while _open:
        try:
            _open.popitem()[0].__exit__(type(reason), reason, None)
        except KeyboardInterrupt as interrupt:
            reason = interrupt


def _running_threads() -> list[threading.Thread]:
    ours = (threading.main_thread(), threading.current_thread())
    return [t for t in threading.enumerate() if not t.daemon and t not in ours]


def _close_after_threads() -> None:
    """Finalizers run before the process waits for its threads, which may still be at work."""

    def wait_and_close() -> None:
        while threads := _running_threads():
            threads[0].join()
        _close_all()

    if _running_threads():
        threading.Thread(target=wait_and_close, name="manyworld-exit").start()
    else:
        _close_all()


def _at_exit() -> None:
    try:
        _close_all()
    finally:
        _core._shut_out_threads()


def _after_fork() -> None:
    _core._forget_threads()
    _inherited.extend(_open)
    _open.clear()


atexit.register(_at_exit)
os.register_at_fork(after_in_child=_after_fork)
