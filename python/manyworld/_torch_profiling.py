"""Shows the backend's operations in torch's profiler, as `manyworld:all_reduce` and so on."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ._torch_work import Operation


class Profiled:
    """An operation with an event, which lasts until the program has waited for it."""

    def __init__(self, operation: Operation, call: str, inputs: Sequence[torch.Tensor]) -> None:
        self._operation = operation
        self._once = threading.Lock()
        self._ended: torch.futures.Future[None] = torch.futures.Future()
        # `record_function` cannot take tensors, whose shapes the profiler shows.
        record = torch.autograd._record_function_with_args_enter(f"manyworld:{call}", *inputs)  # type: ignore[attr-defined, unused-ignore]
        torch.ops.profiler._call_end_callbacks_on_jit_fut(record, self._ended)

    def wait(self) -> Any:
        try:
            return self._operation.wait()
        finally:
            if self._once.acquire(blocking=False):
                # The profiler takes an event for asynchronous only if another thread ends it.
                thread = threading.Thread(target=self._ended.set_result, args=(None,))
                thread.start()
                thread.join()

    def wait_for(self, timeout: float) -> bool:
        return self._operation.wait_for(timeout)

    def done(self) -> bool:
        return self._operation.done()

    def cancel(self) -> None:
        self._operation.cancel()

    def add_done_callback(self, callback: Callable[[Any], object]) -> None:
        self._operation.add_done_callback(callback)
