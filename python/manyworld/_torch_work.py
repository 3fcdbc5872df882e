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

from ._torch_features import untraced
from ._torch_regrouping import CHECK_SECONDS, Regrouping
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
    timed_out = isinstance(error, TimeoutError)
    hint = "; the timeout is the call's, or else the group's" if timed_out else ""
    translated: Exception = kind(f"{error}{hint}")
    translated.__cause__ = error
    return translated


def wait_for_success(operation: Operation) -> None:
    try:
        operation.wait()
    except Error as error:
        raise torch_error(error) from error


class _Completing(threading.local):
    #: This thread is running the callbacks of a future.
    active = False


_completing = _Completing()
_init_work = dist.Work.__init__


@untraced
class Work(dist.Work):
    """A collective, which times out by itself, waited for or not."""

    __slots__ = ("_results", "operation")  # Making a dict would show in a message's latency.

    def __init__(self, operation: Operation, results: list[torch.Tensor]) -> None:
        _init_work(self)
        self.operation = operation
        self._results = results

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout and not self.operation.wait_for(timeout.total_seconds()):
            raise dist.DistBackendError(
                f"the collective has not ended after {timeout.total_seconds():g} s, and goes on"
            )
        wait_for_success(self.operation)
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
                self.wait()
        except (dist.DistBackendError, ValueError) as error:
            return error
        return None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._results

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        # Only with its devices does a future order its callbacks' kernels with the waiter's stream.
        gpus: list[Any] = list({tensor.device for tensor in self._results if tensor.is_cuda})
        source: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future(devices=gpus)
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
        elif self._needs_own_thread():
            threading.Thread(target=complete, name="manyworld-future", daemon=True).start()
        else:
            self.operation.add_done_callback(complete)
        return future

    def _needs_own_thread(self) -> bool:
        # A callback may wait for this future, as PowerSGD's does, and so block the world's one
        # callback thread.
        return _completing.active


def is_lone_scalar(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether they have one element in all, and keep no other tensor alive."""
    if len(tensors) != 1:
        return False
    tensor = tensors[0]
    return tensor.numel() == 1 and tensor._base is None and not tensor.requires_grad


@untraced
class ScalarWork(Work):
    """The all_reduce of one number. If Python drops it unawaited, it lives on in `dropped`.

    DDP's `join` counts the active ranks this way, and hands the work to its C++ reducer. That keeps
    only the C++ half of the object, whose `wait` would never return without the Python half. A
    work that has come through torch's dispatcher keeps both.
    """

    def __init__(
        self, operation: Operation, result: torch.Tensor, dropped: deque[ScalarWork]
    ) -> None:
        super().__init__(operation, [result])
        self._dropped: deque[ScalarWork] | None = dropped

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._dropped = None
        return super().wait(timeout)

    def __del__(self) -> None:
        if self._dropped is not None:
            self._dropped.append(self)  # Python calls this only once for an object.


@untraced
class Transfer(Work):
    """A send or a receive. As with Gloo, its timeout starts when it is waited for."""

    __slots__ = ("_reason", "_regrouping", "_source", "_timeout")

    def __init__(
        self,
        operation: Operation,
        results: list[torch.Tensor],
        timeout: float,
        regrouping: Regrouping,
        source: int | None = None,
    ) -> None:
        _init_work(self)
        self.operation = operation
        self._results = results
        #: Why it was cancelled.
        self._reason = "cancelled"
        self._timeout = timeout
        self._regrouping = regrouping
        #: The sender's rank in the group, if the receive names it.
        self._source = source

    def wait(self, timeout: timedelta | None = None) -> bool:
        operation = self.operation
        seconds = timeout.total_seconds() if timeout else self._timeout
        if seconds <= CHECK_SECONDS:
            self._wait_in_turns(seconds, 0.0)
        elif not operation.wait_for(CHECK_SECONDS):
            self._wait_in_turns(seconds, CHECK_SECONDS)
        try:
            operation.wait()
        except CancelledError as error:
            raise dist.DistBackendError(f"{self._reason}: {error}") from error
        except Error as error:
            raise torch_error(error) from error
        return True

    def _wait_in_turns(self, seconds: float, spent: float) -> None:
        """Returns once the operation has ended, or has been cancelled."""
        deadline = time.monotonic() + seconds - spent
        while not self.operation.wait_for(max(0, min(CHECK_SECONDS, deadline - time.monotonic()))):
            if self._cancel_for_regroup():
                return
            if time.monotonic() >= deadline:
                return self._cancel(f"timed out after {seconds:g} s")

    def _cancel_for_regroup(self) -> bool:
        rank = self._regrouping.waiting_rank()
        if rank is not None:
            self._cancel(f"rank {rank} waits for this rank in regroup() or shrink_group()")
        return rank is not None

    def _cancel(self, reason: str) -> None:
        self._reason = reason
        self.operation.cancel()

    def is_completed(self) -> bool:
        if not self.operation.done():
            self._cancel_for_regroup()
        return super().is_completed()

    def _needs_own_thread(self) -> bool:
        return True  # Only a thread that waits notices a regroup.

    def source_rank(self) -> int:
        self.wait()
        source: int | None = self._source if self._source is not None else self.operation.wait()
        if source is None:
            raise ValueError("only a receive has a source rank")
        return source

    _source_rank = source_rank
