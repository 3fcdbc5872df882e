"""Pool and Replica: requests that outlive the processes that serve them."""

from __future__ import annotations

import inspect
import logging
import threading
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from os import PathLike
from typing import Any, Self, TypeAlias, Unpack

from . import _core, _exit
from ._core import Message, Work
from ._types import Metadata, Seconds, StreamLike, Tensors, WorldOptions
from .errors import Error, HandlerFailedError, TooManyAttemptsError

__all__ = [
    "Handler",
    "HandlerFailedError",
    "Options",
    "Pool",
    "PoolStatus",
    "Replica",
    "ReplicaStatus",
    "Reply",
    "TooManyAttemptsError",
    "serve",
]


@dataclass(frozen=True)
class Reply:
    """What a handler returns if tensors are not enough."""

    tensors: Tensors = ()
    tag: int = 0
    metadata: Metadata = b""


Output: TypeAlias = Tensors | Reply | Message | None
#: Its next call may overwrite the tensors that it returns.
Handler: TypeAlias = Callable[[Message], Output]
#: An output's tensors, tag and metadata, and their CUDA stream if that is not torch's current one.
_Parts: TypeAlias = tuple[Tensors, int, Metadata, int | None]


class Options(WorldOptions, total=False):
    """Those of a world and of a manager. `timeout` is the watchdog's.

    Those that would have no effect, such as `inbox` and `lookup`, are refused.
    """

    logger: logging.Logger | None
    token: str | bytes | None
    token_file: str | PathLike[str] | None


@dataclass(frozen=True)
class ReplicaStatus:
    name: str
    stage: int
    pid: int
    #: The requests that it holds or that are on their way to it.
    load: int
    #: The requests that it has finished without an error.
    served: int
    #: How many replicas of the next stage it is connected to.
    links: int
    draining: bool
    #: The requests for which its handler raised, or returned something that could not be sent.
    failed: int = 0
    #: It kept failing while others succeeded, and gets only probes until one succeeds.
    out: bool = False


@dataclass(frozen=True)
class PoolStatus:
    replicas: list[ReplicaStatus]
    queued: int
    in_flight: int
    retries: int
    replicas_lost: int
    #: `ReplicaStatus.failed`, over all replicas that there have been.
    handler_failures: int = 0
    #: The requests that failed, and whose work was dropped or detached with the error unread.
    unread_errors: int = 0


class _Member:
    """What a pool and a replica have in common: options, a log, and use in a `with` block."""

    def _sort(
        self, options: Options
    ) -> tuple[dict[str, Any], Callable[[int, str], None], dict[str, Any]]:
        """The world's options, the log's sink, and the manager's options."""
        world: dict[str, Any] = dict(options)
        if refused := sorted(world.keys() & {"name", "rank", "size"}):
            raise TypeError(f"{type(self).__name__} has no option {refused[0]!r}")
        log = self._log = world.pop("logger", None) or logging.getLogger("manyworld")
        manager = {key: world.pop(key, None) for key in ("token", "token_file")}
        manager["debug"] = log.isEnabledFor(logging.DEBUG)
        levels = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR)
        return world, lambda level, line: log.log(levels[level], "%s", line), manager

    def __enter__(self) -> Self:
        return self

    async def __aenter__(self) -> Self:
        return self


