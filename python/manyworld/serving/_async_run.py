"""One `Replica.run_async`: the replica runs on a thread, and each call is a task of the loop."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from .. import _core
from .._core import Call, Request
from ..errors import Error
from ._handlers import AsyncHandler, Output


@dataclass
class _OpenCall:
    request: Request
    call: Call
    #: Whether its task is cancelled when its request is.
    interruptible: bool = False
    #: It is cleaning up, which a cancel would cut short.
    ending: bool = False


class AsyncRun:
    """All but `_run_replica`, `_hand_over` and `_post` runs on the loop."""

    def __init__(
        self,
        replica: _core.Replica,
        handler: AsyncHandler,
        report: Callable[[BaseException], None],
        concurrency: int,
        borrow: bool,
    ) -> None:
        self._replica, self._handler, self._report = replica, handler, report
        self._concurrency, self._borrow = concurrency, borrow
        self._loop = asyncio.get_running_loop()
        self._owner = asyncio.current_task()
        self._earlier_cancels = self._owner.cancelling() if self._owner else 0
        self._ended: Future[None] = Future()
        self._ended.set_running_or_notify_cancel()
        self._open: dict[asyncio.Task[None], _OpenCall] = {}
        # A call that is dropped fails. These are kept until the replica has closed, so that their
        # requests go to another replica.
        self._unanswered: list[Call] = []

    async def to_the_end(self) -> None:
        # Not the loop's executor, whose few threads this would keep for good.
        threading.Thread(target=self._run_replica, name="manyworld-replica", daemon=True).start()
        try:
            await self._replica_and_tasks()
        except asyncio.CancelledError:
            await asyncio.to_thread(self._replica.close)
            for task in self._open:
                self._cancel(task)
            await self._tasks()
            raise

    async def _replica_and_tasks(self) -> None:
        ended = asyncio.wrap_future(self._ended)
        try:
            await asyncio.wait([ended])
            for task in self._open:
                self._cancel(task)
            await self._tasks()
            ended.result()
        finally:
            ended.cancel()  # So that asyncio does not log an error that nobody is left to read.

    async def _tasks(self) -> None:
        if self._open:
            await asyncio.wait(self._open)

    def _run_replica(self) -> None:
        try:
            self._replica.run_async(self._hand_over, self._concurrency, self._borrow)
            self._ended.set_result(None)
        except BaseException as error:
            self._ended.set_exception(error)

    def _hand_over(self, request: Request, call: Call) -> None:
        try:
            self._loop.call_soon_threadsafe(self._begin, _OpenCall(request, call))
        except RuntimeError:  # The loop is closed.
            self._replica.close()

    def _post(self, callback: Callable[..., object], *arguments: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop is closed.
            self._loop.call_soon_threadsafe(callback, *arguments)

    def _stopping(self) -> bool:
        cancels = self._owner.cancelling() if self._owner else 0
        return self._ended.done() or cancels > self._earlier_cancels

    def _begin(self, opened: _OpenCall) -> None:
        if self._stopping():
            self._unanswered.append(opened.call)
            return
        task = self._loop.create_task(self._answer(opened))
        self._open[task] = opened
        task.add_done_callback(self._end)

    def _allow_interrupt(self, opened: _OpenCall) -> None:
        if not opened.interruptible:
            opened.interruptible = True
            opened.call.on_cancelled(partial(self._post, self._cancel, asyncio.current_task()))

    def _cancel(self, task: asyncio.Task[None]) -> None:
        if (opened := self._open.get(task)) and not opened.ending:
            opened.ending = True
            task.cancel()

    async def _answer(self, opened: _OpenCall) -> None:
        try:
            if self._concurrency > 1:
                self._allow_interrupt(opened)
            returned = self._handler(opened.request)
            result = returned if isinstance(returned, AsyncIterator) else await returned
            if isinstance(result, AsyncIterator):
                await self._stream(opened, result)
            else:
                await self._reply(opened.call, result)
        except (KeyboardInterrupt, SystemExit):
            # No fault of the request. It stops the loop too, so this cannot be left for later.
            self._replica.close()
            raise

    async def _reply(self, call: Call, output: Output) -> None:
        if (task := asyncio.current_task()) and task.cancelling():
            # A cancel that has yet to arrive fails the call. Meanwhile other tasks may overwrite
            # the output.
            output = self._replica.capture(output)
            await asyncio.sleep(0)
        call.reply(output)

    async def _stream(self, opened: _OpenCall, outputs: AsyncIterator[Output]) -> None:
        self._allow_interrupt(opened)
        refusal = None
        try:
            async for output in outputs:
                opened.call.yield_(output)
                if refusal := await _wait_for_reader(opened.call):
                    break
        finally:
            opened.ending = True
            if close := getattr(outputs, "aclose", None):
                await close()
        if refusal:
            opened.call.fail(refusal)
        else:
            opened.call.finish()

    def _end(self, task: asyncio.Task[None]) -> None:
        opened = self._open.pop(task)
        error: BaseException | None
        try:
            error = task.exception()
        except asyncio.CancelledError as cancelled:
            error = RuntimeError("the handler was cancelled, or awaited something that was")
            error.__cause__ = cancelled
        if error is None:
            return
        if self._stopping() or isinstance(error, KeyboardInterrupt | SystemExit):
            self._unanswered.append(opened.call)
            return
        if not (task.cancelled() and opened.request.cancelled):
            self._report(error)
        opened.call.fail(error)


async def _wait_for_reader(call: Call) -> Error | None:
    """An error means that the call was cancelled, or has ended."""
    room = call.wait_for_reader()
    if room.done():
        await asyncio.sleep(0)  # A generator that never waits must not keep the loop to itself.
    try:
        await room
    except Error as refusal:
        return refusal.with_traceback(None)
    return None
