"""Replica: the process that runs a handler for one or more pools."""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Unpack

from .. import _core, _exit
from .._core import World
from .._types import Seconds
from ..errors import Error
from ._group import world_of
from ._handlers import AsyncHandler, BatchHandler, Handler
from ._member import Member, Options
from ._status import ReplicaActivity

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Replica(Member):
    """One member of a pool, or with a list of addresses of several.

    It may start before a leader, and outlives it. `name` is what the pool's status and logs call
    it. A request passes only through replicas that agree on `model` and `version`.

    `resumable` promises that its generators continue after `request.delivered`.

    With `group`, a World or a torch group of the backend manyworld, all its ranks run the same
    handler on the same requests, as one replica. `request.deadline` is then None, and
    `request.cancelled` changes only between calls. `run_async` is refused.

    `on_evicted` runs on a thread of the library's. The handler may never return after an eviction,
    so that is the place for `os._exit`. Once both have returned, the replica joins again, unless
    `on_evicted` has raised or has called `close` or `drain`.
    """

    _native: _core.Replica

    def __init__(
        self,
        address: str | list[str] | tuple[str, ...],
        *,
        stage: int = 0,
        name: str | None = None,
        model: str = "",
        version: str = "",
        resumable: bool = False,
        max_conversations: int = 16384,
        http: str | None = None,
        group: World | ProcessGroup | None = None,
        on_evicted: Callable[[Error], object] | None = None,
        **options: Unpack[Options],
    ) -> None:
        if on_evicted is not None:
            _require_callable(on_evicted, "on_evicted")
        own = {
            "address": address,
            "stage": stage,
            "name": name,
            "model": model,
            "version": version,
            "resumable": resumable,
            "max_conversations": max_conversations,
            "http": http,
            "group": world_of(group),
            "on_evicted": on_evicted,
        }
        self._running = threading.Lock()
        self._native = _core.Replica(own, *self._sort(options))
        _exit.close_at_exit(self)

    @property
    def http_address(self) -> str:
        """Where /metrics, /readyz and /livez are, with the real port. Empty without `http`."""
        return self._native.http_address()

    def run(self, handler: Handler, *, borrow: bool = False) -> None:
        """Calls `handler` for one request after another, until the replica has drained or closed.

        For `Pool.generate` it yields its outputs. Generators take turns on this thread, and one is
        closed when its request is cancelled or the replica ends.

        An exception from it becomes that request's HandlerFailedError, and is logged here. Only
        KeyboardInterrupt and SystemExit close the replica.

        With `borrow` its tensors are sent without a copy, while its next call runs. Nothing may
        then write to a tensor that it has returned.
        """
        _refuse_async(handler)
        with self._run_of(handler, borrow):
            self._native.run(handler, self._report, borrow)

    def run_batches(
        self,
        handler: BatchHandler,
        *,
        max_batch: int = 32,
        max_wait: Seconds = 0.0,
        borrow: bool = False,
    ) -> None:
        """As `run`, with a list of all the requests that wait, and a list of their outputs.

        A request waits up to `max_wait` for its batch to fill. An exception in place of an output
        fails that request alone. If the call raises, each request runs again in a batch of its own.
        """
        _refuse_async(handler)
        with self._run_of(handler, borrow):
            self._native.run_batches(handler, self._report, max_batch, max_wait, borrow)

    async def run_async(
        self, handler: AsyncHandler, *, concurrency: int = 1, borrow: bool = False
    ) -> None:
        """As `run`, with up to `concurrency` coroutines or async generators on this loop.

        When a request is cancelled, so is its task, except that of a coroutine with a
        `concurrency` of 1. Cancelling this closes the replica, and cancels them all.
        """
        from ._async_run import AsyncRun

        if inspect.isgeneratorfunction(handler):
            raise TypeError("handler is a plain generator function; use `replica.run(...)`")
        with self._run_of(handler, borrow):
            await AsyncRun(self._native, handler, self._report, concurrency, borrow).to_the_end()

    @contextlib.contextmanager
    def _run_of(self, handler: object, borrow: bool) -> Iterator[None]:
        _require_callable(handler, "handler")
        if not isinstance(borrow, bool):
            raise TypeError(f"borrow must be a bool, not {type(borrow).__name__}")
        if not self._running.acquire(blocking=False):
            raise RuntimeError("this replica is running already; make another one")
        try:
            yield
        finally:
            self._running.release()
            self.close()

    def _report(self, exception: BaseException) -> None:
        self._log.error("the handler raised an exception", exc_info=exception)

    def status(self) -> ReplicaActivity:
        return self._native.status()

    def metrics(self) -> str:
        """The status, and that of its worlds, in Prometheus's text format."""
        return self._native.metrics()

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
    address: str | list[str] | tuple[str, ...],
    handler: Handler,
    *,
    stage: int = 0,
    name: str | None = None,
    model: str = "",
    version: str = "",
    resumable: bool = False,
    max_conversations: int = 16384,
    http: str | None = None,
    group: World | ProcessGroup | None = None,
    on_evicted: Callable[[Error], object] | None = None,
    borrow: bool = False,
    **options: Unpack[Options],
) -> None:
    """Runs a replica on this thread. To drain one, make a Replica."""
    with Replica(
        address,
        stage=stage,
        name=name,
        model=model,
        version=version,
        resumable=resumable,
        max_conversations=max_conversations,
        http=http,
        group=group,
        on_evicted=on_evicted,
        **options,
    ) as replica:
        replica.run(handler, borrow=borrow)


def _refuse_async(handler: object) -> None:
    if inspect.iscoroutinefunction(handler):
        raise TypeError("handler is a coroutine function; use `await replica.run_async(...)`")
    if inspect.isasyncgenfunction(handler):
        raise TypeError("handler is an async generator; use `await replica.run_async(...)`")


def _require_callable(value: object, name: str) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be callable, not {type(value).__name__}")
