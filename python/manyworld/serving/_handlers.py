"""What a handler may return and raise."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from .._core import Message, Request
from .._types import Metadata, NamedTensors


@dataclass(frozen=True)
class Reply:
    """What a handler returns if tensors are not enough."""

    tensors: NamedTensors = ()
    tag: int = 0
    metadata: Metadata = b""


class Unhealthy(Exception):
    """A handler raises this when its replica is at fault, and not the request.

    The request is retried elsewhere, and the replica gets only probes until one succeeds.
    """


def telling_part(exception: BaseException) -> BaseException:
    """Of a group, as from a TaskGroup, the Unhealthy if it has one, and otherwise its first."""
    while isinstance(exception, BaseExceptionGroup):
        exception = (exception.subgroup(Unhealthy) or exception).exceptions[0]
    return exception


Output: TypeAlias = NamedTensors | Reply | Message | None
#: Its next call may overwrite the tensors that it returns or yields.
Handler: TypeAlias = Callable[[Request], Output | Iterator[Output]]
BatchHandler: TypeAlias = Callable[[list[Request]], Sequence[Output | BaseException]]
AsyncHandler: TypeAlias = Callable[
    [Request], Awaitable[Output | AsyncIterator[Output]] | AsyncIterator[Output]
]
