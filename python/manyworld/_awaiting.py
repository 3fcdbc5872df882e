"""`await work`: the library wakes the event loop, so nothing polls or waits behind a callback."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Generator
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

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

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # The loop is closed.
            loop.call_soon_threadsafe(resolve)

    work._add_wake_up(wake)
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
    except asyncio.CancelledError as cancelled:
        return (yield from _give_up(work, cancelled))
    return work.wait()


def _give_up(work: Work[_T], cancelled: asyncio.CancelledError) -> Generator[Any, None, _T]:
    if work._give_up():
        raise cancelled
    # A message that is already going into the caller's buffers has to be returned.
    while not work.done():
        with contextlib.suppress(asyncio.CancelledError):
            yield from ended(work)
    with contextlib.suppress(Error):
        result = work.wait()
        if task := asyncio.current_task():
            task.get_loop().call_soon(_cancel_again, task)
        return result
    raise cancelled


# A Work is also a coroutine, so that a task runs it without a wrapper. Otherwise a task that is
# cancelled before its first step, as by `wait_for(work, 0)`, would never tell the Work. Several
# tasks may run one Work, so each has its own steps.
_steps: WeakKeyDictionary[asyncio.Task[Any], Generator[Any, None, Any]] = WeakKeyDictionary()


def step_task(work: Work[Any], error: BaseException | None) -> object:
    """`send` and `throw` of the coroutine protocol."""
    task = asyncio.current_task()
    if task is None:
        raise RuntimeError("only an asyncio task can run a Work as a coroutine")
    steps = _steps.pop(task, None)
    if steps is None and isinstance(error, asyncio.CancelledError):
        steps, error = _give_up(work, error), None
    steps = steps or await_work(work)
    awaited = next(steps) if error is None else steps.throw(error)
    _steps[task] = steps
    return awaited
