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
#: The tensors that it returns are sent while its next call runs, so that must not write to them.
Handler: TypeAlias = Callable[[Message], Output]


class Options(WorldOptions, total=False):
    """Those of a world and of a manager. `timeout` is the watchdog's."""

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
    served: int
    #: How many replicas of the next stage it is connected to.
    links: int
    draining: bool


@dataclass(frozen=True)
class PoolStatus:
    replicas: list[ReplicaStatus]
    queued: int
    in_flight: int
    retries: int
    replicas_lost: int


class _Member:
    """What a pool and a replica have in common: options, a log, and a life until `close`."""

    _native: _core.Pool | _core.Replica

    def _sort(
        self, options: Options
    ) -> tuple[dict[str, Any], Callable[[int, str], None], dict[str, Any]]:
        """The world's options, the log's sink, and the manager's options."""
        world: dict[str, Any] = dict(options)
        log = self._log = world.pop("logger", None) or logging.getLogger("manyworld")
        manager = {key: world.pop(key, None) for key in ("token", "token_file")}
        manager["debug"] = log.isEnabledFor(logging.DEBUG)
        levels = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR)
        return world, lambda level, line: log.log(levels[level], "%s", line), manager

    def close(self) -> None:
        """A pool fails its requests with ClosedError. A replica leaves now, without draining."""
        self._native.close()
        _exit.forget(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, value: object, traceback: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, value: object, traceback: object) -> None:
        from asyncio import to_thread

        await to_thread(self.close)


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
    ) -> Work[Message]:
        """Ends exactly once, with the last stage's output or an error.

        Until then the tensors must not change, since a loss sends them again: unless `retry` is
        false, a handler may run twice for one request. Dropping the work cancels the request.
        """
        return self._native.submit(tensors, tag, metadata, timeout, retry, stream)

    def wait_ready(self, *, timeout: Seconds | None = None) -> Work[None]:
        """Ends when replicas of all stages are connected in a row."""
        return self._native.wait(False, timeout)

    def wait_for_room(self, *, timeout: Seconds | None = None) -> Work[None]:
        """Ends when the queue is not full."""
        return self._native.wait(True, timeout)

    def status(self) -> PoolStatus:
        replicas, queued, in_flight, retries, lost = self._native.status()
        return PoolStatus([ReplicaStatus(*r) for r in replicas], queued, in_flight, retries, lost)

    def metrics(self) -> str:
        """Those of the replicas' worlds, in Prometheus's text format."""
        return self._native.metrics()


class Replica(_Member):
    """One member of a pool. It may start before the leader, and outlives it.

    `on_evicted` runs on a thread of the library's. The handler may never return after an eviction,
    so that is the place for `os._exit`.
    """

    _native: _core.Replica

    def __init__(
        self,
        address: str,
        *,
        stage: int = 0,
        on_evicted: Callable[[Error], object] | None = None,
        **options: Unpack[Options],
    ) -> None:
        if on_evicted is not None:
            _require_callable(on_evicted, "on_evicted")
        self._running = threading.Lock()
        self._native = _core.Replica(address, stage, on_evicted, *self._sort(options))
        _exit.close_at_exit(self)

    def run(self, handler: Handler) -> None:
        """Calls `handler` for one request after another, until the replica has drained or closed.

        An exception from it becomes that request's HandlerFailedError, and is logged here.
        """
        _require_callable(handler, "handler")
        if inspect.iscoroutinefunction(handler):
            raise TypeError("handler is a coroutine function; use `await replica.run_async(...)`")

        def handle(request: Message) -> tuple[Tensors, int, Metadata]:
            try:
                output = handler(request)
            except Exception:
                self._log.exception("the handler raised an exception")
                raise
            if isinstance(output, Reply | Message):
                return output.tensors, output.tag, output.metadata
            return () if output is None else output, 0, b""

        if not self._running.acquire(blocking=False):
            raise RuntimeError("this replica is running already; make another one")
        try:
            self._native.run(handle)
        finally:
            self._running.release()
            self.close()

    async def run_async(self, handler: Callable[[Message], Awaitable[Output]]) -> None:
        """As `run`, with a coroutine that runs on this loop. Cancelling it closes the replica."""
        import asyncio
        from concurrent.futures import Future

        _require_callable(handler, "handler")
        loop = asyncio.get_running_loop()
        ended: Future[None] = Future()
        ended.set_running_or_notify_cancel()
        calls: set[asyncio.Task[Any] | None] = set()

        async def call(request: Message) -> Output:
            task = asyncio.current_task()
            calls.add(task)
            try:
                return await handler(request)
            except asyncio.CancelledError as error:
                if task and task.cancelling():
                    raise
                raise RuntimeError("the handler awaited something that was cancelled") from error
            finally:
                calls.clear()

        def relay(request: Message) -> Output:
            future = asyncio.run_coroutine_threadsafe(call(request), loop)
            try:
                return future.result()
            finally:
                if future.cancelled():  # The loop is going down, which is no fault of the request.
                    raise asyncio.CancelledError

        def work() -> None:
            try:
                self.run(relay)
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


def serve(address: str, handler: Handler, *, stage: int = 0, **options: Unpack[Options]) -> None:
    """Runs a replica on this thread. To drain one, make a Replica."""
    with Replica(address, stage=stage, **options) as replica:
        replica.run(handler)


def _require_callable(value: object, name: str) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be callable, not {type(value).__name__}")
