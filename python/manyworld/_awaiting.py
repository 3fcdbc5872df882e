"""`await work`: the library's callback wakes the event loop, so nothing polls."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Generator
from typing import Any, TypeVar

from ._core import Work
from .errors import Error

_T = TypeVar("_T")


def ended(work: Work[Any]) -> asyncio.Future[None]:
    """Resolves when `work` has ended, and leaves its result untaken."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[None] = loop.create_future()

    def resolve() -> None:
        if not future.done():
            future.set_result(None)

    def wake(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop is closed.
            loop.call_soon_threadsafe(resolve)

    work.add_done_callback(wake)
    return future


def _cancel_again(task: asyncio.Task[Any]) -> None:
    """A timeout has withdrawn its request by now. Any other must still take effect."""
    if task.cancelling() and not task.done():
        task.uncancel()
        task.cancel()


def await_work(work: Work[_T]) -> Generator[Any, None, _T]:
    # The result is taken only here, in the task, so that a cancelled task has not consumed it.
    if work.done():
        return work.wait()
    try:
        yield from ended(work)
    except asyncio.CancelledError:
        if work._give_up():
            raise
        # A message that is already going into the caller's buffers has to be returned.
        while not work.done():
            with contextlib.suppress(asyncio.CancelledError):
                yield from ended(work)
        with contextlib.suppress(Error):
            result = work.wait()
            if task := asyncio.current_task():
                task.get_loop().call_soon(_cancel_again, task)
            return result
        raise
    return work.wait()
