"""What a pool and a replica have in common: options, a log, and use in a `with` block."""

from __future__ import annotations

import logging
from collections.abc import Callable
from os import PathLike
from typing import Any, Self, TypedDict

from .._types import WorldOptions


class _ManagerOptions(TypedDict, total=False):
    token: str | bytes | None
    token_file: str | PathLike[str] | None
    allow_strangers: bool | None
    encrypt: bool | None
    max_name_bytes: int | None
    max_handshakes: int | None
    memory_limit: int | None
    max_callback_threads: int | None
    descriptor_reserve: int | None


class Options(WorldOptions, _ManagerOptions, total=False):
    """Those of a world and of a manager. `timeout` is the watchdog's.

    Those that would have no effect, such as `inbox` and `lookup`, are refused.
    """

    logger: logging.Logger | None


class Member:
    def _sort(
        self, options: Options
    ) -> tuple[dict[str, Any], Callable[[int, str], None], dict[str, Any]]:
        """The world's options, the log's sink, and the manager's options."""
        world: dict[str, Any] = dict(options)
        if refused := sorted(world.keys() & {"name", "rank", "size"}):
            raise TypeError(f"{type(self).__name__} has no option {refused[0]!r}")
        log = self._log = world.pop("logger", None) or logging.getLogger("manyworld")
        manager = {key: world.pop(key, None) for key in _ManagerOptions.__annotations__}
        manager["debug"] = log.isEnabledFor(logging.DEBUG)
        levels = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR)
        return world, lambda level, line: log.log(levels[level], "%s", line), manager

    def __enter__(self) -> Self:
        return self

    async def __aenter__(self) -> Self:
        return self