class Pool(_Member):
    """The leader of a pool of replicas, or with several stages of a pipeline.

    It accepts every replica that dials `address`. Every call is thread-safe.
    """

    _native: _core.Pool

    def __init__(
        self,
        address: str,
        *,
        stages: int = 1,
        max_in_flight: int = 4,
        max_queued: int = 1024,
        max_attempts: int = 3,
        handler_timeout: Seconds = 60.0,
        **options: Unpack[Options],
    ) -> None:
        own = {
            "address": address,
            "stages": stages,
            "max_in_flight": max_in_flight,
            "max_queued": max_queued,
            "max_attempts": max_attempts,
            "handler_timeout": handler_timeout,
        }
        self._native = _core.Pool(own, *self._sort(options))
        _exit.close_at_exit(self)

    @property
    def address(self) -> str:
        """What replicas dial, with the real port if port 0 was asked for."""
        return self._native.address()

    def submit(
        self,
        tensors: Tensors = (),
        *,
        tag: int = 0,
        metadata: Metadata = b"",
        timeout: Seconds | None = None,
        retry: bool = True,
        stream: StreamLike | None = None,
        borrow: bool = False,
    ) -> Work[Message]:
        """Ends exactly once, with the last stage's output or an error.

        A loss sends the request again: unless `retry` is false, a handler may run twice for it.
        If the work is dropped the request goes on, and a failure is counted and logged.

        It copies the tensors, which may be changed as soon as it returns. For GPU tensors it first
        waits for the stream. With `borrow` it does neither, and they must stay unchanged until the
        request has ended.
        """
        return self._native.submit(tensors, tag, metadata, timeout, retry, stream, borrow)

    def wait_ready(self, *, timeout: Seconds | None = None) -> Work[None]:
        """Ends when replicas of all stages are connected in a row."""
        return self._native.wait(False, timeout)

    def wait_for_room(self, *, timeout: Seconds | None = None) -> Work[None]:
        """Ends when the queue is not full."""
        return self._native.wait(True, timeout)

    def status(self) -> PoolStatus:
        replicas, *counts = self._native.status()
        return PoolStatus([ReplicaStatus(*replica) for replica in replicas], *counts)

    def metrics(self) -> str:
        """Those of the replicas' worlds, in Prometheus's text format."""
        return self._native.metrics()

    def close(self, timeout: Seconds | None = None) -> None:
        """Finishes the requests that nobody has waited for, and fails the others with ClosedError.

        Without a `timeout` it gives up when no handler has finished for `transfer_timeout`, or at
        once if the replicas have left. It raises TimeoutError if that cut off a dropped request,
        but has closed all the same. Ctrl-C interrupts it.
        """
        finished = self._native.begin_close(timeout)
        try:
            finished.wait()
        except BaseException:
            self._close_and_log(0)
            raise
        finally:
            _exit.forget(self)
        self._native.close(None)

    def _close_and_log(self, timeout: Seconds | None) -> None:
        try:
            self.close(timeout)
        except Error as error:
            self._log.error("%s", error)

    def __exit__(self, kind: object, value: object, traceback: object) -> None:
        if kind is None:
            self.close()
        else:
            self._close_and_log(0 if isinstance(value, KeyboardInterrupt) else None)

    async def __aexit__(self, kind: object, value: object, traceback: object) -> None:
        from asyncio import to_thread

        try:
            if not isinstance(value, KeyboardInterrupt):
                await self._native.begin_close(None)
        except BaseException:
            self._close_and_log(0)
            raise
        await to_thread(self.__exit__, kind, value, traceback)


