"""Generation: the outputs of one `Pool.generate`, for `for` and `async for`."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from typing import Self

from .. import _core
from .._core import Message


class Generation:
    """Each output comes once and in order, and an error after all the outputs that preceded it.

    Leaving a loop over it cancels it, and so does dropping it. To read a few outputs and go on
    later, use `next` or `anext`. Interrupting one of those loses no output.
    """

    def __init__(self, native: _core.Generation) -> None:
        self._native = native

    def __iter__(self) -> Iterator[Message]:
        try:
            yield from iter(self._native.next, None)
        finally:
            self.cancel()

    def __next__(self) -> Message:
        if (output := self._native.next()) is None:
            raise StopIteration
        return output

    def __aiter__(self) -> AsyncIterator[Message]:
        return _AsyncLoop(self)

    async def __anext__(self) -> Message:
        while (output := self._native.try_next()) is None:
            if self._native.ended():
                raise StopAsyncIteration
            await self._native.wait_next()
        return output

    def cancel(self) -> None:
        """Closes the generator, and drops the unread outputs. Reading then raises CancelledError.

        It does nothing once the end has been read.
        """
        self._native.cancel()

    def close(self) -> None:
        """The same as `cancel`."""
        self.cancel()

    async def aclose(self) -> None:
        """The same as `cancel`."""
        self.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.cancel()


class _AsyncLoop:
    """Only an `async for` holds this, so it is dropped as the loop is left.

    An async generator would not do: asyncio closes a dropped one later, and a timeout ends it.
    """

    def __init__(self, generation: Generation) -> None:
        self._generation = generation

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message:
        try:
            return await anext(self._generation)
        finally:
            del self  # A traceback keeps this frame, and must not keep the loop.

    def __del__(self) -> None:
        self._generation.cancel()
