"""The end of a world's `with` block.

What a leave cuts off is raised, unless the block is raising already or the wait is interrupted.
Then the leave's result is left untaken, which makes the library log it.
"""

from __future__ import annotations

import contextlib

from ._core import World
from .errors import Error


def timeout_for(exception: tuple[object, ...]) -> float | None:
    """Somebody who has pressed Ctrl-C does not want to wait for a slow reader."""
    return 1.0 if any(isinstance(each, KeyboardInterrupt) for each in exception) else None


def is_raising(exception: tuple[object, ...]) -> bool:
    """Whether these arguments of `__exit__` stand for an exception."""
    return bool(exception) and exception[0] is not None


def _cut_short(world: World) -> None:
    """The first leave reports what this cuts off, so this one's result is read and ignored."""
    with contextlib.suppress(Error):
        world.leave(timeout=0).wait()


def exit_world(world: World, exception: tuple[object, ...]) -> None:
    leaving = world.leave(timeout=timeout_for(exception))
    try:
        leaving.wait_for(float("inf"))
        if not is_raising(exception):
            leaving.wait()
    except KeyboardInterrupt:
        _cut_short(world)
        raise
    finally:
        leaving.detach()


async def enter_world_async(world: World) -> World:
    return world


async def exit_world_async(world: World, exception: tuple[object, ...]) -> None:
    import asyncio

    from ._awaiting import ended

    leaving = world.leave(timeout=timeout_for(exception))
    try:
        await ended(leaving)
        if not is_raising(exception):
            leaving.wait()
    except asyncio.CancelledError:
        _cut_short(world)
        raise
    finally:
        leaving.detach()
