"""What both sides share: the checks of numbers, and small waits."""

from __future__ import annotations

import operator
import threading
from datetime import timedelta
from typing import Any

from .._core import Work
from .._types import Seconds
from ..errors import Error, InvalidArgumentError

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


def integer(value: Any, name: str) -> int:
    """Python and torch would take a boolean for 0 or 1, and so a mask for those two blocks."""
    plain = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(plain, bool) or not hasattr(plain, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(plain).__name__}")
    return operator.index(plain)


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
