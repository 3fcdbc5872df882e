"""torch.distributed's Work, on top of Manyworld's."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist

from .errors import CancelledError, Error, InvalidArgumentError


class Operation(Protocol):
    """The part of `manyworld.Work` that is needed here."""

    def wait(self) -> Any: ...
    def wait_for(self, timeout: float) -> bool: ...
    def done(self) -> bool: ...
    def cancel(self) -> None: ...
    def add_done_callback(self, callback: Callable[[Any], object]) -> None: ...


class Batch:
    """Several operations as one. `finish` runs once, after all have succeeded."""

    def __init__(
        self, parts: Sequence[Operation], finish: Callable[[], object] | None = None
    ) -> None:
        self._parts = parts
        self._finish = finish
        self._lock = threading.Lock()

    def wait(self) -> None:
        for part in self._parts:
            part.wait()
        with self._lock:
            if self._finish is not None:
                self._finish()
                self._finish = None

    def wait_for(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        return all(part.wait_for(max(0.0, deadline - time.monotonic())) for part in self._parts)

    def done(self) -> bool:
        return all(part.done() for part in self._parts)

    def cancel(self) -> None:
        for part in self._parts:
            part.cancel()

    def add_done_callback(self, callback: Callable[[Any], object]) -> None:
        pending = next((part for part in self._parts if not part.done()), None)
        if pending is None:
            callback(self)
        else:
            pending.add_done_callback(lambda _: self.add_done_callback(callback))


def torch_error(error: Error) -> Exception:
    """A wrong argument is a ValueError, as in torch. The cause of all else is `error`."""
    kind = ValueError if isinstance(error, InvalidArgumentError) else dist.DistBackendError
    translated: Exception = kind(str(error))
    translated.__cause__ = error
    return translated


class _Completing(threading.local):
    #: This thread is running the callbacks of a future.
    active = False


_completing = _Completing()


class Work(dist.Work):
    """A collective, which times out by itself, waited for or not."""

    def __init__(self, operation: Operation, results: list[torch.Tensor], timeout: float) -> None:
        dist.Work.__init__(self)
        self.operation = operation
        self._results = results
        self._timeout = timeout

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout and not self.operation.wait_for(timeout.total_seconds()):
            raise dist.DistBackendError(
                f"the collective has not ended after {timeout.total_seconds():g} s, and goes on"
            )
        try:
            self.operation.wait()
        except Error as error:
            raise torch_error(error) from error
        return True

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        if not self.operation.done():
            return False
        self.exception()  # A receive into a strided tensor fills it in when it is waited for.
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        try:
            if self.operation.done():
                self.operation.wait()
        except Error as error:
            return torch_error(error)
        return None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._results

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        source: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
        # `set_exception` stores the exception as a value, which DDP takes for tensors, and crashes.
        # An exception from a `then` is a real failure.
        future = source.then(lambda ended: ended.value())

        def complete(_: object = None) -> None:
            outer, _completing.active = _completing.active, True
            try:
                try:
                    results = self.result()
                except Exception as error:
                    source.set_exception(error)  # type: ignore[arg-type]
                else:
                    source.set_result(results)
            finally:
                _completing.active = outer

        if self.operation.done():
            complete()
        elif _completing.active:
            # A callback may wait for this future, as PowerSGD's does, and so block the world's
            # one callback thread.
            threading.Thread(target=complete, name="manyworld-future", daemon=True).start()
        else:
            self.operation.add_done_callback(complete)
        return future


def is_lone_scalar(tensor: torch.Tensor) -> bool:
    """Whether it has one element, and keeps no other tensor alive."""
    return tensor.numel() == 1 and tensor._base is None and not tensor.requires_grad


class ScalarWork(Work):
    """The all_reduce of one number. If Python drops it unawaited, it lives on in `dropped`.

    DDP's `join` counts the active ranks this way, and hands the work to its C++ reducer. That keeps
    only the C++ half of the object, whose `wait` would never return without the Python half.
    """

    def __init__(
        self, operation: Operation, result: torch.Tensor, timeout: float, dropped: deque[ScalarWork]
    ) -> None:
        super().__init__(operation, [result], timeout)
        self._dropped: deque[ScalarWork] | None = dropped

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._dropped = None
        return super().wait(timeout)

    def __del__(self) -> None:
        if self._dropped is not None:
            self._dropped.append(self)  # Python calls this only once for an object.


class Transfer(Work):
    """A send or a receive. As with Gloo, its timeout starts when it is waited for."""

    #: The sender's rank in the group, if the receive names it.
    source: int | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        operation = self.operation
        seconds = timeout.total_seconds() if timeout else self._timeout
        if not operation.wait_for(seconds):
            operation.cancel()
        try:
            operation.wait()
        except CancelledError as error:
            raise dist.DistBackendError(f"timed out after {seconds:g} s: {error}") from error
        except Error as error:
            raise torch_error(error) from error
        return True

    def _source_rank(self) -> int:
        self.wait()
        source: int | None = self.source if self.source is not None else self.operation.wait()
        if source is None:
            raise ValueError("only a receive has a source rank")
        return source

    def source_rank(self) -> int:
        return self._source_rank()
