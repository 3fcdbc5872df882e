"""What a hold and a pull share: a result that comes once, to wait for or to await."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from concurrent.futures import Future, wait
from typing import Any, Generic, Self, TypeVar
from weakref import WeakKeyDictionary

from .._types import Seconds
from ._common import to_seconds

_T = TypeVar("_T")


class _ThisThread(threading.local):
    in_callback = False


_this_thread = _ThisThread()
_task_steps: WeakKeyDictionary[asyncio.Task[Any], Generator[Any, None, Any]] = WeakKeyDictionary()


class Outcome(ABC, Generic[_T]):
    """It ends once, whether or not anybody keeps it or waits for it."""

    def __init__(self) -> None:
        self._future: Future[_T] = Future()

    def wait(self) -> _T:
        """Blocks until it has ended, and returns the result or raises the error."""
        self._refuse_wait_in_callback()
        return self._future.result()

    def wait_for(self, timeout: Seconds) -> bool:
        """Whether it ended within `timeout`. This cancels nothing."""
        if (seconds := to_seconds(timeout)) != 0:
            self._refuse_wait_in_callback()
        return bool(wait([self._future], seconds).done)

    def done(self) -> bool:
        return self._future.done()

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        """Calls `callback(self)` once it has ended, on any thread. The callback must not block."""

        def call(_: object) -> None:
            before, _this_thread.in_callback = _this_thread.in_callback, True
            try:
                callback(self)
            finally:
                _this_thread.in_callback = before

        self._future.add_done_callback(call)

    def __await__(self) -> Generator[Any, None, _T]:
        """A cancelled task cancels the pull or withdraws the hold, and waits until it has ended."""
        return self._steps(None)

    # With these three it is a coroutine, as a Work is. Otherwise a task that is cancelled before
    # its first step, as by `wait_for(pull, 0)`, would leave the pull running. They are for asyncio.

    def send(self, value: None, /) -> Any:
        return self._step_task(None)

    def throw(self, error: Any, /, *_: Any) -> Any:
        return self._step_task(error)

    def close(self) -> None:
        self._give_up()

    @abstractmethod
    def _give_up(self) -> None:
        """Makes it end soon."""

    def _step_task(self, error: BaseException | None) -> Any:
        if (task := asyncio.current_task()) is None:
            raise RuntimeError("only an asyncio task can run a hold or a pull as a coroutine")
        if (steps := _task_steps.pop(task, None)) is None:
            steps, error = self._steps(error), None
        awaited = next(steps) if error is None else steps.throw(error)
        _task_steps[task] = steps
        return awaited

    def _steps(self, cancelled: BaseException | None) -> Generator[Any, None, _T]:
        self._refuse_wait_in_callback()
        while not self.done():
            if cancelled is not None:
                self._give_up()
            try:
                yield from self._ended()
            except asyncio.CancelledError as error:
                cancelled = error
        if cancelled is not None:
            raise cancelled
        return self.wait()

    def _ended(self) -> Generator[Any, None, object]:
        loop, ended = asyncio.get_running_loop(), asyncio.Event()

        def wake(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # The loop is closed.
                loop.call_soon_threadsafe(ended.set)

        self._future.add_done_callback(wake)
        return ended.wait().__await__()

    def _refuse_wait_in_callback(self) -> None:
        if _this_thread.in_callback and not self.done():
            raise RuntimeError(
                "a callback cannot wait for an unfinished hold or pull, since its thread may be "
                "the one that has to end it; use add_done_callback"
            )
