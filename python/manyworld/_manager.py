"""WorldManager: the owner of a process's worlds."""

from __future__ import annotations

import contextlib
import logging
import weakref
from collections.abc import Callable
from functools import partial
from os import PathLike
from typing import Self, Unpack

from . import _core, _exit
from ._core import Acceptor, Inbox, Message, Work, World
from ._leaving import is_raising, timeout_for
from ._types import Event, Seconds, WorldOptions
from .errors import Error
from .status import ManagerStatus

_LEVELS = {
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warning": logging.WARNING,
    "error": logging.ERROR,
}


def _deliver(owner: weakref.ref[WorldManager], event: Event) -> None:
    """The collector cannot see into the library, so that must not hold the program's objects."""
    if (manager := owner()) and manager._on_event is not None:
        manager._on_event(event)


class WorldManager:
    """As a rule one per process. It lives until `close()` or the end of the program.

    `on_event` runs on a thread of the library's: in order within a world, and concurrently for
    different worlds. It may block and call the API.
    """

    def __init__(
        self,
        *,
        on_event: Callable[[Event], object] | None = None,
        logger: logging.Logger | None = None,
        token: str | bytes | None = None,
        token_file: str | PathLike[str] | None = None,
        max_name_bytes: int | None = None,
        max_handshakes: int | None = None,
        allow_strangers: bool | None = None,
        encrypt: bool | None = None,
        memory_limit: int | None = None,
        max_callback_threads: int | None = None,
        descriptor_reserve: int | None = None,
    ) -> None:
        if on_event is not None and not callable(on_event):
            raise TypeError(f"on_event must be callable, not {type(on_event).__name__}")
        log = logger or logging.getLogger("manyworld")
        self._log = log
        self._on_event = on_event
        options = {
            # The logger filters the rest, so its level can be changed later.
            "debug": log.isEnabledFor(logging.DEBUG),
            "token": token,
            "token_file": token_file,
            "max_name_bytes": max_name_bytes,
            "max_handshakes": max_handshakes,
            "allow_strangers": allow_strangers,
            "encrypt": encrypt,
            "memory_limit": memory_limit,
            "max_callback_threads": max_callback_threads,
            "descriptor_reserve": descriptor_reserve,
        }
        self._native = _core.Manager(
            None if on_event is None else partial(_deliver, weakref.ref(self)),
            lambda level, line: log.log(_LEVELS[level], "%s", line),
            options,
        )
        self._inbox = self._native.inbox()
        _exit.close_at_exit(self)

    def join(
        self, name: str, rank: int, size: int, address: str = "", **options: Unpack[WorldOptions]
    ) -> World:
        """Becomes a member and returns at once. Members may start in any order."""
        return self._native.join(
            {"name": name, "rank": rank, "size": size, "address": address, **options}
        )

    def accept(
        self,
        pattern: str,
        size: int,
        address: str,
        *,
        max_worlds: int = 16384,
        **options: Unpack[WorldOptions],
    ) -> Acceptor:
        """Hosts any world whose name matches `pattern`, in which `*` and `?` are wildcards."""
        return self._native.accept(pattern, size, address, max_worlds, dict(options))

    def find(self, name: str) -> World | None:
        """The open world of that name."""
        return self._native.find(name)

    @property
    def inbox(self) -> Inbox:
        """The inbox of every world that was given no other."""
        return self._inbox

    def make_inbox(self) -> Inbox:
        """A new inbox, for the option `inbox`."""
        return self._native.make_inbox()

    def recv_any(self, *, timeout: Seconds | None = None) -> Work[Message]:
        """The next message of the default inbox."""
        return self._inbox.recv_any(timeout=timeout)

    def status(self) -> ManagerStatus:
        return self._native.status()

    def metrics(self) -> str:
        """The counters and latency histograms in Prometheus's text format."""
        return self._native.metrics()

    def close(self, timeout: Seconds | None = None) -> None:
        """Leaves every world as `World.leave` does, and waits for callbacks.

        It raises `TimeoutError` if something was cut off, but has closed all the same. Ctrl-C cuts
        off what is unfinished.
        """
        try:
            self._native.close(timeout, self._log_error)
        except (Error, KeyboardInterrupt):
            _exit.forget(self)
            raise
        _exit.forget(self)

    def _log_error(self, error: Error) -> None:
        self._log.error("%s", error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self.close(timeout_for(exception))
        except Error as error:
            if not is_raising(exception):
                raise
            self._log_error(error)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        import asyncio

        closing = asyncio.get_running_loop().run_in_executor(None, self.__exit__, *exception)
        try:
            await asyncio.shield(closing)
        except asyncio.CancelledError:
            # That is how Ctrl-C arrives here. The first close reports what this one cuts off.
            with contextlib.suppress(Error):
                self.close(0)
            try:
                await closing
            except Error as error:
                self._log_error(error)
            raise