class Replica(_Member):
    """One member of a pool. It may start before the leader, and outlives it.

    `on_evicted` runs on a thread of the library's. The handler may never return after an eviction,
    so that is the place for `os._exit`. Once both have returned, the replica joins again, unless
    `on_evicted` has raised or has called `close` or `drain`.

    `name` is what the pool's status and logs call it.
    """

    _native: _core.Replica

    def __init__(
        self,
        address: str,
        *,
        stage: int = 0,
        name: str | None = None,
        on_evicted: Callable[[Error], object] | None = None,
        **options: Unpack[Options],
    ) -> None:
        if on_evicted is not None:
            _require_callable(on_evicted, "on_evicted")
        self._running = threading.Lock()
        self._native = _core.Replica(address, stage, name, on_evicted, *self._sort(options))
        _exit.close_at_exit(self)

    def run(self, handler: Handler, *, borrow: bool = False) -> None:
        """Calls `handler` for one request after another, until the replica has drained or closed.

        An exception from it becomes that request's HandlerFailedError, and is logged here. Only
        KeyboardInterrupt and SystemExit close the replica.

        With `borrow` its tensors are sent without a copy, while its next call runs. Nothing may
        then write to a tensor that it has returned.
        """
        _require_callable(handler, "handler")
        _require_bool(borrow, "borrow")
        if inspect.iscoroutinefunction(handler):
            raise TypeError("handler is a coroutine function; use `await replica.run_async(...)`")
        self._run(lambda request: _parts_of(handler(request)), borrow)

    def _run(self, handler: Callable[[Message], _Parts], borrow: bool) -> None:
        def handle(request: Message) -> _Parts:
            try:
                return handler(request)
            except (KeyboardInterrupt, SystemExit):
                raise
            except BaseException:
                self._log.exception("the handler raised an exception")
                raise

        if not self._running.acquire(blocking=False):
            raise RuntimeError("this replica is running already; make another one")
        try:
            self._native.run(handle, borrow)
        finally:
            self._running.release()
            self.close()

    async def run_async(
        self, handler: Callable[[Message], Awaitable[Output]], *, borrow: bool = False
    ) -> None:
        """As `run`, with a coroutine that runs on this loop. Cancelling it closes the replica."""
        import asyncio
        from concurrent.futures import Future

        _require_callable(handler, "handler")
        _require_bool(borrow, "borrow")
        loop = asyncio.get_running_loop()
        owner = asyncio.current_task()
        earlier_cancels = owner.cancelling() if owner else 0
        ended: Future[None] = Future()
        ended.set_running_or_notify_cancel()
        calls: set[asyncio.Task[Any] | None] = set()

        def stopping() -> bool:
            return loop.is_closed() or (owner is not None and owner.cancelling() > earlier_cancels)

        async def call(request: Message) -> _Parts:
            calls.add(asyncio.current_task())
            try:
                tensors, tag, metadata, _ = _parts_of(await handler(request))
            except asyncio.CancelledError as error:
                if stopping():
                    raise
                raise RuntimeError(
                    "the handler was cancelled, or awaited something that was"
                ) from error
            finally:
                calls.clear()
            # Here, before another task can overwrite it, and where the handler's stream is current.
            output, stream = self._native.capture(tensors, tag, metadata, borrow)
            return output.tensors, output.tag, output.metadata, stream

        def relay(request: Message) -> _Parts:
            try:
                return asyncio.run_coroutine_threadsafe(call(request), loop).result()
            except Exception:
                if not stopping():
                    raise
            # No fault of the request, which another replica should get. A closed one sends nothing.
            self.close()
            return _parts_of(None)

        def work() -> None:
            try:
                self._run(relay, borrow=True)
                ended.set_result(None)
            except BaseException as error:
                ended.set_exception(error)

        # Not the loop's executor, whose few threads this would keep for good.
        threading.Thread(target=work, name="manyworld-replica", daemon=True).start()
        try:
            await asyncio.wrap_future(ended)
        except asyncio.CancelledError:
            await asyncio.to_thread(self.close)
            for task in filter(None, calls):
                task.cancel()
            raise

    def drain(self) -> None:
        """Makes it take nothing new, finish what it has, and leave. Fit for a signal handler."""
        self._native.drain()

    def close(self) -> None:
        """Leaves now, without draining."""
        self._native.close()
        _exit.forget(self)

    def __exit__(self, kind: object, value: object, traceback: object) -> None:
        self.close()

    async def __aexit__(self, kind: object, value: object, traceback: object) -> None:
        from asyncio import to_thread

        await to_thread(self.close)


def serve(
    address: str,
    handler: Handler,
    *,
    stage: int = 0,
    name: str | None = None,
    on_evicted: Callable[[Error], object] | None = None,
    borrow: bool = False,
    **options: Unpack[Options],
) -> None:
    """Runs a replica on this thread. To drain one, make a Replica."""
    with Replica(address, stage=stage, name=name, on_evicted=on_evicted, **options) as replica:
        replica.run(handler, borrow=borrow)


def _parts_of(output: Output) -> _Parts:
    if isinstance(output, Reply | Message):
        return output.tensors, output.tag, output.metadata, None
    return () if output is None else output, 0, b"", None


def _require_bool(value: object, name: str) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be a bool, not {type(value).__name__}")


def _require_callable(value: object, name: str) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be callable, not {type(value).__name__}")
