"""`pause_gpu`, for the capture of CUDA graphs."""

from __future__ import annotations

from contextlib import contextmanager
from typing import TYPE_CHECKING

from ._core import _pause_gpu

if TYPE_CHECKING:
    from collections.abc import Iterator

    from ._types import DeviceLike, Seconds


@contextmanager
def pause_gpu(device: DeviceLike, *, timeout: Seconds | None = 60) -> Iterator[None]:
    """Inside the block, Manyworld starts nothing on `device` that would spoil a graph's capture.

    NCCL connects and frees nothing, and nobody waits for the whole GPU. Entering waits for what
    is under way of that kind, and raises TimeoutError after `timeout`. Blocks can overlap.
    """
    pause = _pause_gpu(device, timeout)
    try:
        yield
    finally:
        pause.end()
