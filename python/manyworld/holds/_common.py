"""What both sides share: a result that comes once, and the check of a duration."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any, Generic, Self, TypeVar

from .._core import Work
from .._types import Seconds
from ..errors import Error, InvalidArgumentError

_T = TypeVar("_T")

#: How long `close` lets transfers go on.
CLOSE_SECONDS = 1.0
_YEAR_SECONDS = 365 * 86400


def to_seconds(value: Seconds) -> float:
    return value.total_seconds() if isinstance(value, timedelta) else value


def positive_seconds(value: Seconds, name: str) -> float:
    seconds = to_seconds(value)
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise TypeError(f"{name} must be seconds or a timedelta, not {type(value).__name__}")
    if not 0 < seconds <= _YEAR_SECONDS:
        raise InvalidArgumentError(f"{name} is {seconds} s; give more than 0, and at most a year")
    return seconds


def error_of(work: Work[Any]) -> Error | None:
    """Waits for it."""
    try:
        work.wait()
    except Error as error:
        return error.with_traceback(None)
    return None


def join_unless_current(thread: threading.Thread) -> None:
    if thread is not threading.current_thread():
        thread.join()


class Outcome(Generic[_T]):
    """It ends once, whether or not anybody keeps it or waits for it."""

    def __init__(self) -> None:
        self._future: Future[_T] = Future()

    def wait(self) -> _T:
        """Blocks until it has ended, and returns the result or raises the error."""
        return self._future.result()

    def wait_for(self, timeout: Seconds) -> bool:
        """Whether it ended within `timeout`. This cancels nothing."""
        return bool(wait([self._future], to_seconds(timeout)).done)

    def done(self) -> bool:
        return self._future.done()

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        """Calls `callback(self)` once it has ended, on any thread. The callback must not block."""
        self._future.add_done_callback(lambda _: callback(self))
