"""Conversation: steps that meet the same replicas, and their state."""

from __future__ import annotations

from typing import Self

from .. import _core
from .._core import Message, Work
from .._types import Metadata, NamedTensors, Seconds, StreamLike


class Conversation:
    """Made by `Pool.conversation`. Dropping it closes it. Every call is thread-safe.

    After a loss, the steps that succeeded are replayed from empty state, so `request.state` must
    depend on their inputs alone.
    """

    def __init__(self, native: _core.Conversation) -> None:
        self._native = native

    def submit(
        self,
        tensors: NamedTensors = (),
        *,
        params: object = None,
        tag: int = 0,
        metadata: Metadata = b"",
        timeout: Seconds | None = None,
        retry: bool = True,
        stream: StreamLike | None = None,
    ) -> Work[Message]:
        """As `Pool.submit`. Steps run one at a time and in order.

        One that fails, is cancelled or times out leaves no trace in the state, and those that are
        queued behind it fail with CancelledError. If it is too late to cancel a step, an `await`
        returns its output.
        """
        return self._native.submit(tensors, params, tag, metadata, timeout, retry, stream)

    def close(self) -> None:
        """Refuses further steps, and frees the state once those submitted have ended."""
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()
